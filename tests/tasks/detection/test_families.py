"""`yolo`, and the detectors of transformers."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

import milepost as mp
from milepost.state.pretrained import read_weights
from milepost.tasks.detection.task import Detection
from milepost.tasks.detection.yolo_loss import BINS, Dense, assigned, losses_of

from detectors import SMALL, batches, saved_transformer, small, squares, train
from support import final, results

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "model", ["yolo", *(pytest.param(name, marks=SLOW) for name in ("d_fine", "rt_detr", "rt_detr_v2", "detr"))]
)
def test_each_resumes_exactly_and_is_proved(run, other, tmp_path, model):
    task = small(model, tmp_path, augment=["flip", "crop", "mosaic"], scales=[64, 96])
    path = squares(tmp_path / "set", 6, sizes=[(128, 128), (200, 128)], empty=[2])
    settings = {"ema_decay": 0.9, "optimizer": "muon_adamw"}
    train(other, task, path, 4, evaluate=False, **settings)
    for steps in (3, 4):
        train(run, task, path, steps, **settings)
    assert final(run) == final(other) and "probe" in results(run)[-1]["checks"]


@pytest.mark.parametrize("model", ["yolo", "d_fine", "detr"])
def test_half_precision_and_images_without_boxes_give_finite_losses(tmp_path, model):
    task = small(model, tmp_path)
    dataset, detector = task.read_data(squares(tmp_path / "set", 2, empty=[0]), "train"), task.build_model()
    for chosen in ([0, 0], [0, 1]):
        with torch.autocast("cpu", torch.bfloat16):
            loss = task.loss(detector, dataset.collate_fn([dataset[at] for at in chosen])).total
        loss.backward()
        assert loss > 0 and all(item.grad.isfinite().all() for item in detector.parameters() if item.grad is not None)


def grid(distance):
    """Points 8 pixels apart, each sure of a square with its sides that many strides away."""
    points = torch.cartesian_prod(*[torch.arange(4.0, 64, 8)] * 2)
    bins = torch.zeros(1, 64, 4, BINS).index_fill(3, torch.tensor(distance), 50)
    return Dense(torch.zeros(1, 64, 2), bins, points, torch.full((64, 1), 8.0))


def target(*boxes, crowd=False):
    return {
        "boxes": torch.tensor(boxes),
        "labels": torch.arange(len(boxes)),
        "crowd": torch.tensor([crowd] * len(boxes)),
    }


def test_a_box_goes_to_the_points_inside_it_that_give_it_best():
    dense = grid(2)
    own = target([12.0, 12, 44, 44], [57.0, 57, 58, 58])
    boxes, scores = assigned(dense, dense.logits[0], dense.boxes()[0], own)
    assert dense.points[scores[:, 0].argmax()].tolist() == [28, 28] and scores[:, 0].max() == pytest.approx(1)
    chosen = scores[:, 0] > 0
    assert 10 <= chosen.sum() < 25 and (dense.points[chosen] - 28).abs().max() <= 16
    assert boxes[chosen].eq(own["boxes"][0]).all()
    assert dense.points[scores[:, 1] > 0].tolist() == [[60, 60]]  # It has no point inside.
    assert not assigned(dense, dense.logits[0], dense.boxes()[0], target([12.0, 12, 44, 44], crowd=True))[1].any()
    fitting, loose = (losses_of(grid(distance), [target([12.0, 12, 44, 44])]) for distance in (2, 3))
    assert fitting["overlap"] < loose["overlap"] and fitting["sides"] < loose["sides"]


def test_a_new_config_gets_yolo_with_early_stages_frozen_and_python_keeps_fcos(cli, run, tmp_path):
    squares(tmp_path / "set", 5)
    task = "{kind: detection, backbone: test_resnet, pretrained: false, size: 64, frozen_stages: 2}"
    (tmp_path / "c.yaml").write_text(f"task: {task}\ndata: {{train: set/boxes.json, eval: set/boxes.json}}\n")
    code, _, said = cli("train", "c.yaml", "--model-dir", run, "-o", "train.max_epochs=2")
    assert code == 0 and "BatchNorm" not in said and type(mp.load(run)).__name__ == "Yolo"
    first, last = (read_weights(checkpoint.path) for checkpoint in mp.checkpoints(run))
    still = {key.split(".")[3] for key in first if first[key].ndim == 4 and first[key].equal(last[key])}
    assert still == {"conv1", "layer1"} and Detection(**SMALL).model == "fcos"


def test_published_weights_are_kept_with_the_classes_that_they_know(cli, run, tmp_path):
    source, path = saved_transformer(tmp_path / "mine", "detr"), squares(tmp_path / "set")
    config = {"task": {"kind": "detection", "model": "mine", "size": 64}, "data": {"train": path, "eval": path}}
    config["train"] = {"max_steps": 1, "optimizer": {"lr": 0}}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    code, _, said = cli("train", "c.yaml", "--model-dir", run)
    assert code == 0 and "a new head for 3 classes, which knows red" in said
    theirs = transformers.AutoModelForObjectDetection.from_pretrained(source).state_dict()
    shutil.rmtree(source)
    ours, head = mp.load(run).net.state_dict(), "class_labels_classifier"
    torch.testing.assert_close(*({key: own[key] for key in theirs if head not in key} for own in (ours, theirs)))
    torch.testing.assert_close(ours[f"{head}.weight"][[1, 3]], theirs[f"{head}.weight"][[1, 4]])
    assert cli("predict", run, "set/0.png")[0] == cli("verify", run)[0] == 0


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"model": "yolov"}, "Did you mean yolo?"),
        ({"model": "yolo", "strides": [8, 32]}, "must follow one another"),
        ({"model": "yolo", "strides": []}, "must follow one another"),
        ({"strides": [8, 16]}, "is only for yolo"),
        ({"model": "a/b", "architecture": "{"}, "is damaged"),
        ({"model": "a/b", "architecture": '{"config": {"model_type": "gpt2"}, "mean": [], "std": []}'}, "'gpt2'"),
    ],
)
def test_a_wrong_model_is_refused_in_words(settings, problem):
    with pytest.raises(mp.ConfigError, match=problem):
        Detection(classes=["a"], **settings).build_model()


@SLOW
@torch.no_grad()
def test_published_detr_gives_the_boxes_of_its_own_post_processing(tmp_path):
    from sklearn.datasets import load_sample_image

    name, image = "facebook/detr-resnet-50", Image.fromarray(load_sample_image("china.jpg"))
    try:
        theirs = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()
    except OSError:
        pytest.skip(f"{name} cannot be fetched")
    names = [f"{label} {at}" if label == "N/A" else label for at, label in sorted(theirs.config.id2label.items())]
    given = {"model": name, "classes": names, "category_ids": list(range(len(names))), "score_threshold": 0.01}
    task = Detection(**Detection.infer(given, None))
    task.initialize(ours := task.build_model().eval())
    image.save(tmp_path / "a.png")
    (found,) = task.predict(ours, next(iter(batches(task, str(tmp_path / "a.png"), "predict")())))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    outputs = theirs(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.01, [image.size[::-1]])
    order = expected["scores"].argsort(descending=True)
    assert len(order) > 5 and found["class_ids"].equal(expected["labels"][order])
    torch.testing.assert_close(found["scores"], expected["scores"][order], atol=1e-3, rtol=0)
    torch.testing.assert_close(found["boxes"], expected["boxes"][order], atol=0.1, rtol=0)
