"""Decoded batches, kept in memory so that a backlog of checkpoints reads its data once."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from milepost.data import nested
from milepost.data.base import MicroBatch

_IMMUTABLE = (type(None), bool, int, float, str, bytes, np.number, np.bool_)
_BYTES_FOR_A_LEAF = 512
"""What a tensor costs beside its values. Detection's targets are little else."""


class _NoCopy(Exception):
    pass


class BatchCache:
    """It keeps the first batches that fit. Every pass goes in one order, so one that evicted would never have a hit.

    Only copies go in and out, since a task or a hook may change its batch in place.
    """

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._pieces: dict[Hashable, MicroBatch] = {}

    def __bool__(self) -> bool:
        """Whether it can still be of use."""
        return bool(self._room or self._pieces)

    def get(self, key: Hashable) -> MicroBatch | None:
        piece = self._pieces.get(key)
        return piece and MicroBatch(_copied(piece.batch), piece.examples)

    def offer(self, key: Hashable, piece: MicroBatch) -> None:
        """After the first that it cannot take, it takes no more."""
        room, self._room = self._room, 0
        if room and (size := sum(_size(leaf) for _, leaf in nested.leaves(piece.batch))) <= room:
            try:
                self._pieces[key] = MicroBatch(_copied(piece.batch), piece.examples)
            except _NoCopy:
                return
            self._room = room - size


def _size(leaf: Any) -> int:
    dense = isinstance(leaf, np.ndarray) or _is_plain_tensor(leaf)
    return int(leaf.nbytes) + _BYTES_FOR_A_LEAF if dense else sys.getsizeof(leaf)


def _is_plain_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested


def _copied(batch: Any) -> Any:
    """Where a batch holds one tensor twice, as both inputs and labels, so does its copy."""
    copies: dict[int, tuple[Any, Any]] = {}

    def once(leaf: Any) -> Any:
        if isinstance(leaf, _IMMUTABLE):
            return leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = leaf, _copied_leaf(leaf)
        return copies[id(leaf)][1]

    return nested.map_leaves(once, batch)


def _copied_leaf(leaf: Any) -> Any:
    """`deepcopy` would take the whole storage behind a view, and cannot say how large an object is."""
    if type(leaf) is np.ndarray and not leaf.dtype.hasobject:
        return leaf.copy("K")
    # Other strides may choose other kernels, and so change a score's last bits.
    if _is_plain_tensor(leaf) and not vars(leaf) and (copy := leaf.clone()).stride() == leaf.stride():
        return copy
    raise _NoCopy
