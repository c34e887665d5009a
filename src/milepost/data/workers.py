"""Reading batches in this process or in loader workers, with the same outcome."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import data as torch_data

from milepost.data.base import MicroBatch
from milepost.data.batching import Batching
from milepost.data.reader import BatchIndices, Reader
from milepost.runtime import lifeline, pickling, signals


class _Orders:
    """The sampler of a persistent loader, whose orders are replaced for each pass."""

    orders: Iterable[BatchIndices] = ()

    def __iter__(self) -> Iterator[BatchIndices]:
        return iter(self.orders)


def _unchanged(pieces: Any) -> Any:
    return pieces


def _start_worker(dtype: torch.dtype, user_init: Callable[[int], Any] | None, worker: int) -> None:
    signals.outlast_stop_signals()
    lifeline.end_with_parent()
    torch.set_default_dtype(dtype)  # Only a forked worker has inherited it.
    if user_init:
        user_init(worker)


class Workers:
    """They start at the first read, and stay until `close`."""

    def __init__(self, reader: Reader, batches: Batching, pin: bool) -> None:
        self._reader, self._batches, self._pin, self._sampler = reader, batches, pin, _Orders()
        self._loader: torch_data.DataLoader[Any] | None = None

    def read(self, orders: Iterable[BatchIndices]) -> Iterator[list[MicroBatch]]:
        if not self._batches.workers or self._reader.gathers:  # A gather is quicker than a worker's pipe.
            return map(self._reader.__getitem__, orders)
        self._sampler.orders = orders
        if self._loader is None:
            self._loader = torch_data.DataLoader(
                self._reader,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._sampler,
                num_workers=self._batches.workers,
                collate_fn=_unchanged,
                pin_memory=self._pin,
                worker_init_fn=functools.partial(
                    _start_worker, torch.get_default_dtype(), self._batches.worker_init_fn
                ),
                multiprocessing_context=self._batches.start_method,
                generator=torch.Generator(),  # Or the loader would draw from the model's generator.
                persistent_workers=True,
            )
        with pickling.sending_code_to_workers():
            return iter(self._loader)

    def close(self) -> None:
        loader, self._loader = self._loader, None
        # An error's traceback can hold the iterator, and the program's exit would then wait for its workers.
        if (iterator := getattr(loader, "_iterator", None)) is not None:
            iterator._shutdown_workers()
