"""What both importers decide alike: the nearest backbone, the starting weights, and the size of a batch's pieces."""

import math
import os
import re
from typing import Any

from milepost.config.foreign.keys import Keys

_BACKBONES = (
    (r"efficientnet-?_?b([0-7])", r"tf_efficientnet_b\1"),
    (r"mobilenet_?v3.*small", "mobilenetv3_small_100"),
    (r"mobilenet_?v3|mobiledet|edgetpu|ghostnet", "mobilenetv3_large_100"),
    (r"mobilenet_?v2|shufflenet|mnasfpn", "mobilenetv2_100"),
    (r"mobilenet", "mobilenetv1_100"),
    (r"lcnet|^esnet", "lcnet_100"),
    (r"darknet", "cspdarknet53"),
    (r"resnet_?(?:v\d_)?(18|34|50|101|152)", r"resnet\1"),
)
_PIXELS_AT_ONCE = 8 * 640 * 640


def backbone(name: str) -> str:
    """The timm model of the same family, or else ResNet-50."""
    for pattern, nearest in _BACKBONES:
        if match := re.search(pattern, name.lower()):
            return match.expand(nearest)
    return "resnet50"


def starting_weights(key: Keys, tool: str, task: dict[str, Any], train: dict[str, Any]) -> None:
    text = key.take(str, "")
    if not text:
        task["pretrained"] = False
        key.substitute("none is named, so the weights start at random. `-o task.pretrained=true` learns much faster")
        return
    path = key.located(text)
    is_ours = any(os.path.isfile(os.path.join(path, name)) for name in ("run.json", "model.safetensors"))
    if is_ours or path.endswith((".safetensors", ".pt", ".pth")):
        train["pretrain_weights"] = path
    else:
        key.substitute(
            f"{text} is a {tool} checkpoint, which cannot be loaded. The backbone starts from its published ImageNet "
            "weights instead, and the rest at random"
        )


def split_batch(key: Keys, task: dict[str, Any], train: dict[str, Any]) -> None:
    """These configs are often written for a pod of TPUs, and their batches fit on no single device."""
    if not (batch := train.get("batch_size")) or batch < 0:
        return
    side = max([task.get("size") or 320, *(task.get("scales") or ())])
    fitting = max(_PIXELS_AT_ONCE // max(side * max(task.get("max_size") or side, side), 1), 2)
    if batch > fitting:
        train["micro_batches"] = math.ceil(batch / fitting)
        key.substitute(f"each batch of {batch} is computed in {train['micro_batches']} pieces, to bound the memory")


def fit_head(key: Keys, task: dict[str, Any]) -> None:
    """Bring the head's width and depth within what the detector takes."""
    channels, convs = task.get("channels"), task.get("head_convs")
    if task["model"] in ("fcos", "rt_detr") and channels and channels % 32:
        task["channels"] = channels + -channels % 32
        key.substitute(
            f"{task['channels']} channels for {channels}, since {task['model'].upper()} needs a multiple of 32"
        )
    if task["model"] == "retinanet" and convs and convs > 4:
        task["head_convs"] = 4
        key.substitute(f"4 convolutions in the head for {convs}, which is the most that RetinaNet has")


def share(part: float, whole: float) -> float:
    return float(f"{part / whole:.6g}") if whole else 0.0
