"""Data as a user's own loop reads it: a pass at a time, each a function of the seed and of its number."""

import abc
import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from milepost.data import nested
from milepost.data.base import MicroBatch
from milepost.data.batching import Batching, adopt, reading_of
from milepost.data.identity import digest_data
from milepost.data.indexed import Indexed
from milepost.data.reader import BatchIndices, Reader
from milepost.data.streams import Stream
from milepost.data.workers import Workers
from milepost.errors import ConfigError
from milepost.notices import warn
from milepost.runtime import randomness
from milepost.runtime.distributed.group import ALONE, Group

_ROLE = "the training data"
_WHOLE = operator.itemgetter(0)
"""Of a batch that is not split into micro-batches."""


class Passes(abc.ABC):
    length: int | None = None
    """Batches in a pass, where the data says."""

    @abc.abstractmethod
    def read(self, number: int, start: int, mark: Any) -> Iterator[MicroBatch]:
        """A pass, from its batch `start` on. On resuming, `mark` is the saved one, and otherwise None."""

    def mark(self) -> Any:
        """Whatever else resuming needs, or checks its place by."""
        return None

    def describe(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        """Stop any workers. The next pass starts new ones."""
        return


def open_passes(data: Any, seed: int, group: Group) -> Passes:
    """Only `Batches` are divided among the ranks. Anything else is this rank's own share already."""
    own_seed = randomness.derive(seed, group.rank) if group.rank else seed
    if isinstance(data, Batching):
        if data.micro_batches > 1:
            raise ConfigError("micro_batches is for a Task. In your own loop, accumulate over several batches.")
        if data.indexable:
            return _Seeking(data, seed, group, pin=False)
        return _Streamed(data, own_seed, ALONE) if data.per_rank else _Streamed(data, seed, group)
    if type(data).__module__.startswith("accelerate.") and not getattr(data, "use_stateful_dataloader", True):
        reading = reading_of(data.base_dataloader) if type(data).__name__ == "DataLoaderShard" else None
        if reading and not data.skip_batches:
            return _Accelerated(data, reading, seed, own_seed)
        return _Streamed(Batching(_Stateless(data), None), seed, ALONE)
    if isinstance(data, torch_data.DataLoader) and _iterates_plainly(data) and (reading := reading_of(data)):
        # A DistributedSampler pads the ranks' shares to one length, which DistributedDataParallel depends on.
        if not isinstance(data.sampler, torch_data.DistributedSampler) and (adopted := adopt(data)):
            return _Seeking(adopted, own_seed, ALONE, pin=_pins(data))
        return _Sampled(data, reading, seed, own_seed)
    if isinstance(data, list | tuple | range):
        return _Listed(data)
    examples = isinstance(data, torch_data.Dataset) and not isinstance(data, torch_data.IterableDataset)
    if examples or not isinstance(data, Iterable) or isinstance(data, str | dict):
        raise ConfigError(
            f"batches takes a DataLoader, mp.Batches or an iterable of batches, not {type(data).__name__}"
        )
    return _Streamed(Batching(data, None), own_seed, ALONE)


def _iterates_plainly(loader: torch_data.DataLoader[Any]) -> bool:
    return all(
        getattr(type(loader), name) is getattr(torch_data.DataLoader, name) for name in ("__iter__", "_get_iterator")
    )


def _pins(loader: torch_data.DataLoader[Any]) -> bool:
    return loader.pin_memory and torch.cuda.is_available()


def _length(data: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):  # A loader has the method even if its data has not.
        return len(data) if isinstance(data, Sized) else None
    return None


class _Listed(Passes):
    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches, self.length = batches, len(batches)

    def read(self, number: int, start: int, mark: Any) -> Iterator[MicroBatch]:
        pieces = (MicroBatch(batch, nested.count(batch) or 1) for batch in self._batches[start:])
        # Some at a time: between two steps the processor's caches are cold, and each would cost five times as much.
        return itertools.chain.from_iterable(iter(lambda: list(itertools.islice(pieces, 64)), []))


class _Seeking(Passes):
    def __init__(self, batches: Batching, seed: int, group: Group, *, pin: bool) -> None:
        self._source, self._size = Indexed(batches, seed, _ROLE, pin, group), batches.batch_size or 1
        self.length = len(batches)

    def read(self, number: int, start: int, mark: Any) -> Iterator[MicroBatch]:
        self._source.load_state_dict({"epoch": number, "offset": start * self._size})
        return map(_WHOLE, itertools.islice(iter(self._source.next, None), max((self.length or 0) - start, 0)))

    def describe(self) -> dict[str, Any]:
        return self._source.describe()

    def close(self) -> None:
        self._source.close()


class _Sampled(Passes):
    """The loader's sampler chooses the batches, under a seed. Resuming draws indices again, and reads no data."""

    def __init__(self, loader: torch_data.DataLoader[Any], reading: Batching, seed: int, own_seed: int) -> None:
        """The ranks sample under one `seed`, so that their shares fit together, and augment under their own."""
        self._sampler: Any = loader.batch_sampler
        self._seed, self._examples, self.length = seed, reading.examples, _length(loader)
        self._reader = Reader(reading, own_seed)
        self._workers, self._first = Workers(self._reader, reading, _pins(loader)), ""

    def read(self, number: int, start: int, mark: Any) -> Iterator[MicroBatch]:
        for sampler in _chain(self._sampler):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(number)
            if isinstance(getattr(sampler, "generator", None), torch.Generator):  # It would carry state across passes.
                sampler.generator = torch.Generator().manual_seed(randomness.derive(self._seed, number))
        orders = self._orders(number)
        first = list(itertools.islice(orders, 1))
        self._first = digest_data(order.indices for order in first)
        if start and mark not in (None, self._first):
            warn(
                "the sampler gave other batches than it did the first time, so this resume is not exact. "
                "Let it draw on torch's, NumPy's or Python's global generator, or give it set_epoch."
            )
        return map(_WHOLE, self._workers.read(itertools.islice(itertools.chain(first, orders), start, None)))

    def _orders(self, number: int) -> Iterator[BatchIndices]:
        offset, chosen = 0, None
        for index in itertools.count():
            with randomness.borrowed(randomness.derive(self._seed, number, index)):
                chosen = chosen or iter(self._sampler)
                if (indices := next(chosen, None)) is None:
                    return
            yield BatchIndices(number, offset, np.fromiter(indices, np.int64 if self._reader.gathers else object))
            offset += len(indices)

    def mark(self) -> str:
        return self._first

    def describe(self) -> dict[str, Any]:
        return {
            "examples": self._examples,
            **{key: getattr(self._sampler, key, None) for key in ("batch_size", "drop_last")},
        }

    def close(self) -> None:
        self._workers.close()


def _chain(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))


class _Accelerated(_Sampled):
    """Accelerate's loader also moves each batch, and says when the data ends, which closes an accumulation."""

    def __init__(self, loader: Any, reading: Batching, seed: int, own_seed: int) -> None:
        super().__init__(loader.base_dataloader, reading, seed, own_seed)
        self._loader = loader

    def read(self, number: int, start: int, mark: Any) -> Iterator[MicroBatch]:
        return self._announced(super().read(number, start, mark), start)

    def _announced(self, pieces: Iterator[MicroBatch], start: int) -> Iterator[MicroBatch]:
        loader = self._loader
        loader.begin()
        try:
            for count, (batch, examples) in enumerate(pieces, start + 1):
                loader.end_of_dataloader = count == self.length
                yield MicroBatch(nested.to_device(batch, loader.device) if loader.device else batch, examples)
        finally:
            loader.end()


class _Stateless:
    """Accelerate's loaders all have `state_dict`, and it works only for a stateful one."""

    def __init__(self, loader: Any) -> None:
        self._loader: Iterable[Any] = loader
        self.set_epoch = loader.set_epoch

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


class _Streamed(Passes):
    def __init__(self, batches: Batching, seed: int, group: Group) -> None:
        self._data, self._source = batches.dataset, Stream(batches, lambda: batches, seed, _ROLE, group)
        self.length = None if batches.batch_size else _length(batches.dataset)

    def read(self, number: int, start: int, mark: Any) -> Iterator[MicroBatch]:
        if start:
            self._source.load_state_dict(mark or {"epoch": number, "batches": start})
        else:
            if mark and "stream" in mark:
                self._data.load_state_dict(mark["stream"])
            elif mark:
                self._source.load_state_dict({"epoch": number})  # It says what cannot be known of such a stream.
            self._source.start_epoch(number)
        return map(_WHOLE, iter(self._source.next, None))

    def mark(self) -> dict[str, Any]:
        return self._source.state_dict()

    def close(self) -> None:
        self._source.close()
