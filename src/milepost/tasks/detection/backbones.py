"""A timm network as the source of a detector's feature maps."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchvision import ops

from milepost.errors import ConfigError, require
from milepost.tasks.detection.settings import DetectionSettings
from milepost.tasks.freezing import freeze_stages

timm: Any = require("timm", "vision")

Maps = collections.OrderedDict[str, torch.Tensor]

_PROBED_SIDE = 64


def maps_at(name: str, strides: Sequence[int]) -> tuple[list[int], list[int]]:
    """The places of the network's last maps of these strides among all its maps, and their channels."""
    try:
        with torch.device("meta"):
            maps = timm.create_model(name, features_only=True).feature_info
    except (RuntimeError, NotImplementedError, AssertionError) as error:
        raise ConfigError(f"the backbone {name} gives no feature maps: {error}") from None
    if not set(strides) <= set(offered := maps.reduction()):
        raise ConfigError(
            f"the backbone {name} has maps at the strides {offered}, and the detector needs {list(strides)}"
        )
    last = {stride: index for index, stride in enumerate(offered)}
    return [last[stride] for stride in strides], [maps.channels()[last[stride]] for stride in strides]


def stages(name: str, strides: Sequence[int], *, pretrained: bool = False) -> Any:
    """The network's outputs at these strides, and none of its layers beyond them."""
    return timm.create_model(name, pretrained, features_only=True, out_indices=maps_at(name, strides)[0])


def body_of(task: DetectionSettings) -> Any:
    return adapted(stages(task.backbone, task.strides_in_use), task)


def adapted(body: nn.Module, task: DetectionSettings) -> nn.Module:
    """In place, with the task's normalisation and frozen stages."""
    freeze_stages(with_norm(body, task.norm_type), task.frozen_stages, _PROBED_SIDE)
    return body


def group_norm(channels: int) -> nn.GroupNorm:
    """At least two channels in a group, so that a map of one pixel is not normalised to nothing."""
    return nn.GroupNorm(
        max(count for count in range(1, 33) if not channels % count and (count == 1 or channels > count)), channels
    )


def with_norm(module: nn.Module, norm_type: str) -> nn.Module:
    """`frozen` keeps BatchNorm's statistics and scales as they are loaded. `group` keeps only the scales, to train."""
    if norm_type == "frozen":
        return timm.layers.freeze_batch_norm_2d(module)  # type: ignore[no-any-return]
    if norm_type != "group":
        return module
    if isinstance(module, nn.BatchNorm2d):
        plain = group_norm(module.num_features)
        if not hasattr(module, "act"):
            return plain
        fused: nn.Module = timm.layers.GroupNormAct(module.num_features, plain.num_groups)
        fused.act, fused.drop = module.act, module.drop
        return fused
    for name, child in module.named_children():
        module.add_module(name, with_norm(child, norm_type))
    return module


class Pyramid(nn.Module):
    """A feature pyramid. With `coarser`, two more levels follow the backbone's last."""

    def __init__(self, body: Any, channels: int, coarser: bool) -> None:
        super().__init__()
        more = ops.feature_pyramid_network.LastLevelP6P7(channels, channels) if coarser else None
        self.body, self.fpn = body, ops.FeaturePyramidNetwork(body.feature_info.channels(), channels, more)
        self.out_channels = channels

    def forward(self, pixels: torch.Tensor) -> Maps:
        return self.fpn(_numbered(self.body(pixels)))  # type: ignore[no-any-return]


class Ladder(nn.Module):
    """SSD's maps: the backbone's own, and then each half the size of the one before."""

    def __init__(self, body: Any, channels: int, rungs: int, norm: Any, light: bool) -> None:
        super().__init__()
        self.body, self.out_channels = body, list(body.feature_info.channels())
        self.extra = nn.ModuleList()
        for _ in range(rungs):
            narrow = ops.Conv2dNormActivation(self.out_channels[-1], channels, 1, norm_layer=norm)
            halve = ops.Conv2dNormActivation(channels, channels, 3, 2, groups=channels if light else 1, norm_layer=norm)
            self.extra.append(nn.Sequential(narrow, halve))
            self.out_channels.append(channels)

    def forward(self, pixels: torch.Tensor) -> Maps:
        maps = list(self.body(pixels))
        for rung in self.extra:
            maps.append(rung(maps[-1]))
        return _numbered(maps)


def _numbered(maps: Sequence[torch.Tensor]) -> Maps:
    return collections.OrderedDict((str(index), item) for index, item in enumerate(maps))
