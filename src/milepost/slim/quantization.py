"""Quantisation-aware training: the model rounds its weights and activations as its int8 file will.

Layers are changed where they stand, and no graph is captured, so any control flow in the model keeps working. Weights
have a symmetric grid for each output channel, which survives the folding of BatchNorm. Activations have one range each,
which torchao's observer follows in training.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from milepost.errors import ConfigError, require
from milepost.notices import libraries_muted
from milepost.slim.settings import Quantize

with libraries_muted():  # It warns of kernels and deprecations that have nothing to do with its observers.
    torchao: Any = require("torchao.quantization.pt2e", "slim")


class Rounding(nn.Module):
    """It leaves its input as it is until it has seen training data."""

    def __init__(self) -> None:
        super().__init__()
        self.range = torchao.FusedMovingAvgObsFakeQuantize(quant_min=0, quant_max=255, dtype=torch.uint8, eps=2**-20)
        self.ready = False
        self.constants: tuple[float, int] | None = None
        self.register_load_state_dict_post_hook(_note_range)  # type: ignore[no-untyped-call]

    def disable_fake_quant(self) -> None:
        """In test mode, and for its layer's weights too. The probe knows torch's own quantisers by this name."""
        self.ready = False

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.training:
            self.ready = True
            return self.range(values.float()).to(values.dtype)  # type: ignore[no-any-return]
        if not self.ready:
            return values
        if self.constants:  # The pair that ONNX has, as QuantizeLinear and DequantizeLinear.
            grid, ops = (*self.constants, 0, 255, torch.uint8), torch.ops.quantized_decomposed
            return ops.dequantize_per_tensor(ops.quantize_per_tensor(values, *grid), *grid)  # type: ignore[no-any-return]
        scale, zero = self.range.scale, self.range.zero_point
        return torch.fake_quantize_per_tensor_affine(values.float(), scale, zero, 0, 255).to(values.dtype)


def _note_range(module: Any, _: Any) -> None:
    module.ready = bool(module.range.activation_post_process.min_val.isfinite().all())


def _rounded(layer: Any) -> torch.Tensor:
    weight: torch.Tensor = layer.weight
    if layer.round_input.constants or not layer.round_input.ready:
        return weight
    plain = weight.detach()
    scale = (plain.abs().amax(tuple(range(1, weight.ndim)), keepdim=True) / 127).clamp(
        min=torch.finfo(torch.float32).tiny
    )
    return (plain / scale).round() * scale + (weight - plain)  # The gradient passes straight through.


class _Convolution(nn.modules.conv._ConvNd):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self._conv_forward(values, _rounded(self), self.bias)


class Conv1d(_Convolution, nn.Conv1d): ...


class Conv2d(_Convolution, nn.Conv2d): ...


class Conv3d(_Convolution, nn.Conv3d): ...


class Linear(nn.Linear):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return F.linear(values, _rounded(self), self.bias)


_ROUNDING = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d, nn.Conv3d: Conv3d, nn.Linear: Linear}


def _round_input(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (layer.round_input(inputs[0]), *inputs[1:])


def _round_output(layer: Any, _: Any, output: torch.Tensor) -> Any:
    return layer.round_output(output)


def prepare(model: nn.Module, spec: Quantize) -> None:
    chosen = spec.chosen(model, "quantize").values()
    if not any(type(layer) in (*_ROUNDING, *_ROUNDING.values()) for layer in chosen):
        raise ConfigError("slim.quantize finds only subclasses of torch's layers, whose own forward it cannot round")
    following = {first: second for parent in model.modules() for first, second in itertools.pairwise(parent.children())}
    for layer in (layer for layer in chosen if type(layer) in _ROUNDING):
        layer.__class__ = _ROUNDING[type(layer)]
        layer.round_input = Rounding().train(layer.training)
        layer.register_forward_pre_hook(_round_input)
        if isinstance(layer, _Convolution):
            # A runtime's integer convolution gives integers, and takes in the BatchNorm that follows it.
            after = following.get(layer)
            last: Any = after if isinstance(after, nn.modules.batchnorm._BatchNorm) else layer
            last.round_output = Rounding().train(layer.training)
            last.register_forward_hook(_round_output)


@torch.no_grad()
def freeze(model: nn.Module) -> None:
    """For exporting: the same model, with its weights rounded once and its ranges as constants."""
    for layer in model.modules():
        if isinstance(layer, _Convolution | Linear):
            layer.weight = nn.Parameter(_rounded(layer))  # A new one, since a table of embeddings may share it.
    for layer in model.modules():
        if isinstance(layer, Rounding) and layer.ready:
            layer.constants = float(layer.range.scale), int(layer.range.zero_point)
