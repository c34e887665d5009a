import base64
import math
import shutil
import uuid
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import milepost as mp
from milepost.report.page.curves import MOST_POINTS, curve
from milepost.report.page.reading import Reader
from milepost.run.logs.attempts import AttemptLog
from milepost.run.logs.events import Picture
from milepost.run.records import Failure, Skip

from made_runs import MadeRun
from support import Call, Crash, at_step, crash, eval_data, train, train_data, tree


def only(reader):
    (view,) = reader.read()["runs"]
    return view


def points(view, metric):
    (found,) = (item for item in view["curves"] if item["metric"] == metric)
    return dict(zip(found["x"], found["y"], strict=True))


def test_curves_are_tensorboards_and_follow_a_crash_and_a_resume(run):
    settings = {"steps": 12, "evals": mp.EvalSpec(eval_data()), "config": {"save_summary_steps": 1}}
    with pytest.raises(Crash):
        train(run, hooks=[Call(after_step=lambda ctx: ctx.log("mine", 1)), at_step(9, crash)], **settings)
    reader = Reader(run)
    failed = only(reader)
    assert (failed["state"], failed["step"]) == ("failed", 9) and failed["why"].startswith("Crash")
    assert points(failed, "mine") == dict.fromkeys(range(1, 10), 1)

    train(run, hooks=[Call(after_step=lambda ctx: ctx.log("mine", 2))], **settings)
    before = tree(run)
    view = only(reader)
    assert tree(run) == before
    assert points(view, "mine") == {step: 1 if step <= 5 else 2 for step in range(1, 13)}
    events = [item for file in sorted((run / "train").iterdir()) for item in LegacyEventFileLoader(str(file)).Load()]
    theirs = {item.step: value.simple_value for item in events for value in item.summary.value if value.tag == "loss"}
    assert len(theirs) == 12 and points(view, "loss") == pytest.approx(theirs, rel=1e-5)
    accuracies = {item["step"]: item["metrics"]["accuracy"] for item in mp.status(run)["evaluations"]}
    assert points(view["evaluations"][0], "accuracy") == pytest.approx(accuracies, rel=1e-5)
    assert [(item["first_step"], item["outcome"]) for item in view["attempts"]] == [(0, "failed"), (5, "finished")]


def test_an_event_that_is_half_written_is_read_once_it_is_whole(run):
    MadeRun(run).log({1: {"loss": 1.0}, 2: {"loss": 2.0}})
    (file,) = (run / "train").iterdir()
    whole, reader = file.read_bytes(), Reader(run)
    for cut in range(30, 0, -1):
        file.write_bytes(whole[:-cut])
        assert points(only(reader), "loss") == {1: 1.0}
    file.write_bytes(whole + b"\xff" * 40)
    assert points(only(reader), "loss") == {1: 1.0, 2: 2.0}


def test_a_long_curve_is_cut_down_and_keeps_its_spikes_and_gaps():
    values = [1.0] * 100_000
    values[31_337], values[77_777], values[500:600] = 101.0, -4.0, [math.nan] * 100
    found = curve(range(1, 100_001), values)
    assert len(found["x"]) == MOST_POINTS and found["x"][-1] == 100_000
    assert (found["y"][313], found["high"][313], found["low"][777], found["y"][5]) == (2.0, 101.0, -4.0, None)


def test_a_killed_attempt_reaches_at_least_the_checkpoint_that_it_left(run):
    made = MadeRun(run)
    AttemptLog(made.store, 0).update(step=3)
    AttemptLog(made.store, 10)
    made.save(20)
    ends = [(item["outcome"], item["step"]) for item in only(Reader(run))["attempts"]]
    assert ends == [("killed", 10), ("killed", 20)]
    with made.claim_training():
        assert [item["outcome"] for item in only(Reader(run))["attempts"]] == ["killed", "running"]
    (run / "attempts/1.json").write_bytes(b"")
    assert len(only(Reader(run))["attempts"]) == 1


def test_each_checkpoint_has_its_standing_its_proof_and_its_exports(run):
    made = MadeRun(run)
    for step in range(2, 8):
        made.save(step)
    made.score(1, {"loss": 0.5, "accuracy": 0.75, "by_class": [1, 2]}, intervals={"accuracy": (0.7, 0.8)})
    made.save(1, "export/best", ["model.safetensors", "model.onnx"])
    made.score(2, {"loss": math.nan, "accuracy": 0.99}, mismatch="outputs differ")
    made.score(3, {"accuracy": 0.1}, checks=())
    made.record(Failure, 4, attempt=1, cause="memory", message="too big", then="give up")
    made.record(Skip, 5, reason="backlog")
    made.score(6, {"accuracy": 1.0}, digest="older")
    (run / "checkpoints/7/manifest.json").write_text("{")
    (view,) = only(Reader(run))["evaluations"]
    rows = view["rows"]
    assert [(row["step"], row["state"], row.get("proof"), row.get("note")) for row in rows] == [
        (1, "scored", "proved", None),
        (2, "scored", "mismatch", "outputs differ"),
        (3, "scored", "unproved", None),
        (4, "failed", None, "too big"),
        (5, "skipped", None, "backlog"),
        (6, "waiting", None, None),
        (7, "waiting", None, None),
    ]
    assert view["metrics"] == ["accuracy", "loss"] and view["superseded"] == 1 and "damaged" in rows[6]["damage"]
    assert [row["step"] for row in rows if row.get("best")] == [1] == [row["step"] for row in rows if "kept" not in row]
    assert rows[0]["intervals"] == [[0.7, 0.8], None] and rows[1]["values"] == [0.99, None]
    assert rows[0]["exports"] == [
        {"name": "best", "formats": ["safetensors", "onnx"], "path": f"{run}/export/best/1", "current": True}
    ]


def test_pictures_are_those_of_the_best_result_on_any_store():
    url = f"memory://{uuid.uuid4().hex}/run"
    made = MadeRun(url)
    for step, accuracy, digest in [(2, 0.9, "older"), (1, 0.1, "digest"), (2, 0.9, "digest"), (3, 0.5, "digest")]:
        made.score(step, {"accuracy": accuracy}, digest=digest)
        events = made.log({step: {"accuracy": accuracy}}, "eval_val")
        events.image(step, "examples/0", Picture(1, 1, f"{digest} {step}".encode()))
        events.flush()
    (picture,) = only(Reader(url))["evaluations"][0]["pictures"]
    assert base64.b64decode(picture["source"].partition(",")[2]) == b"digest 2"
    mp.write_report(url, f"{url}/report.html")
    assert picture["source"].encode() in made.store.read("report.html")


def test_a_run_that_is_overwritten_is_read_afresh(run):
    reader = None
    for value in (0.25, 0.75):
        shutil.rmtree(run, ignore_errors=True)
        made = MadeRun(run)
        made.score(1, {"accuracy": value})
        made.log({int(value * 4): {"loss": value}})
        view = only(reader := reader or Reader(run))
        assert points(view["evaluations"][0], "accuracy") == {1: value} and [*points(view, "loss").values()] == [value]


def test_the_settings_that_differ_are_found_and_credentials_are_left_out(tmp_path):
    runs = [tmp_path / "a/run", tmp_path / "b/run"]
    for path, batch_size in zip(runs, (8, 16), strict=True):
        train(path, steps=1, data=train_data(batch_size))
        (path / "resolved.yaml").write_text(
            f"task: {{hf_token: hunter2}}\ndata: {{train: 's3://me:hunter2@bucket/{batch_size}.csv'}}"
        )
    document = Reader([*runs, runs[0]]).read()
    assert [view["name"] for view in document["runs"]] == ["a/run", "b/run"]
    assert {row["name"]: row["values"] for row in document["settings"] if row["differs"]} == {
        "data.train": ["s3://***@bucket/8.csv", "s3://***@bucket/16.csv"],
        "train.batch_size": ["8", "16"],
    }
    assert "hunter2" not in str(document)


def test_a_watched_run_has_results_and_no_training(run, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    for step in (10, 20):
        (theirs / f"{step}.pdparams").write_text(str(1 / step))
    mp.watch(theirs, lambda path: {"loss": float(Path(path).read_text())}, run, once=True, settle_secs=0)
    view = only(Reader(run))
    assert (view["watched"], view["curves"], view["attempts"]) == (str(theirs), [], [])
    rows = [(row["step"], row["values"], row["proof"], "best" in row) for row in view["evaluations"][0]["rows"]]
    assert rows == [(10, [0.1], "unproved", False), (20, [0.05], "unproved", True)]
