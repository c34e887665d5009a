"""Data that can only be iterated. It resumes from its own `state_dict`, or else by replaying the epoch so far."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch.utils.data import default_collate

from milepost.data import nested
from milepost.data.base import EVALUATION, MicroBatch, Source, shares
from milepost.data.batching import Batching
from milepost.data.identity import DataDigest, digest_data
from milepost.errors import ConfigError
from milepost.notices import say, warn
from milepost.runtime import pickling, randomness
from milepost.runtime.distributed.group import Group

_MOST_PARTS = 1000
_DIFFERS = (
    "differs between the ranks, and each of them takes only its part of it. If a rank's stream is already its own "
    "share, return mp.Batches(stream, batch_size, per_rank=True)."
)


class Stream(Source):
    _filler: MicroBatch

    def __init__(self, batches: Batching, again: Callable[[], Batching], seed: int, role: str, group: Group) -> None:
        self._batches, self._again, self._role, self._group = batches, again, role, group
        self._seed = seed if batches.seed is None else batches.seed
        self.batch_size = batches.batch_size
        self._spent = False
        self._done = 0
        """Batches of this epoch that training has taken."""
        self._last: MicroBatch | None = None
        self._coming: Iterator[MicroBatch] | None = None
        self._ahead: collections.deque[MicroBatch | None] = collections.deque()
        """What `sample` has read and training has not. None is the end of an epoch."""
        self._reading = (0, 0)
        """The epoch and batch that the stream itself is at."""
        self._restored = False
        self._cuts, self._dry = True, False
        self._usual = 0
        """The largest batch so far."""
        self._number: Callable[[], int] | None = None
        self._wanted = self._passed = 0
        """Of dealt batches: the one that this trainer was last given, and how many have been read."""

    @property
    def _stateful(self) -> bool:
        stream = self._batches.dataset
        return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict") and not _has_shuffle_buffer(stream)

    def _pass(self, epoch: int, first: int = 0, drop_last: bool = False) -> Iterator[MicroBatch]:
        """One pass. Each batch is read under its own seed, so that a stream's shuffling and augmentation repeat."""
        if self._spent:  # A generator runs once, and only `input_fn` can make another.
            self._batches = self._again()
        stream, size = self._batches.dataset, self._batches.batch_size
        self._spent = isinstance(stream, Iterator)
        for owner in (stream, getattr(stream, "sampler", None), getattr(stream, "dataset", None)):
            if epoch != EVALUATION and callable(set_epoch := getattr(owner, "set_epoch", None)):
                set_epoch(epoch)
        items: Iterator[Any] | None = None
        for index in itertools.count(first):
            with randomness.borrowed(randomness.derive(self._seed, epoch, index)):
                if items is None:
                    with pickling.sending_code_to_workers():
                        items = iter(stream)
                taken = list(itertools.islice(items, size or 1))
                if not taken or (drop_last and size and len(taken) < size):
                    return
                batch = (self._batches.collate_fn or default_collate)(taken) if size else taken[0]
            yield MicroBatch(batch, len(taken) if size else nested.count(batch) or 1)

    def _read(self) -> MicroBatch | None:
        epoch, index = self._reading
        if self._coming is None:
            self._coming = self._pass(epoch, index, self._batches.drop_last)
        piece = next(self._coming, None)
        if piece is None:
            self._coming, self._reading = None, (epoch + 1, 0)
            # A restored stream may rightly have nothing left of its epoch. Any other empty pass is the end.
            self.exhausted = index == 0 and not self._restored
        else:
            self._reading = (epoch, index + 1)
        self._restored = False
        return piece

    def next(self) -> list[MicroBatch] | None:
        if self._batches.per_rank and self._group.size > 1:
            return self._next_own()
        if self._number and self._wanted < self._passed:
            self._wanted = self._number()
        while piece := self._take():
            self._passed += 1
            if self._passed > self._wanted:
                return self._share(piece)
        self._end_epoch()
        return None

    def _share(self, piece: MicroBatch) -> list[MicroBatch]:
        group, parts = self._group, self._batches.micro_batches
        if group.size == 1 or (self._cuts and nested.divides(piece.batch, piece.examples)):
            return _divided(piece, self.batch_size or self._usual, parts, group.rank, group.size)
        if self._cuts:
            self._cuts = False  # A later batch may fit by chance, with as many boxes as images.
            warn(
                f"a batch of {self._role} has fields of unequal lengths and cannot be cut, so one rank takes it. "
                "Use mp.Batches over an indexable dataset, or give each rank its own stream with per_rank=True."
            )
        return [MicroBatch(batch, count * group.chief) for batch, count in _divided(piece, 0, parts, 0, 1)]

    def _take(self) -> MicroBatch | None:
        if piece := self._ahead.popleft() if self._ahead else self._read():
            self._done, self._last, self._usual = self._done + 1, piece, max(self._usual, piece.examples)
        return piece

    def _end_epoch(self) -> None:
        self.epoch, self._done = self.epoch + (not self.exhausted), 0

    def _next_own(self) -> list[MicroBatch] | None:
        """An epoch lasts until the longest rank's stream has ended. The others run fillers meanwhile."""
        piece = self._take()
        own = _divided(piece, 0, self._batches.micro_batches, 0, 1) if piece else []
        self._dry, self.exhausted = self._dry or self.exhausted, False  # Only all ranks together can end the run.
        passes, alive = self._group.all_max(len(own), not self._dry)
        if not passes:
            self.exhausted = not alive
            self._end_epoch()
            return None
        if piece is None:
            self._ahead.appendleft(None)
        return own + [MicroBatch((own[0] if own else self._filler).batch, 0)] * (int(passes) - len(own))

    def compare_ranks(self) -> None:
        self._filler = self.sample(2)
        if self._batches.per_rank:
            return
        say(f"every rank reads all of {self._role}, and takes its part of each batch along the first dimension")
        if len(set(self._group.gather(digest_data([self._filler.batch])))) > 1:
            warn(f"{self._role} {_DIFFERS}")

    def deal(self, number: Callable[[], int]) -> None:
        if not self._batches.per_rank:
            self._number, self._wanted, self._passed = number, -1, 0

    def start_epoch(self, epoch: int) -> None:
        """Drop whatever is left of the pass that is under way."""
        self.epoch, self._done, self._reading, self._coming, self.exhausted = epoch, 0, (epoch, 0), None, False

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self.epoch, "batches": self._done, "usual": self._usual, "cuts": self._cuts}
        if self._stateful:
            state["stream"] = self._batches.dataset.state_dict()
        elif self._done and self._last:
            state["last"] = digest_data([self._last.batch])
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state["epoch"] and not state.get("batches"):  # The start, which `sample` has left as it was.
            return
        self.epoch, self._done = state["epoch"], state.get("batches", 0)
        self._usual, self._cuts = state.get("usual", 0), state.get("cuts", True)
        self._ahead.clear()
        self._coming = None
        if self._stateful and "stream" in state:
            self._batches.dataset.load_state_dict(state["stream"])
            self._reading, self._restored = (self.epoch, self._done), True
            return
        self._reading, buffered = (self.epoch, 0), _has_shuffle_buffer(self._batches.dataset)
        if not self._done:
            if not (isinstance(self._batches.dataset, list | tuple) or buffered):
                warn(
                    f"{self._role} has no state_dict. This resume is exact only if it carries nothing from one epoch "
                    "to the next, such as a generator of its own or persistent workers."
                )
            return
        lack = "does not save its shuffle buffer" if buffered else "has no state_dict"
        say(f"{self._role} {lack}, so {self._done} batches are read again to find the place")
        for _ in range(self._done):
            if (last := self._read()) is None:
                self._ahead.append(None)
                break
        if last is None or (digest_data([last.batch]) != state.get("last") and "stream" not in state):
            warn(
                f"{self._role} gave other batches than it did the first time, so this resume is not exact. "
                "Give the stream state_dict and load_state_dict, or use mp.Batches over an indexable dataset."
            )

    def steps_until(self, epoch: int) -> int | None:
        if epoch <= self.epoch:
            return 0
        if self._batches.per_rank and self._group.size > 1:
            return None
        try:
            length, size = len(self._batches.dataset), self._batches.batch_size or 1
        except TypeError:
            return None
        return (epoch - self.epoch) * (length // size if self._batches.drop_last else -(-length // size)) - self._done

    def sample(self, examples: int) -> MicroBatch:
        while not any(self._ahead) and not self.exhausted:
            self._ahead.append(self._read())
        if (piece := next(filter(None, self._ahead), self._last)) is None:
            raise ConfigError(f"{self._role} is empty")
        if self._group.size > 1 and not nested.divides(piece.batch, piece.examples):
            return piece
        parts = self._batches.micro_batches * (1 if self._batches.per_rank else self._group.size)
        return _slice(piece, 0, min(examples, -(-piece.examples // parts)))

    def describe(self) -> dict[str, Any]:
        return {name: getattr(self._batches, name) for name in ("batch_size", "micro_batches", "per_rank")}

    def spread(self) -> str | None:
        """Of the first batch, which must still be to come."""
        self.sample(1)
        return digest_data([next(filter(None, self._ahead)).batch])

    def once(self, steps: int | None, start: int = 0, most: int | None = None) -> Generator[MicroBatch, None, bool]:
        return self._once(steps, start, most, 1 if self._batches.per_rank else self._group.size)

    def _once(self, steps: int | None, start: int, most: int | None, ranks: int) -> Generator[MicroBatch, None, bool]:
        self._spent = self._spent or self._stateful  # It would go on from where a capped pass left it.
        seen, turns = 0, itertools.cycle(range(ranks))
        for index, piece in enumerate(self._pass(EVALUATION)):
            if index == steps:
                return True
            size = min(-(-piece.examples // self._batches.micro_batches), most or piece.examples)
            for at in range(max(start - seen, 0), piece.examples, size):
                if next(turns) == self._group.rank % ranks:
                    yield _slice(piece, at, min(at + size, piece.examples))
            seen += piece.examples
        if not seen and not (self._batches.per_rank and self._group.size > 1):
            raise ConfigError(f"{self._role} is empty")
        return False

    def identity(self, steps: int | None) -> dict[str, Any]:
        found = self._group.gather(self._own_identity(steps))
        if self._batches.per_rank and self._group.size > 1:
            if all(item.get("examples") == 0 for item in found):
                raise ConfigError(f"{self._role} is empty")
            exact = digest_data([item.pop("exact") for item in found])
            return {"ranks": found, "exact": exact}
        if any(item != found[0] for item in found):
            raise ConfigError(f"{self._role} {_DIFFERS}")
        return found[0]

    def _own_identity(self, steps: int | None) -> dict[str, Any]:
        if callable(fingerprint := getattr(self._batches.dataset, "fingerprint", None)):
            content = str(fingerprint())
            return {
                "content": content,
                "exact": content,
                "steps": steps,
                "batch_size": steps and self._batches.batch_size,
            }
        digest, examples = DataDigest(exact=True), 0
        for piece in self._once(steps, 0, None, 1):
            digest.add(piece.batch)
            examples += piece.examples
        return {**digest.identity(), "examples": examples}

    def close(self) -> None:
        self._coming = None


def _has_shuffle_buffer(part: Any) -> bool:
    """A Hugging Face stream's `state_dict` leaves out the examples that wait in it."""
    if isinstance(part, list):
        return any(map(_has_shuffle_buffer, part[:_MOST_PARTS]))
    if not type(part).__module__.startswith(("datasets.iterable_dataset", "torchdata.")):
        return False
    return hasattr(part, "buffer_size") or any(map(_has_shuffle_buffer, getattr(part, "__dict__", {}).values()))


def _divided(piece: MicroBatch, usual: int, parts: int, rank: int, ranks: int) -> list[MicroBatch]:
    own = shares(piece.examples, usual, parts, rank, ranks)
    return [MicroBatch(_slice(piece, start, stop).batch, count) for start, stop, count in own]


def _slice(piece: MicroBatch, start: int, stop: int) -> MicroBatch:
    if stop - start == piece.examples:
        return piece
    return MicroBatch(nested.take(piece.batch, start, stop, piece.examples), stop - start)
