import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import milepost as mp
from milepost.evaluate import predictions
from milepost.spec.pictures import encode

from support import Call, Crash, at_step, crash, eval_data, results, task_with, train

FINDER = '''
import torch
from milepost.tasks.detection.task import Detection


class Finder(torch.nn.Module):
    """Puts a box around what is blue, with a score of 0.9, and around what is red, with 0.4."""

    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.ones(()))

    def forward(self, images, targets=None):
        if self.training:
            return {"level": self.level**2}
        image, boxes, labels = images[0], [], []
        for label, (own, other) in enumerate([(2, 0), (0, 2)], 1):
            rows, columns = torch.where(image[own] - image[other] > 0.5)
            if len(rows):
                boxes.append([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                labels.append(label)
        labels = torch.tensor(labels, dtype=torch.long)
        return [{"boxes": torch.tensor(boxes).reshape(-1, 4).float(), "labels": labels, "scores": 1.4 - labels / 2}]


class Finding(Detection):
    def build_detector(self):
        return Finder()
'''
CONFIG = """
task: {kind: finder.py:Finding, size: 64, backbone: test_resnet, pretrained: false, classwise: true}
data: {train: set/boxes.json, eval: set/boxes.json}
train: {max_steps: 1}
eval: {batch_size: 2, save_predictions: true, pictures: 3}
run: {model_dir: run, device: cpu}
"""


@pytest.fixture
def trained(cli, tmp_path):
    """Five images of 192 by 128, of which the last is empty. The labels are a little off, so that AP is under 1."""
    (tmp_path / "set").mkdir()
    images, boxes = [], []
    for index in range(5):
        image = Image.new("RGB", (192, 128), "white")
        for category, colour, x in [(0, "blue", 10), (7, "red", 100)] * (index < 4):
            ImageDraw.Draw(image).rectangle([x, 20, x + 59, 99], colour)
            boxes.append({"id": len(boxes), "image_id": 10 - index, "category_id": category})
            boxes[-1]["bbox"] = [x + 3 * index, 20, 60, 80]
        image.save(tmp_path / "set" / f"{index}.png")
        images.append({"id": 10 - index, "file_name": f"{index}.png", "width": 192, "height": 128})
    categories = [{"id": 0, "name": "blue"}, {"id": 7, "name": "red"}]
    truth = {"info": {}, "images": images, "annotations": boxes, "categories": categories}
    for name, text in {"set/boxes.json": json.dumps(truth), "finder.py": FINDER, "config.yaml": CONFIG}.items():
        (tmp_path / name).write_text(text)
    code, _, err = cli("train", "config.yaml")
    assert code == 0, err
    return lambda command, *options: cli(command, "run", *options, "--config", "config.yaml")


def pictures_in(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        (tag, event.step): Image.open(io.BytesIO(event.encoded_image_string))
        for tag in events.Tags()["images"]
        for event in events.Images(tag)
    }


def test_saved_detections_are_coco_results_that_score_to_the_recorded_numbers(trained, cli, run, monkeypatch):
    monkeypatch.setattr(predictions, "_BUFFER_BYTES", 200)
    (recorded,) = results(run)
    (later,) = json.loads(trained("evaluate", "--save_prediction_only", "--json")[1])["evaluations"]
    assert 0.5 < recorded["metrics"]["AP"] < 0.9 and not later["metrics"]
    for file in (recorded["predictions"], later["predictions"]):
        found = json.loads(cli("score", "set/boxes.json", file, "--classwise", "--json")[1])
        assert len(found) == 14 and found == {name: recorded["metrics"][name] for name in found}
    rows = COCO("set/boxes.json").loadRes(later["predictions"]).dataset["annotations"]
    assert len(rows) == 8 and {(row["image_id"], row["category_id"]) for row in rows} >= {(10, 0), (7, 7)}
    assert rows[0]["bbox"] == [10, 20, 60, 80]


def test_predict_prints_a_row_for_each_confident_box_and_draws_it(trained, tmp_path):
    Path("set/boxes.json").rename("boxes.json")
    Image.open("set/0.png").save("set/0.jpg")
    Path("config.yaml").write_text(CONFIG.replace("set/boxes.json", "{path: boxes.json, images: set}"))
    code, out, err = trained("predict", "set", "--draw", "drawn")
    rows = list(csv.DictReader(io.StringIO(out)))
    assert code == 0 and [row["input"] for row in rows] == ["0.jpg", "0.png", "1.png", "2.png", "3.png"]
    assert list(rows[1].values()) == ["0.png", "blue", "0", "0.9", "10.0", "20.0", "70.0", "100.0"]
    assert "--threshold 0.5: 5" in err and len(list(Path("drawn").iterdir())) == 6
    before, after = (np.asarray(Image.open(file), int) for file in ("set/1.png", "drawn/1_boxes.jpg"))
    changed = np.abs(before - after).sum(axis=2) > 100
    assert changed[40:90, 9:12].any(axis=1).all() and not changed[40:, 90:].any()

    found = json.loads(trained("predict", "set", "--json", "--threshold", 0.2)[1])["predictions"]
    assert [row["classes"] for row in found] == [["blue", "red"]] * 5 + [[]]
    assert trained("predict", "set/4.png")[1] == "input,class,category_id,score,x1,y1,x2,y2\n"
    assert trained("predict", "set/1.png", "--keys", "class")[1] == "input,class\n1.png,blue\n"


def test_tensorboard_shows_the_first_images_with_detections_beside_labels(trained, run):
    found = pictures_in(run / "eval")
    assert list(found) == [(f"examples/{index}", 1) for index in range(3)]
    pixels = np.asarray(found["examples/0", 1])
    plain = np.asarray(Image.open("set/0.png").resize((96, 64), Image.Resampling.BILINEAR), int)
    for panel in (pixels[:, :96], pixels[:, 96:]):
        changed = np.abs(panel - plain).sum(axis=2) > 60
        assert changed[25:45, 4:7].any(axis=1).all() and not changed[25:45, 10:30].any()


def test_a_task_with_no_records_saves_an_empty_array(run):
    spec = mp.EvalSpec(eval_data(), save_predictions=True)
    train(run, task_with(prediction_records=lambda _, prediction: []), 5, spec)
    assert json.loads(Path(results(run)[0]["predictions"]).read_text()) == []


@pytest.mark.parametrize(
    "image", [torch.ones(3, 5, 7), np.full((5, 7, 3), 255, np.uint8), torch.ones(5, 7) > 0, torch.full((1, 5, 7), 9.0)]
)
def test_an_image_may_come_in_any_usual_layout(image):
    picture = Image.open(io.BytesIO(encode(image).encoded))
    assert picture.size == (7, 5) and picture.getpixel((0, 0)) == (255, 255, 255)
    with pytest.raises(mp.ConfigError, match="one image"):
        encode(torch.as_tensor(image)[None, None])


def show(ctx):
    ctx.log_image("map", torch.zeros(4, 4))


def test_a_hook_logs_images_in_training_and_evaluation(run):
    train(run, steps=5, evals=mp.EvalSpec(eval_data(), hooks=[Call(end=show)]), hooks=[at_step(2, show)])
    assert list(pictures_in(run / "train")) == [("map", 2)] and list(pictures_in(run / "eval")) == [("map", 5)]


def test_visualdl_reads_what_tensorboard_does_after_a_crash_and_a_resume(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # Importing it makes a folder there.
    visualdl = pytest.importorskip("visualdl")
    settings = {"steps": 10, "evals": mp.EvalSpec(eval_data(), hooks=[Call(end=show)])}
    settings["config"] = {"vdl_log_dir": tmp_path / "vdl", "save_summary_steps": 1}
    with pytest.raises(Crash):
        train(run, hooks=[at_step(8, crash)], **settings)
    (file,) = (tmp_path / "vdl" / "train").iterdir()
    file.write_bytes(file.read_bytes() + b"\x40\0\0\0\0\0\0\0cut short")
    train(run, **settings)
    for folder, steps in {"train": list(range(1, 11)), "eval": [5, 10]}.items():
        (file,) = (tmp_path / "vdl" / folder).iterdir()
        reader = visualdl.LogReader(file_path=str(file))
        expected = [(event.step, event.value) for event in EventAccumulator(str(run / folder)).Reload().Scalars("loss")]
        assert [(each.id, each.value) for each in reader.get_data("scalar", "loss")] == expected
        assert [step for step, _ in expected] == steps
    shown = reader.get_data("image", "map")
    assert [Image.open(io.BytesIO(each.image.encoded_image_string)).size for each in shown] == [(4, 4)] * 2


def test_without_visualdl_the_setting_is_refused_before_anything_is_written(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "visualdl", None)
    with pytest.raises(mp.ConfigError, match=r"vdl_log_dir.*\[visualdl\]"):
        train(run, config={"vdl_log_dir": tmp_path / "vdl"})
    assert not (run / "run.json").exists()
