"""`Batches`: how a dataset becomes batches."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from milepost.data.batching import Batching
from milepost.data.opening import open_source


@dataclass(frozen=True, eq=False)
class Batches(Batching):
    """A dataset in batches whose order and augmentation depend only on the seed and the position.

    `dataset` is anything with a length and integer indices, a tuple or dictionary of equally long arrays, or an
    iterable of examples. With `batch_size=None` it is an iterable of ready batches.
    """

    def __iter__(self) -> Iterator[Any]:
        """The first epoch, for a look at what training will get."""
        with contextlib.closing(open_source(lambda: self, seed=0, role="the dataset")) as source:
            while source.epoch == 0 and (pieces := source.next()):
                yield from (piece.batch for piece in pieces)
