"""Batches of other shapes than the probe's. They are saved with it, and show an export which axes to leave free."""

from typing import Any

import torch

from milepost.data import nested
from milepost.runtime import codec

_MOST_BATCHES = 3
_MOST_BYTES = 2**22


class OtherShapes:
    def __init__(self, probe_batch: Any, *, cut: bool) -> None:
        """Without `cut`, batches are kept as they come: a session's are calls, whose parts are no examples."""
        self._usual, self._cut = _shapes(probe_batch), cut
        self._varying: set[tuple[str, int]] = set()
        self.batches: list[Any] = []

    def offer(self, batch: Any) -> None:
        """It is kept if it differs along an axis, other than the first, along which no earlier one does."""
        shapes = _shapes(batch)
        if len(self.batches) == _MOST_BATCHES or shapes.keys() != self._usual.keys():
            return
        pairs = ((path, enumerate(zip(shape, self._usual[path], strict=False))) for path, shape in shapes.items())
        varying = {(path, axis) for path, sizes in pairs for axis, (own, usual) in sizes if axis and own != usual}
        if varying - self._varying:
            self._varying |= varying
            size = (self._cut and nested.count(batch)) or 0
            batch = nested.take(batch, 0, 2, size) if size > 2 and nested.divides(batch, size) else batch
            if sum(leaf.nbytes for _, leaf in nested.leaves(batch) if torch.is_tensor(leaf)) <= _MOST_BYTES:
                self.batches.append(codec.copied(batch, "the batch", lenient=True))


def _shapes(batch: Any) -> dict[str, torch.Size]:
    dense = (item for item in nested.leaves(batch) if torch.is_tensor(item[1]) and item[1].layout == torch.strided)
    return {path: leaf.shape for path, leaf in dense if not leaf.is_nested}
