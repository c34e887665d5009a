"""Putting what a task holds beside its model on the model's device: its state, and modules such as a criterion."""

import contextlib
import functools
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
_GENERATOR_BYTES = (16, 44, 5056)
"""CUDA's and XPU's, MPS's, and the CPU's."""


def host_tensors(state: Any, device: torch.device) -> dict[str, list[str]]:
    found = [path for path, leaf in nested.leaves(state) if isinstance(leaf, torch.Tensor) and leaf.is_cpu]
    return {ON_HOST: found} if found and device.type != "cpu" else {}


def _strays(item: Any, device: torch.device) -> bool:
    """A generator's state must be on the host."""
    if not isinstance(item, torch.Tensor) or item.device == device or is_sharded(item):
        return False
    return not (item.dtype == torch.uint8 and item.ndim == 1 and len(item) in _GENERATOR_BYTES)


def moved_state(state: Any, device: torch.device, on_host: Collection[str] = ()) -> Any:
    """The same object, if nothing has to move."""
    moving = {id(leaf) for path, leaf in nested.leaves(state) if path not in on_host and _strays(leaf, device)}
    return _with_moved(state, moving, device)


def on_accelerator(state: Any) -> list[str]:
    """The places of such tensors in the state of a hook or another object, for `put_back`."""
    return [path for path, leaf in nested.leaves(state) if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]


def put_back(state: Any, places: Collection[str], device: torch.device) -> Any:
    moving = {id(leaf) for path, leaf in nested.leaves(state) if path in places} if places else ()
    return _with_moved(state, moving, device)


def _with_moved(state: Any, moving: Collection[int], device: torch.device) -> Any:
    if not moving:
        return state
    return nested.map_leaves(lambda leaf: nested.to_device(leaf, device) if id(leaf) in moving else leaf, state)


def place(task: Task, device: torch.device, *networks: nn.Module) -> contextlib.ExitStack:
    """Closing the result moves it all back. `networks` are placed by their owners, even where the task holds them."""
    undo, shared = contextlib.ExitStack(), (item for cls in type(task).__mro__ for item in vars(cls).values())
    held = [item for item in (task, *reachable(task), *shared) if isinstance(item, nn.Module)]
    placed = {module for network in networks for module in network.modules()} if held else set()
    for module in held:
        _place_module(module, device, placed, undo)
    if moved_state(state := task.state_dict(), device) is state:
        return undo
    # The attributes themselves, for a `load_state_dict` that copies into them.
    strays = {leaf.data_ptr() for _, leaf in nested.leaves(state) if _strays(leaf, device)}
    for key, item in list(vars(task).items()):
        if _strays(item, device) and item.data_ptr() in strays:
            own = nested.to_device(item.detach(), device).requires_grad_(item.requires_grad)
            vars(task)[key] = nn.Parameter(own, item.requires_grad) if isinstance(item, nn.Parameter) else own
            undo.callback(vars(task).__setitem__, key, item)
    if (moved := moved_state(state := task.state_dict(), device)) is not state:
        task.load_state_dict(moved)
        undo.callback(task.load_state_dict, state)
    return undo


def _place_module(module: nn.Module, device: torch.device, placed: set[nn.Module], undo: contextlib.ExitStack) -> None:
    if module in placed:
        return
    whole = placed.isdisjoint(module.modules())
    parts = list(module.modules()) if whole else [module]
    for child in () if whole else module.children():
        _place_module(child, device, placed, undo)
    # A metric's states are neither parameters nor buffers.
    tensors = (
        item for part in parts for each in (part._parameters, part._buffers, vars(part)) for item in each.values()
    )
    if was := next((item.device for item in tensors if item is not None and _strays(item, device)), None):
        for part in parts:  # Some backends make new parameters, and an optimizer has the old ones.
            undo.callback(part._parameters.update, dict(part._parameters))
        apply: Any = module._apply if whole else functools.partial(module._apply, recurse=False)
        apply(lambda tensor: nested.to_device(tensor, device))
        undo.callback(apply, lambda tensor: tensor.to(was))


def move_constants(model: nn.Module, device: torch.device) -> None:
    """Plain tensors that a module keeps on an accelerator, which `to` leaves behind."""
    for own in (vars(module) for module in model.modules()):
        own.update({key: item.to(device) for key, item in own.items() if _strays(item, device) and not item.is_cpu})


def hint(error: Exception) -> str:
    where = ". A task's tensors follow the model if they are in its state_dict, or in a module that it holds."
    return where * ("on the same device" in str(error))
