"""What training and evaluation ask of their data."""

import abc
import itertools
from collections.abc import Generator
from typing import Any, NamedTuple


class Piece(NamedTuple):
    """What one forward pass takes: a batch, or one of its micro-batches."""

    batch: Any
    examples: int


def spans(size: int, parts: int) -> list[tuple[int, int]]:
    """`size` items in at most `parts` runs, as even as can be and none empty."""
    edges = [-(-size * part // parts) for part in range(parts + 1)]
    return [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


class Source(abc.ABC):
    epoch: int = 0
    """Whole passes that training has made."""
    batch_size: int | None = None
    """None for a stream of ready batches."""
    exhausted: bool = False
    """A stream ran out and cannot be started again."""

    @abc.abstractmethod
    def next(self) -> list[Piece] | None:
        """The next update's micro-batches. None marks the end of an epoch whose length was not known beforehand."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def steps_until(self, epoch: int) -> int | None:
        """Updates left before that many epochs are done, if that can be known."""

    @abc.abstractmethod
    def sample(self, examples: int) -> Piece:
        """A small batch. Training's position does not move."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Cheap facts about the training data, to report a change on resuming."""

    @abc.abstractmethod
    def once(self, steps: int | None, start: int = 0, most: int | None = None) -> Generator[Piece, None, bool]:
        """Each example once, for evaluation. Returns whether `steps` batches ended the pass before the data did.

        The first `start` examples are passed over, and no piece has more than `most`.
        """

    @abc.abstractmethod
    def identity(self, steps: int | None) -> dict[str, Any]:
        """Of exactly the examples that `once(steps)` gives, however they are batched."""

    @abc.abstractmethod
    def close(self) -> None: ...
