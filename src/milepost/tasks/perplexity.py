"""Perplexity, from each example's summed loss and count of tokens."""

from collections.abc import Mapping
from typing import Any

import torch
import torchmetrics

from milepost.runtime import devices
from milepost.spec.per_example import Mean


class Perplexity(torchmetrics.Metric):
    """exp(loss per token). Its states are sums, so they merge across batches and ranks."""

    higher_is_better = False
    full_state_update = False
    total: torch.Tensor
    tokens: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        wide = devices.widest_float(devices.choose_device("auto"))
        self.add_state("total", torch.zeros((), dtype=wide), dist_reduce_fx="sum")
        self.add_state("tokens", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, predictions: Mapping[str, torch.Tensor], targets: Any = None) -> None:
        self.total += predictions["total_loss"].sum(dtype=self.total.dtype)
        self.tokens += predictions["tokens"].sum()

    def per_example(self, predictions: Mapping[str, torch.Tensor], targets: Any = None) -> Mean:
        tokens = predictions["tokens"]
        # A window's sum of tokens is enough to tell one text from another.
        truth = targets.flatten(1).sum(1) if isinstance(targets, torch.Tensor) and targets.ndim > 1 else None
        return Mean(predictions["total_loss"] / tokens.clamp(min=1), tokens, truth, then="exp")

    def compute(self) -> torch.Tensor:
        return (self.total / self.tokens).exp()
