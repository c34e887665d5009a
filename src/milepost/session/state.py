"""`TrainingState`: all that a session asks of a training loop. Our trainer has one, and so has a user's loop."""

import abc
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from milepost.run.checkpoints import Checkpoint
from milepost.run.records import Result
from milepost.runtime import randomness
from milepost.runtime.distributed import sharding
from milepost.session.context import TrainingContext
from milepost.session.facts import Facts
from milepost.spec.task import Task
from milepost.state import optimizer_state, weights
from milepost.state.modes import kept_modes

TRAINING = "training"
TRAINING_WEIGHTS = "training_weights"
"""In the training state: the tensors that training goes on from, where they are not those of the saved model."""


@dataclass
class Meter:
    """Running totals, for the log lines."""

    examples: int = 0
    data_secs: float = 0.0
    step_secs: float = 0.0
    """The time for the data is part of it."""


@dataclass(kw_only=True)
class TrainingState(abc.ABC):
    LASTING: ClassVar[tuple[str, ...]]
    """The reasons to stop that the saved state alone would not give again. They hold until a limit is raised."""

    task: Task
    """How evaluators build, probe and describe the model."""
    name: str
    model: nn.Module
    device: torch.device
    ctx: TrainingContext
    facts: Facts
    sharded: bool = False
    meter: Meter = field(default_factory=Meter)
    resumed: dict[str, Any] = field(default_factory=dict)
    """The saved training state, until the session has taken its own entries from it."""
    changed: list[str] = field(default_factory=list)
    """The optimizers' and schedulers' settings that are not those of the checkpoint that it resumed from."""
    rate_is_dead: bool = False
    """A warning has said that the schedule comes to nothing."""
    delivered: dict[str, int] = field(default_factory=dict)
    """For each evaluation, the last step whose result `on_result` has had."""

    @property
    def step(self) -> int:
        return self.ctx.step

    @abc.abstractmethod
    def epochs_done(self) -> int: ...

    @abc.abstractmethod
    def last_step(self) -> int | None:
        """Where the limits will end the run, if that can be known."""

    @abc.abstractmethod
    def limits(self) -> dict[str, Any]:
        """A run that has ended goes on once one of these is raised."""

    @abc.abstractmethod
    def limit_reached(self, elapsed: float) -> tuple[str, str] | None:
        """The reason to end the run now, and its detail."""

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """How it trains, for the run's header."""

    @abc.abstractmethod
    def probes(self, examples: int) -> Iterable[dict[str, Any]]:
        """Recipes for the probe, the fullest first."""

    @abc.abstractmethod
    def own_state(self) -> dict[str, Any]:
        """What resuming needs and differs from rank to rank, apart from the model's buffers and the task's state."""

    @abc.abstractmethod
    def shared_state(self) -> dict[str, Any]:
        """The rest, apart from the weights."""

    def weights(self) -> dict[str, dict[str, torch.Tensor]]:
        """`raw`, and perhaps `ema`."""
        return {"raw": weights.weights_of(self.model)}

    def last_epoch(self) -> float | None:
        """The run's length in epochs, if that can be known."""
        return None

    def schedule_text(self) -> str:
        return ""

    def last_batch(self) -> Any:
        """In the form of the probe's."""
        return self.ctx.batch

    def spread(self) -> str | None:
        """The training data's, as a new run would find it."""
        return None

    def hook_names(self) -> list[str]:
        """Of whatever may set `ctx.stop_request`."""
        return []

    def try_loss(self) -> None:
        """Raise if no step could be taken. It leaves no trace."""
        return

    def synchronize(self) -> None:
        """A save is about to begin, and the state must be up to date and sound."""
        return

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        return

    def on_result(self, result: Result) -> None:
        return

    def on_end(self) -> None:
        """Training has stopped, other than by an error, and is saved."""
        return

    def shielded(self) -> contextlib.AbstractContextManager[None]:
        """Around evaluations in this process. A score function may reach the model in training through a global."""
        return kept_modes([self.model])

    def save_switches(self) -> Sequence[contextlib.AbstractContextManager[None]]:
        """Whatever turns the weights that train into those that are saved. There are as many on every rank."""
        return [optimizer_state.in_eval_mode(item) for item in optimizer_state.switchable(self.ctx.optimizers.values())]

    @contextlib.contextmanager
    def as_saved(self) -> Iterator[dict[str, torch.Tensor]]:
        """The model as checkpoints hold it. Gives the training weights that differ, and puts them back bit for bit.

        Switching there and back would round them, and then every save would change the course of training.
        """
        if not (switches := self.save_switches()):
            yield {}
            return
        before = {name: tensor.detach().clone() for name, tensor in self._tensors().items()}
        with randomness.borrowed(device=self.device), contextlib.ExitStack() as stack:
            for switch in switches:
                stack.enter_context(switch)
            now = self._tensors()
            yield {name: old for name, old in before.items() if sharding.is_sharded(old) or not old.equal(now[name])}
        with torch.no_grad():
            for name, tensor in self._tensors().items():
                tensor.copy_(before[name])

    def _tensors(self) -> dict[str, torch.Tensor]:
        named = itertools.chain(self.model.named_parameters(), self.model.named_buffers())
        return {weights.plain_name(name): tensor for name, tensor in named}
