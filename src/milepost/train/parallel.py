"""One update from the gradients of several ranks. It is that of the whole batch in one process, within rounding."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from milepost.errors import ConfigError, some
from milepost.notices import say, warn
from milepost.runtime.distributed import sharding
from milepost.runtime.distributed.group import Group
from milepost.spec.optimizers import sparse_embeddings
from milepost.spec.task import Loss, as_sum
from milepost.train.buckets import Buckets
from milepost.train.update import LossFunction, Updater, UpdateSetup, at_least_something

_SUMS = 64
"""The count, the loss, and room for its parts."""


class _Parallel(Updater, abc.ABC):
    def __init__(self, group: Group, setup: UpdateSetup, check_every: int) -> None:
        super().__init__(setup, check_every)
        self._group, self._merged = group, False
        for optimizer in self.optimizers.values():
            optimizer.register_step_pre_hook(self._refuse_unmerged)

    def _refuse_unmerged(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._merged:
            raise ConfigError("on several ranks, train_step must update through step.update, which merges gradients")

    def update(self, loss: LossFunction, optimizer: Any = None, name: str = "loss") -> None:
        self._merged = True
        try:
            super().update(loss, optimizer, name)
        finally:
            self._merged = False

    def _gradients(self, function: LossFunction, name: str, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        """The global count arrives with the gradients. Until then each pass is scaled by a guess at it."""
        sums: dict[str, Any] = {}
        count: Any = 0
        for index, (batch, examples) in enumerate(self._pieces, 1):
            loss = self._loss(function, batch, examples)
            if name not in self.guesses:
                most = self._group.all_max(float(loss.count) * len(self._pieces) * self._group.size)[0]
                self.guesses[name] = 2.0 ** round(math.log2(most or 1))  # A power of two changes no bit but the scale.
            self._before_backward(name, parameters, loss.total, last=index == len(self._pieces))
            self._backward(loss.total * (bool(examples) / self.guesses[name]))
            count = count + loss.count * bool(examples)
            for part, total in {name: loss.total, **loss.parts}.items():
                sums[part] = sums.get(part, 0) + total.detach() * bool(examples)
        names = [name, *sorted(sums.keys() - {name})][: _SUMS - 1]
        own = torch.zeros(_SUMS, dtype=sums[name].dtype, device=self._device)
        for index, value in enumerate([count, *(sums[part] for part in names)]):
            own[index].fill_(value)
        totals = self._merge(name, parameters, own)
        count = at_least_something(totals[0])
        self._scale(name, parameters, self.guesses[name] / count)
        self._outputs.update(zip(names, totals[1 : len(names) + 1] / count, strict=True))
        return torch.as_tensor(self._outputs[name])

    def _loss(self, function: LossFunction, batch: Any, examples: int) -> Loss:
        def work() -> tuple[torch.Tensor, Any, Mapping[str, torch.Tensor]]:
            with self._autocast():
                loss = as_sum(function(self._model, batch), examples or 1)
            return loss.total, loss.count, loss.parts

        return Loss(*sharding.call(self._model, work))

    @abc.abstractmethod
    def _before_backward(self, name: str, parameters: Sequence[torch.Tensor], loss: torch.Tensor, last: bool) -> None:
        pass

    @abc.abstractmethod
    def _merge(self, name: str, parameters: Sequence[torch.Tensor], sums: torch.Tensor) -> torch.Tensor:
        """Finish summing the gradients over the ranks. Returns the same of `sums`."""

    @abc.abstractmethod
    def _scale(self, name: str, parameters: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
        pass


class Replicated(_Parallel):
    """Every rank holds the whole model."""

    def __init__(self, group: Group, setup: UpdateSetup, check_every: int) -> None:
        super().__init__(group, setup, check_every)
        self._buckets: dict[str, Buckets] = {}
        self._sparse = {id(module.weight) for module in sparse_embeddings(self._model)}
        # Its collectives would come before a bucket on one rank, and after it on a rank that took another branch.
        # NCCL may deadlock on that even in separate groups, so the buckets wait for the end of the backward pass.
        self._overlaps = not any(
            isinstance(item, nn.SyncBatchNorm) and not isinstance(item, _PlainBatchNorm)
            for item in self._model.modules()
        )

    def _before_backward(self, name: str, parameters: Sequence[torch.Tensor], loss: torch.Tensor, last: bool) -> None:
        if not last:
            return
        dense = [item for item in parameters if item.requires_grad and id(item) not in self._sparse]
        buckets = self._buckets.get(name)
        if buckets is None or list(map(id, buckets.parameters)) != list(map(id, dense)):  # A hook may thaw a block.
            if buckets:
                buckets.close()
            buckets = self._buckets[name] = Buckets(dense, self._device, _SUMS, self._group)
        if self._overlaps:
            buckets.arm()

    def _sparse_among(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [item for item in parameters if id(item) in self._sparse] if self._sparse else []

    def _merge(self, name: str, parameters: Sequence[torch.Tensor], sums: torch.Tensor) -> torch.Tensor:
        if tables := self._sparse_among(parameters):
            everyones = self._group.gather([table.grad for table in tables])
            for table, gradients in zip(tables, zip(*everyones, strict=True), strict=True):
                given = [gradient for gradient in gradients if gradient is not None]
                table.grad = sum(given[1:], given[0]).to(self._device) if given else None
        return self._buckets[name].reduce(sums)

    def _scale(self, name: str, parameters: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
        self._buckets[name].scale(factor)
        for table in self._sparse_among(parameters):
            if table.grad is not None:
                table.grad.mul_(factor)


class Sharded(_Parallel):
    """Every rank holds a shard of each parameter, and FSDP has left it the mean of the ranks' gradients for that."""

    def __init__(self, group: Group, setup: UpdateSetup, check_every: int) -> None:
        super().__init__(group, setup, check_every)
        if any("adafactor" in type(optimizer).__name__.lower() for optimizer in self.optimizers.values()):
            raise ConfigError(
                "Adafactor's state cannot be sharded as its parameters are. Use ddp, or another optimizer."
            )

    def _gradients(self, function: LossFunction, name: str, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        with self._autocast():
            kind = self._device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        with sharding.gathering_in(self._model, dtype):
            return super()._gradients(function, name, parameters)

    def _before_backward(self, name: str, parameters: Sequence[torch.Tensor], loss: torch.Tensor, last: bool) -> None:
        if not loss.requires_grad:
            raise ConfigError("under fsdp every loss must depend on the model. For no targets, multiply it by 0.")

    def _merge(self, name: str, parameters: Sequence[torch.Tensor], sums: torch.Tensor) -> torch.Tensor:
        used, learning = sharding.take_used(self._model), [item for item in parameters if item.requires_grad]
        own = [id(item) in used for item in learning]
        dist.all_reduce(
            totals := torch.cat([sums, torch.tensor(own, dtype=sums.dtype).to(sums.device, non_blocking=True)])
        )
        for parameter, users in zip(learning, () if all(own) else totals[_SUMS:].tolist(), strict=False):
            if not users:  # As in one process, the optimizer passes over it.
                parameter.grad = None
            elif users < self._group.size and not sharding.fills_unused():
                raise ConfigError("the ranks have used different parameters, which this torch's fsdp cannot merge")
        return totals[:_SUMS]

    def _scale(self, name: str, parameters: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
        if gradients := [sharding.local(item.grad) for item in parameters if item.grad is not None]:
            torch._foreach_mul_(gradients, factor * self._group.size)

    def _local(self, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(sharding.local, gradients))

    def _norms(self, gradients: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        square = torch.stack(torch._foreach_norm(list(gradients))).float().square().sum()
        dist.all_reduce(square)
        return [square.sqrt()]


class _PlainBatchNorm(nn.SyncBatchNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return nn.modules.batchnorm._BatchNorm.forward(self, input)


def settle_batch_norm(model: nn.Module, wanted: bool, group: Group, device: torch.device) -> None:
    """Classes are changed in place. torch's conversion makes new modules, which the task's references would miss."""
    norms = {name: item for name, item in model.named_modules() if isinstance(item, nn.modules.batchnorm._BatchNorm)}
    if device.type != "cuda":
        if (wanted and norms) or any(isinstance(item, nn.SyncBatchNorm) for item in norms.values()):
            say(f"sync_bn needs CUDA devices, so on {device.type} each process uses plain BatchNorm")
        for module in norms.values():
            if type(module) is nn.SyncBatchNorm and group.size > 1:
                module.__class__ = _PlainBatchNorm
    elif wanted and group.size > 1:
        for module in norms.values():
            if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                module.__class__, vars(module)["process_group"] = nn.SyncBatchNorm, None
        if left := [name for name, module in norms.items() if not isinstance(module, nn.SyncBatchNorm)]:
            warn(f"sync_bn leaves {some(left)} as it is: convert a subclass of BatchNorm in build_model")
