"""What training and evaluation ask of their data."""

import abc
import itertools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

EVALUATION = -1
"""The epoch that evaluation reads, which training never does."""


class MicroBatch(NamedTuple):
    """What one forward pass takes: a batch, or one of its micro-batches."""

    batch: Any
    examples: int
    """0 for a filler, which counts for nothing. A rank without a share runs one, to keep in step with the rest."""


def spans(size: int, parts: int) -> list[tuple[int, int]]:
    """`size` items in at most `parts` runs, as even as can be and none empty."""
    edges = [-(-size * part // parts) for part in range(parts + 1)]
    return [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


def shares(examples: int, usual: int, parts: int, rank: int, ranks: int) -> list[tuple[int, int, int]]:
    """One rank's micro-batches of a batch, as start, stop and count. Every rank gets equally many."""
    slots = parts * ranks
    if ranks > 1 and usual >= 2 * slots:  # BatchNorm cannot take one example, so a short batch goes to fewer ranks.
        slots = max(min(slots, examples // 2), 1)
    runs = [(start, stop, stop - start) for start, stop in spans(examples, slots)]
    own = runs[rank::ranks]
    return own + [(*runs[0][:2], 0)] * (-(-len(runs) // ranks) - len(own))


class Source(abc.ABC):
    """In a group of ranks, `next` and `once` give this rank's part, and all else is about the whole."""

    seeks: bool = False
    """Whether the position follows from the number of updates."""
    epoch: int = 0
    """Whole passes that training has made."""
    batch_size: int | None = None
    """None for a stream of ready batches."""
    exhausted: bool = False
    """A stream ran out and cannot be started again."""

    @abc.abstractmethod
    def next(self) -> list[MicroBatch] | None:
        """The next update's micro-batches. None marks the end of an epoch whose length was not known beforehand."""

    def compare_ranks(self) -> None:
        """For each of several ranks, before training: warn if they do not have the data that they are meant to."""
        return

    @abc.abstractmethod
    def deal(self, number: Callable[[], int]) -> None:
        """From here on, `next` gives only the batches that `number` names, in rising order and counted from here."""

    def settle(self, updates: int) -> None:
        """Move the position of dealt data to where this many updates, by all trainers together, have brought it."""
        return

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def steps_until(self, epoch: int) -> int | None:
        """Updates left before that many epochs are done, if that can be known."""

    @abc.abstractmethod
    def sample(self, examples: int) -> MicroBatch:
        """A small batch. Training's position does not move."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Cheap facts about the training data, to report a change on resuming."""

    def spread(self) -> str | None:
        """A digest of examples from all over the data, as training gets them. None where that is not cheap."""
        return None

    @abc.abstractmethod
    def once(self, steps: int | None, start: int = 0, most: int | None = None) -> Generator[MicroBatch, None, bool]:
        """Each example once, with the ranks taking pieces in turn. Returns whether `steps` batches ended the pass.

        The first `start` examples are passed over, and no piece has more than `most`.
        """

    def cache(self, budget: int) -> None:
        """From here on, `once` may keep this many bytes of what it reads, for its next calls. What it kept is freed."""
        return

    @abc.abstractmethod
    def identity(self, steps: int | None) -> dict[str, Any]:
        """Of exactly the examples that `once(steps)` gives, however they are batched.

        `content` is the digest in a result's settings, and `exact` one that misses no change.
        """

    @abc.abstractmethod
    def close(self) -> None: ...
