"""Running a model without leaving a trace in it, even where its forward pass updates state in test mode."""

import collections
import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from milepost.state.tensor_files import Tensors
from milepost.state.weights import plain_name

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (list, dict, set, collections.deque)


class _RawAccess(TorchFunctionMode):
    """Notes the tensors whose `.data` is taken. A write through `.data` leaves no mark on the version counter."""

    def __init__(self) -> None:
        super().__init__()
        self.touched: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.data:
            self.touched.add(id(args[0]))
        return func(*args, **(kwargs or {}))


def generators_in(model: nn.Module) -> list[Any]:
    return [value for module in model.modules() for value in vars(module).values() if isinstance(value, _GENERATORS)]


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextlib.contextmanager
def preserved(model: nn.Module, saved: Tensors | None = None, *, watch: bool = True) -> Iterator[None]:
    """Put back every module's mode, attributes, buffers, parameters and generators after the block.

    Tensors that `saved` holds by name are restored from it, and only if they were written to. The others are copied
    first. With `saved`, which callers have at hand anyway, a large model costs no copy. Watching for writes
    through `.data` slows every operation a little, and a caller that loads new weights next can do without it.
    """
    named = {**dict(model.named_parameters()), **dict(model.named_buffers())} if saved else {}
    backups = {
        id(tensor): saved[plain_name(name)] for name, tensor in named.items() if saved and plain_name(name) in saved
    }
    access, undo = _RawAccess(), list[Callable[[], None]]()
    seen: set[int] = set()
    for module in model.modules():
        undo.append(_container_undo(vars(module)))
        for key, value in vars(module).items():
            if key not in _BOOKKEEPING:
                _remember(value, undo, seen, backups, access)
    try:
        with access if backups and watch else contextlib.nullcontext():
            yield
    finally:
        with torch.no_grad():
            for step in undo:
                step()


def _remember(
    value: Any, undo: list[Callable[[], None]], seen: set[int], backups: Mapping[int, torch.Tensor], access: _RawAccess
) -> None:
    if value is None or isinstance(value, int | float | str | nn.Module) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        if not nn.parameter.is_lazy(value):
            undo.append(_tensor_undo(value, backups.get(id(value)), access))
    elif isinstance(value, _GENERATORS):
        if not isinstance(value, random.SystemRandom):
            state = generator_state(value)
            undo.append(lambda: set_generator_state(value, state))
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        before = value.copy()
        undo.append(lambda: np.copyto(value, before))
    elif isinstance(value, (*_CONTAINERS, tuple)):
        if not isinstance(value, tuple):
            undo.append(_container_undo(value))
        for item in value.values() if isinstance(value, dict) else value:
            _remember(item, undo, seen, backups, access)


def _container_undo(container: Any) -> Callable[[], None]:
    before = dict(container) if isinstance(container, dict) else list(container)

    def undo() -> None:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(before)

    return undo


def _tensor_undo(tensor: torch.Tensor, backup: torch.Tensor | None, access: _RawAccess) -> Callable[[], None]:
    data, version = tensor.data, tensor._version
    values = data.clone() if backup is None else backup

    def undo() -> None:
        tensor.data = data
        if backup is None and (data.layout != torch.strided or torch.equal(data, values)):
            return  # An expanded tensor cannot be written to, and so is never changed.
        if backup is None or tensor._version != version or id(tensor) in access.touched:
            data.copy_(values)

    return undo


@contextlib.contextmanager
def task_state(task: Any, state: Any = None) -> Iterator[None]:
    """Give a stateful task `state` for the block, if there is one, and its own state back afterwards."""
    if not hasattr(task, "state_dict"):
        yield
        return
    before = copy.deepcopy(task.state_dict())
    try:
        if state is not None:
            task.load_state_dict(copy.deepcopy(state))
        yield
    finally:
        task.load_state_dict(before)
