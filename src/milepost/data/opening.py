"""From an `input_fn` to the source that suits what it returns."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import data as torch_data

from milepost.data.base import Source
from milepost.data.batching import Batching, adopt
from milepost.data.indexed import Indexed
from milepost.data.streams import Stream
from milepost.errors import ConfigError
from milepost.runtime import randomness
from milepost.runtime.distributed.group import ALONE, Group


def open_source(
    input_fn: Callable[[], Any], *, seed: int, role: str, pin: bool = False, group: Group = ALONE
) -> Source:
    """`role` names the data in messages."""

    def call() -> Batching:
        # Every process and every input_fn sees the same seed, so a random split comes out the same in all of them.
        with randomness.borrowed(seed):
            return _as_batches(input_fn(), role)

    batches = call()
    return Indexed(batches, seed, role, pin, group) if batches.indexable else Stream(batches, call, seed, role, group)


def _as_batches(data: Any, role: str) -> Batching:
    if isinstance(data, Batching):
        return data
    if (adopted := adopt(data)) is not None:
        return adopted
    examples = isinstance(data, torch_data.Dataset) and not isinstance(data, torch_data.IterableDataset)
    examples = examples or (isinstance(data, tuple) and Batching(data).columns() is not None)
    if examples or not isinstance(data, Iterable) or isinstance(data, str | dict | torch.Tensor):
        raise ConfigError(
            f"the input_fn of {role} returned {type(data).__name__}. It must return mp.Batches(dataset, batch_size), "
            "a DataLoader, or an iterable of batches."
        )
    return Batching(data, None)
