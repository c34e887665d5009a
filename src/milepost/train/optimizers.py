"""The optimizers and their schedulers: building them, stepping them, and resuming them under changed settings."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from milepost.data import nested
from milepost.errors import ConfigError, explain, some
from milepost.notices import warn
from milepost.runtime import codec, randomness
from milepost.runtime.distributed import sharding
from milepost.session.premises import NOTHING
from milepost.spec.specs import TrainSpec
from milepost.spec.task import Task
from milepost.state.optimizer_state import kind_of, load_optimizer, parameters_in, settings_of

_PLAYED = 2000


def build_optimizers(task: Task, model: nn.Module, spec: TrainSpec) -> dict[Any, Optimizer]:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("the model has no trainable parameter")
    built: Any = spec.optimizer.build(model) if spec.optimizer else task.build_optimizer(model)
    if not isinstance(built, Mapping):
        built = dict(enumerate(built if isinstance(built, list | tuple) else [built]))
    if not built or not all(isinstance(optimizer, Optimizer) for optimizer in built.values()):
        raise ConfigError("build_optimizer must return an optimizer, or a list or dictionary of them")
    held = [item for _, item in nested.leaves([task.state_dict(), *model.parameters()]) if torch.is_tensor(item)]
    saved = {sharding.local(item).data_ptr() for item in held}
    if any(sharding.local(item).data_ptr() not in saved for each in built.values() for item in parameters_in(each)):
        raise ConfigError("the optimizer has a parameter that no checkpoint would hold. Make it part of the model.")
    return dict(built)


class Optimizers:
    def __init__(self, task: Task, model: nn.Module, spec: TrainSpec, horizon: int | None, epochs: int | None) -> None:
        """The schedule spans `horizon` steps, which are that many `epochs`."""
        self._task, self._model, self._spec, self.horizon = task, model, spec, horizon
        if task.scheduler_interval not in ("step", "epoch"):
            raise ConfigError(f"scheduler_interval must be 'step' or 'epoch', not {task.scheduler_interval!r:.40}")
        self._by_epoch = task.scheduler_interval == "epoch" and not spec.schedule
        self._span = epochs if self._by_epoch else horizon
        """In the unit that the schedulers count."""
        self.optimizers = build_optimizers(task, model, spec)
        settings = {key: _settings(optimizer) for key, optimizer in self.optimizers.items()}
        self._schedulers = self._build_schedulers(self.optimizers, self._span)
        self.built = {
            "kinds": {key: kind_of(optimizer) for key, optimizer in self.optimizers.items()},
            "settings": settings,
            "schedulers": codec.copied(_described(self._schedulers), "the scheduler's state"),
        }
        """All that the settings decided, before any step. Comparing it shows a change that loading would undo."""
        self._stepped, self.collapses = 0, False
        self._scores: list[float] = []
        self.plateaus = [item for item in self._schedulers.values() if isinstance(item, ReduceLROnPlateau)]
        self._per_step = [item for item in self._schedulers.values() if not isinstance(item, ReduceLROnPlateau)]

    def _build_schedulers(self, optimizers: Mapping[Any, Optimizer], horizon: int | None) -> dict[Any, Any]:
        build = self._spec.schedule.build if self._spec.schedule else self._task.build_scheduler
        try:
            built = {key: build(optimizer, horizon) for key, optimizer in optimizers.items()}
        except (TypeError, ValueError) as error:
            if horizon is not None or isinstance(error, ConfigError):
                raise
            raise ConfigError(
                f"build_scheduler failed with total_steps=None ({explain(error)}). Set max_steps or schedule_steps."
            ) from error
        if not all(item is None or hasattr(item, "load_state_dict") for item in built.values()):
            raise ConfigError("build_scheduler must return one scheduler, or None. ChainedScheduler joins several.")
        for optimizer in optimizers.values():
            optimizer._opt_called = True  # type: ignore[attr-defined]  # A skipped first update is no mistake in order.
        return {key: scheduler for key, scheduler in built.items() if scheduler is not None}

    def schedule_text(self) -> str:
        names = dict.fromkeys(type(item).__name__ for item in self._schedulers.values())
        if self._spec.schedule:
            return f"{self._spec.schedule.name} schedule"
        return f"{some(names)} at each {'epoch' if self._by_epoch else 'step'}" if names else "no schedule"

    def check_rates(self) -> dict[str, list[float]]:
        """Before any step: play the schedules, and warn of one that collapses. Returns some of the rates."""
        span, found = self._span or _PLAYED, {}
        for key, scheduler in self._schedulers.items():
            if not (rates := _played(scheduler, self._model, min(span, _PLAYED))):
                continue
            found[str(key)] = [float(f"{rates[2**power - 1]:.6g}") for power in range(len(rates).bit_length())]
            alive = max((at for at, rate in enumerate(rates) if rate > max(rates) * NOTHING), default=span) + 1
            if alive <= span / 2 and alive <= len(rates) * 0.9:
                unit = "epoch" if self._by_epoch else "step"
                hint = ' If it counts epochs, give the task scheduler_interval = "epoch".' * (
                    not (self._by_epoch or self._spec.schedule)
                )
                self.collapses = True
                warn(
                    f"{type(scheduler).__name__} takes the learning rate from {max(rates):g} to {rates[alive]:.2g} by "
                    f"{unit} {alive}{f' of {span}' * bool(self._span)}, so that nothing is learnt after that.{hint}"
                )
        return found

    def advance(self, steps: int, epochs: int) -> None:
        """Set the rates for the update that follows this many steps and whole epochs."""
        due = epochs if self._by_epoch else steps
        if not self._per_step or (self._span is not None and due >= self._span and self._has_horizon):
            return
        while self._stepped < due:
            self._stepped += 1
            for scheduler in self._per_step:
                if not isinstance(scheduler, OneCycleLR) or self._stepped < scheduler.total_steps:
                    scheduler.step()

    @functools.cached_property
    def _has_horizon(self) -> bool:
        """Whether the schedule depends on `total_steps`. A lambda can hide that, so two lengths are played through."""
        assert self._span is not None
        with randomness.borrowed():
            optimizers = [build_optimizers(self._task, self._model, self._spec) for _ in range(2)]
            short = self._build_schedulers(optimizers[0], self._span)
            long = self._build_schedulers(optimizers[1], self._span * 2 + 1)
        depends = not codec.same(_described(short), _described(long))
        stepped = [item for item in (*short.values(), *long.values()) if not isinstance(item, ReduceLROnPlateau)]
        for _ in range(0 if depends else self._span):
            for scheduler in stepped:
                scheduler.step()
            rates = [
                [float(group["lr"]) for item in each.values() for group in item.param_groups] for each in optimizers
            ]
            if depends := rates[0] != rates[1]:
                break
        return depends

    def check_length(self, last_step: int | None) -> None:
        """Warn if the run's length has changed under a schedule that was laid out for the old one."""
        if (
            self._spec.schedule_steps
            or self.horizon in (None, last_step)
            or not self._per_step
            or self._span is None
            or not self._has_horizon
        ):
            return
        assert self.horizon is not None
        effect = "is cut short" if last_step and last_step < self.horizon else "holds its last rate from there on"
        warn(f"the schedule ends at step {self.horizon}, and {effect}. Set schedule_steps to fit it to the new length.")

    def observe(self, score: float) -> None:
        """Give the plateau schedulers an evaluation's score."""
        self._scores.append(score)
        for scheduler in self.plateaus:
            scheduler.step(score)

    def _added_groups(self, key: Any) -> list[list[str]]:
        """By name, the parameter groups that a hook has added since the optimizer was built."""
        groups = self.optimizers[key].param_groups[len(self.built["settings"][key]) :]
        names = {id(parameter): name for name, parameter in self._model.named_parameters()} if groups else {}
        if any(id(parameter) not in names for group in groups for parameter in group["params"]):
            raise ConfigError("a parameter group was added whose tensors are not the model's, so it cannot be saved")
        return [[names[id(parameter)] for parameter in group["params"]] for group in groups]

    def state_dict(self) -> dict[str, Any]:
        return {
            "added": {key: self._added_groups(key) for key in self.optimizers},
            "built": self.built,
            "horizon": self.horizon,
            "stepped": self._stepped,
            "scores": self._scores,
            "optimizers": {key: optimizer.state_dict() for key, optimizer in self.optimizers.items()},
            "schedulers": {key: scheduler.state_dict() for key, scheduler in self._schedulers.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any], steps: int, epochs: int) -> list[str]:
        """Returns the settings that have changed since the save. They are in force."""
        then, now = state["built"], self.built
        if then["kinds"] != now["kinds"]:
            was, is_now = ("; ".join(built["kinds"].values()) for built in (then, now))
            raise ConfigError(
                f"the run was trained with {was}, and cannot resume with {is_now}. "
                "Start a new model_dir, with pretrain_weights naming this one."
            )
        changed = {
            (key, index, name): f"{name} from {old[name]} to {new[name]}"
            for key in self.optimizers
            for index, (old, new) in enumerate(zip(then["settings"][key], now["settings"][key], strict=True))
            for name in new
            if name in old and not codec.same(old[name], new[name])
        }
        rescheduled = state["horizon"] != self.horizon or not codec.same(then["schedulers"], now["schedulers"])
        if not changed and not rescheduled:
            self._load_optimizers(state)
            for key, scheduler in self._schedulers.items():
                scheduler.load_state_dict(state["schedulers"][key])
            self._stepped, self._scores = state["stepped"], state["scores"]
            return []
        # Loading would bring the old settings back. So the new schedule is played up to here, and its rates are kept.
        self.advance(*(max(min(done, self._span or done) - 1, 0) for done in (steps, epochs)))
        for score in state["scores"]:
            self.observe(score)
        played = {key: _settings(optimizer) for key, optimizer in self.optimizers.items()}
        self._load_optimizers(state)
        for key, optimizer in self.optimizers.items():
            for index, group in enumerate(optimizer.param_groups[: len(played[key])]):
                for name, value in played[key][index].items():
                    scheduled = not codec.same(value, now["settings"][key][index].get(name))
                    if (name == "lr" and rescheduled) or scheduled or (key, index, name) in changed:
                        group[name] = value
        return list(dict.fromkeys(changed.values())) or ["the schedule"]

    def _load_optimizers(self, state: Mapping[str, Any]) -> None:
        for key, optimizer in self.optimizers.items():
            parameters = dict(self._model.named_parameters())
            for names in state["added"][key]:
                optimizer.add_param_group({"params": [parameters[name] for name in names]})
            load_optimizer(optimizer, state["optimizers"][key])


def _played(scheduler: Any, model: nn.Module, steps: int) -> list[float]:
    """The highest rate at each step, from a copy. It is empty for a scheduler that needs scores or cannot be copied."""
    rates: list[float] = []
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), randomness.borrowed():
        played = copy.deepcopy(scheduler, {id(item): item for item in model.parameters()})
        for _ in range(steps):
            rates.append(max(float(group["lr"]) for group in played.optimizer.param_groups))
            played.step()
    return rates if len(rates) == steps else []


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return list(codec.copied(settings_of(optimizer), "the optimizer's settings"))


def _described(schedulers: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: [type(scheduler).__name__, scheduler.state_dict()] for key, scheduler in schedulers.items()}
