"""An encoded table, as fixed-size records in a mapped temporary file.

The system keeps as much of it in memory as there is room for, so a table of any size is shuffled and resumed alike.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from milepost.data import nested
from milepost.errors import ConfigError
from milepost.tasks.tabular.columns import Array

Encoded = tuple[Mapping[str, Array], *tuple[Array, ...]]
"""The features by name, and then the labels and the weights, where there are any."""


def as_batch(encoded: Encoded) -> list[Any]:
    return list(nested.map_leaves(torch.from_numpy, encoded))


def _fields(encoded: Encoded) -> list[Array]:
    return [*encoded[0].values(), *encoded[1:]]


class EncodedTable:
    def __init__(self, name: str, chunks: Callable[[], Iterable[Encoded]]) -> None:
        self._shapes: list[tuple[int, ...]] = []
        try:
            while not self._write(name, chunks()):
                pass
        except OSError as error:
            raise ConfigError(
                f"{name} could not be encoded into {tempfile.gettempdir()}: {error}. TMPDIR names another folder."
            ) from error

    def _write(self, name: str, chunks: Iterable[Encoded]) -> bool:
        """False if a chunk has longer lists than those before it, and all must be written again with more room."""
        digest, layout = xxhash.xxh3_128(), None
        with tempfile.TemporaryFile(prefix="milepost-table-") as file:
            for encoded in chunks:
                self._names, fields = list(encoded[0]), _fields(encoded)
                shapes = [field.shape[1:] for field in fields]
                widest = list(map(max, shapes, self._shapes or shapes))
                if layout is not None and widest != self._shapes:
                    self._shapes = [
                        new if new == old else (2 * new[0],) for new, old in zip(widest, self._shapes, strict=True)
                    ]
                    return False
                self._shapes = widest
                layout = np.dtype(
                    [
                        ("", "i4" if field.dtype.kind == "i" else "f4", shape)
                        for field, shape in zip(fields, widest, strict=True)
                    ]
                )
                records = np.zeros(len(fields[0]), layout)
                for key, field in zip(layout.names or (), fields, strict=True):
                    records[key][tuple(map(slice, field.shape))] = field
                digest.update(data := records.view(np.uint8).data)
                file.write(data)
            if layout is None or not file.tell():
                raise ConfigError(f"{name} has no rows to use")
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch a hundred times what a shuffled batch needs.
        self._layout, self._digest = layout, digest.hexdigest()
        self._rows = np.frombuffer(mapped, np.uint8).reshape(-1, layout.itemsize)
        return True

    def __len__(self) -> int:
        return len(self._rows)

    def take_batch(self, rows: Array) -> list[Any]:
        records = self._rows.take(rows, 0).view(self._layout)[:, 0]
        fields = [records[key] for key in self._layout.names or ()]
        tensors = [torch.from_numpy(item.astype(np.int64 if item.dtype.kind == "i" else np.float32)) for item in fields]
        return [dict(zip(self._names, tensors, strict=False)), *tensors[len(self._names) :]]

    def __getitem__(self, index: int) -> Any:
        return nested.map_leaves(lambda tensor: tensor[0], self.take_batch(np.array([index])))

    def fingerprint(self) -> str:
        return self._digest
