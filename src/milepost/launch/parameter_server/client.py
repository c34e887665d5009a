"""A learner whose parameters live on the servers. The chief and the workers are both one."""

import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from milepost.data.base import MicroBatch
from milepost.errors import ConfigError, some
from milepost.launch.parameter_server.servers import Servers
from milepost.spec.optimizers import sparse_embeddings
from milepost.spec.task import overrides
from milepost.state import weights
from milepost.state.tensor_files import Tensors
from milepost.train.learner import Learner
from milepost.train.update import Updater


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
        self._keep([item for group in self.param_groups for item in group["params"] if item.grad is not None])


class Client(Learner):
    servers: Servers

    def _check(self) -> None:
        if self.spec.freeze_last_steps or self.config.train_distribute != "ddp":
            setting = "freeze_last_steps" if self.spec.freeze_last_steps else "train_distribute"
            raise ConfigError(f"{setting} does not work with parameter servers, and TF_CONFIG has cluster.ps")
        self.token = uuid.uuid4().hex
        """A worker that has died and come back is another trainer."""
        self._updates: list[tuple[Any, Tensors]] | None = None

    def _build_updater(self, task: Any, model: nn.Module, optimizers: Any, spec: Any, device: Any, _: int) -> Updater:
        self.parameters = weights.parameters_of(model)
        self._names = {id(item): name for name, item in self.parameters.items()}
        if any(id(item) not in self._names for each in optimizers.values() for item in members(each)):
            raise ConfigError("with parameter servers, every parameter of the optimizer must be part of the model")
        self._tables = {self._names[id(module.weight)] for module in sparse_embeddings(model)}
        for module in sparse_embeddings(model):
            module.register_forward_pre_hook(self._pull_rows, with_kwargs=True)
        distant = {key: _Distant(each, functools.partial(self._keep, key)) for key, each in optimizers.items()}
        return Updater(task, model, distant, spec, device, 1)  # A bad gradient must be seen before it is sent.

    def shapes(self) -> dict[str, list[int]]:
        return {name: list(parameter.shape) for name, parameter in self.parameters.items()}

    def _keep(self, key: Any, parameters: list[torch.Tensor]) -> None:
        assert self._updates is not None
        gradients: dict[str, Any] = {self._names[id(item)]: item.grad for item in parameters}
        self._updates.append((key, {name: it.coalesce() if it.is_sparse else it for name, it in gradients.items()}))

    def _pull_rows(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._updates is not None:  # Not for the probe, which must see the snapshot.
            self.servers.pull_rows(self._names[id(module.weight)], module.weight, args[0] if args else kwargs["input"])

    def _before_update(self) -> None:
        learning = {name: item for name, item in self.parameters.items() if item.requires_grad}
        self.servers.pull({name: item for name, item in learning.items() if name not in self._tables})
        self._pulled = self._norms()

    def _norms(self) -> dict[str, float]:
        """Only where the user's code has had a chance to write to the parameters."""
        named = {name: item.detach() for name, item in self.parameters.items() if name not in self._tables}
        if not named or not (self.hooks.before_step or self.hooks.after_step or overrides(self.task, "train_step")):
            return {}
        return dict(zip(named, torch.stack(torch._foreach_norm(list(named.values()))).tolist(), strict=True))

    def advance(self, stopping: Callable[[], bool] = lambda: False) -> bool:
        if not super().advance(stopping):
            return False
        if changed := [name for name, norm in self._norms().items() if abs(norm - self._pulled[name]) > 0]:
            raise ConfigError(
                f"{some(changed)} was changed outside the optimizer, and parameter servers would lose that change. "
                "Keep such a tensor in a buffer, or train without cluster.ps."
            )
        return True

    def _stage(self, pieces: Sequence[MicroBatch]) -> str | None:
        """Leave this batch's gradients with the servers. Returns what to commit, or None for a skipped update."""
        updates = self._updates = []
        try:
            self.ctx.outputs = self.updater.step(pieces, self.step + 1, self.ctx.epoch)
        finally:
            self._updates = None
        if not updates:
            return None
        self.servers.stage(self.token, updates)
        return self.token


def members(optimizer: Optimizer) -> list[torch.Tensor]:
    return [item for group in optimizer.param_groups for item in group["params"]]
