"""The inputs that a set of columns gives a network: one matrix of numbers, and the ids of each categorical column."""

import collections
from collections.abc import Sequence

import numpy as np

from milepost.datasets.tables import Chunk
from milepost.datasets.tables.dates import parse_date
from milepost.errors import some
from milepost.notices import warn
from milepost.tasks.tabular.columns import (
    Array,
    Categorical,
    Column,
    Identity,
    Indicator,
    Keyed,
    Numeric,
    Time,
    Vocabulary,
)

NUMBERS = "numbers"

_LEAST_TO_JUDGE = 20


class Features:
    def __init__(self, columns: Sequence[Column]) -> None:
        """A column that several others are made from is encoded once."""
        own = dict.fromkeys(column.source if isinstance(column, Indicator) else column for column in columns)
        self.numeric = [column for column in own if isinstance(column, Numeric)]
        self.names: dict[Categorical, str] = {}
        for column in (column for column in own if isinstance(column, Categorical)):
            name = column.name
            while name in (NUMBERS, *self.names.values()):
                name += "_"
            self.names[column] = name
        keyed = [part for column in own for part in column.parts() if isinstance(part, Numeric | Keyed)]
        numbers = [part for part in keyed if isinstance(part, Numeric | Identity) and not isinstance(part, Time)]
        self.number_keys = list(dict.fromkeys(part.key for part in numbers))
        self.text_keys = list(
            dict.fromkeys(
                part.key for part in keyed if isinstance(part, Time) or not isinstance(part, Numeric | Identity)
            )
        )
        self._named = [(name, column) for column, name in self.names.items()]

    def span(self, column: Numeric) -> range:
        """Where a column lies among the numbers."""
        start = sum(other.size for other in self.numeric[: self.numeric.index(column)])
        return range(start, start + column.size)

    def encode(self, chunk: Chunk) -> dict[str, Array]:
        arrays = {name: column.ids(chunk) for name, column in self._named}
        if self.numeric:
            arrays[NUMBERS] = np.hstack([column.numbers(chunk) for column in self.numeric]).astype(np.float32)
        return arrays


class Strangers:
    """A column whose values are mostly unknown is usually spelt another way, and would quietly lose its meaning."""

    def __init__(self, features: Features, *, fitted_here: bool) -> None:
        """`fitted_here` says that the vocabularies were made from this very file."""
        self._columns = [column for column in features.names if isinstance(column, Vocabulary) and not fitted_here]
        self._times = [column for column in features.numeric if isinstance(column, Time)]
        self._undated: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._seen, self._unknown = collections.Counter[str](), collections.Counter[str]()
        self._examples: dict[str, str] = {}

    def add(self, chunk: Chunk) -> None:
        for time in self._times:
            if others := {text for text in chunk.texts[time.key].values if not parse_date(text, time.order)}:
                self._undated[time.key].update(text for text in chunk.texts[time.key].strings() if text in others)
        for column in self._columns:
            texts = chunk.texts[column.key]
            counts = np.bincount(texts.codes[texts.codes >= 0], minlength=len(texts.values))
            self._seen[column.key] += int(counts.sum())
            for text, count in zip(texts.values, counts.tolist(), strict=True):
                if count and column.position(text) is None:
                    self._unknown[column.key] += count
                    self._examples.setdefault(column.key, text)

    def report(self, source: str) -> None:
        for key, found in self._undated.items():
            shown = f"{some(found, 3):.200}"
            warn(f"{found.total():,} values of {key} in {source} are no dates, and count as missing: {shown}")
        for column in self._columns:
            seen, unknown = self._seen[column.key], self._unknown[column.key]
            # A column with a bucket for rare values may well have more of those than of the others.
            if unknown == seen >= _LEAST_TO_JUDGE if column.num_oov_buckets else unknown * 2 > seen:
                warn(
                    f"{unknown} of {seen} values of {column.key} in {source} are not in its vocabulary: "
                    f"{self._examples[column.key]!r:.60}, for one, is not like {column.vocabulary[0]!r:.60}"
                )
