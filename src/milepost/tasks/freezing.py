"""Keeping the early stages of a pretrained network as they are. The backward pass then stops short of them."""

import contextlib
from typing import Any

import torch
from torch import nn

from milepost.errors import SettingError


def freeze_stages(net: nn.Module, stages: int, size: int, channels: int = 3) -> None:
    """The layers that run before the maps are halved for the time after that many. They are found by one pass."""
    if not stages:
        return
    early, passed = list[nn.Module](), False

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal passed
        # Squeeze-and-excitation works on maps of one pixel, in any stage.
        if isinstance(layer, nn.Conv2d) and inputs[0].shape[-1] > 1:
            passed |= output.shape[-1] * 2**stages < size * 0.75
        if not passed and (not isinstance(layer, nn.Linear) or output.ndim > 2):
            early.append(layer)

    with contextlib.ExitStack() as stack, torch.no_grad():
        for layer in net.modules():
            stack.enter_context(layer.register_forward_hook(note))
        net.eval()(torch.zeros(1, channels, size, size))
    net.train()
    if not (parameters := [item for layer in early for item in layer.parameters(recurse=False)]):
        raise SettingError("frozen_stages", f"is {stages}, and this network has no layer at a stride of {2**stages}")
    for parameter in parameters:
        parameter.requires_grad_(False)
