"""The per-example values of one pass, gathered batch by batch and rank by rank into whole columns."""

import array
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch

from milepost.spec.per_example import Part

Key = tuple[str, str]
"""A metric's name, and that of one of its scores."""
_KINDS = {kind.__name__: kind for kind in get_args(Part)}


class _Growing:
    """Bytes, and not a list of tensors, which would cost more than their values and scatter the heap."""

    def __init__(self, part: Part) -> None:
        self.layout, self.rows = _layout(part), 0
        self.buffers: dict[str, bytearray] = {name: bytearray() for name in self.layout["columns"]}

    def add(self, part: Part, examples: int) -> None:
        if _layout(part) == self.layout:  # Otherwise it falls short, and is left out.
            self.rows += examples
            for name, buffer in self.buffers.items():
                buffer += getattr(part, name).detach().to("cpu", torch.float32).numpy().tobytes()

    def plain(self) -> dict[str, Any]:
        shapes = self.layout["columns"]
        columns = {
            name: np.frombuffer(buffer, np.float32).reshape(self.rows, *shapes[name])
            for name, buffer in self.buffers.items()
        }
        return {**self.layout, "columns": columns}


def _layout(part: Part) -> dict[str, Any]:
    columns = {name: item.shape[1:] for name, item in vars(part).items() if isinstance(item, torch.Tensor)}
    fixed = {name: item for name, item in vars(part).items() if name not in columns}
    return {"kind": type(part).__name__, "fixed": fixed, "columns": columns}


class Columns:
    def __init__(self, limit: int) -> None:
        """Past `limit` examples it keeps nothing."""
        self._limit, self._examples = limit, 0
        self._sizes = array.array("q")
        self._parts: dict[Key, _Growing] = {}

    def takes(self, examples: int) -> bool:
        """Count a batch, and say whether its values are wanted."""
        self._examples += examples
        if self._examples > self._limit:
            self._parts, self._sizes = {}, array.array("q")
            return False
        self._sizes.append(examples)
        return True

    def add(self, key: Key, part: Part) -> None:
        if key not in self._parts:
            self._parts[key] = _Growing(part)
        self._parts[key].add(part, self._sizes[-1])

    def state(self) -> dict[str, Any]:
        whole = [(key, part.plain()) for key, part in self._parts.items() if part.rows == self._examples]
        return {"examples": self._examples, "sizes": np.array(self._sizes, np.int64), "parts": whole}


def joined(states: Sequence[Mapping[str, Any]], *, in_turn: bool) -> dict[Key, Part]:
    """The columns of every rank, as arrays. Ranks that took batches `in_turn` get the order of a single process."""
    states = [state for state in states if state["examples"]]
    order: Any = slice(None)
    if in_turn and len(states) > 1:
        turns = [np.repeat(np.arange(len(state["sizes"])), state["sizes"]) for state in states]
        order = np.argsort(np.concatenate(turns), kind="stable")
    ranks = [dict(state["parts"]) for state in states]
    found: dict[Key, Part] = {}
    for key, first in ranks[0].items() if ranks else ():
        if all(key in rank and rank[key]["columns"].keys() == first["columns"].keys() for rank in ranks):
            columns = {
                name: np.concatenate([rank[key]["columns"][name] for rank in ranks])[order] for name in first["columns"]
            }
            found[key] = _KINDS[first["kind"]](**first["fixed"], **columns)
    return found
