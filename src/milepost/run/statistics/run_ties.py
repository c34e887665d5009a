"""Whether two runs, or two trials of several runs each, can be told apart."""

import contextlib
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from milepost.errors import StoreError
from milepost.run.directory import Run
from milepost.run.records import Result
from milepost.run.statistics.comparison import pairs_up, same_inputs
from milepost.run.statistics.intervals import student
from milepost.run.statistics.ties import gap_and_reaches
from milepost.run.statistics.values import Values, paired

_MOST_REMEMBERED = 100_000
_reaches: dict[tuple[str, str, str], float | None] = {}
"""For a live report, by the names of the two files, which say what they hold."""


class Scored(NamedTuple):
    run: Run
    result: Result

    def values(self) -> Values | None:
        with contextlib.suppress(StoreError):  # `verify` reports it. Here the intervals stand in.
            return Values.read(self.run.store, self.result.per_example) if self.result.per_example else None
        return None


def same_examples(a: Scored, b: Scored) -> bool:
    if a.result.examples != b.result.examples:
        return False
    return same_inputs(a.result, b.result) or pairs_up(a.result, b.result, a.values(), b.values())


def tied(best: Sequence[Scored], other: Sequence[Scored], metric: str) -> bool | None:
    """The runs pair up by fold and seed. None where nothing says how far a score could move.

    They differ only if neither the choice of examples nor the spread over the runs can account for the gap.
    """
    pairs = list(zip(best, other, strict=True))
    gaps = [b.result.metrics[metric] - a.result.metrics[metric] for a, b in pairs]
    reaches = [reach for a, b in pairs if (reach := _reach(a, b, metric)) is not None]
    folds = len({a.result.basis.get("data") for a in best})
    doubts = [statistics.fmean(reaches) / math.sqrt(folds)] if reaches else []  # Only folds bring new examples.
    if len(gaps) > 1:
        doubts.append(student(len(gaps) - 1) * statistics.stdev(gaps) / math.sqrt(len(gaps)))
    return abs(statistics.fmean(gaps)) <= max(doubts) if doubts else None


def _reach(a: Scored, b: Scored, metric: str) -> float | None:
    """How far the 95% interval of their difference extends towards zero."""
    lower, upper = sorted((a.result, b.result), key=lambda result: result.metrics[metric])
    if metric not in lower.intervals or metric not in upper.intervals:
        return None
    gap, own = gap_and_reaches(lower, upper, metric)
    if gap > sum(own) or not (lower.per_example and upper.per_example):  # No pairing could bring them together.
        return math.hypot(*own)
    if (key := (lower.per_example, upper.per_example, metric)) not in _reaches:
        first, second = (side.values() for side in ((a, b) if lower is a.result else (b, a)))
        ends = paired(first, second, metric, gap) if first and second else None
        if len(_reaches) >= _MOST_REMEMBERED:
            _reaches.clear()
        _reaches[key] = ends and gap - ends[0]
    return math.hypot(*own) if _reaches[key] is None else _reaches[key]
