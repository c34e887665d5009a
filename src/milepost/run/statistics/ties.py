"""Which checkpoints cannot be told apart from the best, with a bounded amount of work however many there are."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence

from milepost.errors import StoreError
from milepost.run.records import Result
from milepost.run.statistics.values import Values, paired
from milepost.storage.files import Files

MOST_PAIRS = 200
MOST_VALUES = 2_000_000

_VERDICTS: weakref.WeakKeyDictionary[Files, dict[tuple[str, str, str], bool | None]] = weakref.WeakKeyDictionary()
"""Remembered for `status --watch`, by the names of the two files, which say what they hold."""


def ties(store: Files, results: Sequence[Result], step: int, metric: str | None) -> dict[str, list[int]]:
    """The `tied` steps, and the `unpaired` ones among them, which were judged by the two intervals alone.

    The newest are paired first. Pairing only narrows the doubt, so a step that misses it errs towards a tie.
    """
    found: dict[str, list[int]] = {"tied": [], "unpaired": []}
    best = next((result for result in results if result.step == step), None)
    if best is None or metric is None or metric not in best.intervals:
        return found
    is_tied = _pairing(store, best, metric)
    pairs = min(MOST_PAIRS, max(MOST_VALUES // max(best.examples, 1), 1)) if best.per_example else 0
    for result in sorted(results, key=lambda result: -result.step):
        if result.step == best.step or result.value(metric) is None or metric not in result.intervals:
            continue
        lower, upper = sorted((best, result), key=lambda item: item.metrics[metric])
        gap, reaches = gap_and_reaches(lower, upper, metric)
        if gap > sum(reaches):  # No pairing could bring them together.
            continue
        tied = None
        if pairs and result.per_example:
            pairs, tied = pairs - 1, is_tied(result)
        if tied is None and gap <= math.hypot(*reaches):
            found["unpaired"].append(result.step)
        elif tied:
            found["tied"].append(result.step)
    return {"tied": sorted(found["tied"] + found["unpaired"]), "unpaired": sorted(found["unpaired"])}


def gap_and_reaches(lower: Result, upper: Result, metric: str) -> tuple[float, tuple[float, float]]:
    """The gap between two scores, and how far each one's interval reaches towards the other."""
    low, high = lower.metrics[metric], upper.metrics[metric]
    return high - low, (lower.intervals[metric][1] - low, high - upper.intervals[metric][0])


def _pairing(store: Files, best: Result, metric: str) -> Callable[[Result], bool | None]:
    known = _VERDICTS.setdefault(store, {})
    own = functools.cache(lambda: Values.read(store, str(best.per_example)))

    def is_tied(result: Result) -> bool | None:
        key = (str(best.per_example), str(result.per_example), metric)
        if key not in known:
            try:
                ends = paired(own(), Values.read(store, key[1]), metric, result.metrics[metric] - best.metrics[metric])
            except (StoreError, OSError):  # `compare` says what is wrong with the file.
                return None
            known[key] = None if ends is None else ends[0] <= 0 <= ends[1]
        return known[key]

    return is_tied
