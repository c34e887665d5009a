"""Everything that a step of Milepost's loop reads or changes, as one value."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from milepost.data.base import Source
from milepost.data.opening import open_source
from milepost.errors import ConfigError
from milepost.run.checkpoints import Checkpoint
from milepost.run.ledger import PAUSED
from milepost.run.records import Result
from milepost.runtime import randomness
from milepost.session import premises
from milepost.session.state import TrainingState
from milepost.spec.specs import TrainSpec
from milepost.spec.task import overrides, prepared
from milepost.state import preserve, task_device, weights
from milepost.state.modes import modes_of, set_modes
from milepost.tracking.hooks import Tracker
from milepost.train.dry_runs import DryRuns
from milepost.train.ema import Average
from milepost.train.hooks import Hooks
from milepost.train.optimizers import Optimizers
from milepost.train.pauses import Pause
from milepost.train.plateau import Plateau
from milepost.train.strategy import Strategy
from milepost.train.update import Updater


def last_step(spec: TrainSpec, source: Source, step: int) -> int | None:
    left = source.steps_until(spec.max_epochs) if spec.max_epochs else None
    return min(filter(None, (spec.max_steps, None if left is None else step + left)), default=None)


def epoch_steps(source: Source) -> int | None:
    first, second = (source.steps_until(source.epoch + ahead) for ahead in (1, 2))
    return None if first is None or second is None else second - first


@dataclass(kw_only=True)
class TaskState(TrainingState):
    """`train/building.py` makes it, as a new run's or as it was at a checkpoint."""

    LASTING = ("hook", "max_secs", "max_epochs", "end_of_data")

    spec: TrainSpec
    strategy: Strategy
    source: Source
    hooks: Hooks
    optimizers: Optimizers
    updater: Updater
    average: Average | None
    plateau: Plateau | None
    pause: Pause
    dry_runs: DryRuns
    modes_as_built: Mapping[str, bool]
    resumed_modes: Mapping[str, bool]
    resumed_random: dict[str, Any] | None

    def start(self) -> None:
        for hook in self.hooks:
            hook.start(self.ctx)
        set_modes(self.model, self.resumed_modes)
        premises.check_modes(self)
        premises.check_last_batch(self.model, {**self.facts["settings"], **self.facts["data"]})
        if self.resumed_random:  # Last, since the unbroken run did not start a second time.
            randomness.set_state(self.resumed_random, self.device)

    def epochs_done(self) -> int:
        return self.source.epoch

    def out_of_data(self) -> bool:
        return self.source.exhausted or self.source.epoch >= (self.spec.max_epochs or math.inf)

    def last_step(self) -> int | None:
        return last_step(self.spec, self.source, self.step)

    def last_epoch(self) -> float | None:
        per_epoch, last = epoch_steps(self.source), self.last_step()
        return last / per_epoch if last and per_epoch else self.spec.max_epochs

    def schedule_text(self) -> str:
        return self.optimizers.schedule_text()

    def spread(self) -> str | None:
        if self.source.seeks:
            return self.source.spread()
        data, seed = prepared(self.task, self.spec.input_fn, "train"), self.facts["settings"]["seed"]
        # It is empty if it is the very stream that training has used up.
        with contextlib.suppress(ConfigError), contextlib.closing(open_source(data, seed=seed, role="")) as fresh:
            return fresh.spread()
        return None

    def limits(self) -> dict[str, Any]:
        return self.spec.limits()

    def limit_reached(self, elapsed: float) -> tuple[str, str] | None:
        spec, ctx = self.spec, self.ctx
        if ctx.stop_request is not None:
            return "hook", ctx.stop_request or "a hook asked to stop"
        if spec.max_steps and ctx.step >= spec.max_steps:
            return "max_steps", f"max_steps is {spec.max_steps}"
        if spec.max_epochs and self.source.epoch >= spec.max_epochs:
            return "max_epochs", f"max_epochs is {spec.max_epochs}"
        if spec.max_secs and elapsed >= spec.max_secs:
            return "max_secs", f"max_secs is {spec.max_secs:g}"
        if self.source.exhausted:
            return "end_of_data", "the training data ran out, and input_fn gave no more"
        if ctx.step >= self.pause.steps or self.source.epoch >= self.pause.epochs:
            return PAUSED, "its sweep stopped it"
        return None

    def settings(self) -> dict[str, Any]:
        return self.spec.plain("input_fn", "hooks")

    def hook_names(self) -> list[str]:
        return [type(hook).__name__ for hook in self.hooks if not isinstance(hook, Tracker)]

    def probes(self, examples: int) -> list[dict[str, Any]]:
        """Outputs and losses, or else losses and the modules' traces."""
        batch, ways = (
            self.source.sample(examples).batch,
            ("probe",) if overrides(self.task, "probe") else ("outputs", "loss"),
        )
        return [{"batch": batch, "calls": calls} for calls in ways]

    def try_loss(self) -> None:
        self.dry_runs.try_loss(self.spec.precision, gradients=not self.sharded)

    def synchronize(self) -> None:
        self.updater.check()
        self.strategy.synchronize()

    def save_switches(self) -> Sequence[contextlib.AbstractContextManager[None]]:
        wanted = Hooks(self.spec.hooks or (), chief=True).overridden("before_save", "after_save")
        return [*super().save_switches(), *([self._save_hooks()] if wanted else [])]

    @contextlib.contextmanager
    def _save_hooks(self) -> Iterator[None]:
        for hook in self.hooks:
            hook.before_save(self.ctx)
        yield
        for hook in reversed(self.hooks):
            hook.after_save(self.ctx)

    def weights(self) -> dict[str, dict[str, torch.Tensor]]:
        raw = weights.weights_of(self.model)
        return {"raw": raw, "ema": self.average.weights(raw)} if self.average else {"raw": raw}

    def own_state(self) -> dict[str, Any]:
        return {
            "data": self.source.state_dict(),
            "random": randomness.get_state(self.device),
            "generators": list(map(preserve.generator_state, preserve.generators_in(self.model, self.task))),
            "hooks": (hooks := self.hooks.state_dict()),
            "hooks_on_device": task_device.on_accelerator(hooks),
        }

    def changed_modes(self) -> dict[str, bool]:
        return {name: mode for name, mode in modes_of(self.model).items() if self.modes_as_built.get(name) != mode}

    def shared_state(self) -> dict[str, Any]:
        return {
            "modes": self.changed_modes(),
            "schedule": self.optimizers.state_dict(),
            "ema": self.average.state_dict() if self.average else None,
            "scaler": self.updater.scaler.state_dict() if self.updater.scaler else None,
            "skipped_in_a_row": self.updater.skipped_in_a_row,
            "guesses": self.updater.guesses,
            "delivered": self.delivered,
        }

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        for hook in self.hooks:
            hook.on_checkpoint(self.ctx, checkpoint)

    def on_result(self, result: Result) -> None:
        if self.plateau:
            self.plateau.observe(result)
        for hook in self.hooks:
            hook.on_result(self.ctx, result)

    def on_end(self) -> None:
        for hook in self.hooks:
            hook.end(self.ctx)

    def release(self) -> None:
        """Free what only training needs, so that evaluation afterwards has the room."""
        self.strategy.release()
        self.source.close()
        self.model.zero_grad()
        self.ctx.batch, self.average = None, None
        for optimizer in self.ctx.optimizers.values():
            optimizer.state.clear()
