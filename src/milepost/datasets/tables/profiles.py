"""What a table holds, from one pass. The figures depend on the values and their order, not on where chunks end."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from milepost.datasets.splits import uniform
from milepost.datasets.tables.cells import Texts, Typed
from milepost.datasets.tables.names import loose
from milepost.datasets.tables.numbers import Parsed
from milepost.datasets.tables.table import Stretch, Table

MOST_COUNTS = 100_000
MOST_SAMPLE = 20_000

_GROUP = 2048
_CODE = re.compile(r"(?m)^0[0-9]+$")
_MOST_STRAY_SHARE = 0.1
_MOST_STRAY_WORDS = 3
_FEW_NUMBERS = 10
_FEW_CATEGORIES = 1000
_FRACTION_COUNTS = 1_000_000
_WITH_UNIT = re.compile(r"[-+]?[0-9][0-9.,]* ?([^\W\d]{1,8}|°[CF]?|\w+/\w+)")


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
    rises: int = 0
    """How many values are above the one before."""
    sample: NDArray[np.float64] = field(default_factory=lambda: np.empty(0), compare=False)
    """Sorted."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    rows: int
    columns: dict[str, ColumnProfile]
    problems: list[str]


def profile(table: Table, verbatim: Sequence[str] = (), columns: Sequence[str] = ()) -> Profile:
    """Of `columns`, or else of all."""
    names = columns or table.columns
    kept = table.among(table.columns, verbatim)
    share = min(MOST_COUNTS, max(_FEW_CATEGORIES, _FRACTION_COUNTS // max(1, len(table.columns))))
    tallies = [_Tally(name, name in kept, share) for name in names]
    rows = 0
    for stretch in table.stretches(names):
        rows += len(stretch.block.positions)
        for tally in tallies:
            if tally.complaint:
                stretch.encode(tally.name)
        numbers = stretch.numbers(names, kept)
        for tally in tallies:
            tally.add(stretch, numbers[tally.name])
    found = {tally.name: tally.result(rows) for tally in tallies}
    problems = [tally.problem() for tally in tallies if tally.complaint and found[tally.name].kind == "number"]
    problems += [f"column {name!r} {doubt}" for name, column in found.items() if (doubt := _doubt(column))]
    return Profile(rows=rows, columns=found, problems=problems)


def _doubt(column: ColumnProfile) -> str | None:
    """What can be read, but is probably not what its author meant."""
    if column.kind != "text":
        return "has no values" if column.kind == "empty" else None
    values = list(itertools.islice(column.counts, _FEW_CATEGORIES))
    units = Counter(found[1] for value in values if (found := _WITH_UNIT.fullmatch(value)))
    if len(values) > _FEW_NUMBERS and max(units.values(), default=0) >= 0.9 * len(values):
        return f"is text, since its numbers have units, as in {values[0]!r:.80}. Remove them to make it numbers."
    spellings: dict[str, str] = {}
    for value in values if len(column.counts) <= _FEW_CATEGORIES else ():
        usual = spellings.setdefault(loose(value).rstrip("."), value)
        if usual != value and len(value) > 1:
            return (
                f"has both {usual!r:.80} ({column.counts[usual]:,}) and {value!r:.80} ({column.counts[value]:,}), "
                "which count as different values"
            )
    return None


class _Moments:
    """Sums are taken over groups of a fixed size, so that rounding is the same however the values arrive."""

    def __init__(self) -> None:
        self.count, self.low, self.high, self.whole, self.ascending = 0, math.inf, -math.inf, True, True
        self._rises, self._last = 0, math.inf
        self._summed, self._mean, self._squares = 0, 0.0, 0.0
        self._waiting = self._sample = self._draws = np.empty(0)

    def add(self, values: NDArray[np.float64]) -> None:
        if not len(values):
            return
        self.ascending = self.ascending and bool(values[0] > self.high and (values[1:] > values[:-1]).all())
        self._rises, self._last = self._rises + int((values > np.r_[self._last, values[:-1]]).sum()), values[-1]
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
            "rises": self._rises,
            "sample": np.sort(self._sample),
        }


class _Tally:
    def __init__(self, name: str, verbatim: bool, share: int) -> None:
        self._share = share
        self.name, self.verbatim, self.complaint = name, verbatim, ""
        self._width, self._present, self._refused, self._words = 1, 0, 0, 0
        self._counts: dict[str, int] = {}
        self._strays: set[str] = set()
        self._capped = self._codes = False
        self._moments = _Moments()

    def add(self, stretch: Stretch, parsed: Parsed) -> None:
        texts = stretch.texts(self.name, self.verbatim)
        self._count(texts)
        is_text = not isinstance(stretch.block.cells[stretch.names[self.name]], Typed)
        self._codes = self._codes or (is_text and bool(_CODE.search("\n".join(texts.values))))
        if self._codes:
            return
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
        # Past the cap, a fraction that a whole block has once would only be dropped again.
        least = 2 if self._capped and self._most() == self._share and not self._moments.whole else 1
        for value, count in zip(texts.values, np.bincount(codes, minlength=len(texts.values)).tolist(), strict=True):
            if count >= least or value in counts:
                counts[value] = counts.get(value, 0) + count
        if len(counts) > 2 * self._most():
            order = np.argsort(-np.fromiter(counts.values(), np.int64), kind="stable")
            kept = np.argsort(order) < self._most()
            self._counts = dict(itertools.compress(counts.items(), kept.tolist()))
            self._capped = True

    def _most(self) -> int:
        """Fractions are seldom categories, and a wide table of them would otherwise take gigabytes to count."""
        return MOST_COUNTS if self._moments.whole or self._codes or self._words else self._share

    def _is_numeric(self) -> bool:
        if self._codes or all(value.lower() in ("true", "false") for value in self._counts):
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
        ranked = sorted(sorted(self._counts), key=self._counts.__getitem__, reverse=True)
        return ColumnProfile(
            kind="empty" if not self._present else "number" if numeric else "text",
            width=self._width,
            missing=rows * self._width - self._present,
            counts={value: self._counts[value] for value in ranked[: self._most()]},
            capped=self._capped or len(ranked) > self._most(),
            **(self._moments.figures() if numeric else {}),
        )
