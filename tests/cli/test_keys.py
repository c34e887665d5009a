"""Predictions that can be handed in."""

import csv
import io
from pathlib import Path

from box_files import picture, put


def test_keys_take_input_columns_and_the_labels_name_and_an_id_is_carried_along(cli):
    def predicted(*arguments):
        code, out, err = cli("predict", "runs/job", "new.csv", *arguments)
        return list(csv.reader(io.StringIO(out))) if code == 0 else err

    put(
        Path("t.csv"),
        "TripId,fare,late\n" + "".join(f"{row},{row % 2},{('no', 'yes')[row % 2]}\n" for row in range(60)),
    )
    put(Path("new.csv"), "fare,TripId,late,note\n1,007,no,=1+1\n\n0,NA,yes,b\n")
    put(Path("job.yaml"), "task: {kind: tabular, label: late, dropout: 0}\ndata: t.csv\ntrain: {max_steps: 15}")
    assert cli("train", "job.yaml")[0] == 0
    assert predicted("--keys", "TripId,late") == [["TripId", "late"], ["007", "yes"], ["NA", "no"]]
    assert predicted("--keys", "note,truth=late,classes")[:2] == [["note", "truth", "classes"], ["'=1+1", "no", "yes"]]
    assert predicted("--keys", "classes") == [["input", "classes"], ["0", "yes"], ["1", "no"]]
    assert [row[:2] for row in predicted()] == [["input", "TripId"], ["0", "007"], ["1", "NA"]]
    assert "Did you mean TripId?" in predicted("--keys", "TripIdd")


def test_images_are_predicted_in_the_order_and_under_the_ids_of_their_table(cli):
    for name in ("train/a/1.png", "train/b/2.png", "test/3.png", "test/4.png", "test/5.png"):
        put(Path(name), picture(name))
    put(Path("test.csv"), "image_id,label\n5,\n3,\n")
    put(Path("job.yaml"), "task: {kind: images, size: 4}\ndata: train\ntrain: {max_steps: 1}")
    assert cli("train", "job.yaml")[0] == 0
    for source, key, ids in (("test.csv", "image_id", "53"), ("test", "id", "345")):
        rows = list(csv.DictReader(io.StringIO(cli("predict", "runs/job", source, "--keys", f"{key},label")[1])))
        assert rows == [{key: own, "label": rows[0]["label"]} for own in ids] and rows[0]["label"] in ("a", "b")
