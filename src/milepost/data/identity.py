"""Digests of data and of code, so that a change in either is noticed."""

import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import xxhash

from milepost.data import nested
from milepost.run.bytecode import instructions
from milepost.run.references import digest_function, digest_value
from milepost.runtime.wire import raw_bytes


class DataDigest:
    """Hashes each field of the batches as one long column, so that it does not matter where the batches divide."""

    def __init__(self, *, exact: bool = False) -> None:
        self._columns: dict[str, xxhash.xxh3_128] = {}
        self._finer = DataDigest() if exact else None
        """What the columns of format 1 leave out: the lengths of ragged fields, and the insides of odd objects."""

    def add(self, batch: Any) -> None:
        self._add("", batch, per_example=False)
        if self._finer:
            self._finer._refine("", batch, per_example=False)

    def _refine(self, path: str, value: Any, per_example: bool) -> None:
        if (inside := nested.children(value)) is not None:
            listed = per_example and isinstance(value, list | tuple)
            if listed and "*" in path:
                self._feed(path, b"%d," % len(value))
            for key, item in inside.items():
                self._refine(f"{path}/{'*' if listed else key}", item, True)
        elif isinstance(value, np.ndarray) and value.dtype.kind == "O":
            self._refine(path, value.tolist(), True)
        elif isinstance(value, torch.Tensor | np.ndarray):
            kind = value.dtype.kind if isinstance(value, np.ndarray) else ""
            self._feed(f"{path}:{kind}:{tuple(value.shape[1:])}", repr(value.shape[:1]).encode() * ("*" in path))
        elif not (value is None or isinstance(value, int | float | str | bytes)):
            self._feed(path, digest_value(value, digest_tensor).encode())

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

    def identity(self) -> dict[str, str]:
        assert self._finer
        return {"content": self.hexdigest(), "exact": digest_data([[self.hexdigest(), self._finer.hexdigest()]])}


def digest_data(batches: Iterable[Any]) -> str:
    digest = DataDigest()
    for batch in batches:
        digest.add(batch)
    return digest.hexdigest()


def digest_tensor(value: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        return None
    return "meta" if value.is_meta else digest_data(value.unbind() if value.is_nested else [[value, len(value.shape)]])


def digest_code(objects: Iterable[object]) -> dict[str, str]:
    """By class name, a digest of the methods of the user's own classes behind these objects.

    It is taken from bytecode, which ignores comments and layout, and exists in notebooks, where source may not.
    """
    classes = {cls for found in {type(item) for item in objects} for cls in found.__mro__}
    methods = sorted((cls.__name__, sorted(_own_methods(cls))) for cls in classes)
    return {name: xxhash.xxh3_64_hexdigest(repr(found).encode()) for name, found in methods if found}


def _own_methods(cls: type) -> Iterable[tuple[str, str]]:
    return ((name, found) for name, member in vars(cls).items() if (found := digest_function(member)))


def ignores_its_argument(function: Callable[..., Any]) -> bool:
    """Whether it is a plain function that never reads its first parameter."""
    if not isinstance(function := inspect.unwrap(function), types.FunctionType) or not function.__code__.co_argcount:
        return False
    name, read = (
        function.__code__.co_varnames[0],
        (item for item in instructions(function.__code__) if "LOAD" in item.opname),
    )
    return not any(
        name in (item.argval if isinstance(item.argval, tuple) else [item.argval]) and "GLOBAL" not in item.opname
        for item in read
    )
