"""Keeping the ranks' copies of a model the same."""

import torch
import torch.distributed as dist
from torch import nn

from milepost.errors import some
from milepost.notices import warn
from milepost.runtime.distributed.group import Group


def copy_from_chief(model: nn.Module, group: Group) -> None:
    """The seed gives every rank the same start, unless the task draws on something else."""
    for tensor in (*model.parameters(), *model.buffers()):
        values = tensor.detach().cpu().contiguous()
        dist.broadcast(values, 0, group=group.channel)
        tensor.data.copy_(values)


def check_replicas(model: nn.Module, group: Group) -> None:
    """A hook that changes the weights on one rank only would otherwise go unseen."""
    named = {name: item.detach() for name, item in model.named_parameters()}
    found = torch.stack(torch._foreach_norm(list(named.values()))).double().cpu()
    for rank, theirs in enumerate(group.collect(found)):
        if apart := [name for name, same in zip(named, theirs.isclose(found, 1e-4, 0, True), strict=True) if not same]:
            warn(f"{some(apart, 3)} on {group.names[rank]} is no longer the chief's, whose weights are the ones saved")
            return
