"""A one-stage detector without anchors, of the family of PP-YOLOE (Xu et al., 2022) and PicoDet (Yu et al., 2021).

Each point of each map gives a score for every class, and for every side of its box a distribution over distances.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import ops

from milepost.tasks.detection import backbones, candidates
from milepost.tasks.detection.detector import (
    Detector,
    Found,
    Graph,
    Losses,
    Normalize,
    Padded,
    Target,
    by_image,
    by_size,
    stacked,
)
from milepost.tasks.detection.settings import DetectionSettings
from milepost.tasks.detection.yolo_loss import BINS, Dense, losses_of

_PRIOR = 0.01
"""Every score at first."""
_FIRST_SLOPE = -0.4
"""Of the bins' logits, so that a side begins about two strides away."""


def _convolution(norm: Any, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return ops.Conv2dNormActivation(inputs, outputs, size, stride, norm_layer=norm, activation_layer=nn.SiLU)  # type: ignore[no-any-return]


class _Paths(nn.Module):
    """The backbone's maps, passed from the coarsest to the finest and back (Liu et al., 2018)."""

    def __init__(self, body: Any, channels: int, layer: Any) -> None:
        super().__init__()
        self.body, widths = body, body.feature_info.channels()
        self.lateral = nn.ModuleList(layer(width, channels, 1) for width in widths)
        self.down = nn.ModuleList(layer(channels, channels) for _ in widths[1:])
        self.halve = nn.ModuleList(layer(channels, channels, 3, 2) for _ in widths[1:])
        self.up = nn.ModuleList(layer(channels, channels) for _ in widths[1:])

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = [layer(item) for layer, item in zip(self.lateral, self.body(pixels), strict=True)]
        for at in reversed(range(len(self.down))):
            maps[at] = self.down[at](maps[at] + F.interpolate(maps[at + 1], scale_factor=2))
        for at in range(len(self.up)):
            maps[at + 1] = self.up[at](maps[at + 1] + self.halve[at](maps[at]))
        return maps


class _Network(nn.Module):
    def __init__(self, task: DetectionSettings) -> None:
        super().__init__()
        # New layers have no statistics to freeze.
        norm = nn.BatchNorm2d if task.norm_type in ("bn", "sync_bn") else backbones.group_norm
        layer, width, self.strides = functools.partial(_convolution, norm), task.channels, task.strides_in_use
        self.backbone = _Paths(backbones.body_of(task), width, layer)

        def tower(bias: Tensor) -> nn.Module:
            last = nn.Conv2d(width, len(bias), 1)
            nn.init.normal_(last.weight, std=0.01)
            last.bias = nn.Parameter(bias)
            return nn.Sequential(*(layer(width, width) for _ in range(task.head_convs)), last)

        unlikely = math.log(_PRIOR / (1 - _PRIOR))
        self.classes = nn.ModuleList(tower(torch.full((len(task.classes),), unlikely)) for _ in self.strides)
        self.sides = nn.ModuleList(tower((torch.arange(BINS) * _FIRST_SLOPE).repeat(4)) for _ in self.strides)

    def forward(self, pixels: Tensor) -> Dense:
        maps = self.backbone(candidates.to_multiple(pixels, self.strides[-1]))
        logits, bins = (
            torch.cat([tower(item).flatten(2).transpose(1, 2) for tower, item in zip(towers, maps, strict=True)], 1)
            for towers in (self.classes, self.sides)
        )
        points = torch.cat(list(map(_points, maps, self.strides)))
        # Half precision cannot tell 1024 from 1028.
        return Dense(logits.float(), bins.float().unflatten(2, (4, BINS)), points[:, :2], points[:, 2:])


def _points(level: Tensor, stride: int) -> Tensor:
    """Each cell's centre as x and y, and the stride."""
    ys, xs = ((torch.arange(side, device=level.device) + 0.5) * stride for side in level.shape[2:])
    y, x = torch.meshgrid(ys, xs, indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)], 2).flatten(0, 1)


class Yolo(Detector):
    def __init__(self, task: DetectionSettings, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.normalize, self.net = Normalize(mean, std), _Network(task)
        self._threshold, self._overlap, self._most = task.score_threshold, task.nms_threshold, task.max_detections

    def _dense(self, images: Tensor) -> Dense:
        return self.net(self.normalize(images))  # type: ignore[no-any-return]

    def _chosen(self, dense: Dense, size: Sequence[int]) -> Padded:
        classes = dense.logits.shape[2]
        scores, places = candidates.best(dense.logits.sigmoid().flatten(1), max(1000, 4 * self._most), self._threshold)
        boxes = candidates.clipped(candidates.at(dense.boxes(), places // classes), size)
        return candidates.finished(*candidates.suppressed((boxes, scores, places % classes), self._overlap, self._most))

    def padded(self, images: Tensor) -> Padded:
        return self._chosen(self._dense(images), images.shape[2:])

    def _found(self, dense: Dense, batch: Tensor) -> Found:
        return by_image(self._chosen(dense, batch.shape[2:]))[0]

    def forward(self, images: Sequence[Tensor]) -> list[Found]:
        return by_size(images, lambda batch, _: [self._found(each, batch) for each in self._dense(batch).each()])

    def losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        return losses_of(self.net(stacked(list(map(self.normalize, images)))), targets)

    def scored(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[tuple[Losses, Found]]:
        def score(batch: Tensor, places: list[int]) -> list[tuple[Losses, Found]]:
            pairs = zip(self._dense(batch).each(), places, strict=True)
            return [(losses_of(each, [targets[place]]), self._found(each, batch)) for each, place in pairs]

        return by_size(images, score)

    def raw(self, image: Tensor, boxes: Tensor) -> Any:
        return tuple(self._dense(image[None])[:2])

    def graph(self, image: Tensor) -> Graph:
        return Graph(self, self._threshold, self._most, fixed_size=False)
