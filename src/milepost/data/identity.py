"""Digests of data and of code, so that a change in either is noticed."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, TensorDataset

from milepost.data import nested
from milepost.data.batching import Batching
from milepost.runtime.wire import raw_bytes


class DataDigest:
    """Hashes each field of the batches as one long column, so that it does not matter where the batches divide."""

    def __init__(self) -> None:
        self._columns: dict[str, xxhash.xxh3_128] = {}

    def add(self, batch: Any) -> None:
        self._add("", batch, per_example=False)

    def _add(self, path: str, value: Any, per_example: bool, depth: int = 0) -> None:
        if (inside := nested.children(value)) is not None:
            listed = per_example and isinstance(value, list | tuple)
            for key, item in inside.items():
                self._add(f"{path}/{'*' if listed else key}", item, True, depth)
        elif isinstance(value, torch.Tensor):
            self._feed(f"{path}:{value.dtype}:{tuple(value.shape[1:])}", raw_bytes(value))
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
            self._add(path, value.tolist(), True, depth)
        elif hasattr(value, "tobytes"):  # NumPy's arrays and Pillow's images.
            self._feed(path, value.tobytes())
        elif hasattr(value, "__dict__") and depth < 4:
            self._add(path, vars(value), True, depth + 1)
        else:
            plain = value is None or isinstance(value, int | float | str | bytes)
            self._feed(path, (repr(value) if plain or hasattr(value, "__fspath__") else type(value).__name__).encode())
            self._feed(path, b"\0")

    def _feed(self, column: str, data: bytes | memoryview) -> None:
        self._columns.setdefault(column, xxhash.xxh3_128()).update(data)

    def hexdigest(self) -> str:
        columns = sorted((name, column.hexdigest()) for name, column in self._columns.items())
        return xxhash.xxh3_128_hexdigest(repr(columns).encode())


def digest_data(batches: Iterable[Any]) -> str:
    digest = DataDigest()
    for batch in batches:
        digest.add(batch)
    return digest.hexdigest()


_LIBRARIES = ("typing", "dataclasses", "torch", "torchmetrics", "torchvision", "timm", "transformers", "milepost")


def digest_code(objects: Iterable[object]) -> dict[str, str]:
    """By class name, a digest of the methods of the user's own classes behind these objects.

    It is taken from bytecode, which ignores comments and layout, and exists in notebooks, where source may not.
    """
    classes = {cls for found in {type(item) for item in objects} for cls in found.__mro__}
    methods = sorted((cls.__name__, sorted(_own_methods(cls))) for cls in classes)
    return {name: xxhash.xxh3_64_hexdigest(repr(found).encode()) for name, found in methods if found}


def _own_methods(cls: type) -> Iterable[tuple[str, str]]:
    return ((name, found) for name, member in vars(cls).items() if (found := digest_function(member)))


def digest_function(member: object) -> str | None:
    """None for anything but a function or method of the user's own."""
    function = getattr(member, "__func__", member)
    if isinstance(function, types.FunctionType) and str(function.__module__).partition(".")[0] not in _LIBRARIES:
        return xxhash.xxh3_64_hexdigest(_constant(function.__code__).encode())
    return None


def digest_callable(function: Callable[..., Any]) -> str:
    """Of a function's code and defaults, and of the constants, arrays, data sets and own functions that it refers to.

    Lists, dictionaries and other objects count only by their class: they are where people keep logs and counters.
    """
    return xxhash.xxh3_128_hexdigest(repr(_referred(function, set())).encode())


def _referred(value: Any, seen: set[int]) -> Any:
    if value is None or isinstance(value, int | float | str | bytes | PurePath):
        return repr(value)
    if isinstance(value, tuple):
        return [_referred(item, seen) for item in value]
    if isinstance(value, np.ndarray) or (type(value) is torch.Tensor and value.layout == torch.strided):
        return digest_data([value])
    if id(value) in seen:
        return None
    seen.add(id(value))
    if isinstance(value, functools.partial):
        return _referred((value.func, value.args, *sorted(value.keywords.items())), seen)
    if isinstance(value, types.MethodType):
        return _referred((value.__func__, value.__self__), seen)
    if isinstance(value, types.FunctionType):
        value = inspect.unwrap(value)
        return [code, _referred(_inputs(value), seen)] if (code := digest_function(value)) else value.__name__
    if isinstance(value, DataLoader | Batching):
        return _referred(value.dataset, seen)
    if isinstance(value, Dataset):
        own = _referred(value.tensors, seen) if isinstance(value, TensorDataset) else None
        return [type(value).__name__, len(value) if isinstance(value, Sized) else None, own]
    own_code = callable(value) and not isinstance(value, torch.nn.Module | type)
    return [type(value).__name__, digest_code([value]) if own_code else None]


def _inputs(function: types.FunctionType) -> tuple[Any, ...]:
    """Its defaults, and the outer variables that it reads and never assigns."""
    used = list(_instructions(function.__code__))
    assigned = {item.argval for item in used if item.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    outer = {item.argval: function.__globals__.get(item.argval) for item in used if item.opname == "LOAD_GLOBAL"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not yet bound.
            outer[name] = cell.cell_contents
    named = {**outer, **(function.__kwdefaults__ or {})}
    return function.__defaults__, *((name, named[name]) for name in sorted(named.keys() - assigned))


def ignores_its_argument(function: Callable[..., Any]) -> bool:
    """Whether it is a plain function that never reads its first parameter."""
    if not isinstance(function := inspect.unwrap(function), types.FunctionType) or not function.__code__.co_argcount:
        return False
    name, read = (
        function.__code__.co_varnames[0],
        (item for item in _instructions(function.__code__) if "LOAD" in item.opname),
    )
    return not any(
        name in (item.argval if isinstance(item.argval, tuple) else [item.argval]) and "GLOBAL" not in item.opname
        for item in read
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _constant(value: Any) -> str:
    if isinstance(value, types.CodeType):
        return repr((value.co_code, value.co_names, [_constant(item) for item in value.co_consts]))
    return repr(sorted(map(repr, value))) if isinstance(value, frozenset) else repr(value)
