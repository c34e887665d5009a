"""Putting what a task holds beside its model on the model's device: its state, and modules such as a criterion."""

import contextlib
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from milepost.data import nested
from milepost.runtime.codec import is_sharded
from milepost.spec.task import Task
from milepost.state.preserve import reachable

ON_HOST = "on_host"
"""In a checkpoint's facts about the task: the places in its state of the tensors that it kept off the accelerator."""


def host_tensors(state: Any, device: torch.device) -> dict[str, list[str]]:
    found = [path for path, leaf in nested.leaves(state) if isinstance(leaf, torch.Tensor) and leaf.is_cpu]
    return {ON_HOST: found} if found and device.type != "cpu" else {}


def moved_state(state: Any, device: torch.device, on_host: Collection[str] = ()) -> Any:
    """The same object, if nothing has to move. A vector of bytes is a generator's state, which must be on the host."""

    def strays(path: str, leaf: Any) -> bool:
        if not isinstance(leaf, torch.Tensor) or path in on_host or is_sharded(leaf):
            return False
        return leaf.device != device and (leaf.dtype, leaf.ndim) != (torch.uint8, 1)

    moving = {id(leaf) for path, leaf in nested.leaves(state) if strays(path, leaf)}
    if not moving:
        return state
    return nested.map_leaves(lambda leaf: nested.to_device(leaf, device) if id(leaf) in moving else leaf, state)


def place(task: Task, device: torch.device, *networks: nn.Module) -> contextlib.ExitStack:
    """Closing the result moves it all back. `networks` are placed by their owners, even where the task holds them."""
    undo = contextlib.ExitStack()
    held = [item for item in (task, *reachable(task)) if isinstance(item, nn.Module)]
    placed = {module for network in networks for module in network.modules()} if held else set()
    for module in (module for root in held for module in root.modules() if module not in placed):
        tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if was := next((item.device for item in tensors if item.device != device and not is_sharded(item)), None):
            _move(module, device)
            undo.callback(_move, module, was)
    if (moved := moved_state(state := task.state_dict(), device)) is not state:
        task.load_state_dict(moved)
        undo.callback(task.load_state_dict, state)
    return undo


def _move(module: nn.Module, device: torch.device) -> None:
    module._apply(lambda tensor: tensor.to(device), recurse=False)
