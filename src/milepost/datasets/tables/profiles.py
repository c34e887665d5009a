"""What a table holds, from one pass. The figures depend on the values and their order, not on where chunks end."""

import heapq
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from milepost.datasets.tables.cells import Texts, Typed
from milepost.datasets.tables.options import uniform
from milepost.datasets.tables.table import Stretch, Table

MOST_COUNTS = 100_000
MOST_SAMPLE = 20_000

_GROUP = 2048
_CODE = re.compile(r"(?m)^0[0-9]+$")
_MOST_STRAY_SHARE = 0.1
_MOST_STRAY_WORDS = 3
_FEW_NUMBERS = 10


@dataclass(frozen=True, kw_only=True)
class ColumnProfile:
    kind: Literal["number", "text", "empty"]
    width: int
    missing: int
    counts: dict[str, int]
    """By the text that `read` gives, most frequent first."""
    capped: bool
    """Whether there were more distinct values than `counts` holds, whose figures are then lower bounds."""
    mean: float = math.nan
    std: float = math.nan
    """Of the population."""
    low: float = math.nan
    high: float = math.nan
    whole: bool = False
    ascending: bool = False
    sample: NDArray[np.float64] = field(default_factory=lambda: np.empty(0), compare=False)
    """Sorted."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    rows: int
    columns: dict[str, ColumnProfile]
    problems: list[str]


def profile(table: Table, verbatim: Sequence[str] = ()) -> Profile:
    kept = table.found(verbatim)
    tallies = [_Tally(name, name in kept) for name in table.columns]
    rows = 0
    for stretch in table.stretches(table.columns):
        rows += len(stretch.block.positions)
        for tally in tallies:
            tally.add(stretch)
    columns = {tally.name: tally.result(rows) for tally in tallies}
    problems = [tally.problem() for tally in tallies if tally.complaint and columns[tally.name].kind == "number"]
    problems += [f"column {name!r} has no values" for name, column in columns.items() if column.kind == "empty"]
    return Profile(rows=rows, columns=columns, problems=problems)


class _Moments:
    """Sums are taken over groups of a fixed size, so that rounding is the same however the values arrive."""

    def __init__(self) -> None:
        self.count, self.low, self.high, self.whole, self.ascending = 0, math.inf, -math.inf, True, True
        self._summed, self._mean, self._squares = 0, 0.0, 0.0
        self._waiting = self._sample = self._draws = np.empty(0)

    def add(self, values: NDArray[np.float64]) -> None:
        if not len(values):
            return
        self.ascending = self.ascending and bool(values[0] > self.high and (values[1:] > values[:-1]).all())
        self.whole = self.whole and bool((values == np.floor(values)).all())
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        self._sample, self._draws = np.r_[self._sample, values], np.r_[self._draws, uniform(1, self.count, len(values))]
        if len(self._draws) > MOST_SAMPLE:
            chosen = np.argpartition(self._draws, MOST_SAMPLE)[:MOST_SAMPLE]
            self._sample, self._draws = self._sample[chosen], self._draws[chosen]
        self.count += len(values)
        waiting = np.r_[self._waiting, values]
        full = len(waiting) - len(waiting) % _GROUP
        for group in waiting[:full].reshape(-1, _GROUP):
            self._merge(group)
        self._waiting = waiting[full:].copy()

    def _merge(self, group: NDArray[np.float64]) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            mean = float(group[0] + (group - group[0]).mean())  # Exact for a constant, whose spread must be zero.
            squares = float(np.square(group - mean).sum())
        shift, share = mean - self._mean, len(group) / (self._summed + len(group))
        self._squares += squares + self._summed * share * shift * shift
        self._mean += shift * share
        self._summed += len(group)

    def figures(self) -> dict[str, Any]:
        if not self.count:
            return {}
        if len(self._waiting):
            self._merge(self._waiting)
            self._waiting = np.empty(0)
        return {
            "mean": self._mean,
            "std": math.sqrt(self._squares / self.count),
            "low": self.low,
            "high": self.high,
            "whole": self.whole,
            "ascending": self.ascending,
            "sample": np.sort(self._sample),
        }


class _Tally:
    def __init__(self, name: str, verbatim: bool) -> None:
        self.name, self.verbatim, self.complaint = name, verbatim, ""
        self._width, self._present, self._refused, self._words = 1, 0, 0, 0
        self._counts: dict[str, int] = {}
        self._strays: set[str] = set()
        self._capped = self._codes = False
        self._moments = _Moments()

    def add(self, stretch: Stretch) -> None:
        texts = stretch.texts(self.name, self.verbatim)
        self._count(texts)
        is_text = not isinstance(stretch.block.cells[stretch.names[self.name]], Typed)
        self._codes = self._codes or (is_text and bool(_CODE.search("\n".join(texts.values))))
        if self._codes:
            return
        parsed = stretch.numbers(self.name, self.verbatim)
        self._moments.add(parsed.values[~np.isnan(parsed.values)])
        if parsed.refused.any():
            self.complaint = self.complaint or parsed.complaint(stretch.block, self.name)
            words = parsed.refused & ~parsed.doubtful
            self._refused, self._words = self._refused + int(parsed.refused.sum()), self._words + int(words.sum())
            if len(self._strays) <= _MOST_STRAY_WORDS:
                self._strays.update(texts.values[code] for code in np.unique(texts.codes[words])[:_FEW_NUMBERS])

    def _count(self, texts: Texts) -> None:
        codes = texts.codes[texts.codes >= 0]
        self._width, self._present = max(self._width, texts.codes.shape[1]), self._present + len(codes)
        counts = self._counts
        for value, count in zip(texts.values, np.bincount(codes, minlength=len(texts.values)).tolist(), strict=True):
            counts[value] = counts.get(value, 0) + count
        if len(counts) > 2 * MOST_COUNTS:
            self._counts = dict(heapq.nlargest(MOST_COUNTS, counts.items(), key=lambda entry: entry[1]))
            self._capped = True

    def _is_numeric(self) -> bool:
        if self._codes or {value.lower() for value in list(self._counts)[:7]} <= {"true", "false"}:
            return False
        if self._words <= _MOST_STRAY_SHARE * self._present:
            return True
        # Many numbers beside a word or two, such as "unknown", are measurements. 0, 1, 2 and "3+" are categories.
        if len(self._strays) > _MOST_STRAY_WORDS:
            return False
        distinct = len(self._counts) - len(self._strays)
        return distinct > _FEW_NUMBERS or (self._words == 1 and distinct > 1) or not self._moments.whole

    def problem(self) -> str:
        return self.complaint + (f" The column has {self._refused - 1:,} more." if self._refused > 1 else "")

    def result(self, rows: int) -> ColumnProfile:
        numeric = self._is_numeric()
        ranked = sorted(self._counts.items(), key=lambda entry: (-entry[1], entry[0]))
        return ColumnProfile(
            kind="empty" if not self._present else "number" if numeric else "text",
            width=self._width,
            missing=rows * self._width - self._present,
            counts=dict(ranked[:MOST_COUNTS]),
            capped=self._capped or len(ranked) > MOST_COUNTS,
            **(self._moments.figures() if numeric else {}),
        )
