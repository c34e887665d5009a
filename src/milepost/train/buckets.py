"""Summing gradients over the ranks, in flat buckets that leave while the backward pass is still running.

torch's `DistributedDataParallel` lays its buckets out anew after a process's first step, so with three or more ranks
the first step after a resume adds in another order than the unbroken run's did. This layout never changes.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from milepost.errors import ConfigError
from milepost.runtime.distributed.group import Group

BUCKET_BYTES = 25 * 2**20
_ONE_ROUND_BYTES = 2**20
"""Up to this much in all, gloo is several times as fast sending a bucket to every rank as reducing it round a ring."""


class _Bucket:
    def __init__(self, parameters: Sequence[torch.Tensor], dtype: torch.dtype, device: torch.device, more: int) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.parameters, self.flat = parameters, torch.zeros(sum(sizes) + more, dtype=dtype, device=device)
        *spans, self.rest = self.flat.split([*sizes, more])
        # Fused optimizers walk raw memory, so a gradient must be laid out as its parameter is.
        self.views = [
            span.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for span, parameter in zip(spans, parameters, strict=True)
        ]
        self.awaited = 0

    def send(self, channel: Any) -> Callable[[], object]:
        """Returns a function that waits for the sums."""
        views, gradients = [], []
        for view, parameter in zip(self.views, self.parameters, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                views.append(view)
                gradients.append(parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad)
        if views:
            torch._foreach_copy_(views, gradients)
        flat, ranks = self.flat, dist.get_world_size()
        if not flat.is_cpu or flat.nbytes * ranks > _ONE_ROUND_BYTES:
            return dist.all_reduce(flat, group=channel, async_op=True).wait
        rows = flat.new_empty((ranks, len(flat)))
        work: Any = dist.all_to_all_single(rows, flat.repeat(ranks, 1), group=channel, async_op=True)
        return lambda: (work.wait(), torch.sum(rows, 0, out=flat))


class Buckets:
    """The last bucket also carries a few other sums, so that a small model's step takes a single collective."""

    def __init__(self, parameters: Sequence[torch.Tensor], device: torch.device, sums: int, group: Group) -> None:
        self.parameters, self._sums, self._group = parameters, sums, group
        runs: list[list[torch.Tensor]] = [[]]
        size = 0
        for parameter in reversed(parameters):  # About the order in which a backward pass reaches them.
            if runs[-1] and (size >= BUCKET_BYTES or parameter.dtype != runs[-1][0].dtype):
                runs.append([])
                size = 0
            runs[-1].append(parameter)
            size += parameter.nbytes
        last = runs.pop() if not runs[-1] or runs[-1][0].dtype in (torch.float32, torch.float64) else []
        self._early = [_Bucket(run, run[0].dtype, device, 0) for run in runs]
        self._last = _Bucket(last, last[0].dtype if last else torch.float32, device, sums + len(parameters))
        self._sent: list[Callable[[], object]] = []
        self._armed = False
        self._idle: Collection[int] = ()
        """By id, the parameters that no rank used in the last update. No bucket waits for them."""
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._arrived, bucket))
            for bucket in self._early
            for parameter in bucket.parameters
        ]

    def arm(self) -> None:
        """The coming backward pass is the update's last."""
        self._armed = True
        for bucket in self._early:
            bucket.awaited = len(bucket.parameters) - len(self._idle_in(bucket))

    def _idle_in(self, bucket: _Bucket) -> set[int]:
        return {id(item) for item in bucket.parameters if id(item) in self._idle} if self._idle else set()

    def _arrived(self, bucket: _Bucket, parameter: torch.Tensor) -> None:
        if not self._armed or id(parameter) in self._idle:
            return
        bucket.awaited -= 1
        if bucket.awaited < 0:
            raise ConfigError("a gradient arrived twice in one backward pass. Checkpoint with use_reentrant=False.")
        # In one order on every rank, even where they have used different parameters.
        while len(self._sent) < len(self._early) and not (following := self._early[len(self._sent)]).awaited:
            self._sent.append(following.send(self._group.gradients))

    def reduce(self, sums: torch.Tensor) -> torch.Tensor:
        """Replace each gradient by its sum over the ranks. Returns the same of `sums`."""
        sent, self._sent, self._armed = self._sent, [], False
        unused = [index for index, parameter in enumerate(self.parameters) if parameter.grad is None]
        channel, totals, users = self._group.gradients, self._last.rest[: self._sums], self._last.rest[self._sums :]
        if apart := not users.is_cpu:  # Reading them from the device would wait for it.
            users = torch.empty(len(users), dtype=torch.float32, device="cpu")
        totals.copy_(sums)
        users.fill_(1)
        if unused:
            users[unused] = 0
        sent += [bucket.send(channel) for bucket in (*self._early[len(sent) :], self._last)]
        if apart:
            dist.all_reduce(users, group=self._group.channel)
        for wait in sent:
            wait()
        # What no rank has used keeps no gradient, so that the optimizer passes over it as it would in one process.
        idle: set[int] = set()
        if unused:
            idle = {id(item) for item, count in zip(self.parameters, users.tolist(), strict=True) if not count}
        for bucket in self._early:
            if self._idle_in(bucket) - idle:  # It may have left without a gradient that was not expected.
                bucket.send(channel)()
        self._idle = idle
        for bucket in (*self._early, self._last):
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                parameter.grad = None if id(parameter) in idle else view
        return torch.clone(totals)

    def scale(self, factor: torch.Tensor) -> None:
        if factor.is_cpu and factor == 1:
            return
        for bucket in (*self._early, self._last):
            bucket.flat.mul_(factor)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
