"""The built-in tasks' exports, served by the example that needs no Milepost."""

import csv
import json
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.models.detection.image_list import ImageList

import milepost as mp
from milepost.export import onnx_files
from milepost.tasks.detection.task import Detection

import detectors

EXAMPLES = Path(__file__).parents[2] / "examples"
Export = runpy.run_path(str(EXAMPLES / "serve.py"))["Export"]
language = runpy.run_path(str(Path(__file__).parent / "test_language.py"))
published = language["published"]


def test_images_are_served_scored_and_averaged_from_the_command_line(cli, tmp_path):
    from sklearn.datasets import load_digits

    settings = ["-o", "train.max_steps=30", "-o", "run.save_checkpoints_steps=10"]
    assert cli("train", EXAMPLES / "digits.yaml", "--model-dir", "run", *settings)[0] == 0
    code, out, _ = cli("export", "run", "--average", "last:2", "--output", "out", "--json")
    made = json.loads(out)
    assert (code, made["average_of"], made["inputs"][0]["shape"]) == (0, [20, 30], ["batch", 1, 8, 8])
    digits = load_digits()
    found = Export("out").classify(np.rint(digits.images[::5] * 255 / 16).astype(np.uint8))
    assert np.mean(np.array(found, int) == digits.target[::5]) == pytest.approx(made["metrics"]["accuracy"])
    (scored,) = json.loads(cli("evaluate", "out", "--json")[1])["evaluations"]
    assert scored["file"] == "model.onnx" and scored["metrics"] == pytest.approx(made["metrics"], abs=1e-5)
    (tmp_path / "run").rename(tmp_path / "gone")
    assert "no data to score" in cli("evaluate", "out")[2]
    assert cli("evaluate", "out/model.safetensors", "--data", "sklearn:digits/test")[1].startswith("eval of model.saf")
    assert cli("export", "gone", "--format", "onxx")[::2] == (
        2,
        "error: --format cannot be 'onxx'. Did you mean onnx?\n",
    )


def test_every_kind_of_column_is_encoded_from_the_metadata_alone(run, tmp_path):
    fc, generator = mp.feature_column, np.random.default_rng(0)
    choices = {"size": ["1.5", "?", "30", "7"], "town": ["Ely", "Rye", "Ayr", ""], "floor": "0129", "sold": "ny"}
    rows = [{key: str(generator.choice(list(values))) for key, values in choices.items()} for _ in range(40)]
    with (file := tmp_path / "rows.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([choices, *(row.values() for row in rows)])
    size = fc.numeric_column("size")
    buckets = fc.bucketized_column(size, [2, 7])
    town = fc.categorical_column_with_vocabulary_list("town", ["Ely", "Rye"], num_oov_buckets=3)
    hashed, floor = (
        fc.categorical_column_with_hash_bucket("town", 11),
        fc.categorical_column_with_identity("floor", 3, 1),
    )
    from milepost.tasks.tabular.task import Tabular

    deep = [size, fc.embedding_column(town, 2), fc.indicator_column(hashed)]
    task = Tabular(label="sold", classes=["n", "y"], deep=deep, wide=[floor, fc.crossed_column([buckets, "town"], 17)])
    own, data = mp.Estimator(task, model_dir=run), lambda: mp.Batches(task.read_data(file, "train"), 8)
    own.train(data, 20, optimizer={"lr": 0.1})
    expected = torch.stack([row["probabilities"] for row in own.predict(data)])
    np.testing.assert_allclose(Export(own.export(formats="onnx")).predict_rows(rows), expected, atol=1e-5)


def test_the_default_table_model_is_served_with_its_text_dates_and_amounts(cli, tmp_path):
    generator, words = (
        np.random.default_rng(0),
        ["good", "bad", "late", "early", "box", "猫", "Straße", "cheap", "dear", "very", "not", "so"],
    )
    rows = [
        {
            "note": " ".join(generator.choice(words, generator.integers(9))),
            "day": f"2024-{generator.integers(1, 13):02}-{generator.integers(1, 29):02} {generator.integers(24):02}:30",
            "fee": str(generator.integers(20) * 7 * (index % 3 == 0)),
            "size": "" if index % 9 == 0 else f"{generator.normal():.3f}",
            "sold": "ny"[index % 2],
        }
        for index in range(900)
    ]
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([rows[0], *(row.values() for row in rows)])
    (tmp_path / "c.yaml").write_text("task: {kind: tabular, label: sold}\ndata: rows.csv\ntrain: {max_steps: 40}")
    assert cli("train", "c.yaml", "--model-dir", "run")[0] == cli("export", "run", "--output", "out")[0] == 0
    export, found = Export("out"), json.loads(cli("predict", "run", "rows.csv", "--json")[1])["predictions"]
    kinds = {column["kind"] for own in export.facts["preprocessing"]["columns"].values() for column in own}
    assert kinds == {"numeric", "words", "time", "date_part", "bucketized"}
    for part in (slice(1), slice(None)):
        np.testing.assert_allclose(
            export.predict_rows(rows[part]), [row["probabilities"] for row in found[part]], 0, 1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("hub", [False, True])
def test_a_language_model_takes_any_batch_and_length(cli, tmp_path, published, hub):
    task = f"model: {published}" if hub else language["SMALL"]
    trained = json.loads(cli("train", language["job"](tmp_path, task), "--json")[1])["metrics"]["eval"]
    assert cli("export", "run", "--format", "onnx,pt2", "--output", "out")[0] == 0
    for scored in json.loads(cli("evaluate", "out", "--json")[1])["evaluations"]:
        assert scored["metrics"] == pytest.approx(trained, rel=1e-4)
    tokens, model = torch.randint(1, 9, (3, 5)), mp.load("run")
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(None, {"tokens": tokens.numpy()})
    np.testing.assert_allclose(logits, (model(tokens).logits if hub else model(tokens)).detach(), atol=1e-4)


def trained_detector(run, tmp_path, task, steps, widths=(128, 200), **recipe):
    path = detectors.squares(tmp_path / "set", sizes=[(width, 128) for width in widths])
    own, metrics = detectors.train(run, task, path, steps, **recipe or {"optimizer": {"name": "adam", "lr": 3e-3}})
    return own, metrics, detectors.batches(task, path, "eval")


DETECTORS = ["fcos", "retinanet", "ssd", "ssdlite", "faster_rcnn"]


@pytest.mark.parametrize("model", DETECTORS)
def test_the_one_graph_finds_what_torchvision_finds_and_the_check_sees_a_fault(model):
    torch.manual_seed(0)
    task = Detection(**detectors.SMALL, model=model, score_threshold=0.0, max_detections=30)
    detector, width = task.build_model().eval(), 64 if model.startswith("ssd") else 90
    for parameter in detector.parameters():  # Untrained heads give one score everywhere.
        parameter.data += 0.1 * torch.randn_like(parameter)
    images = torch.randint(256, (3, 3, 64, width), dtype=torch.uint8)
    with torch.no_grad():
        serving = task.serving(detector, [list(images)])
        boxes, scores, labels, counts = serving.graph()(images)
        for index, expected in enumerate(detector(list(images))):
            assert counts[index] == len(expected["scores"]) > 0
            torch.testing.assert_close(scores[index, : counts[index]], expected["scores"])
        assert serving.gap({"images": images}, [boxes, scores, labels, counts], True) == 0
        assert serving.gap({"images": images}, [boxes + 1, scores, labels, counts], True) == 1
        assert serving.gap({"images": images}, [boxes, scores, labels + 3, counts], True) == 1
        scores[:, 0] += 0.5
        assert serving.gap({"images": images}, [boxes, scores, labels, counts], False) > 0


def test_onnxruntime_ranks_unlikely_proposals_as_torchvision_does(tmp_path):
    torch.manual_seed(0)
    task, images = Detection(**detectors.SMALL, model="faster_rcnn"), torch.zeros(1, 3, 32, 32)
    detector = task.build_model().eval().requires_grad_(False)
    whole, rpn, level = (
        task.serving(detector, [list(images.byte())]).graph(),
        detector.net.rpn,
        torch.randn(1, 32, 4, 4),
    )
    rpn.anchor_generator.cell_anchors = rpn.anchor_generator.cell_anchors[:1]  # One level is quicker to export.
    rpn.anchor_generator.sizes = rpn.anchor_generator.sizes[:1]
    rpn.head.cls_logits.weight *= 1000
    rpn.head.cls_logits.bias -= 20
    (expected,), _ = rpn(ImageList(images, [(32, 32)]), {"0": level})
    whole.forward = lambda level: whole._proposals([level], images, (32, 32))[:2]
    onnx_files.write(torch.export.export(whole, (level,)), tmp_path / "rpn.onnx", {"level": {}}, ["boxes", "scores"])
    boxes, scores = onnx_files.runtime(tmp_path / "rpn.onnx")({"level": level})
    torch.testing.assert_close(boxes[scores > 0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("model", [*DETECTORS, "yolo", "rt_detr", "detr", "d_fine"])
def test_each_detector_exports_with_its_post_processing(run, tmp_path, model):
    task = detectors.small(model, tmp_path, augment=())
    steps = {"detr": 300, "rt_detr": 100, "d_fine": 100}.get(model, 50)
    own, metrics, data = trained_detector(run, tmp_path, task, steps, **detectors.recipe(task))
    assert metrics["AP"] > 0.05
    folder = own.export(formats=["onnx", "pt2"])
    for name in ("model.onnx", "model.pt2"):
        assert own.evaluate(data, checkpoint=f"{folder}/{name}")["AP"] == pytest.approx(metrics["AP"], abs=0.002)
    boxes, scores, classes = Export(folder).detect(np.asarray(Image.open(tmp_path / "set/1.png")))
    expected = list(own.predict(data))[1]
    assert classes[0] == expected["classes"][0] and scores[0] == pytest.approx(expected["scores"][0].item(), abs=0.01)
    np.testing.assert_allclose(boxes[0], expected["boxes"][0], atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["yolo", "fcos", "faster_rcnn"])
def test_a_detector_is_pruned_rounded_and_taught_at_once(run, other, tmp_path, model):
    task = Detection(**detectors.SMALL, model=model, augment=())
    # Both are padded to one width, alone as in a batch. FCOS's GroupNorm would see other statistics in evaluation if
    # an image were padded further in every training step.
    widths = (200, 256)
    trained_detector(other, tmp_path, task, 60, widths)
    slim = mp.slimmed(task, original=other, prune={"ratio": 0.25}, quantize="qat", distill={"teacher": other})
    _, metrics, _ = trained_detector(run, tmp_path, slim, 60, widths)
    before, after = json.loads((run / "export/slim/60/metadata.json").read_text())["table"]
    assert after["parameters"] < 0.8 * before["parameters"] and after["bytes"] < before["bytes"]
    assert after["metrics"]["AP50"] == pytest.approx(metrics["AP50"], abs=0.1) and metrics["AP50"] > 0.5
