"""The `ps` role: it holds some of the parameters with their optimizer state, and applies what the chief commits."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from milepost.launch.parameter_server.job_end import JobEnd, reach_chief
from milepost.launch.parameter_server.link import Listener
from milepost.notices import say, size_text
from milepost.runtime import codec
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.spec.specs import RunConfig, TrainSpec
from milepost.spec.task import Task
from milepost.state import proof, weights
from milepost.state.optimizer_state import settings_of
from milepost.state.tensor_files import Tensors
from milepost.train.ema import Average
from milepost.train.optimizers import build_optimizers

Updates = Sequence[tuple[Any, Tensors]]
"""One step's gradients by name, for each optimizer that it updates, in order."""


class Server:
    """It reads nothing from the run directory: the chief, who has begun or resumed the run, hands it its part."""

    def __init__(self, task: Task, spec: TrainSpec, name: str) -> None:
        self._task, self._spec, self._name = task, spec, name
        self._lock = threading.Lock()
        self._staged: dict[str, Updates] = {}
        self._told: dict[tuple[Any, int], Mapping[str, Any]] = {}
        """The settings that the chief last gave each group. Some optimizers keep a count of their own among them."""

    def on_load(
        self, shapes: Mapping[str, Any], own: Tensors, states: Mapping[Any, Any], ema: tuple[int, Tensors] | None
    ) -> None:
        model = proof.build_model(self._task)
        named = weights.parameters_of(model)
        for name, parameter in named.items():
            if nn.parameter.is_lazy(parameter):
                parameter.materialize(shapes[name])
        self._optimizers = build_optimizers(self._task, model, self._spec)
        for name, parameter in named.items():
            parameter.data = own.get(name, parameter.new_empty(0))
        self._own = {name: named[name] for name in own}
        for key, optimizer in self._optimizers.items():
            optimizer.state.clear()
            optimizer.state.update({named[name]: state for name, state in states[key].items()})
        self._average = None
        if ema and self._spec.ema_decay is not None:
            self._average = Average(model, self._spec.ema_decay, self._spec.ema_warmup)
            self._average.restore(*ema)
        say(f"{self._name} holds {len(own)} tensors, {size_text(sum(item.nbytes for item in own.values()))}")

    def on_pull(self, names: Sequence[str]) -> list[torch.Tensor]:
        with self._lock:  # Copies, so that a slow reader holds up no update.
            return [self._own[name].detach().clone() for name in names]

    def on_rows(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        with self._lock:
            return self._own[name].detach().index_select(0, rows)

    def on_stage(self, trainer: str, updates: Updates) -> None:
        self._staged[trainer] = updates

    def on_apply(
        self, trainer: str, settings: Mapping[Any, Any], members: Mapping[Any, Any] | None, gone: Sequence[str]
    ) -> None:
        """The chief has the schedule and the hooks, so it says what the optimizers' groups and rates now are."""
        with self._lock:
            for key, groups in (members or {}).items():
                known = self._optimizers[key].param_groups
                known += [{} for _ in groups[len(known) :]]
                for group, names in zip(known, groups, strict=True):
                    group["params"] = [self._own[name] for name in names if name in self._own]
            for key, gradients in self._staged.pop(trainer):
                for index, values in enumerate(settings[key]):
                    self._optimizers[key].param_groups[index].update(_new(values, self._told.get((key, index), {})))
                    self._told[key, index] = values
                for name, gradient in gradients.items():
                    self._own[name].grad = gradient
                if gradients:
                    self._optimizers[key].step()
                for name in gradients:
                    self._own[name].grad = None
            if self._average:
                self._average.update()
        for name in gone:
            self._staged.pop(name, None)

    def on_snapshot(self) -> tuple[Tensors, dict[Any, Any], dict[Any, Any], Tensors]:
        """No copies: the chief commits nothing until it has read this."""
        states = {
            key: {name: optimizer.state[item] for name, item in self._own.items() if item in optimizer.state}
            for key, optimizer in self._optimizers.items()
        }
        groups = {at: _new(settings_of(self._optimizers[at[0]])[at[1]], told) for at, told in self._told.items()}
        return self._own, states, groups, self._average.weights(self._own) if self._average else {}


def _new(now: Mapping[str, Any], then: Mapping[str, Any]) -> dict[str, Any]:
    def same(key: str) -> bool:
        return codec.same(now[key], then[key]) if torch.is_tensor(now[key]) else bool(now[key] == then[key])

    return {key: value for key, value in now.items() if key not in then or not same(key)}


def serve(task: Task, config: RunConfig, spec: TrainSpec, place: Placement) -> None:
    listener = Listener(place.servers[place.index], place.name, Server(task, spec, place.name))
    with contextlib.closing(listener), StopSignals() as signals:
        end = JobEnd(place, reach_chief(place, config, signals.check), signals, listener.close)
        while not end.over.wait(0.2):
            pass
        end.conclude()
