"""Indexable data. The position is an epoch and an offset, so resuming seeks and reads nothing again."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from milepost.data import nested
from milepost.data.base import EVALUATION, MicroBatch, Source, shares
from milepost.data.batching import Batching
from milepost.data.cache import BatchCache
from milepost.data.identity import DataDigest, digest_data
from milepost.data.reader import BatchIndices, Reader
from milepost.data.workers import Workers
from milepost.errors import ConfigError
from milepost.notices import say
from milepost.runtime import randomness
from milepost.runtime.distributed.group import Group

_IDENTITY_BATCH = 8
_POOLED_BATCHES = 50
"""Examples are sorted by length within this many batches, so that each epoch still puts other ones together."""
_SPREAD, _SPREAD_BYTES = (16, 512), 2**20
"""How many examples stand for the training data: more of them where they are small."""
_SAMPLED = 8
"""Examples that are read again before each use of the cache."""


class Indexed(Source):
    seeks = True

    def __init__(self, batches: Batching, seed: int, role: str, pin: bool, group: Group) -> None:
        assert batches.batch_size
        self._batches, self._batch_size, self._size = batches, batches.batch_size, batches.examples
        self._seed, self._role = seed if batches.seed is None else batches.seed, role
        if self._size == 0:
            raise ConfigError(f"{role} is empty")
        self.batch_size = batches.batch_size
        self._reader, self._lengths = Reader(batches, self._seed), batches.lengths()
        self._generator = np.random.RandomState(0)  # NumPy promises that its stream never changes.
        self._offset, self._last_offset = 0, self._size - (self._batch_size if batches.drop_last else 1)
        self._workers = Workers(self._reader, batches, pin)
        self._coming: Iterator[list[MicroBatch]] | None = None
        self._cache: BatchCache | None = None
        self._stamp: tuple[str | None, str] | None = None
        self._dealt_from: tuple[int, int] | None = None
        self._group = group
        if group.size > 1 and len(set(found := group.gather((self._size, self._first_example())))) > 1:
            raise ConfigError(
                f"{role} differs between the ranks, which have {', '.join(str(size) for size, _ in found)} examples. "
                "Give every rank the whole dataset, in one order: it is divided among them for you."
            )

    def _first_example(self) -> str:
        return digest_data([self._reader[BatchIndices(0, 0, np.arange(1))][0].batch])

    def _shuffled(self, epoch: int) -> np.ndarray[Any, Any]:
        order = self._drawn(epoch)
        if self._lengths is None or epoch == EVALUATION:
            return order
        size = self._batch_size
        whole = self._size // size * size  # The short last batch is left as it was drawn, since drop_last may drop it.
        pools = np.arange(whole) // (size * _POOLED_BATCHES)
        batches = order[np.lexsort((self._lengths[order[:whole]], pools))].reshape(-1, size)
        if self._batches.shuffle or self._batches.weights is not None:
            batches = batches[self._generator.permutation(len(batches))]
        return np.concatenate([batches.ravel(), order[whole:]])

    def _drawn(self, epoch: int) -> np.ndarray[Any, Any]:
        self._generator.seed(divmod(randomness.derive(self._seed, epoch), 2**32))
        if self._batches.weights is not None and epoch != EVALUATION:
            weights = np.asarray(self._batches.weights, dtype=np.float64)
            return self._generator.choice(self._size, self._size, p=weights / weights.sum())
        return self._generator.permutation(self._size) if self._batches.shuffle else np.arange(self._size)

    def _steps_from(self, offset: int) -> int:
        left = max(self._size - offset, 0)
        return left // self._batch_size if self._batches.drop_last else -(-left // self._batch_size)

    def _after(self, epoch: int, offset: int, steps: int) -> tuple[int, int]:
        """The position that many batches further on."""
        if steps < (left := self._steps_from(offset)):
            return epoch, offset + steps * self._batch_size
        epochs, steps = divmod(steps - left, self._steps_from(0))
        return epoch + 1 + epochs, steps * self._batch_size

    def _training_orders(self, origin: tuple[int, int], numbers: Iterable[int]) -> Iterator[BatchIndices]:
        size, parts, group = self._batch_size, self._batches.micro_batches, self._group
        shuffled = functools.lru_cache(1)(self._shuffled)
        divide = functools.cache(lambda count: shares(count, size, parts, group.rank, group.size))
        for number in numbers:
            epoch, start = self._after(*origin, number)
            indices = shuffled(epoch)[start : start + size]
            yield BatchIndices(epoch, start, indices, divide(len(indices)) if parts * group.size > 1 else None)

    def _from(self, epoch: int, offset: int) -> Iterator[list[MicroBatch]]:
        if self._reader.tensors is None or self._batches.micro_batches * self._group.size > 1:
            return self._workers.read(self._training_orders((epoch, offset), itertools.count()))

        def gathered(epoch: int, start: int) -> Iterator[list[MicroBatch]]:
            stop = start + self._steps_from(start) * self._batch_size
            return self._reader.gather_all(self._shuffled(epoch)[start:stop], self._batch_size)

        starts = itertools.chain([offset], itertools.repeat(0))
        return itertools.chain.from_iterable(map(gathered, itertools.count(epoch), starts))

    def next(self) -> list[MicroBatch]:
        if self._coming is None:
            self._coming = self._from(self.epoch, self._offset)
        pieces = next(self._coming)
        if self._dealt_from is None:
            self._seek(self.epoch, self._offset + self._batch_size)
        return pieces

    def deal(self, number: Callable[[], int]) -> None:
        self._dealt_from = self.epoch, self._offset
        self._coming = self._workers.read(self._training_orders(self._dealt_from, iter(number, None)))

    def settle(self, updates: int) -> None:
        assert self._dealt_from
        self._seek(*self._after(*self._dealt_from, updates))

    def _seek(self, epoch: int, offset: int) -> None:
        self.epoch, self._offset = (epoch, offset) if offset <= self._last_offset else (epoch + 1, 0)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "offset": self._offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._coming = None
        self._seek(state["epoch"], state.get("offset", 0))

    def steps_until(self, epoch: int) -> int:
        return (
            self._steps_from(self._offset) + (epoch - self.epoch - 1) * self._steps_from(0) if epoch > self.epoch else 0
        )

    def sample(self, examples: int) -> MicroBatch:
        most = -(-self._batch_size // (self._batches.micro_batches * self._group.size))  # What is known to fit.
        return self._reader[BatchIndices(0, 0, np.arange(min(examples, most, self._size)))][0]

    def describe(self) -> dict[str, Any]:
        if not self._steps_from(0):
            raise ConfigError(
                f"{self._role} has {self._size} examples, and drop_last leaves no batch of {self._batch_size}"
            )
        batches = self._batches
        settings = {name: getattr(batches, name) for name in ("batch_size", "micro_batches", "shuffle", "drop_last")}
        settings["group_by_length"] = self._lengths is not None
        content = self._own_identity() or self._first_example()
        weights = None if batches.weights is None else digest_data([np.asarray(batches.weights)])
        return {**settings, "seed": self._seed, "examples": self._size, "content": content, "weights": weights}

    def _own_identity(self) -> str | None:
        """Of the whole dataset, where that can be had without reading it example by example."""
        if callable(fingerprint := getattr(self._batches.dataset, "fingerprint", None)):
            return str(fingerprint())
        return None if self._reader.tensors is None else digest_data(self._reader.tensors)

    def _capped(self, steps: int | None) -> np.ndarray[Any, Any]:
        """A whole pass goes in the dataset's order. `shuffle` decides only which examples a capped one gets."""
        if steps is None or steps * self._batch_size >= self._size:
            return np.arange(self._size)
        return self._shuffled(EVALUATION)[: steps * self._batch_size]

    def once(self, steps: int | None, start: int = 0, most: int | None = None) -> Generator[MicroBatch, None, bool]:
        indices = self._capped(steps)
        size = min(-(-self._batch_size // self._batches.micro_batches), most or self._batch_size)
        own = range(start, len(indices), size)[self._group.rank :: self._group.size]
        if most:  # Memory has run out, and the model's need comes first.
            self.cache(0)
        cache, kept = self._checked_cache(indices, size), 0
        while cache and kept < len(own) and (piece := cache.get((steps, own[kept]))):
            yield piece
            kept += 1
        orders = (BatchIndices(EVALUATION, at, indices[at : at + size]) for at in own[kept:])
        for at, pieces in zip(own[kept:], self._workers.read(orders), strict=True):
            if cache:
                cache.offer((steps, at), MicroBatch(*pieces[0]))
            yield MicroBatch(*pieces[0])
        return len(indices) < self._size

    def cache(self, budget: int) -> None:
        self._cache = BatchCache(budget) if budget and not self._reader.gathers else None
        self._stamp = None

    def _checked_cache(self, indices: np.ndarray[Any, Any], size: int) -> BatchCache | None:
        """The cache, unless the data is no longer what it was: by its own fingerprint, or in a sample read anew."""
        if self._cache:
            sample = indices[:: -(-len(indices) // _SAMPLED)]
            stamp = self._own_identity(), self._digest(sample, size)["exact"]
            if self._stamp not in (None, stamp):
                say(f"{self._role} has changed, or has randomness of its own, so it is read for each checkpoint")
                self.cache(0)
            self._stamp = stamp
        return self._cache

    def _digest(self, indices: np.ndarray[Any, Any], size: int, epoch: int = EVALUATION) -> dict[str, str]:
        orders = (BatchIndices(epoch, at, indices[at : at + size]) for at in range(0, len(indices), size))
        digest = DataDigest(exact=True)
        for pieces in (self._workers.read if epoch == EVALUATION else functools.partial(map, self._reader.__getitem__))(
            orders
        ):
            digest.add(pieces[0].batch)
        return digest.identity()

    def spread(self) -> str | None:
        if self._own_identity():
            return None
        leaves = (leaf for _, leaf in nested.leaves(self.sample(1).batch))
        count = np.clip(_SPREAD_BYTES // max(sum(getattr(leaf, "nbytes", 0) for leaf in leaves), 1), *_SPREAD)
        indices = np.unique(np.linspace(0, self._size - 1, count).astype(np.int64))
        return self._digest(indices, _IDENTITY_BATCH, 0)["exact"]

    def identity(self, steps: int | None) -> dict[str, Any]:
        indices = self._capped(steps)
        if callable(digests := getattr(self._batches.dataset, "digests", None)):
            found = dict(zip(("content", "exact"), digests(), strict=True))
        elif own := self._own_identity():
            found = {"content": own, "exact": own}
        else:
            found = self._digest(indices, _IDENTITY_BATCH)
        return {**found, "examples": len(indices), "rows": digest_data([indices])}

    def close(self) -> None:
        self._coming = None
        self._workers.close()
        self.cache(0)
