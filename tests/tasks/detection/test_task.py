import copy
import json

import pytest
import timm
import torch
from PIL import Image
from torch import nn

import milepost as mp
from milepost.state.pretrained import read_weights
from milepost.tasks.detection.task import Detection

from detectors import COLOURS, SMALL, TRANSFORMERS, batches, recipe, small, squares, train
from support import Call, final, results


@pytest.mark.parametrize("model", ["yolo", "fcos", "retinanet", "ssd", "ssdlite", "faster_rcnn", "rt_detr", "d_fine"])
@pytest.mark.slow
def test_each_detector_overfits_a_few_images_and_is_proved_on_other_threads(run, tmp_path, model):
    task, path = small(model, tmp_path, augment=()), squares(tmp_path / "set")
    own, metrics = train(run, task, path, 200 if task.is_transformer else 80, **recipe(task))
    assert metrics["AP50"] > 0.99 and metrics["AP"] > 0.5 and metrics["loss"] > 0
    assert "probe" in own.evaluate(batches(task, path, "eval"), threads=2).result.checks
    first = next(own.predict(batches(task, path, "predict")))
    assert first["image_id"] == 0 and set(zip(first["classes"], first["category_ids"], strict=True)) >= {
        ("red", 7),
        ("blue", 0),
    }


@pytest.mark.parametrize(
    ("model", "norm_type"),
    [
        ("fcos", "bn"),
        pytest.param("faster_rcnn", "group", marks=pytest.mark.slow),
        pytest.param("retinanet", "frozen", marks=pytest.mark.slow),
    ],
)
def test_evaluating_changes_nothing_and_resuming_is_exact(run, other, tmp_path, model, norm_type):
    task = Detection(
        **SMALL, model=model, norm_type=norm_type, augment=["flip", "vflip", "crop", "color"], scales=[64, 96]
    )
    path = squares(tmp_path / "set", 6, sizes=[(128, 128), (200, 128)], empty=[2])
    train(other, task, path, 5, evaluate=False, ema_decay=0.9)
    for steps in (3, 5):
        train(run, task, path, steps, config={"save_checkpoints_steps": 2}, ema_decay=0.9, workers=2 * (steps == 3))
    last, compared = results(run)[-1], mp.compare(run, 2, 5)
    assert list(last["intervals"]) == ["loss", "AP", "AP50", "AP75"] and last["details"]["classes"]["green"] is None
    assert compared["metrics"]["loss"]["verdict"] and compared["metrics"]["AP"]["verdict"]
    norms = {
        type(module).__name__ for module in mp.load(run).net.backbone.body.modules() if "Norm" in type(module).__name__
    }
    assert final(run) == final(other) and [result["step"] for result in results(run)] == [2, 3, 4, 5]
    assert norms == {{"bn": "BatchNorm2d", "group": "GroupNorm", "frozen": "FrozenBatchNorm2d"}[norm_type]}


@pytest.mark.parametrize("model", ["fcos", "ssd", "faster_rcnn"])
def test_anchors_and_boxes_stay_in_single_precision_under_autocast(model):
    detector, anchors = Detection(**SMALL, model=model, score_threshold=0.0).build_model().eval(), []
    getattr(detector.net, "rpn", detector.net).anchor_generator.register_forward_hook(
        lambda *call: anchors.extend(call[2])
    )
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        (found,) = detector([torch.zeros(3, 64, 64, dtype=torch.uint8)])
    assert anchors[0].dtype == found["boxes"].dtype == found["scores"].dtype == torch.float32


@torch.no_grad()
def test_a_thin_first_image_does_not_change_what_faster_rcnn_finds_later():
    used = Detection(**SMALL, model="faster_rcnn", score_threshold=0.0).build_model().eval()
    fresh, image = copy.deepcopy(used), torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    used([image[:, :8]])
    torch.testing.assert_close(used([image]), fresh([image]), rtol=0, atol=0)
    pool = used.net.roi_heads.box_roi_pool
    assert (pool.scales, pool.map_levels.k_min, pool.map_levels.k_max) == ([1 / 4, 1 / 8, 1 / 16, 1 / 32], 2, 5)


def test_predictions_take_the_datas_own_ids_and_else_the_models(tmp_path):
    task = Detection(**SMALL | {"category_ids": [1, 2, 3]})
    coco, voc = squares(tmp_path / "set", 1), tmp_path / "voc"
    voc.mkdir()
    Image.new("RGB", (64, 64)).save(voc / "a.png")
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    (voc / "a.xml").write_text(
        f"<annotation><filename>a.png</filename><object><name>green</name>{box}</object></annotation>"
    )
    for role in ("eval", "predict"):
        assert [task.read_data(str(path), role)[0][1]["category_ids"] for path in (coco, voc)] == [
            [0, 7, 90],
            [1, 2, 3],
        ]


@pytest.mark.parametrize("more", [[], ["mosaic"]])
def test_boxes_follow_the_pixels_through_every_augmentation(tmp_path, more):
    task, most = Detection(**SMALL, augment=["flip", "vflip", "crop", *more], scales=[64, 128]), 0
    dataset, shapes = task.read_data(squares(tmp_path / "set", 1, sizes=[(160, 128)]), "train"), set()
    for seed in range(30):
        torch.manual_seed(seed)
        pixels, target = dataset[0]
        shapes.add(pixels.shape)
        most = max(most, len(target["boxes"]))
        for (x1, y1, x2, y2), label in zip(target["boxes"].round().int().tolist(), target["labels"], strict=True):
            inside = pixels[:, y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].flatten(1).T if x2 > 4 else torch.zeros(0, 3)
            assert (inside - torch.tensor([[0.0, 0, 255], [255, 0, 0]])[label]).abs().lt(16).all()
    assert len(shapes) > 4 and (most > 2) == bool(more)


@pytest.mark.parametrize("model", ["fcos", "yolo"])
def test_scores_and_the_loss_depend_on_neither_the_batch_nor_the_order_of_the_classes(run, tmp_path, model):
    sizes = [(128, 128), (200, 128)]
    task, path = Detection(**SMALL, model=model), squares(tmp_path / "set", 5, sizes=sizes, empty=[4])
    own, metrics = train(run, task, path, 30)
    shuffled = squares(tmp_path / "other", 5, order=(7, 0), sizes=sizes, empty=[4])
    assert own.evaluate(batches(task, shuffled, "eval", 1)) == pytest.approx(metrics, nan_ok=True) and metrics["AP"] > 0


@pytest.mark.parametrize("distribute", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "model", ["fcos", *(pytest.param(name, marks=pytest.mark.slow) for name in ("yolo", "rt_detr", "detr", "d_fine"))]
)
def test_two_ranks_train_and_score_as_one_process_does(run, tmp_path, jobs, model, distribute):
    path = squares(tmp_path / "set", 5)
    task = small(model, tmp_path, score_threshold=0.0, **{} if model in TRANSFORMERS else {"norm_type": "sync_bn"})

    def program():
        muon = {"optimizer": {"name": "muon_adamw", "lr": 3e-3}}
        steps, optimizer = (30, muon) if model in ("yolo", "rt_detr") else (12, {})
        own, metrics = train(run, task, path, steps, config={"train_distribute": distribute}, **optimizer)
        return metrics and (metrics, own.evaluate(batches(task, path, "eval")))

    together, alone = jobs.run(2, program)[0]
    assert together == pytest.approx(alone, abs=1e-4, nan_ok=True) and together.result.examples == 5
    # A random one finds nothing so soon, and is compared by its loss.
    assert together["loss" if model in TRANSFORMERS else "AR100"] > 0 and "probe" in alone.result.checks


def test_a_detector_of_the_users_own_gives_losses_without_its_batch_norm_seeing_the_set(run, tmp_path):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.box = nn.BatchNorm2d(3), nn.Parameter(torch.tensor([0.0, 0, 24, 30]))

        def forward(self, images, targets=None):
            level = self.norm(torch.stack(images)).mean()
            if self.training:
                return {"box": (targets[0]["boxes"][0] - self.box).abs().mean(), "level": level.square()}
            return [{"boxes": self.box[None], "scores": level.sigmoid()[None], "labels": torch.tensor([2])}]

    task, path, seen = (
        type("Mine", (Detection,), {"build_detector": lambda _: Own()})(**SMALL),
        squares(tmp_path / "set"),
        [],
    )
    own, _ = train(run, task, path, 3)
    hook = Call(
        after_step=lambda ctx: seen.append((int(ctx.model.net.norm.num_batches_tracked), ctx.outputs["predictions"]))
    )
    assert own.evaluate(batches(task, path, "eval"), hooks=[hook])["loss/box"] > 0
    assert seen[0][0] == 3 and seen[0][1][0]["classes"] == ["red"]


def test_a_backbone_starts_from_its_published_weights_and_a_new_head_is_explicit(
    run, other, tmp_path, monkeypatch, caplog
):
    create, path = timm.create_model, squares(tmp_path / "set")

    def published(name, pretrained=False, **settings):
        model = create(name, **settings)
        for parameter in model.parameters() if pretrained else ():
            nn.init.constant_(parameter, 0.01)
        return model

    monkeypatch.setattr(timm, "create_model", published)
    still = {"evaluate": False, "optimizer": {"name": "sgd", "lr": 0}}
    train(run, Detection(**SMALL | {"pretrained": True}, norm_type="frozen"), path, 1, **still)
    assert read_weights(run)["net.backbone.body.bn1.weight"].eq(0.01).all()
    wider = Detection(**SMALL | {"classes": [*SMALL["classes"], "pink"], "category_ids": ()}, norm_type="frozen")
    with pytest.raises(mp.ConfigError, match=r"cls_logits\.\*"):
        train(other, wider, path, 1, pretrain_weights=run, **still)
    train(other, wider, path, 1, pretrain_weights=run, pretrain_ignore=["*.cls_logits.*"], **still)
    assert read_weights(other)["net.backbone.body.bn1.weight"].eq(0.01).all()
    renamed = Detection(**SMALL | {"classes": ["red", "blue", "pink"]}, norm_type="frozen")
    train(tmp_path / "renamed", renamed, path, 1, pretrain_weights=run, **still)
    assert "was trained for the classes blue, red, green" in caplog.text
    with pytest.raises(mp.MismatchError, match="has 3 labels"):
        mp.load(run, wider)


def test_a_config_needs_only_the_paths_and_a_wrong_class_count_stops_it_first(cli, run, tmp_path):
    squares(tmp_path / "set")
    task = "{kind: detection, backbone: test_resnet, pretrained: false, size: 64}"
    (tmp_path / "c.yaml").write_text(f"task: {task}\ndata: {{train: set/boxes.json, eval: set/boxes.json}}\n")
    code, _, said = cli("train", "c.yaml", "--model-dir", run, "-o", "task.num_classes=80")
    assert code == 2 and "task.num_classes is 80, and there are 3" in said and not run.exists()
    assert cli("train", "c.yaml", "--model-dir", run, "-o", "train.max_epochs=2")[0] == cli("verify", run)[0] == 0
    metadata = json.loads(next(run.glob("export/best/*/metadata.json")).read_text())
    assert dict(zip(metadata["category_ids"], metadata["labels"], strict=True)) == COLOURS
