"""Hooks, and the context that they get."""

import abc
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from milepost.run.checkpoints import Checkpoint
from milepost.run.records import Result


class Context(abc.ABC):
    """The state of training, or of one evaluation, as a hook sees it."""

    mode: Literal["train", "eval"]
    name: str | None = None
    """The evaluation's name."""
    step: int = 0
    """Updates done. In evaluation, the step of the checkpoint."""
    epoch: int = 0
    rank: int = 0
    """Among the processes that share this work. Rank 0 is the chief."""
    ranks: int = 1
    model: nn.Module
    """Never wrapped for compilation."""
    model_dir: str
    optimizers: Mapping[Any, torch.optim.Optimizer] = {}
    batch: Any = None
    """The current batch, or the last of its micro-batches."""
    outputs: Mapping[str, Any] = {}
    """The step's `loss` and other logged values. In evaluation, `loss`, `predictions` and `targets`."""

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def loss(self) -> Any:
        return self.outputs.get("loss")

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return next(iter(self.optimizers.values()))

    @abc.abstractmethod
    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Write a scalar to TensorBoard at this step."""

    @abc.abstractmethod
    def log_image(self, name: str, image: Any) -> None:
        """Likewise a Pillow image, or a tensor or array of 1 or 3 channels. Floats run from 0 to 1."""

    @abc.abstractmethod
    def request_stop(self, reason: str = "") -> None:
        """End training, or this evaluation, once the current step is done."""


class Hook:
    """Override what you need. Nothing that correctness depends on is a hook, so their order is free.

    A training hook that defines `state_dict` and `load_state_dict` is saved and resumed with the run.
    """

    chief_only: bool = False
    """Hooks run on every rank, so that one that changes the model changes it everywhere. A tracker sets this."""

    def start(self, ctx: Context) -> None:
        """Training starts or resumes, or the evaluation of one checkpoint starts."""

    def before_step(self, ctx: Context) -> None:
        """`ctx.batch` is about to be used."""

    def after_step(self, ctx: Context) -> None:
        """`ctx.outputs` holds what the step gave."""

    def before_optimizer_step(self, ctx: Context) -> None:
        """An update's gradients are on the parameters: merged over the ranks and unscaled, but not yet clipped."""

    def after_epoch(self, ctx: Context) -> None:
        """Training has been through its data, in the epoch `ctx.epoch`."""

    def before_save(self, ctx: Context) -> None:
        """What this does to the weights is saved and scored. Training then goes on from the weights as they were."""

    def after_save(self, ctx: Context) -> None:
        """The weights have been copied: undo whatever else `before_save` did. The training state is taken next."""

    def on_checkpoint(self, ctx: Context, checkpoint: Checkpoint) -> None:
        """A checkpoint is safely on disk. Saving is in the background, so training may be some steps further."""

    def on_result(self, ctx: Context, result: Result) -> None:
        """A training hook gets every evaluation's results in step order. An evaluation's hook gets its own."""

    def end(self, ctx: Context) -> None:
        """Training or this evaluation has stopped, other than by an error. Results may still follow."""
