"""A digest of what a function or an object computes with: its code, and the values that this code reads.

It goes by bytecode. Of a config object only the fields that the code names count, so `args.epochs` may change under a
function that reads `args.threshold`. What the code itself writes, such as a counter or a log, does not count.
"""

import argparse
import collections
import contextlib
import copyreg
import dataclasses
import enum
import functools
import importlib.util
import inspect
import logging
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from milepost.run.bytecode import Uses, uses_of

Special = Callable[[Any], Any]
"""Gives what stands for a value that it knows, to be digested in its place, and otherwise None."""

_LIBRARIES = ("typing", "dataclasses", "torch", "torchmetrics", "torchvision", "timm", "transformers", "milepost")
_VALUES = ("builtins", "collections", "datetime", "decimal", "fractions", "pathlib", "re", "uuid")
_TABLES = ("numpy", "pandas", "polars", "pyarrow", "scipy")
_PLAIN = (type(None), bool, int, float, str, bytes)
_ENTRIES = frozenset({"__call__", "forward", "update", "compute", "reset", "per_example", "__getitem__", "__iter__"})
_WRITES = re.compile("load_state_dict|start|end|on_|before_|after_")
_MOST_DEPTH = 40


@dataclasses.dataclass(frozen=True)
class Trace:
    digest: str
    unseen: tuple[str, ...] = ()
    """The classes of the objects in which a change would not show."""
    numbers: Mapping[str, list[float]] = dataclasses.field(default_factory=dict)
    """The floats that the code reads, by name."""
    values: str = ""
    """A digest that leaves out the code."""


def trace(
    root: Any,
    special: Special = lambda _: None,
    ignoring: Collection[Any] = (),
    writers: Collection[Any] = (),
    *,
    everything: bool = False,
) -> Trace:
    """What the callbacks of the `writers` assign does not count either. With `everything`, all that is written does."""
    walk = _Walk(special, ignoring, everything)
    for method in (item for owner in writers for cls in type(owner).__mro__ for item in vars(cls).values()):
        if isinstance(method, types.FunctionType) and _WRITES.match(method.__name__) and _is_own_code(method):
            walk.uses.assigned |= uses_of(method.__code__).assigned
    while True:  # A function that is met late may name a field of an object that was met early.
        known, found = walk.restart(), walk.visit(root)
        if known == walk.size():
            return Trace(_hashed(found), tuple(sorted(walk.unseen)), walk.numbers, _hashed(sorted(walk.values)))


def digest_function(member: object) -> str | None:
    """Of the code alone. None for anything but a function or method of the user's own."""
    function = getattr(member, "__func__", member)
    if isinstance(function, types.FunctionType) and str(function.__module__).partition(".")[0] not in _LIBRARIES:
        return xxhash.xxh3_64_hexdigest(_constant(function.__code__).encode())
    return None


def digest_value(value: Any, special: Special = lambda _: None) -> str:
    """Of all that a copy of it would be made from. What cannot be copied counts by its class."""
    above: list[int] = []

    def parts(item: Any) -> Any:
        if type(item) in _PLAIN:
            return xxhash.xxh3_128_hexdigest(item) if isinstance(item, bytes) else item
        if isinstance(item, type | types.FunctionType | types.BuiltinFunctionType):
            return item.__name__
        if id(item) in above or len(above) > _MOST_DEPTH:
            return None
        above.append(id(item))
        try:
            return special(item) or inside(item)
        finally:
            above.pop()

    def inside(item: Any) -> Any:
        if isinstance(item, set | frozenset):
            return sorted(repr(parts(each)) for each in item)
        if type(item) in (list, tuple, dict):
            return [parts(each) for each in (item.items() if isinstance(item, dict) else item)]
        try:
            reduced = copyreg.dispatch_table.get(type(item), lambda own: own.__reduce_ex__(4))(item)
        except Exception:  # noqa: BLE001  # It runs the object's own code.
            return type(item).__name__
        return [parts(list(each) if isinstance(each, Iterator) else each) for each in reduced]

    return _hashed(parts(value))


@functools.cache
def is_users_own(module: str) -> bool:
    """A library's objects, such as loggers and tokenizers, are not looked into."""
    if module.partition(".")[0] in (*sys.stdlib_module_names, "milepost", "torch") and module != "__main__":
        return False
    return "-packages" not in (getattr(sys.modules.get(module), "__file__", None) or "") or module == "__main__"


class _Walk:
    def __init__(self, special: Special, ignoring: Collection[Any], everything: bool) -> None:
        self._special, self._ignored, self._everything = special, set(map(id, ignoring)), everything
        self.uses, self._code = Uses(read={f".{name}" for name in _ENTRIES}), set[types.CodeType]()
        self.values: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._lasting: dict[int, tuple[Any, Any]] = {}
        """What is costly to look at, and is the same in every round."""
        self.unseen: set[str] = set()
        self.numbers: dict[str, list[float]] = {}

    def size(self) -> int:
        return len(self._code)

    def restart(self) -> int:
        self._seen, self.unseen, self.numbers, self.values = {}, set(), {}, set()
        return self.size()

    def visit(self, value: Any, depth: int = 0) -> Any:
        if type(value) in _PLAIN:
            self.values.update([repr(value)] * isinstance(value, int | float))
            return value
        if id(value) in self._seen or id(value) in self._ignored or depth > _MOST_DEPTH:
            return None
        if not isinstance(value, tuple):  # Whether two equal tuples are one object is up to the interpreter.
            self._seen[id(value)] = value
        if id(value) not in self._lasting:
            self._lasting[id(value)] = value, self._special(value) or _as_value(value, self._special)
        if isinstance(inside := self._lasting[id(value)][1], str):
            self.values.update([inside] * (value != () if type(value) is tuple else 1))
            return inside
        found = [self.visit(item, depth + 1) for item in (*(inside or ()), *self._inside(value, known=bool(inside)))]
        return sorted(map(repr, found)) if isinstance(value, set | frozenset) else found

    def _inside(self, value: Any, *, known: bool) -> Collection[Any]:
        if isinstance(value, types.FunctionType):
            return self._function(inspect.unwrap(value, stop=_is_own_code))
        if isinstance(value, functools.partial):
            return value.func, value.args, *sorted(value.keywords.items())
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, staticmethod | classmethod | property | functools.cached_property):
            return [getattr(value, name, None) for name in ("__func__", "fget", "func")]
        if isinstance(value, Mapping):
            named = self._noted([(key, value[key]) for key in value if key in self.uses.keys])
            arrays = [pair for pair in value.items() if hasattr(pair[1], "shape") and pair[0] not in self.uses.keys]
            return named + arrays if named else list(value.items())
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            return value
        kind = value if isinstance(value, type | types.ModuleType) else type(value)
        own = is_users_own(kind.__name__ if isinstance(kind, types.ModuleType) else str(kind.__module__))
        if own or _is_config(value) or digest_function(getattr(value, "compute", None)):
            return self._named(self._fields(value), ".")
        if wrapped := getattr(value, "__wrapped__", None):
            return [wrapped]
        quiet = known or value is kind or hasattr(value, "state_dict") or isinstance(value, logging.Logger)
        if not (quiet or inspect.isroutine(value) or kind.__module__.startswith(("milepost", "_", "threading"))):
            self.unseen.add(kind.__name__)
        return [getattr(value, "__name__", None) if inspect.isroutine(value) else kind.__name__]

    def _function(self, function: Any) -> Collection[Any]:
        if not (code := digest_function(function)):
            return [getattr(function, "__name__", None)]
        self._code.add(function.__code__)
        for name, found in vars(uses := uses_of(function.__code__)).items():
            vars(self.uses)[name] |= found
        uses = uses if _is_own_code(function) else Uses()
        self.unseen.update(["the environment"] * bool(uses.read & {".environ", ".getenv", "environ", "getenv"}))
        code += "".join(map(_source_of, sorted(uses.imported)))
        outer = {name: function.__globals__[name] for name in uses.read if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not yet bound.
                outer[name] = cell.cell_contents
        return code, function.__defaults__, *sorted((function.__kwdefaults__ or {}).items()), *self._named(outer, "")

    def _fields(self, owner: Any) -> dict[str, Any]:
        """Those that the code names. No property is run."""
        is_class, found = isinstance(owner, type), dict[str, Any]()
        classes = [vars(cls) for cls in (owner if is_class else type(owner)).__mro__]
        places = classes if is_class else [getattr(owner, "__dict__", {}), *classes]
        names = {name[1:] for name in self.uses.read if name[0] == "." and name[1:3] != "__"} - {"training"}
        names |= {*_ENTRIES, *["__init__"] * is_class}
        for name in set().union(*(place.keys() & names for place in places)):
            field, *hidden = (place[name] for place in places if name in place)
            if inspect.ismemberdescriptor(field):
                field = getattr(owner, name, None)
            # `super()` reaches the methods that this one hides.
            found[name] = (field, *filter(digest_function, hidden)) if isinstance(field, types.FunctionType) else field
        return found

    def _named(self, values: Mapping[str, Any], dot: str) -> list[tuple[str, Any]]:
        uses, found = self.uses, []
        for name, value in sorted(values.items(), key=lambda pair: pair[0]):
            key, container = dot + name, isinstance(value, list | dict | set | collections.deque)
            written = (key in uses.assigned and key not in uses.moved) or (container and key in uses.filled)
            if (written or (key in uses.stored and (container or hasattr(value, "shape")))) and not self._everything:
                continue
            if key in uses.whole and (isinstance(value, Mapping) or _is_config(value)):
                value = tuple((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items())
            elif (
                key in uses.read and key not in uses.used and name not in _ENTRIES and (value := _length(value)) is None
            ):
                continue
            found.append((name, value))
        return self._noted(found)

    def _noted(self, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        for name, value in pairs:
            if isinstance(name, str) and type(value) is float and value not in self.numbers.setdefault(name, []):
                self.numbers[name] += [value] * (value == value)
        return pairs


def _is_config(value: Any) -> bool:
    return isinstance(value, types.SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(value)


def _length(value: Any) -> int | None:
    with contextlib.suppress(TypeError):
        return len(getattr(value, "dataset", value))
    return None


def _source_of(module: str) -> str:
    """For an import inside a function, which may not have happened yet."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        top = module.partition(".")[0]
        found = None if top in (*sys.stdlib_module_names, "milepost") else importlib.util.find_spec(top)
        if found and found.has_location and found.origin and "-packages" not in found.origin:
            inner = importlib.util.find_spec(module)
            return xxhash.xxh3_64_hexdigest(Path((inner and inner.origin) or found.origin).read_bytes())
    return ""


def _is_own_code(function: Any) -> bool:
    """A wrapper takes over the `__module__` of what it wraps, but not the globals."""
    return hasattr(function, "__globals__") and is_users_own(function.__globals__.get("__name__", "__main__"))


def _as_value(value: Any, special: Special) -> str | None:
    """For what is data through and through."""
    if type(value) in (list, tuple) and all(type(item) in _PLAIN for item in value):
        return _hashed(value)
    library, container = type(value).__module__.partition(".")[0], (Mapping, list, tuple, set, frozenset, Iterator)
    if library in _TABLES and (hasattr(value, "shape") or isinstance(value, Mapping)):
        return digest_value(dict(value) if isinstance(value, Mapping) else value, special)
    inert = not (callable(value) or isinstance(value, (*container, collections.deque, types.ModuleType, property)))
    return digest_value(value, special) if isinstance(value, enum.Enum) or (library in _VALUES and inert) else None


def _hashed(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


def _constant(value: Any) -> str:
    if isinstance(value, types.CodeType):
        return repr((value.co_code, value.co_names, [_constant(item) for item in value.co_consts]))
    return repr(sorted(map(repr, value))) if isinstance(value, frozenset) else repr(value)
