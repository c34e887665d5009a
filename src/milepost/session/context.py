"""The `ctx` that training's hooks are given."""

from typing import Any

import torch
from torch import nn

from milepost.spec import pictures
from milepost.spec.hooks import Context


class TrainingContext(Context):
    mode = "train"

    def __init__(self, model: nn.Module, model_dir: str) -> None:
        self.model, self.model_dir = model, model_dir
        self.logged: list[tuple[int, str, Any]] = []
        self.stop_request: str | None = None

    def log(self, name: str, value: float | torch.Tensor) -> None:
        self.logged.append((self.step, name, value.detach().clone() if isinstance(value, torch.Tensor) else value))

    def log_image(self, name: str, image: Any) -> None:
        self.logged.append((self.step, name, pictures.encode(image)))

    def request_stop(self, reason: str = "") -> None:
        self.stop_request = reason
