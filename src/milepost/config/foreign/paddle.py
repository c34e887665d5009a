"""PaddleDetection's YAML."""

import os
import re
from typing import Any

from milepost.config.foreign import nearest, paddle_slim
from milepost.config.foreign.keys import Keys, given
from milepost.config.foreign.paddle_optimizers import optimizer_of

FAMILIES = {"YOLO|PicoDet": "yolo", "DETR": "rt_detr"}
_NORMS = {"bn": "bn", "sync_bn": "sync_bn", "gn": "group"}
_AUGMENTATIONS = {"RandomFlip": "flip", "Random.*Crop|CropWith": "crop", "Distort|HSV|ColorJitter": "color"}
_PLUMBING = re.compile(r"Decode.*|Permute|Normalize.*|Pad.*|Bbox.*|Gt2.*")
_OTHER_JOBS = re.compile(r"MOT|JDE|SORT|ByteTrack|HRNet|HrHRNet|SOLO|Pose|METRO|PETR")
_OWN_LAYERS = "the detector that stands in has its own layers, anchors and losses"


def convert(root: Keys, *, as_fcos: bool = False) -> dict[str, Any]:
    """`as_fcos` is for weights that were trained with FCOS standing in for one of `FAMILIES`."""
    if root["slim"]:
        return paddle_slim.convert(root)
    reader, eval_reader = root["SemiTrainReader"] or root["TrainReader"], root["EvalReader"]
    batch = reader["sup_batch_size"] or reader["batch_size"]
    if root["UnsupTrainDataset"]:
        root["UnsupTrainDataset"].substitute("training uses the labelled images alone")
    task = _detector(root, {} if as_fcos else FAMILIES)
    task |= _transforms(reader, eval_reader, task["model"]) | _metric(root)
    data = {"train": _data_set(root["TrainDataset"]), "eval": _data_set(root["EvalDataset"])}
    if not data["train"]:
        root["TrainDataset"].substitute("there is none, so this config can evaluate a run, and cannot train")
    train = {
        "max_epochs": root["epoch"].take(int),
        "batch_size": batch.take(int, 1),
        "shuffle": reader["shuffle"].take(bool),
        "drop_last": reader["drop_last"].take(bool, True),
        "workers": root["worker_num"].take(int),
        **optimizer_of(root["OptimizerBuilder"], root["LearningRate"]),
        "ema_decay": root["ema_decay"].take(float, 0.9998) if root["use_ema"].take(bool) else None,
        "precision": "fp16" if root["amp"].take(bool) else None,
    }
    batch.substitute("it counts the images of all devices together, and in Paddle those of each")
    nearest.starting_weights(root["pretrain_weights"], "Paddle", task, train)
    nearest.split_batch(batch, task, train)
    name = root.account.file.stem
    run = {
        "model_dir": os.path.join(root["save_dir"].located(root["save_dir"].take(str, "output"), search=False), name),
        "device": None if root["use_gpu"].take(bool, True) else "cpu",
        "save_checkpoints_epochs": root["snapshot_epoch"].take(int, 1),
        "keep_checkpoint_max": 0,
        "log_step_count_steps": root["log_iter"].take(int),
    }
    evaluation = {"batch_size": eval_reader["batch_size"].take(int)} if data["eval"] else None
    eval_reader.ignore("an evaluation scores each example once", "shuffle", "drop_last")
    root.ignore("`milepost predict` takes its images on the command line", "TestDataset", "TestReader")
    root.ignore("every checkpoint of the run is evaluated", "weights")
    return given({"task": task, "data": data, "train": train, "eval": evaluation, "run": run})


def _part(root: Keys, reference: Keys) -> tuple[str, Keys]:
    """A module is named and set up at the top level, or set up in place beside its `name`."""
    if isinstance(reference.raw, dict):
        return reference["name"].take(str, ""), reference
    if isinstance(reference.raw, list):  # Of a chain of necks, the last gives the head its features.
        return _part(root, reference.each()[-1]) if reference.raw else ("", root[""])
    name = reference.take(str, "")
    return name, root[name]


def _modules(root: Keys, start: Keys) -> list[Keys]:
    """The top-level groups that make up the network: `start`, and all that it names."""
    found, groups = [start], {key: item for key, item in root.children().items() if isinstance(item.raw, dict)}
    for module in found:
        names = [item.raw for item in module.children().values() if isinstance(item.raw, str)]
        found += [groups.pop(name) for name in names if name in groups]
    return found


def _first(modules: list[Keys], *names: str) -> Keys | None:
    found = (item for module in modules for name in names for item in module.find(name))
    return next((item for item in found if isinstance(item.raw, int | float)), None)


def _detector(root: Keys, families: dict[str, str]) -> dict[str, Any]:
    kind = root["architecture"].require(str)
    if _OTHER_JOBS.search(kind):
        raise root["architecture"].wrong(f"is {kind}, and Milepost only detects boxes")
    named, body = _part(root, root[kind]["backbone"])
    backbone = _backbone(named, body, root)
    if "RCNN" in kind:
        model = "faster_rcnn"
    elif kind == "SSD":
        model = "ssdlite" if "mobile" in backbone else "ssd"
    else:
        other = "retinanet" if kind == "RetinaNet" else "fcos"
        model = next((ours for pattern, ours in families.items() if re.search(pattern, kind)), other)
    maker = {"yolo": "Milepost's", "rt_detr": "transformers'"}.get(model, "torchvision's")
    root["architecture"].substitute(f"{maker} {model} on timm's {backbone} stands in for {kind} on {named}")
    norm = (root["norm_type"] or body["norm_type"]).take(str, "bn")
    if norm not in _NORMS:
        root["norm_type"].substitute(f"bn for {norm}")
    frozen = body["freeze_norm"].take(bool, named == "ResNet")
    task: dict[str, Any] = {
        "kind": "detection",
        "num_classes": root["num_classes"].take(int),
        "model": model,
        "backbone": backbone,
        "norm_type": "frozen" if frozen else _NORMS.get(norm, "bn"),
    }
    modules, (_, neck) = _modules(root, root[kind]), _part(root, root[kind]["neck"])
    whole = {"channels": _first([neck], "out_channel", "out_channels"), "max_detections": _first(modules, "keep_top_k")}
    whole["channels"] = _first([neck], "hidden_dim") if model == "rt_detr" else whole["channels"]
    whole["head_convs"] = _first(modules, "num_convs") if model in ("fcos", "retinanet") else None
    task |= {key: found.take(int) for key, found in whole.items() if found and found.raw > 0}
    shares = {key: _first(modules, key) for key in ("score_threshold", "nms_threshold")}
    task |= {key: found.take(float) for key, found in shares.items() if found and 0 <= found.raw <= 1}
    if not model.startswith("ssd"):
        task.setdefault("channels", 128)
    nearest.fit_head(root["architecture"], task)
    for module in modules:
        module.ignore(_OWN_LAYERS)
    return task


def _backbone(name: str, body: Keys, root: Keys) -> str:
    if name == "CSPResNet":
        width = root["width_mult"].take(float, 1.0)
        return "resnet18" if width <= 0.5 else "resnet34" if width < 1 else "resnet50"
    if name == "LCNet":
        scale = body["scale"].take(float, 1.0)
        return "lcnet_050" if scale <= 0.5 else "lcnet_075" if scale < 1 else "lcnet_100"
    detail = body["depth"].take(str, "50") if name == "ResNet" else body["model_name"].take(str, "")
    return nearest.backbone(name + detail)


def _steps(reader: Keys) -> list[tuple[str, Keys]]:
    lists = (reader["sample_transforms"], reader["batch_transforms"])
    named = (step for steps in lists for step in steps.each() if isinstance(step.raw, dict) and "name" not in step.raw)
    return [entry for step in named for entry in step.children().items()]


def _transforms(reader: Keys, eval_reader: Keys, model: str) -> dict[str, Any]:
    task: dict[str, Any] = {}
    augment, known = [], _AUGMENTATIONS | ({"Mosaic": "mosaic"} if model in FAMILIES.values() else {})
    for name, keys in [*_steps(eval_reader), *_steps(reader)]:
        if name in ("Resize", "RResize") and keys["target_size"]:
            sized = _resize(keys, model)
            if "size" in task and sized.items() - task.items():
                keys.substitute("the size that evaluation has")
            task = sized | task
        elif name.endswith("RandomResize") and not model.startswith("ssd"):
            sizes = [item.take_all(int) for item in keys["target_size"].each()]
            task["scales"] = sorted({min(pair) for pair in sizes if pair and min(pair) > 0})
        elif ours := next((ours for pattern, ours in known.items() if re.search(pattern, name)), None):
            augment.append(ours)
            if ours != "flip" or keys["prob"].take(float, 0.5) != 0.5:
                keys.substitute(f"Milepost's own `{ours}`")
        elif _PLUMBING.fullmatch(name):
            keys.ignore("the task decodes, normalises, pads and assigns targets by itself")
    return task | {"augment": list(dict.fromkeys(augment))}


def _resize(keys: Keys, model: str) -> dict[str, Any]:
    if len(sides := keys["target_size"].take_all(int)) not in (1, 2):
        raise keys["target_size"].wrong("must be one number or two")
    height, width, keeps = sides[0], sides[-1], keys["keep_ratio"].take(bool, True)
    if model.startswith("ssd"):
        if keeps or height != width:
            keys.substitute(f"a square of {height} pixels, which {model} needs")
        return {"size": height}
    size, longest = sorted((height, width)) if keeps else (height, width)
    return {"size": size, "max_size": longest, "stretch": not keeps}


def _metric(root: Keys) -> dict[str, Any]:
    metric, classwise = root["metric"].take(str, "COCO"), root["classwise"].take(bool)
    if metric.upper() == "VOC":
        map_type = root["map_type"].take(str, "11point").lower()
        overlap = root["overlap_thresh"].take(float)
        return {"metric": "voc", "map_type": map_type, "iou_threshold": overlap, "classwise": classwise}
    if metric.upper() != "COCO":
        root["metric"].substitute(f"COCO for {metric}")
    return {"metric": "coco", "classwise": classwise}


def _data_set(keys: Keys) -> dict[str, Any] | None:
    if not keys:
        return None
    kind = keys["name"].take(str, "COCODataSet")
    if kind not in ("COCODataSet", "VOCDataSet"):
        if not keys["anno_path"]:
            keys["name"].substitute(f"no set for {kind:.80}, which names no file of boxes")
            return None
        keys["name"].substitute(f"a plain set of whole images for {kind:.80}, in a format that `milepost data` reads")
    folder = keys.located(keys["dataset_dir"].take(str) or ".")

    def inside(path: str) -> str:
        return keys.located(os.path.join(folder, path))

    labels = keys["label_list"].take(str) if "VOC" in kind else None
    return {
        "path": inside(keys["anno_path"].require(str)),
        "images": inside(keys["image_dir"].take(str, "")),
        "label_map": inside(labels) if labels else None,
    }
