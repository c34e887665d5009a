"""torchvision's detectors, put together on a timm backbone."""

import functools
import itertools
from typing import Any

import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from milepost.data import nested
from milepost.tasks.detection import backbones
from milepost.tasks.detection.settings import DetectionSettings

_LARGE = 512
"""From this short side on, a one-stage detector gets the strides 64 and 128 too."""


class _Padding(GeneralizedRCNNTransform):  # type: ignore[misc]
    """Normalises and pads. The dataset has resized already, where a random size is seeded for each example."""

    def resize(self, image: Any, target: Any = None) -> tuple[Any, Any]:
        return image, target


def first_label(model: str) -> int:
    """Detectors with a softmax keep the label 0 for the background."""
    return 0 if model in ("fcos", "retinanet") else 1


def build(task: DetectionSettings, mean: list[float], std: list[float]) -> nn.Module:
    body = backbones.body_of(task)
    builder = {"fcos": _fcos, "retinanet": _retinanet, "faster_rcnn": _faster_rcnn}.get(str(task.model), _ssd)
    detector = builder(task, body, len(task.classes) + first_label(str(task.model)))
    # SSD's anchors are shares of the image, so its square is not padded.
    detector.transform = _Padding(task.size, task.size, mean, std, size_divisible=1 if builder is _ssd else 32)
    # torchvision makes anchors and boxes in the type of the maps, and half precision cannot tell 1024 from 1028.
    dense = getattr(detector, "rpn", detector)
    dense.anchor_generator.register_forward_pre_hook(lambda _, inputs: (inputs[0], _in_single(inputs[1])))
    for head in (dense.head, *([] if dense is detector else [detector.roi_heads.box_predictor])):
        head.register_forward_hook(lambda _, __, outputs: _in_single(outputs))
    return detector  # type: ignore[no-any-return]


def _in_single(tensors: Any) -> Any:
    return nested.map_leaves(torch.Tensor.float, tensors)


def _limits(task: DetectionSettings) -> dict[str, Any]:
    return {
        "score_thresh": task.score_threshold,
        "nms_thresh": task.nms_threshold,
        "detections_per_img": task.max_detections,
        "topk_candidates": max(1000, 4 * task.max_detections),
    }


def _pyramid(task: DetectionSettings, body: Any) -> tuple[nn.Module, list[int]]:
    coarser = task.size >= _LARGE
    return backbones.Pyramid(body, task.channels, coarser), [8, 16, 32] + [64, 128] * coarser


def _fcos(task: DetectionSettings, body: Any, classes: int) -> Any:
    backbone, strides = _pyramid(task, body)
    anchors = AnchorGenerator(tuple((stride,) for stride in strides), ((1.0,),) * len(strides))
    head = detection.fcos.FCOSHead(task.channels, 1, classes, task.head_convs)
    return detection.FCOS(backbone, classes, anchor_generator=anchors, head=head, **_limits(task))


def _retinanet(task: DetectionSettings, body: Any, classes: int) -> Any:
    backbone, strides = _pyramid(task, body)
    base = 4 if task.size >= _LARGE else 3
    sizes = tuple(tuple(round(base * stride * 2 ** (third / 3)) for third in range(3)) for stride in strides)
    head = detection.retinanet.RetinaNetHead(task.channels, 9, classes, backbones.group_norm)
    for part in (head.classification_head, head.regression_head):
        part.conv = part.conv[: task.head_convs]
    head.regression_head._loss_type = "giou"  # As in torchvision's second version of it.
    anchors = AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * len(sizes))
    return detection.RetinaNet(backbone, classes, anchor_generator=anchors, head=head, **_limits(task))


def _ssd(task: DetectionSettings, body: Any, classes: int) -> Any:
    # New layers have no statistics to freeze, and BatchNorm needs more than one value, so maps stop at 2 by 2.
    norm = nn.BatchNorm2d if task.norm_type in ("bn", "sync_bn") else backbones.group_norm
    rungs, light = min(max((-(-task.size // 32) - 1).bit_length() - 1, 0), 3), task.model == "ssdlite"
    backbone = backbones.Ladder(body, 2 * task.channels, rungs, norm, light)
    anchors = DefaultBoxGenerator([[2]] * len(backbone.out_channels), min_ratio=0.07, max_ratio=0.8)
    counts = anchors.num_anchors_per_location()
    head = detection.ssdlite.SSDLiteHead(backbone.out_channels, counts, classes, norm) if light else None
    return detection.ssd.SSD(backbone, anchors, (task.size, task.size), classes, head=head, **_limits(task))


def _faster_rcnn(task: DetectionSettings, body: Any, classes: int) -> Any:
    large, width, strides = task.size >= _LARGE, min(4 * task.channels, 1024), task.strides_in_use
    sizes = tuple((4 * stride, 6 * stride) if not large else (8 * stride, 11 * stride) for stride in strides)
    # Left alone, it keeps the scales that it guesses from its first image, and padding makes a thin one's wrong.
    pool = ops.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    pool.scales, pool.map_levels = [1 / stride for stride in strides], ops.poolers.LevelMapper(k_min=2, k_max=5)
    proposals = max(1000 if large else 300, task.max_detections)
    detector = detection.FasterRCNN(
        backbones.Pyramid(body, task.channels, coarser=False),
        rpn_anchor_generator=AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * len(sizes)),
        rpn_post_nms_top_n_train=2 * proposals,
        rpn_post_nms_top_n_test=proposals,
        box_roi_pool=pool,
        box_head=detection.faster_rcnn.TwoMLPHead(task.channels * 7 * 7, width),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(width, classes),
        box_batch_size_per_image=512 if large else 128,
        **{f"box_{key}": value for key, value in _limits(task).items() if key != "topk_candidates"},
    )
    detector.rpn._get_top_n_idx = functools.partial(_best_anchors, detector.rpn)
    return detector


def _best_anchors(rpn: Any, objectness: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """Flat parts of an image tie exactly. In test mode the first of equals wins, as it does in an ONNX file."""
    if rpn.training:
        return type(rpn)._get_top_n_idx(rpn, objectness, counts)  # type: ignore[no-any-return]
    levels = zip(objectness.split(counts, 1), itertools.accumulate(counts, initial=0), strict=False)
    ranked = (level.argsort(dim=1, descending=True, stable=True) + first for level, first in levels)
    return torch.cat([places[:, : rpn.pre_nms_top_n()] for places in ranked], 1)
