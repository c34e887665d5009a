"""Where training stands, and what it has logged. It is the `ctx` that hooks are given."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from milepost.spec import pictures
from milepost.spec.hooks import Context


class TrainingContext(Context):
    mode = "train"

    def __init__(
        self, model: nn.Module, model_dir: str, optimizers: Mapping[Any, Optimizer], rank: int, ranks: int
    ) -> None:
        self.model, self.model_dir, self.optimizers, self.rank, self.ranks = model, model_dir, optimizers, rank, ranks
        self.logged: list[tuple[int, str, Any]] = []
        self.stop_request: str | None = None
        self.save_request = False

    def log(self, name: str, value: float | torch.Tensor) -> None:
        self.logged.append((self.step, name, value.detach().clone() if isinstance(value, torch.Tensor) else value))

    def log_image(self, name: str, image: Any) -> None:
        self.logged.append((self.step, name, pictures.encode(image)))

    def request_stop(self, reason: str = "") -> None:
        self.stop_request = reason
