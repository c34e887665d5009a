"""Gradual unstructured pruning.

The zeros in the weights are the mask, so a checkpoint holds a plain model and there is no other state to resume.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import nn

from milepost.errors import ConfigError
from milepost.slim.settings import Sparsify


def sparse_weights(model: nn.Module, spec: Sparsify) -> list[torch.Tensor]:
    layers = spec.chosen(model, "sparsify").values()
    if spec.pointwise_only:
        layers = [layer for layer in layers if set(getattr(layer, "kernel_size", ())) == {1}]  # type: ignore[assignment]
    if not layers:
        raise ConfigError("slim.sparsify.pointwise_only is set, and the model has no convolution of size 1")
    return [layer.weight for layer in layers]


def ratio_at(spec: Sparsify, step: int, horizon: int) -> float | None:
    """The share of zeros after `step` updates. None before the first round."""
    first = max(math.ceil(spec.start * horizon), 1)
    if step < first:
        return None
    span = math.floor(spec.end * horizon) - first
    done = min((step - first) * spec.rounds // span / spec.rounds, 1) if span > 0 else 1
    return spec.ratio + (spec.initial_ratio - spec.ratio) * (1 - done) ** 3


@contextlib.contextmanager
def kept_sparse(model: nn.Module, spec: Sparsify, step: int, horizon: int | None) -> Iterator[None]:
    """Around update number `step`."""
    if horizon is None:
        raise ConfigError("slim.sparsify needs the run's length. Set max_steps or schedule_steps.")
    weights = sparse_weights(model, spec)
    before, now = ratio_at(spec, step - 1, horizon), ratio_at(spec, step, horizon)
    masks = [weight == 0 for weight in weights] if before is not None else []
    yield
    with torch.no_grad():
        for weight, mask in zip(weights, masks, strict=False):
            weight.masked_fill_(mask, 0)
        for weight in weights if now is not None and now != before else ():
            weakest = weight.abs().flatten().argsort(stable=True)[: math.ceil((now or 0) * weight.numel())]
            mask = torch.zeros(weight.numel(), dtype=torch.bool, device=weight.device).index_fill_(0, weakest, True)
            weight.masked_fill_(mask.view(weight.shape), 0)
