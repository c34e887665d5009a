"""Muon: each matrix takes its momentum's direction, with all singular values near one (Jordan et al., 2024).

torch's own takes no convolutions, and works in bfloat16, which most CPUs only emulate.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from milepost.runtime.distributed import sharding

_LEAST_SIDE = 24
_MOMENTUM = 0.9
_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 4
_LIKE_ADAM = 0.2
"""The usual root mean square of Adam's update. With it, both take the same rate and decay (Liu et al., 2025)."""


def matrices_of(model: nn.Module, limit: int | None) -> list[torch.Tensor]:
    """The weights of its hidden layers. First and last layers are mostly too thin to count."""
    tables = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    weights = {id(layer.weight): layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    own = (item for item in model.parameters() if id(item) in weights.keys() - tables)
    return [item for item in own if _LEAST_SIDE <= min(len(item), item.shape[1:].numel()) <= (limit or math.inf)]


def orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """By Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    matrix, (a, b, c) = matrix / (matrix.norm() + 1e-12), _QUINTIC
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


class Muon(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.01) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (item for item in group["params"] if item.grad is not None):
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                matrix = sharding.whole(ahead).float().flatten(1)
                update = sharding.divided(orthogonalized(matrix).reshape(weight.shape).to(weight.dtype), weight)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * _LIKE_ADAM * max(matrix.shape) ** 0.5)
