"""Feature columns, under the names and with the arguments of `tf.feature_column`.

`dtype` is accepted and not needed: a column reads whatever type the data has.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from milepost.datasets.text import read_text
from milepost.tasks.tabular import columns


def numeric_column(
    key: str,
    shape: int | Sequence[int] = (1,),
    default_value: Any = None,
    dtype: Any = None,
    normalizer_fn: Callable[[Any], Any] | None = None,
    *,
    mean: float = 0.0,
    std: float = 1.0,
) -> columns.Numeric:
    """The network gets `(normalizer_fn(value) - mean) / std`. A missing value is `default_value`, or else gives 0.

    `normalizer_fn` takes and returns a NumPy array. It is code, so a run that uses it opens only with its estimator.
    """
    if isinstance(default_value, Sequence) and len(default_value) == 1:
        (default_value,) = default_value
    width = math.prod(shape) if isinstance(shape, Sequence) else shape
    return columns.Numeric(key, width, default_value=default_value, mean=mean, std=std, normalizer_fn=normalizer_fn)


def bucketized_column(source_column: columns.Numeric, boundaries: Iterable[float]) -> columns.Bucketized:
    """A bucket includes its lower boundary."""
    return columns.Bucketized(source_column, boundaries)


def categorical_column_with_hash_bucket(key: str, hash_bucket_size: int, dtype: Any = None) -> columns.Hashed:
    return columns.Hashed(key, hash_bucket_size)


def categorical_column_with_vocabulary_list(
    key: str, vocabulary_list: Iterable[Any], dtype: Any = None, default_value: int = -1, num_oov_buckets: int = 0
) -> columns.Vocabulary:
    """An unknown value is hashed to one of `num_oov_buckets`, or takes the position `default_value`, or has none."""
    return columns.Vocabulary(key, vocabulary_list, default_value=default_value, num_oov_buckets=num_oov_buckets)


def categorical_column_with_vocabulary_file(
    key: str,
    vocabulary_file: str,
    vocabulary_size: int | None = None,
    dtype: Any = None,
    default_value: int | None = None,
    num_oov_buckets: int = 0,
) -> columns.Vocabulary:
    """One value on each line. The file is read now, and the run keeps its words."""
    words = [line for line in read_text(str(vocabulary_file)).split("\n") if line.strip()][:vocabulary_size]
    default = -1 if default_value is None else default_value
    return columns.Vocabulary(key, words, default_value=default, num_oov_buckets=num_oov_buckets)


def categorical_column_with_identity(key: str, num_buckets: int, default_value: int | None = None) -> columns.Identity:
    """The values are the positions, from 0, and -1 is missing."""
    return columns.Identity(key, num_buckets, default_value)


def crossed_column(keys: Sequence[str | columns.Categorical], hash_bucket_size: int) -> columns.Crossed:
    """If one part has no category, neither has the cross."""
    return columns.Crossed(keys, hash_bucket_size)


def embedding_column(
    categorical_column: columns.Categorical,
    dimension: int,
    combiner: Literal["mean", "sum", "sqrtn"] = "mean",
    *,
    trainable: bool = True,
) -> columns.Embedding:
    return columns.Embedding(categorical_column, dimension, combiner, trainable)


def indicator_column(categorical_column: columns.Categorical) -> columns.Indicator:
    """One input for each category, which counts how often a row has it."""
    return columns.Indicator(categorical_column)
