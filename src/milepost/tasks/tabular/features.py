"""The inputs that a set of columns gives a network: one matrix of numbers, and the ids of each categorical column."""

import collections
from collections.abc import Sequence

import numpy as np

from milepost.datasets.tables import Chunk
from milepost.notices import warn
from milepost.tasks.tabular.columns import Array, Categorical, Column, Identity, Indicator, Keyed, Numeric, Vocabulary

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
        self.number_keys = list(dict.fromkeys(part.key for part in keyed if isinstance(part, Numeric | Identity)))
        self.text_keys = list(dict.fromkeys(part.key for part in keyed if not isinstance(part, Numeric | Identity)))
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

    def __init__(self, features: Features) -> None:
        self._columns = [column for column in features.names if isinstance(column, Vocabulary)]
        self._seen, self._unknown = collections.Counter[str](), collections.Counter[str]()
        self._examples: dict[str, str] = {}

    def add(self, chunk: Chunk) -> None:
        for column in self._columns:
            texts = chunk.texts[column.key]
            counts = np.bincount(texts.codes[texts.codes >= 0], minlength=len(texts.values))
            self._seen[column.key] += int(counts.sum())
            for text, count in zip(texts.values, counts.tolist(), strict=True):
                if count and column.position(text) is None:
                    self._unknown[column.key] += count
                    self._examples.setdefault(column.key, text)

    def report(self, source: str) -> None:
        for column in self._columns:
            seen, unknown = self._seen[column.key], self._unknown[column.key]
            if unknown * 2 > seen and (seen >= _LEAST_TO_JUDGE or not column.num_oov_buckets):
                warn(
                    f"{unknown} of {seen} values of {column.key} in {source} are not in its vocabulary: "
                    f"{self._examples[column.key]!r:.60}, for one, is not like {column.vocabulary[0]!r:.60}"
                )
