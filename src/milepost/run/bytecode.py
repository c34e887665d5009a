"""What a function's bytecode does with the names in it. An attribute's name has a dot before it."""

import dataclasses
import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

_LOADS = {"LOAD_GLOBAL": "", "LOAD_DEREF": "", "LOAD_ATTR": ".", "LOAD_METHOD": "."}
_STORES = {"STORE_GLOBAL": "", "STORE_DEREF": "", "STORE_ATTR": "."}
_MUTATORS = {"append", "appendleft", "extend", "add", "insert", "pop", "remove", "discard", "clear", "setdefault"}
_MOVES = {"to", "cuda", "cpu", "float", "half", "double", "contiguous"}
_CLOCKS = {"time", "perf_counter", "monotonic", "now"}
_CALLS = {"PRECALL", "CALL", "PUSH_NULL"}


@dataclasses.dataclass
class Uses:
    read: set[str] = dataclasses.field(default_factory=set)
    used: set[str] = dataclasses.field(default_factory=set)
    """Read for more than its `len`, and not as the start of a stopwatch."""
    assigned: set[str] = dataclasses.field(default_factory=set)
    moved: set[str] = dataclasses.field(default_factory=set)
    """As in `self.x = self.x.to(device)`, which changes no value."""
    filled: set[str] = dataclasses.field(default_factory=set)
    """By a method of lists, sets or dictionaries."""
    stored: set[str] = dataclasses.field(default_factory=set)
    """By subscript, or by one of torch's methods that work in place."""
    whole: set[str] = dataclasses.field(default_factory=set)
    """Unpacked or gone through, whichever keys the code also names."""
    keys: set[str] = dataclasses.field(default_factory=set)
    imported: set[str] = dataclasses.field(default_factory=set)


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from instructions(inner)


@functools.lru_cache(1024)
def uses_of(code: types.CodeType) -> Uses:
    uses, last = Uses(), dict[Any, str]()
    items = [item for item in instructions(code) if item.opname not in _CALLS]
    for before, item, after in zip([items[0], *items], items, [*items[1:], items[-1]], strict=False):
        # The steps of `self.log[key].append` all start at one place in the source.
        start = item.positions and (item.positions.lineno, item.positions.col_offset)
        if owner := last.get(start):
            for found in _effects(uses, before, item):
                found.add(owner)
        if item.opname in _LOADS:
            uses.read.add(name := _LOADS[item.opname] + item.argval)
            last[start] = name
            timing = _text(before) in _CLOCKS and after.argrepr == "-"
            if not timing and not (
                _text(before) == "len" and (after.opname not in _LOADS or after.argval == "dataset")
            ):
                uses.used.add(name)
            if after.opname in ("DICT_MERGE", "DICT_UPDATE", "GET_ITER") or _text(before) in ("vars", "asdict", "dict"):
                uses.whole.add(name)
        elif item.opname in _STORES and code.co_name != "__init__":
            uses.assigned.add(_STORES[item.opname] + item.argval)
        elif item.opname == "IMPORT_NAME":
            uses.imported.add(item.argval)
        elif item.opname == "LOAD_CONST" and (text := _text(item)):
            if after.opname == "BINARY_SUBSCR" or after.argrepr == "[]" or _text(before) == "get":
                uses.keys.add(text)
            if "getattr" in uses.read:
                uses.read.add(f".{text}")
                uses.used.add(f".{text}")
    return uses


def _effects(uses: Uses, before: dis.Instruction, item: dis.Instruction) -> Sequence[set[str]]:
    """On the name that this instruction continues from."""
    if item.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
        return [uses.stored]
    method = item.argval if _LOADS.get(item.opname) == "." else ""
    if method in _MUTATORS or (method == "update" and before.opname in _LOADS):
        return [uses.filled]
    if method in ("items", "values", "__dict__"):
        return [uses.whole]
    return [uses.stored] if method.endswith("_") and method[0] != "_" else [uses.moved] * (method in _MOVES)


def _text(item: dis.Instruction) -> str:
    return item.argval if isinstance(item.argval, str) else ""
