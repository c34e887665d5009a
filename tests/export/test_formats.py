import contextlib
import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import milepost as mp
from milepost.export.models import ModelExporter
from milepost.run.checkpoints import Draft
from milepost.run.locate import locate

from support import (
    Noisy,
    Plain,
    at_step,
    estimator,
    eval_data,
    exported,
    on_disk,
    points,
    scored,
    scores,
    task_with,
    train,
    train_data,
    wait_until,
)


def served(folder, **inputs):
    return onnxruntime.InferenceSession(f"{folder}/model.onnx").run(None, inputs)


def metadata(folder):
    return json.loads(Path(folder, "metadata.json").read_text())


def with_forward(function):
    class Net(nn.Linear):
        def forward(self, x):
            return function(super().forward(x))

    return task_with(build_model=lambda self: Net(8, 3))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("formats") / "run"
    exporter = mp.FinalExporter(formats=["onnx", "pt2"])
    _, exports = train(run, Noisy(), 20, mp.EvalSpec(eval_data(), exporters=exporter), ema_decay=0.5)
    return run, Path(exports["final"])


@pytest.mark.parametrize("size", [1, 2, 33])
def test_both_formats_give_the_models_outputs_at_any_batch_size(trained, size):
    run, folder = trained
    x = points(size, seed=9).tensors[0]
    expected = mp.load(run, Noisy())(x).detach()
    np.testing.assert_allclose(served(folder, input=x.numpy())[0], expected, atol=1e-5)
    torch.testing.assert_close(torch.export.load(folder / "model.pt2").module()(x)[0], expected)


def test_the_metadata_describes_the_files_and_their_scores(trained):
    run, folder = trained
    facts, last = metadata(folder), mp.status(run)["checkpoints"][-1]
    assert facts["inputs"] == [{"name": "input", "dtype": "float32", "shape": ["batch", 8]}]
    assert facts["outputs"] == [{"name": "output", "dtype": "float32", "shape": ["batch", 3]}]
    assert (facts["step"], facts["fingerprint"], facts["metrics"]) == (20, last["ema_fingerprint"], scores(run)[-1][1])
    assert all(entry["check"]["difference"] <= 1e-5 for entry in facts["files"].values())
    assert onnxruntime.InferenceSession(folder / "model.onnx").get_inputs()[0].shape == ["batch", 8]


def test_no_file_holds_a_training_example_or_a_path(trained):
    _, folder = trained
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    content += b"".join(file.read_bytes() for file in folder.iterdir())
    assert not any(row.numpy().tobytes() in content for row in points().tensors[0])
    assert b"site-packages" not in content
    assert torch.export.load(folder / "model.pt2").example_inputs is None


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_scoring_a_file_gives_the_recorded_score_and_records_nothing(trained, name):
    run, folder = trained
    metrics = estimator(run, Noisy()).evaluate(eval_data(), checkpoint=folder / name, name="files")
    assert metrics == pytest.approx(scores(run)[-1][1], abs=1e-5)
    assert not scored(run, "files")


def test_a_task_that_goes_around_the_file_cannot_claim_its_score(trained):
    run, folder = trained
    by_layers = task_with(Noisy, eval_step=lambda self, model, batch: (None, model[:](batch[0]), batch[1]))
    with pytest.raises(mp.MilepostError, match="runs layers of the model directly"):
        estimator(run, by_layers).evaluate(eval_data(), checkpoint=folder / "model.pt2")


def test_an_export_outside_tolerance_is_not_published_and_training_goes_on(run):
    task = with_forward(lambda y: y + 0.5 * torch.compiler.is_exporting())
    with pytest.raises(mp.EvaluationError, match=r"model.pt2 is not the model that was trained"):
        train(run, task, 10, mp.EvalSpec(eval_data(), exporters=mp.LatestExporter(formats="pt2")))
    assert scored(run) == [5, 10] and mp.status(run)["state"] == "finished"
    assert not exported(run, "latest") and not list(run.glob("export/**/*.*"))
    assert metadata(estimator(run, task).export(formats="pt2", tolerance=1))["files"]["model.pt2"]["check"][
        "difference"
    ]


@pytest.mark.parametrize(
    ("function", "form", "named"),
    [
        (lambda y: y if y.sum() > 0 else -y, "pt2", r"y\.sum\(\) > 0.*test_formats.py, line.*branches"),
        (lambda y: y.reshape(len(y), 3), "pt2", "fixes the size of the batch"),
        (lambda y: torch.special.i1e(y), "onnx", "i1e"),
    ],
)
def test_a_model_that_cannot_be_traced_names_the_operation_and_leaves_nothing(run, other, function, form, named, capfd):
    task = with_forward(function)
    train(run, task, 1)
    capfd.readouterr()
    with pytest.raises(mp.ExportError, match=named):
        estimator(run, task).export(other, formats=form)
    assert not other.exists() and capfd.readouterr() == ("", "")


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 3)

    def forward(self, features, scale, soft=False):
        logits = self.linear(features["left"] + features["right"]) * scale
        return {"logits": logits, "best": (logits.softmax(1) if soft else logits).argmax(1)}


class Nested(Plain):
    def build_model(self):
        return TwoWays()

    def predict(self, model, batch):
        return model({"left": batch[0], "right": -batch[0] / 2}, torch.ones(()), soft=True)["logits"]

    def loss(self, model, batch):
        return F.cross_entropy(self.predict(model, batch), batch[1])


def test_inputs_and_outputs_are_named_by_the_models_own_keys_even_without_a_probe(run, other):
    train(run, Nested(), 5, config={"probe_examples": 0})
    with pytest.raises(mp.ConfigError, match="no probe"):
        estimator(run, Nested()).export(formats="pt2")
    facts = metadata(estimator(run, Nested()).export(other, formats="pt2", input_fn=train_data(1)))
    shapes = {item["name"]: item["shape"] for item in facts["inputs"] + facts["outputs"]}
    assert shapes == {
        "left": ["batch", 8],
        "right": ["batch", 8],
        "scale": [],
        "logits": ["batch", 3],
        "best": ["batch"],
    }


def test_a_folder_takes_more_formats_of_its_own_model_and_nothing_else(trained, other):
    run, _ = trained
    export = estimator(run, Noisy()).export
    export(other, formats="pt2")
    export(other)
    assert (other / "model.pt2").exists() and "model.pt2" in metadata(other)["files"]
    with pytest.raises(mp.ConfigError, match="not empty"):
        export(other, 5)
    (other / "notes.txt").write_text("mine")
    with pytest.raises(mp.ConfigError, match="not empty"):
        export(other)


def test_the_users_folder_and_its_hidden_files_stay(trained, other):
    export, link = estimator(trained[0], Noisy()).export, other.with_name("link")
    (other / ".git").mkdir(parents=True)
    link.symlink_to(other)
    for output in (other, other, link, "memory://a-whole-bucket"):
        assert mp.fingerprint(mp.load(export(output), Noisy())) == metadata(other)["fingerprint"]
    assert (other / ".git").is_dir() and link.is_symlink()


def test_a_manifest_that_lists_a_file_outside_its_folder_is_refused(trained, other):
    export, mine = estimator(trained[0], Noisy()).export, other.with_name("mine.txt")
    checkpoint = locate(export(other))
    mine.write_text("mine")
    (other / "manifest.json").unlink()
    files = {**checkpoint.files, "../mine.txt": checkpoint.files["metadata.json"]}
    Draft(checkpoint.store, "").seal(files, step=checkpoint.step, fingerprints=checkpoint.fingerprints)
    with pytest.raises(mp.MilepostError, match="outside its folder"):
        export(other)
    assert mine.exists()


def test_an_export_that_outlives_its_run_is_exported_again_with_its_scores(trained, run, other):
    _, folder = trained
    again = estimator(run, Noisy()).export(other, folder)
    assert metadata(again)["metrics"] == metadata(folder)["metrics"]
    with pytest.raises(mp.ConfigError, match="output folder outside it"):
        estimator(again, Noisy()).export(None, again)


def test_int8_after_training_has_integer_weights_and_its_own_score(trained, other):
    run, _ = trained
    export = estimator(run, Noisy()).export
    with pytest.raises(mp.ConfigError, match="needs training data"):
        export(other, formats="onnx", int8=True)
    export(other, formats="onnx", int8=True, input_fn=train_data(), eval_spec=mp.EvalSpec(eval_data()))
    matrices = [item for item in onnx.load(other / "model.onnx").graph.initializer if len(item.dims) == 2]
    assert [item.data_type for item in matrices] == [onnx.TensorProto.INT8] * 2
    x, y = points(37, 1).tensors
    loss = F.cross_entropy(torch.from_numpy(served(other, input=x.numpy())[0]), y).item()
    facts = metadata(other)
    assert facts["files"]["model.onnx"]["metrics"]["loss"] == pytest.approx(loss, abs=1e-5) != facts["metrics"]["loss"]
    assert [row["model"] for row in facts["table"]] == ["float", "int8"]


def test_an_unknown_format_is_refused_at_once():
    with pytest.raises(mp.ConfigError, match="formats must be 'onnx', 'pt2', 'hf' or 'peft'"):
        mp.BestExporter(formats=["tflite"])


def test_a_live_run_keeps_the_checkpoint_that_is_being_exported(run):
    models, stack = ModelExporter(Plain(), mp.RunConfig(run)), contextlib.ExitStack()
    hook = at_step(
        7, lambda ctx: stack.enter_context(models.holding(wait_until(lambda: models.run.checkpoints.get(5))))
    )
    with stack:
        train(run, steps=20, hooks=[hook], config={"keep_checkpoint_max": 1})
        assert on_disk(run) == [5, 20]
