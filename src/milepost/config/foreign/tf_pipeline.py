"""TF Object Detection's `pipeline.config`."""

import os
import re
from pathlib import Path
from typing import Any

from milepost.config import yaml_files
from milepost.config.foreign import nearest, text_proto
from milepost.config.foreign.keys import Account, Keys, given
from milepost.config.foreign.tf_optimizers import optimizer_of

_AUGMENTATIONS = (
    ("horizontal_flip", "flip"),
    ("vertical_flip", "vflip"),
    ("crop", "crop"),
    ("adjust_|distort_color", "color"),
)
_TF_ONLY = (
    *("sync_replicas", "startup_delay_steps", "replicas_to_aggregate", "max_number_of_boxes"),
    *("unpad_groundtruth_tensors", "batch_queue_capacity", "num_batch_queue_threads", "prefetch_queue_capacity"),
    *("shuffle_buffer_size", "filenames_shuffle_buffer_size", "num_readers", "queue_capacity", "min_after_dequeue"),
)
_CHECKPOINT_DETAILS = (
    *("fine_tune_checkpoint_type", "fine_tune_checkpoint_version"),
    *("from_detection_checkpoint", "load_all_detection_checkpoint_vars"),
)
_RUNS_TF = "only TensorFlow's runtime has a use for it"


def convert(root: Keys) -> dict[str, Any]:
    kind, model = root["model"].only()
    if not kind:
        raise root["model"].wrong("is required, so this is no pipeline config")
    training, evaluating = root["train_config"], root["eval_config"]
    task = _detector(kind, model) | _metric(evaluating)
    train = _training(training, model, task)
    model.ignore("the detector that stands in has its own layers, anchors and losses")

    reader, readers = root["train_input_reader"], root["eval_input_reader"].each()
    sets = {item["name"].take(str) or f"set{index}": _data_set(item) for index, item in enumerate(readers)}
    if len(sets) < len(readers):
        raise root["eval_input_reader"].wrong("must have a different name each time")
    data: dict[str, Any] = {
        "train": _data_set(reader) if reader else None,
        "eval": sets if len(sets) != 1 else sets.popitem()[1],
    }
    if not reader:
        reader.substitute("there is none, so this config can evaluate a run, and cannot train")
    train |= {"shuffle": reader["shuffle"].take(bool), "max_epochs": reader["num_epochs"].take(int) or None}
    for item in readers:
        item.ignore("an evaluation scores each example once", "shuffle", "num_epochs")
    task["num_classes"] = _class_count(model["num_classes"].take(int), (data["train"] or {}).get("label_map"))

    run = {
        "save_checkpoints_steps": 1000,
        "keep_checkpoint_max": training["keep_checkpoint_max"].take(int, 7),
        "keep_checkpoint_every_n_hours": training["keep_checkpoint_every_n_hours"].take(float) or None,
    }
    evaluation = _evaluation(evaluating, bool(train.get("ema_decay"))) if readers else None
    return given({"task": task, "data": data, "train": train, "eval": evaluation, "run": run})


def _detector(kind: str, model: Keys) -> dict[str, Any]:
    extractor = model["feature_extractor"]
    named = extractor["type"].take(str, "")
    _, predictor = model["box_predictor"].only()
    task: dict[str, Any] = {"kind": "detection", "model": "fcos", "backbone": nearest.backbone(named)}
    if kind == "faster_rcnn":
        trains_norm = extractor["batch_norm_trainable"].take(bool, False)
        task |= {"model": "faster_rcnn", "channels": 256, "norm_type": None if trains_norm else "frozen"}
    elif kind == "ssd" and "fpn" in named:
        widths = (extractor["bifpn"]["num_filters"], extractor["fpn"]["additional_layer_depth"])
        task |= {
            "model": "retinanet",
            "channels": next((width.take(int) for width in widths if width), 256),
            "head_convs": predictor["num_layers_before_predictor"].take(int) or None,
        }
    elif kind == "ssd":
        task["model"] = "ssdlite" if predictor["use_depthwise"].take(bool) or "mobile" in named else "ssd"
    if model["freeze_batchnorm"].take(bool):
        task["norm_type"] = "frozen"
    model.substitute(
        f"torchvision's {task['model']} on timm's {task['backbone']} stands in for {kind} on {named or 'its backbone'}"
    )
    nearest.fit_head(model, task)
    nms = model["second_stage_post_processing" if kind == "faster_rcnn" else "post_processing"]
    nms = nms["batch_non_max_suppression"]
    most = nms["max_total_detections"] or model["object_center_params"]["max_box_predictions"]
    task |= _resizing(model["image_resizer"], task["model"])
    return task | {
        "score_threshold": nms["score_threshold"].take(float),
        "nms_threshold": nms["iou_threshold"].take(float),
        "max_detections": most.take(int),
    }


def _resizing(section: Keys, model: str) -> dict[str, Any]:
    name, keys = section.only()
    if name == "fixed_shape_resizer":
        size, longest = keys["height"].take(int, 300), keys["width"].take(int, 300)
    elif name == "keep_aspect_ratio_resizer":
        size, longest = keys["min_dimension"].take(int, 600), keys["max_dimension"].take(int, 1024)
    else:
        section.substitute("the task's own image size")
        return {}
    fixed = name == "fixed_shape_resizer"
    if not model.startswith("ssd"):
        return {"size": size, "max_size": longest, "stretch": fixed or None}
    if not fixed or size != longest:
        keys.substitute(f"a square of {size} pixels, which {model} needs")
    return {"size": size}


def _metric(evaluating: Keys) -> dict[str, Any]:
    names = evaluating["metrics_set"].take_all(str) or ["coco_detection_metrics"]
    voc = "coco_detection_metrics" not in names and any(re.search("pascal_voc|oid_", name) for name in names)
    if names != [used := "pascal_voc_detection_metrics" if voc else "coco_detection_metrics"]:
        evaluating["metrics_set"].substitute(f"{used} for {', '.join(names)}")
    if voc:
        return {"metric": "voc", "map_type": "integral", "classwise": True}
    return {"metric": "coco", "classwise": evaluating["include_metrics_per_category"].take(bool)}


def _training(section: Keys, model: Keys, task: dict[str, Any]) -> dict[str, Any]:
    if not section:
        return {}
    train: dict[str, Any] = {
        "max_steps": section["num_steps"].take(int) or None,
        "batch_size": section["batch_size"].take(int, 32),
        "clip_norm": section["gradient_clipping_by_norm"].take(float) or None,
    }
    train |= optimizer_of(section["optimizer"], _weight_decay(model))
    if not train["max_steps"]:
        schedule = train.get("schedule", {})
        train["max_steps"] = schedule["period"] if schedule.get("name") == "cosine" else None
        length = f"{train['max_steps']} steps, where the schedule ends" if train["max_steps"] else "the task's length"
        section["num_steps"].substitute(f"it is not set, so training has {length}")
    task["augment"] = _augmentations(section["data_augmentation_options"])
    nearest.starting_weights(section["fine_tune_checkpoint"], "TensorFlow", task, train)
    nearest.split_batch(section["batch_size"], task, train)
    section.ignore("no TensorFlow checkpoint is loaded", *_CHECKPOINT_DETAILS)
    section.ignore("TF applies it only on TPUs (see train.precision)", "use_bfloat16")
    section.ignore(_RUNS_TF, *_TF_ONLY)
    return train


def _weight_decay(model: Keys) -> float | None:
    weights = {found["weight"].take(float, 1.0) for found in model.find("l2_regularizer")}
    if most := max(weights, default=0):
        model.substitute(f"a weight decay of {most:g} on every parameter, for the l2_regularizer of each part")
    return most or None


def _augmentations(section: Keys) -> list[str]:
    chosen = []
    for name, keys in (entry for step in section.each() for entry in step.children().items()):
        if ours := next((ours for pattern, ours in _AUGMENTATIONS if re.search(pattern, name)), None):
            chosen.append(ours)
            if ours.endswith("flip"):
                keys.accept()
            else:
                keys.substitute(f"Milepost's own `{ours}`")
    return list(dict.fromkeys(chosen))


def _data_set(reader: Keys) -> dict[str, Any]:
    key, labels = reader["tf_record_input_reader"]["input_path"], reader["label_map_path"]
    if not (paths := [key.located(path) for path in key.take_all(str) if path]):
        raise key.wrong("is required")
    label_map, every = labels.take(str), reader["sample_1_of_n_examples"].take(int, 1)
    reader.ignore(_RUNS_TF, *_TF_ONLY)
    return {
        "path": paths[0] if len(paths) == 1 else paths,
        "label_map": labels.located(label_map) if label_map else None,
        "every": None if every == 1 else every,
    }


def _class_count(stated: int | None, label_map: str | None) -> int | None:
    """TF's count is the highest id, which for COCO's 80 classes is 90."""
    if not label_map or not label_map.endswith((".pbtxt", "label_map.txt")) or not os.path.isfile(label_map):
        return stated
    path = Path(label_map)
    if "{" not in (text := yaml_files.read_text(path)):
        return stated
    items = Keys(text_proto.parse(text, path.name), Account(path))["item"].each()
    ids = {item["id"].take(int, 0) for item in items} - {0}
    return len(ids) if stated == max(ids, default=None) else stated


def _evaluation(section: Keys, averaged: bool) -> dict[str, Any]:
    sizes = [section[key].take(int) for key in ("eval_batch_size", "batch_size")]
    section.ignore("every checkpoint is scored on the whole set", "num_examples", "max_evals")
    return {
        "batch_size": sizes[0] or sizes[1],
        "weights": None if section["use_moving_averages"].take(bool) or not averaged else "raw",
        "throttle_secs": section["eval_interval_secs"].take(int),
        "latest_only": not section["run_all_checkpoints"].take(bool, True) or None,
    }
