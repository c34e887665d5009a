"""Whatever an `input_fn` for a table returns, as batches. A whole table is encoded once, and a stream as it comes."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from milepost.data.batches import Batches
from milepost.data.batching import adopt
from milepost.errors import ConfigError
from milepost.tasks.tabular.encoded_table import EncodedTable


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or (hasattr(value, "columns") and hasattr(value, "shape"))


def split_pair(value: Any) -> tuple[Any, Any] | None:
    """The features and the labels, which may be None. None for anything that is not one table."""
    if _is_table(value) or isinstance(value, np.ndarray | torch.Tensor | str | os.PathLike):
        return value, None
    if isinstance(value, tuple | list) and len(value) == 2 and not isinstance(value[1], Mapping):
        return (value[0], value[1]) if _is_table(value[0]) or isinstance(value[0], np.ndarray | torch.Tensor) else None
    return None


def columns_of(table: Any) -> dict[str, Any]:
    return {str(name): table[name] for name in (table if isinstance(table, Mapping) else table.columns)}


def as_batches(
    data: Any, whole: Callable[[Any, Any], EncodedTable], one: Callable[[Any, Any], Any], **batching: Any
) -> Any:
    """`whole` encodes a table and `one` a batch. `batching` is for a table that comes without `Batches` around it."""
    batches = data if isinstance(data, Batches) else adopt(data)
    dataset = data if batches is None else batches.dataset
    inner = dataset.dataset if isinstance(dataset, Subset) else dataset
    if isinstance(inner, EncodedTable) or (pair := split_pair(dataset)):
        records = dataset if isinstance(inner, EncodedTable) else whole(*pair or ())
        in_pairs = batching.pop("in_pairs")  # BatchNorm cannot train on a last batch of one row.
        batches = Batches(records, **batching) if batches is None else batches
        size = batches.batch_size or len(records)
        drop_last = batches.drop_last or (in_pairs and len(records) % size == 1 < len(records))
        return dataclasses.replace(batches, dataset=records, batch_size=size, drop_last=drop_last)

    def encode(batch: Any) -> Any:
        if not (parts := split_pair(batch)):
            raise ConfigError(f"a batch must be (features, labels), or features alone, and is {batch!r:.80}")
        return one(*parts)

    if batches is not None and batches.batch_size:
        collate = batches.collate_fn or default_collate
        return dataclasses.replace(batches, collate_fn=lambda examples: encode(collate(examples)))
    if not isinstance(dataset, Iterable):
        return data
    stream = map(encode, dataset) if isinstance(dataset, Iterator) and not hasattr(dataset, "state_dict") else None
    encoded = _Encoding(dataset, encode) if stream is None else stream
    return encoded if batches is None else dataclasses.replace(batches, dataset=encoded)


class _Encoding:
    """It keeps the stream's own `state_dict`, `set_epoch` and length."""

    def __init__(self, stream: Any, encode: Callable[[Any], Any]) -> None:
        self._stream, self._encode = stream, encode

    def __iter__(self) -> Iterator[Any]:
        return map(self._encode, self._stream)

    def __len__(self) -> int:
        return len(self._stream)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stream, name)
