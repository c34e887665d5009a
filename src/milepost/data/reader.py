"""From the indices of a batch to the batch."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data

from milepost.data import nested
from milepost.data.base import MicroBatch
from milepost.data.batching import Batching
from milepost.errors import explain
from milepost.runtime import randomness

_BATCHES_AT_ONCE = 256


class BatchIndices(NamedTuple):
    """A batch to read. The epoch and the offset in it seed each example's augmentation."""

    epoch: int
    offset: int
    indices: np.ndarray[Any, Any]
    shares: list[tuple[int, int, int]] | None = None
    """The micro-batches to make of it. By default, one of the whole."""


class Reader:
    """Turns a `BatchIndices` into pieces, in the trainer or in a worker, with the same outcome."""

    def __init__(self, batches: Batching, seed: int) -> None:
        self._batches, self._seed = batches, seed
        self._columns = batches.columns()
        self.tensors = None if batches.collate_fn else _as_tensors(batches)
        """Plain tensors, which are gathered a batch at a time and need no seeding."""
        self._take = self._gather if self.tensors is not None else getattr(batches.dataset, "take_batch", None)
        self._draws: bool | None = None
        """Whether the data draws on NumPy's or Python's generator. Seeding them for each example shows beside a small
        model's step, so it is left out while they stay still. A batch that moves them is then read again."""
        self.gathers = self._take is not None and not batches.collate_fn

    def __getitem__(self, order: BatchIndices) -> list[MicroBatch]:
        try:
            if order.shares is None:
                return [MicroBatch(self._read(order.epoch, order.offset, order.indices), len(order.indices))]
            return [
                MicroBatch(self._read(order.epoch, order.offset + start, order.indices[start:stop]), count)
                for start, stop, count in order.shares
            ]
        except StopIteration as error:  # Whatever iterates over the batches would take it for their end.
            raise RuntimeError(f"the dataset or its collate_fn raised {explain(error)}") from error

    def _read(self, epoch: int, offset: int, indices: np.ndarray[Any, Any]) -> Any:
        if self._take and self.gathers:
            return self._take(indices)
        seeds = [randomness.derive(self._seed, epoch, offset + at) for at in range(len(indices))]
        with randomness.borrowed(0):
            if self._draws is False:
                before = randomness.numpy_and_python()
                batch = self._collated(seeds, indices, torch.default_generator.manual_seed)
                if randomness.numpy_and_python() == before:
                    return batch
                self._draws = True
            return self._collated(seeds, indices, randomness.seed_host) if self._draws else self._first(seeds, indices)

    def _collated(self, seeds: list[int], indices: np.ndarray[Any, Any], seed: Callable[[int], object]) -> Any:
        one, join, examples = self._example, self._batches.collate_fn or torch_data.default_collate, []
        dataset: Any = self._batches.dataset
        if hasattr(type(dataset), "draw_example") and not self._batches.collate_fn:
            one, join = dataset.draw_example, dataset.assemble_batch
        for own, index in zip(seeds, indices.tolist(), strict=True):
            seed(own)
            examples.append(one(index))
        return join(examples)

    def _first(self, seeds: list[int], indices: np.ndarray[Any, Any]) -> Any:
        """With every generator seeded, and finding out whether that is needed."""
        marks = [randomness.numpy_and_python()]

        def seed(own: int) -> None:
            marks.append(randomness.numpy_and_python())
            randomness.seed_host(own)
            marks.append(randomness.numpy_and_python())

        batch = self._collated(seeds, indices, seed)
        self._draws = marks[::2] != [*marks[1::2], randomness.numpy_and_python()]
        return batch

    def _rows(self, indices: np.ndarray[Any, Any]) -> torch.Tensor:
        assert self.tensors is not None
        subset = self.tensors[1]
        return torch.from_numpy(indices if subset is None else subset[indices])

    def _gather(self, indices: np.ndarray[Any, Any]) -> Any:
        return self._selected(self._rows(indices))

    def _selected(self, rows: torch.Tensor) -> Any:
        assert self.tensors is not None
        return nested.map_leaves(lambda tensor: _select(tensor, rows), self.tensors[0])

    def gather_all(self, indices: np.ndarray[Any, Any], size: int) -> Iterator[list[MicroBatch]]:
        """Batch after batch of plain tensors. Beside a small model's step, even making a `BatchIndices` would show."""
        assert self.tensors is not None
        columns = self.tensors[0]
        flat = type(columns) is list and all(column.is_cpu for column in columns)
        for block in self._rows(indices).split(size * _BATCHES_AT_ONCE):
            for rows in block.split(size):
                batch = [column.index_select(0, rows) for column in columns] if flat else self._selected(rows)
                yield [MicroBatch(batch, rows.numel())]

    def _example(self, index: int) -> Any:
        if self._columns is None:
            return self._batches.dataset[index]
        return nested.map_leaves(lambda column: column[index], self._columns)


def _select(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return tensor.index_select(0, rows if tensor.is_cpu else nested.to_device(rows, tensor.device))


def _as_tensors(batches: Batching) -> tuple[Any, np.ndarray[Any, Any] | None] | None:
    """The tensors behind a dataset, and the rows of them that a `Subset` keeps."""
    dataset, subset = batches.dataset, None
    while type(dataset) is torch_data.Subset:
        rows = np.asarray(dataset.indices, dtype=np.int64) % max(len(dataset.dataset), 1)  # type: ignore[arg-type]
        dataset, subset = dataset.dataset, rows if subset is None else rows[subset]
    columns = dataset if isinstance(dataset, torch.Tensor | np.ndarray) else Batching(dataset).columns()
    if columns is None or any(
        isinstance(column, np.ndarray) and (column.dtype.kind not in "biuf" or not column.flags.writeable)
        for _, column in nested.leaves(columns)
    ):
        return None
    columns = list(columns) if isinstance(columns, tuple) else columns
    return nested.map_leaves(_as_tensor, columns), subset


def _as_tensor(column: Any) -> Any:
    return torch.from_numpy(np.ascontiguousarray(column)) if isinstance(column, np.ndarray) else column
