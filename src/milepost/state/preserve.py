"""Running a model without leaving a trace in it or its task, even where they update state in test mode."""

import collections
import contextlib
import copy
import functools
import operator
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from milepost.run.references import is_users_own
from milepost.runtime.distributed.sharding import is_sharded
from milepost.state.tensor_files import Tensors
from milepost.state.weights import plain_name

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
_MOST_ITEMS = 256
_MOST_BYTES = 2**24
"""A plain array that is larger than this is taken for data, and is not copied."""


def reachable(owner: Any, depth: int = 3) -> Iterator[Any]:
    """An object's attributes, and what lies in its short containers and in the user's own helper objects."""
    if isinstance(owner, (tuple, *_CONTAINERS)):
        inside = () if len(owner) > _MOST_ITEMS else owner.values() if isinstance(owner, dict) else owner
    else:
        inside = [value for key, value in vars(owner).items() if key not in _BOOKKEEPING]
    for value in inside:
        if value is not None and not isinstance(value, (int, float, str)):
            yield value
            if depth and (isinstance(value, (tuple, *_CONTAINERS)) or _is_helper(value)):
                yield from reachable(value, depth - 1)


def generators_in(model: nn.Module, task: Any) -> list[Any]:
    found = (item for owner in (*model.modules(), task) for item in reachable(owner))
    return list({id(item): item for item in found if isinstance(item, GENERATORS)}.values())


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        generator.setstate(state) if isinstance(generator, random.Random) else generator.set_state(state)


class _RawAccess(TorchFunctionMode):
    """Notes the tensors whose `.data` is taken. A write through `.data` leaves no mark on the version counter."""

    def __init__(self) -> None:
        super().__init__()
        self.touched: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.data:
            self.touched.add(id(args[0]))
        return func(*args, **(kwargs or {}))


class _Memory:
    """Remembers objects as they are, and puts them back."""

    def __init__(self, backups: Mapping[int, torch.Tensor]) -> None:
        """A tensor with a backup, by id, is not copied, and is restored only if it was written to."""
        self.backups, self.access = backups, _RawAccess()
        self._undo: list[Callable[[], object]] = []
        self._seen: set[int] = set()

    def module(self, root: nn.Module) -> None:
        for module in root.modules():
            self._undo.append(functools.partial(setattr, module, "training", module.training))
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if id(tensor) not in self._seen:
                    self._seen.add(id(tensor))
                    self._tensor(tensor)
            if not isinstance(module, torch.jit.ScriptModule):  # Whose state lives in C++, and not in `vars`.
                self.container(vars(module))
                self._each(value for key, value in vars(module).items() if key not in _BOOKKEEPING)

    def _each(self, values: Iterable[Any]) -> None:
        for value in values:
            self.value(value)

    def value(self, value: Any) -> None:
        if value is None or isinstance(value, (int, float, str, nn.Module)) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if value.numel() * value.element_size() <= _MOST_BYTES:
                self._tensor(value)
        elif isinstance(value, (tuple, *_CONTAINERS)):
            if not isinstance(value, tuple):
                self.container(value)
            self._each(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, GENERATORS):
            self._undo.append(functools.partial(set_generator_state, value, generator_state(value)))
        elif isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _MOST_BYTES:
            self._undo.append(functools.partial(np.copyto, value, value.copy()))
        elif _is_helper(value):
            self.value(vars(value))

    def container(self, container: Any) -> None:
        base: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))  # A subclass may be read-only.
        mapping = isinstance(container, dict)
        before = [*container, *container.values()] if mapping else list(container)

        def undo() -> None:
            now = [*container, *container.values()] if mapping else list(container)
            if len(now) == len(before) and all(map(operator.is_, now, before)):
                return
            base.clear(container)
            if mapping:
                for key, item in zip(before, before[len(before) // 2 :], strict=False):
                    base.__setitem__(container, key, item)
            else:
                (base.update if base is set else base.extend)(container, before)

        self._undo.append(undo)

    def _tensor(self, tensor: torch.Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_inference() or tensor.layout != torch.strided:
            return
        if is_sharded(tensor):  # Modules get a gathered copy, so no write of theirs reaches the shard.
            return
        data, version, backup = tensor.data, tensor._version, self.backups.get(id(tensor))
        values = data.clone() if backup is None else backup

        def undo() -> None:
            tensor.data = data
            # BatchNorm writes its statistics without touching the version, so copies are compared.
            marked = tensor._version != version or id(tensor) in self.access.touched
            if not _equal(data, values) if backup is None else marked:
                data.copy_(values)

        self._undo.append(undo)

    def restore(self) -> None:
        # The steps refer to this object. Left in that cycle, a whole checkpoint would wait for the garbage collector.
        steps, self._undo = self._undo, []
        with torch.no_grad():
            for step in steps:
                step()


def _equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    return torch.equal(left, right) or bool(((left == right) | (left.isnan() & right.isnan())).all())


def _is_helper(value: Any) -> bool:
    own = type(value) is types.SimpleNamespace or is_users_own(type(value).__module__)
    return own and hasattr(value, "__dict__") and not isinstance(value, (nn.Module, type))


@contextlib.contextmanager
def preserved(model: nn.Module, saved: Tensors | None = None, *, watch: bool = True) -> Iterator[None]:
    """Put back every module's mode, attributes, buffers, parameters and generators after the block.

    Parameters that `saved` holds by name are restored from it, so that a large model costs no copy. Watching for
    writes through `.data` slows every operation a little. A caller that loads new weights next can do without it.
    """
    named = ((plain_name(name), parameter) for name, parameter in model.named_parameters())
    memory = _Memory({id(parameter): saved[name] for name, parameter in named if name in saved} if saved else {})
    memory.module(model)
    try:
        # Even with nothing saved: under any such mode attention leaves its fast path, and the last bits move.
        with memory.access if saved is not None and watch else contextlib.nullcontext():
            yield
    finally:
        memory.restore()


@contextlib.contextmanager
def gradients_aside(model: nn.Module) -> Iterator[None]:
    """A backward pass in the block neither adds to the parameters' gradients nor leaves any."""
    before = [(item, item.grad) for item in model.parameters()] if torch.is_grad_enabled() else []
    for parameter, _ in before:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in before:
            parameter.grad = gradient


@contextlib.contextmanager
def task_state(task: Any, state: Any = None) -> Iterator[None]:
    """For the block, give a task `state`, if there is any, and put the modules that it holds in test mode.

    Afterwards its state, attributes, arrays, modules and generators are put back. What it has added to a list or a
    dictionary of its own stays, since that is how people keep logs and caches.
    """
    found = list(reachable(task))
    held = [value for value in found if isinstance(value, nn.Module)]
    weights = [item for module in held for item in module.parameters() if not nn.parameter.is_lazy(item)]
    memory = _Memory({id(item): item.data for item in weights})  # A teacher's weights are large, and stay as they are.
    memory.container(vars(task))
    for value in found:
        if isinstance(value, (torch.Tensor, np.ndarray, *GENERATORS)):
            memory.value(value)
        elif _is_helper(value):
            memory.container(vars(value))
    for module in held:
        memory.module(module)
    before = copy.deepcopy(task.state_dict())
    try:
        if state is not None and before is not None:
            task.load_state_dict(copy.deepcopy(state))
        for module in held:
            module.eval()
        yield
    finally:
        if before is not None:
            task.load_state_dict(before)
        memory.restore()
