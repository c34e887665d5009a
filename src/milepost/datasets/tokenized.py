"""Examples of unequal length, which are padded to the longest of each batch."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from milepost.datasets.text import PADDING

Array = NDArray[Any]


class Ragged:
    """Rows of tokens, end to end."""

    def __init__(self, rows: Iterable[Sequence[int] | Array], *, left: bool = False) -> None:
        """`left` puts the padding before the tokens."""
        self._left = left
        arrays = [np.asarray(row, np.int32) for row in rows]
        self.lengths = np.array([len(row) for row in arrays], np.int64)
        self.flat, self._ends = np.concatenate([np.zeros(0, np.int32), *arrays]), self.lengths.cumsum()

    def padded(self, rows: Array) -> torch.Tensor:
        lengths = self.lengths[rows]
        width = max(int(lengths.max()), 1)
        found = np.full((len(rows), width), PADDING, np.int64)
        for line, end, length in zip(found, self._ends[rows], lengths, strict=True):
            line[width - length if self._left else 0 :][:length] = self.flat[end - length : end]
        return torch.from_numpy(found)


class Tokenized:
    """A batch is a dictionary with an entry for each column. The first is of tokens, and gives the `lengths`."""

    def __init__(self, columns: Mapping[str, Any], names: Sequence[str] | None = None) -> None:
        """A column is `Ragged`, an array, or a list of JSON values."""
        self.columns, self.names = columns, names
        self.lengths: Array = next(iter(columns.values())).lengths
        digest = xxhash.xxh3_128()
        parts = ((item.flat, item.lengths) if isinstance(item, Ragged) else (item,) for item in columns.values())
        for part in itertools.chain.from_iterable(parts):
            digest.update(part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part).encode())
        self._digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.lengths)

    def take_batch(self, rows: Array) -> dict[str, Any]:
        return {name: taken(column, rows) for name, column in self.columns.items()}

    def __getitem__(self, index: int) -> dict[str, Any]:
        """As a batch of one."""
        return self.take_batch(np.array([index]))

    def fingerprint(self) -> str:
        return self._digest


def taken(column: Any, rows: Array) -> Any:
    if isinstance(column, Ragged):
        return column.padded(rows)
    return torch.from_numpy(column[rows]) if isinstance(column, np.ndarray) else [column[row] for row in rows]
