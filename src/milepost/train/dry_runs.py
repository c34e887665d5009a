"""Passes over training data that update nothing."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from milepost.data import nested
from milepost.data.base import MicroBatch, Source
from milepost.errors import ConfigError, MilepostError, explain
from milepost.runtime import devices, randomness
from milepost.runtime.distributed import sharding
from milepost.runtime.precision import Precision, autocast
from milepost.spec.task import Task, check_loss, overrides
from milepost.state import preserve, task_device
from milepost.state.losses import per_example_losses
from milepost.state.modes import modes_of, set_modes


class DryRuns:
    def __init__(self, task: Task, model: nn.Module, source: Source, device: torch.device) -> None:
        self._task, self._model, self._source, self._device = task, model, source, device
        self.frozen: list[tuple[int, MicroBatch, list[float], list[float]]] = []
        """For `freeze_last_steps`: the step, its batch, and the live model's losses in train and in test mode."""

    def materialize(self) -> None:
        """Give lazy modules their shapes."""
        model, sample = self._model, self._source.sample(2)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            modes = modes_of(model)
            with torch.no_grad():
                self._task.loss(devices.moved(model, self._device).eval(), nested.to_device(sample.batch, self._device))
            set_modes(model, modes)

    def try_loss(self, precision: Precision, *, gradients: bool) -> None:
        """Raise if the loss cannot be computed on a training batch. It leaves no trace."""
        task, model, device = self._task, self._model, self._device
        if overrides(task, "train_step"):
            return
        batch = nested.to_device(self._source.sample(sys.maxsize).batch, device)
        try:
            with (
                randomness.borrowed(device=device),
                preserve.task_state(task),
                preserve.preserved(model),
                autocast(device, precision)(),
                torch.set_grad_enabled(gradients),
            ):
                check_loss(sharding.call(model, lambda: task.loss(model, batch)))
        except MilepostError:
            raise
        except Exception as error:
            raise ConfigError(
                f"the loss failed on a training batch: {explain(error)}{task_device.hint(error)}"
            ) from error

    def frozen_step(self, pieces: Sequence[MicroBatch], step: int) -> dict[str, Any]:
        """In place of update number `step`. Returns the values to log."""
        losses = []
        for piece in (piece for piece in pieces if piece.examples):
            train, test = (
                per_example_losses(self._task, self._model, piece, self._device, test_mode=mode)
                for mode in (False, True)
            )
            self.frozen.append((step, piece, train, test))
            losses += train
        return {"loss": torch.tensor(losses).mean()}
