"""Keeping the ranks' copies of a model the same."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from milepost.errors import some
from milepost.notices import warn
from milepost.runtime.distributed.group import Group


def copy_from_chief(model: nn.Module, group: Group) -> None:
    """The seed gives every rank the same start, unless the task draws on something else."""
    for tensor in (*model.parameters(), *model.buffers()):
        values = tensor.detach().cpu().contiguous()
        dist.broadcast(values, 0, group=group.channel)
        tensor.data.copy_(values)


def lay_out_buckets(ddp: Any, args: Any, kwargs: Any) -> bool:
    """Give a resumed `DistributedDataParallel` the buckets that an unbroken one has, by a pass that updates nothing.

    It lays them out anew after a process's first backward pass, which on three or more ranks changes the order of sums.
    """

    def total(module: nn.Module) -> Any:
        return sum(leaf.sum() for leaf in tree_leaves(module(*args, **kwargs)) if getattr(leaf, "requires_grad", False))

    try:  # First without the wrapper, which could not recover from a parameter that gets no gradient.
        torch.autograd.grad(total(ddp.module), [item for item in ddp.parameters() if item.requires_grad])
    except (RuntimeError, TypeError, ValueError):
        return False
    total(ddp).backward()
    ddp.zero_grad()
    return True


def check_replicas(model: nn.Module, group: Group) -> None:
    """A hook that changes the weights on one rank only would otherwise go unseen."""
    named = {name: item.detach() for name, item in model.named_parameters()}
    found = torch.stack(torch._foreach_norm(list(named.values()))).double().cpu()
    for rank, theirs in enumerate(group.collect(found)):
        if apart := [name for name, same in zip(named, theirs.isclose(found, 1e-4, 0, True), strict=True) if not same]:
            warn(f"{some(apart, 3)} on {group.names[rank]} is no longer the chief's, whose weights are the ones saved")
            return
