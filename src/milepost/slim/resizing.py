"""Layers that shrink to the tensors that they are given.

A pruned checkpoint thus loads into the model as `build_model` makes it, and no reader needs the data, the original
weights or the pruning library.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

_CONVOLUTIONS = nn.modules.conv._ConvNd
_COUNTS = {
    nn.modules.batchnorm._NormBase: "num_features",
    nn.GroupNorm: "num_channels",
    nn.PReLU: "num_parameters",
}
SHRINKING = (_CONVOLUTIONS, nn.Linear, nn.LayerNorm, *_COUNTS)


def shrink_on_loading(model: nn.Module) -> None:
    for layer in model.modules():
        hooks = (getattr(hook, "hook", hook) for hook in layer._load_state_dict_pre_hooks.values())
        if isinstance(layer, SHRINKING) and _shrink not in hooks:
            layer.register_load_state_dict_pre_hook(_shrink)


def shrink_to(model: nn.Module, state: Mapping[str, Any]) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, SHRINKING):
            _shrink(layer, state, f"{name}.".lstrip("."))


def _shrink(layer: Any, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    own = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
    depthwise = isinstance(layer, _CONVOLUTIONS) and 1 < layer.groups == layer.in_channels == layer.out_channels
    changed = None
    for name, tensor in own.items():
        given = state.get(prefix + name)
        if given is None or nn.parameter.is_lazy(tensor) or given.shape == tensor.shape or given.ndim != tensor.ndim:
            continue
        if all(new <= old for new, old in zip(given.shape, tensor.shape, strict=True)):
            # The same object in the same layout, so that ties hold and the arithmetic is that of training.
            like = {"dtype": tensor.dtype, "device": tensor.device}
            tensor.data = changed = torch.empty_permuted(given.shape, tensor.dim_order(), **like)
    if changed is None:
        return
    if isinstance(layer, _CONVOLUTIONS):
        layer.groups = len(layer.weight) if depthwise else layer.groups
        sizes = (len(layer.weight), layer.weight.shape[1] * layer.groups)
        layer.out_channels, layer.in_channels = sizes[::-1] if layer.transposed else sizes
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, nn.LayerNorm):
        layer.normalized_shape = tuple(changed.shape)
    else:
        setattr(layer, next(name for kind, name in _COUNTS.items() if isinstance(layer, kind)), len(changed))
