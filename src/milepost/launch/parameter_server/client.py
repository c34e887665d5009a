"""A trainer whose parameters live on the servers. The chief and the workers are both one."""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from milepost.data.base import MicroBatch, Source
from milepost.errors import ConfigError, some
from milepost.launch.parameter_server.servers import Servers
from milepost.runtime.distributed.placement import Placement
from milepost.spec.experiment import Experiment
from milepost.spec.optimizers import sparse_embeddings
from milepost.spec.task import overrides
from milepost.state import weights
from milepost.state.optimizer_state import parameters_in
from milepost.state.tensor_files import Tensors
from milepost.train.state import TaskState
from milepost.train.step import Stepper
from milepost.train.strategy import Strategy
from milepost.train.update import Updater, UpdateSetup


class _Distant(Optimizer):
    """Stands in for an optimizer that runs on the servers: a step only sets the gradients aside."""

    _step_supports_amp_scaling = False

    def __init__(self, optimizer: Optimizer, keep: Callable[[list[torch.Tensor]], None]) -> None:
        self._optimizer, self._keep = optimizer, keep

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def step(self, closure: Any = None) -> Any:
        if closure is not None:
            raise ConfigError("an optimizer that takes a closure cannot run on parameter servers")
        self._keep([item for item in parameters_in(self) if item.grad is not None])


class OnServers(Strategy):
    name = "parameter servers"

    def __init__(self, place: Placement) -> None:
        super().__init__()
        self.place, self.rank, self.ranks, self.drives_schedule = (
            place,
            place.index,
            len(place.trainers),
            place.is_chief,
        )
        self.token = uuid.uuid4().hex
        """A worker that has died and come back is another trainer."""
        self.updates: list[tuple[Any, Tensors]] = []
        """For each optimizer that the step has updated so far, the gradients by name."""

    def check(self, experiment: Experiment, source: Source) -> None:
        if experiment.training.freeze_last_steps or experiment.config.train_distribute != "ddp":
            setting = "freeze_last_steps" if experiment.training.freeze_last_steps else "train_distribute"
            raise ConfigError(f"{setting} does not work with parameter servers, and TF_CONFIG has cluster.ps")

    def updater(self, setup: UpdateSetup, check_every: int) -> Updater:
        names = names_by_id(setup.model)
        if any(id(item) not in names for each in setup.optimizers.values() for item in parameters_in(each)):
            raise ConfigError("with parameter servers, every parameter of the optimizer must be part of the model")

        def keep(key: Any, parameters: list[torch.Tensor]) -> None:
            found: dict[str, Any] = {names[id(item)]: item.grad for item in parameters}
            self.updates.append((key, {name: it.coalesce() if it.is_sparse else it for name, it in found.items()}))

        distant = {key: _Distant(each, functools.partial(keep, key)) for key, each in setup.optimizers.items()}
        return Updater(dataclasses.replace(setup, optimizers=distant), 1)  # A bad gradient must not be sent.


def names_by_id(model: nn.Module) -> dict[int, str]:
    return {id(item): name for name, item in weights.parameters_of(model).items()}


def shapes_of(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(parameter.shape) for name, parameter in weights.parameters_of(model).items()}


class Client(Stepper):
    def __init__(self, state: TaskState, strategy: OnServers, connect: Callable[[], Servers]) -> None:
        super().__init__(state)
        self._strategy, self.servers = strategy, connect()
        self.parameters, self._names = weights.parameters_of(state.model), names_by_id(state.model)
        self._tables = {self._names[id(module.weight)] for module in sparse_embeddings(state.model)}
        for module in sparse_embeddings(state.model):
            module.register_forward_pre_hook(self._pull_rows, with_kwargs=True)
        self._pulled: dict[str, float] = {}
        self._updating = False

    def _pull_rows(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._updating:  # Not for the probe, which must see the snapshot.
            self.servers.pull_rows(self._names[id(module.weight)], module.weight, args[0] if args else kwargs["input"])

    def _before_update(self) -> None:
        learning = {name: item for name, item in self.parameters.items() if item.requires_grad}
        self.servers.pull({name: item for name, item in learning.items() if name not in self._tables})
        self._pulled = self._norms()

    def _norms(self) -> dict[str, float]:
        """Only where the user's code has had a chance to write to the parameters."""
        named = {name: item.detach() for name, item in self.parameters.items() if name not in self._tables}
        if not named or not (
            self.state.hooks.before_step or self.state.hooks.after_step or overrides(self.state.task, "train_step")
        ):
            return {}
        return dict(zip(named, torch.stack(torch._foreach_norm(list(named.values()))).tolist(), strict=True))

    def _step(self, stopping: Callable[[], bool]) -> bool:
        if not super()._step(stopping):
            return False
        if changed := [name for name, norm in self._norms().items() if abs(norm - self._pulled[name]) > 0]:
            raise ConfigError(
                f"{some(changed)} was changed outside the optimizer, and parameter servers would lose that change. "
                "Keep such a tensor in a buffer, or train without cluster.ps."
            )
        return True

    def _stage(self, pieces: Sequence[MicroBatch]) -> str | None:
        """Leave this batch's gradients with the servers. Returns what to commit, or None for a skipped update."""
        ctx, strategy = self.state.ctx, self._strategy
        strategy.updates, self._updating = [], True
        try:
            ctx.outputs = self.state.updater.step(pieces, ctx.step + 1, ctx.epoch)
        finally:
            self._updating = False
        if not strategy.updates:
            return None
        self.servers.stage(strategy.token, strategy.updates)
        return strategy.token
