"""Small detectors of every family, and a set of rectangles for them to learn."""

import json
import random

import torch
from PIL import Image, ImageDraw

import milepost as mp
from milepost.tasks.detection.task import Detection

COLOURS = {7: "red", 0: "blue", 90: "green"}
SMALL = {"classes": ["blue", "red", "green"], "category_ids": [0, 7, 90], "size": 64, "channels": 32, "head_convs": 1}
SMALL |= {"backbone": "test_resnet", "pretrained": False}
TRANSFORMERS = ["detr", "d_fine", "rt_detr_v2"]


def saved_transformer(folder, kind, **changes):
    """A small random one, as `save_pretrained` leaves it."""
    import transformers

    widths = [16, 32, 48, 64]
    backbone = {"model_type": "resnet", "layer_type": "basic", "embedding_size": 16, "hidden_sizes": widths}
    backbone |= {"depths": [1] * 4, "out_indices": [3] if kind == "detr" else [2, 3, 4]}
    own = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1, "decoder_layers": 2}
    own |= {"num_queries": 12, "dropout": 0.0, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    if kind != "detr":
        own |= {"encoder_hidden_dim": 32, "encoder_in_channels": widths[1:], "decoder_in_channels": [32] * 3}
        own |= {"num_denoising": 8, "freeze_backbone_batch_norms": False}
    own |= {"id2label": dict(enumerate(["cat", "Red", "dog", "cow"]))}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, backbone_config=backbone, **own | changes)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(folder)
    return str(folder)


def small(model, folder, **settings):
    if model not in TRANSFORMERS:
        return Detection(**SMALL | {"model": model} | settings)
    given = {key: SMALL[key] for key in ("classes", "category_ids", "size")}
    return Detection(**Detection.infer(given | {"model": saved_transformer(folder / model, model)} | settings, None))


def squares(folder, count=4, order=(0, 7, 90), sizes=((128, 128),), empty=()):
    """A COCO set in which each image has a red and a blue rectangle. No image has the class green."""
    folder.mkdir(exist_ok=True)
    generator, images, boxes = random.Random(0), [], []
    for index in range(count):
        image = Image.new("RGB", size := sizes[index % len(sizes)], "white")
        for half, category in enumerate(generator.sample([0, 7], 2) * (index not in empty)):
            x, y, w, h = 64 * half + generator.randrange(12), generator.randrange(50), 48, generator.randrange(44, 70)
            ImageDraw.Draw(image).rectangle([x, y, x + w - 1, y + h - 1], COLOURS[category])
            boxes.append({"id": len(boxes), "image_id": index, "category_id": category, "bbox": [x, y, w, h]})
        image.save(folder / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": size[0], "height": size[1]})
    categories = [{"id": category, "name": COLOURS[category]} for category in order]
    (folder / "boxes.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return str(folder / "boxes.json")


def batches(task, path, role, size=4, **settings):
    def read():
        dataset = task.read_data(path, role)
        return mp.Batches(dataset, size, collate_fn=dataset.collate_fn, shuffle=role == "train", **settings)

    return read


def recipe(task):
    """Training settings under which it learns the squares. Plain Adam often leaves a transformer finding nothing."""
    name, clip = ("muon_adamw", 0.1) if task.is_transformer else ("adam", None)
    return {
        "optimizer": {"name": name, "lr": 3e-3},
        "schedule": {"name": "cosine", "warmup_steps": 5},
        "clip_norm": clip,
    }


def train(run, task, path, steps, evaluate=True, config=None, **settings):
    own = mp.Estimator(task, mp.RunConfig(run, device="cpu", **(config or {})))
    spec = mp.TrainSpec(batches(task, path, "train", workers=settings.pop("workers", 0)), steps, **settings)
    return own, mp.train_and_evaluate(own, spec, mp.EvalSpec(batches(task, path, "eval", 3)) if evaluate else None)[0]
