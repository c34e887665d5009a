"""What `tabm` takes from a column's values: a number's robust scale and knots, and a text's known n-grams."""

import collections

import numpy as np

from milepost.datasets.tables import ColumnProfile
from milepost.tasks.tabular.columns import Words, ngrams_of, words_of

_MOST_PIECES, _ROWS_PER_PIECE = 128, 64
_MOST_NGRAMS, _LEAST_ROWS_FOR_AN_NGRAM = 20_000, 3
_LEAST_RECURRING, _MOST_RECURRING, _LEAST_REPEATS = 16, 256, 3
_MOST_TEXTS = 50_000
_LEAST_WORDS, _LEAST_TEXTS = 3, 64


def centre_and_scale(column: ColumnProfile) -> tuple[float, float]:
    """The median and the distance between the quartiles, or the deviation where most values are the same."""
    low, median, high = (
        np.quantile(column.sample, [0.25, 0.5, 0.75], method="nearest") if len(column.sample) else (column.mean,) * 3
    )
    return float(median), float(high - low) or column.std


def knots_of(column: ColumnProfile) -> list[float]:
    """Quantiles of the values, and of the distinct values too, which resolve the tail of a column of mostly zeros."""
    sample = np.asarray(column.sample)
    if column.width > 1 or len(distinct := np.unique(sample)) < 3:
        return []
    count = min(max(len(sample) // _ROWS_PER_PIECE, 2), _MOST_PIECES)
    knots = np.unique(np.quantile(sample, np.linspace(0, 1, count + 1), method="nearest"))
    spare = np.linspace(0, 1, count + 1 - len(knots))
    return np.union1d(knots, np.quantile(distinct, spare, method="nearest")).tolist()  # type: ignore[no-any-return]


def recurring_in(column: ColumnProfile) -> list[float]:
    """For a column of mostly one value, the others that recur. An amount such as a fee may say what no size does."""
    values, counts = np.unique(column.sample, return_counts=True)
    if column.width > 1 or 2 * counts.max(initial=0) <= counts.sum():
        return []
    common = np.argsort(-counts, kind="stable")[: min(int((counts >= _LEAST_REPEATS).sum()), _MOST_RECURRING)]
    return np.sort(values[common]).tolist() if len(common) >= _LEAST_RECURRING else []


def is_free_text(column: ColumnProfile) -> bool:
    """It has several words a row, and most rows are unlike any other."""
    if column.kind != "text" or column.width > 1 or len(column.counts) <= _LEAST_TEXTS:
        return False
    rare = [text for text, count in column.counts.items() if count < _LEAST_ROWS_FOR_AN_NGRAM]
    mostly = column.capped or 2 * sum(column.counts[text] for text in rare) > sum(column.counts.values())
    return mostly and sum(len(words_of(text)) for text in rare[:1000]) >= _LEAST_WORDS * len(rare[:1000])


def words_in(name: str, column: ColumnProfile) -> Words | None:
    """An n-gram that is in only a row or two would teach the model those rows by heart. One in all says nothing."""
    rows, total = collections.Counter[int](), column.missing
    for text in list(column.counts)[:: -(-len(column.counts) // _MOST_TEXTS) or 1]:
        rows.update(dict.fromkeys(ngrams_of(text), column.counts[text]))
        total += column.counts[text]
    common = sorted(rows, key=lambda ngram: (-rows[ngram], ngram))[:_MOST_NGRAMS]
    hashes = "".join(f"{ngram:08x}" for ngram in sorted(common) if _LEAST_ROWS_FOR_AN_NGRAM <= rows[ngram] < total)
    return Words(name, hashes) if hashes else None
