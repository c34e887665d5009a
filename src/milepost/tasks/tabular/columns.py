"""Feature columns: how a table's values become numbers and ids. They are plain data, so a run can keep them.

A categorical column gives each category an id from 1. The id 0 stands for no category, which the network reads as
all zeros: a missing value, an unknown one with no bucket of its own, or the padding of a list.
"""

import abc
import datetime
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from milepost.datasets.splits import split_mix
from milepost.datasets.tables import Chunk, plain_text
from milepost.datasets.tables.dates import ORDERS, Order, days_of, parse_date
from milepost.errors import ConfigError, SettingError, did_you_mean
from milepost.settings import Count, Positive, Settings, Whole

Array = np.ndarray[Any, Any]

_MOST_IDS = 2**31 - 1
_MOST_DEVIATIONS = 6
DATE_PARTS = {"weekday": 7, "month": 12, "day": 31, "hour": 24}
_WORD = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\w")
"""In Chinese and Japanese, each character counts as one."""
_MOST_WORDS = 256


def text_hash(text: str) -> int:
    """The first 8 bytes of BLAKE2b, little-endian. Checkpoints depend on it, so it never changes."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def words_of(text: str) -> list[str]:
    return [found[0] for found in itertools.islice(_WORD.finditer(text.casefold()), _MOST_WORDS)]


def ngrams_of(text: str) -> set[int]:
    """32 bits of the hash of each word, and of each pair of neighbours."""
    words = words_of(text)
    return {text_hash(part) % 2**32 for part in (*words, *map(" ".join, itertools.pairwise(words)))}


def looked_up(
    chunk: Chunk, key: str, lookup: Callable[[str], float], dtype: Any = np.int64, missing: float = 0
) -> Array:
    """`lookup` is asked once for each distinct value."""
    texts = chunk.texts[key]
    return np.array([*map(lookup, texts.values), missing], dtype=dtype)[texts.codes]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Column(Settings, abc.ABC):
    kind: ClassVar[str]

    def sources(self) -> Sequence["Column"]:
        return ()

    def parts(self) -> Iterator["Column"]:
        """It, and every column that it is made from."""
        yield self
        for source in self.sources():
            yield from source.parts()

    def plain(self, *without: str) -> dict[str, Any]:
        return {"kind": self.kind, **super().plain(*without)}

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True)
class Numeric(Column):
    kind = "numeric"

    key: str
    width: Count = 1
    _: KW_ONLY
    default_value: float | None = None
    """For a missing value. By default it takes the place of `mean`."""
    mean: float = 0.0
    std: Positive = 1.0
    flag_missing: bool = False
    """Give the network a second input, which is 1 where the value was missing."""
    normalizer_fn: Callable[..., Any] | None = None

    @property
    def size(self) -> int:
        return self.width * (1 + self.flag_missing)

    def _raw(self, chunk: Chunk) -> Array:
        return chunk.numbers[self.key]

    def values(self, chunk: Chunk) -> Array:
        """Before `mean` and `std`. What is missing and has no default is NaN."""
        values = self._raw(chunk)
        if values.shape[1] != self.width:
            raise ConfigError(
                f"{self.key} has {values.shape[1]} values in a row, and its column's shape has {self.width}"
            )
        if self.default_value is not None:
            values = np.where(np.isnan(values), self.default_value, values)
        return values if self.normalizer_fn is None else np.asarray(self.normalizer_fn(values), dtype=np.float64)

    def check(self) -> None:
        if self.normalizer_fn is None:
            return
        rows = np.arange(1.0, 4.0).repeat(self.width).reshape(3, -1)
        with np.errstate(all="ignore"):
            together, apart = self.normalizer_fn(rows.copy())[1:], self.normalizer_fn(rows[1:].copy())
        if not np.allclose(together, apart, equal_nan=True):
            raise SettingError(
                "normalizer_fn", f"of {self.key} depends on the other rows", "Use fixed numbers, or mean and std."
            )

    def numbers(self, chunk: Chunk) -> Array:
        scaled = (self.values(chunk) - self.mean) / self.std
        absent = np.isnan(self._raw(chunk))
        scaled[absent & np.isnan(scaled)] = 0
        if (bad := ~(np.abs(scaled) <= np.finfo(np.float32).max)).any():
            row = int(bad.any(1).argmax())
            raise ConfigError(f"{self.key} becomes {scaled[bad][0]}, which a network cannot take ({chunk.place(row)})")
        return np.hstack([scaled, absent]) if self.flag_missing else scaled


def _dated(chunk: Chunk, key: str, order: Order, measure: Callable[[datetime.datetime], float]) -> Array:
    """NaN where a value is missing or is no date."""

    def of(text: str) -> float:
        if date := parse_date(text, order):
            return measure(date)
        if any(parse_date(text, other) for other in ORDERS):
            place = chunk.place(chunk.texts[key].strings().index(text))
            raise ConfigError(f"{key} is {text!r} ({place}), and the model's dates are in the order {order}")
        return np.nan

    return looked_up(chunk, key, of, np.float64, np.nan)


@dataclass(frozen=True, kw_only=True)
class Time(Numeric):
    """A date as the days since 1970."""

    kind = "time"

    order: Order = "ymd"

    def _raw(self, chunk: Chunk) -> Array:
        """Dates such as 9999-12-31 stand for none, and must not swamp the network."""
        days = _dated(chunk, self.key, self.order, days_of)
        return days.clip(self.mean - _MOST_DEVIATIONS * self.std, self.mean + _MOST_DEVIATIONS * self.std)


@dataclass(frozen=True)
class Categorical(Column):
    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of categories."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def ids(self, chunk: Chunk) -> Array:
        """Of the shape (rows, values in a row)."""

    def check(self) -> None:
        if self.size > _MOST_IDS:
            raise SettingError(self.name, f"has {self.size:,} categories, and the limit is {_MOST_IDS:,}")


@dataclass(frozen=True)
class Keyed(Categorical):
    key: str

    @property
    def name(self) -> str:
        return self.key


@dataclass(frozen=True)
class Hashed(Keyed):
    kind = "hashed"

    hash_bucket_size: Count

    @property
    def size(self) -> int:
        return self.hash_bucket_size

    def ids(self, chunk: Chunk) -> Array:
        return looked_up(chunk, self.key, lambda text: text_hash(text) % self.hash_bucket_size + 1)


@dataclass(frozen=True)
class Words(Keyed):
    """Free text, as those of its n-grams that are known."""

    kind = "words"

    hashes: str = field(repr=False)
    """Of the known n-grams, in the order of their ids, with 8 hexadecimal digits each."""

    def check(self) -> None:
        if not re.fullmatch(r"(?:[0-9a-f]{8})+", self.hashes):
            raise SettingError("hashes", f"of {self.key} must be groups of 8 hexadecimal digits")

    @property
    def size(self) -> int:
        return len(self.hashes) // 8

    @functools.cached_property
    def _ids(self) -> dict[int, int]:
        return {int(self.hashes[8 * at : 8 * at + 8], 16): at + 1 for at in range(self.size)}

    def ids(self, chunk: Chunk) -> Array:
        texts = chunk.texts[self.key]
        found = [sorted(filter(None, map(self._ids.get, ngrams_of(text)))) for text in texts.values]
        # At least two places, by which an export sees that their number is free.
        table = np.zeros((len(found) + 1, max([2, *map(len, found)])), np.int64)
        for row, ids in zip(table, found, strict=False):
            row[: len(ids)] = ids
        return np.reshape(table[texts.codes], (chunk.rows, -1))


@dataclass(frozen=True)
class DatePart(Keyed):
    """What recurs in a date. Monday, January, the first of a month and midnight have the id 1."""

    kind = "date_part"

    part: Literal["weekday", "month", "day", "hour"]
    order: Order = "ymd"

    @property
    def name(self) -> str:
        return f"{self.key}_{self.part}"

    @property
    def size(self) -> int:
        return DATE_PARTS[self.part]

    def of(self, date: datetime.datetime) -> int:
        return {"weekday": date.isoweekday(), "month": date.month, "day": date.day, "hour": date.hour + 1}[self.part]

    def ids(self, chunk: Chunk) -> Array:
        return np.nan_to_num(_dated(chunk, self.key, self.order, self.of)).astype(np.int64)


@dataclass(frozen=True)
class Vocabulary(Keyed):
    kind = "vocabulary"

    vocabulary: Any
    _: KW_ONLY
    default_value: int = -1
    """The position that an unknown value takes. With -1 it has no category."""
    num_oov_buckets: Whole = 0

    def check(self) -> None:
        if isinstance(self.vocabulary, str | bytes) or not isinstance(self.vocabulary, Iterable):
            raise SettingError("vocabulary", f"of {self.key} must be a list, not {self.vocabulary!r:.80}")
        words = list(map(plain_text, self.vocabulary))
        # A set has another order in every process.
        self._set("vocabulary", tuple(sorted(words) if isinstance(self.vocabulary, set | frozenset) else words))
        if not words or len(set(words)) < len(words):
            raise SettingError("vocabulary", f"of {self.key} must have one or more values, all different")
        if not -1 <= self.default_value < len(words) or (self.num_oov_buckets and self.default_value != -1):
            raise SettingError("default_value", f"must be from -1 to {len(words) - 1}, and -1 beside num_oov_buckets")
        super().check()

    @property
    def size(self) -> int:
        return len(self.vocabulary) + self.num_oov_buckets

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {word: position for position, word in enumerate(self.vocabulary)}

    def position(self, text: str) -> int | None:
        return self._positions.get(text)

    def _id(self, text: str) -> int:
        if (position := self.position(text)) is not None:
            return position + 1
        if self.num_oov_buckets:
            return len(self.vocabulary) + text_hash(text) % self.num_oov_buckets + 1
        return self.default_value + 1

    def ids(self, chunk: Chunk) -> Array:
        return looked_up(chunk, self.key, self._id)


@dataclass(frozen=True)
class Identity(Keyed):
    kind = "identity"

    num_buckets: Count
    default_value: Whole | None = None
    """For a value out of range, which is otherwise an error."""

    def check(self) -> None:
        if (self.default_value or 0) >= self.num_buckets:
            raise SettingError("default_value", f"must be less than num_buckets, which is {self.num_buckets}")
        super().check()

    @property
    def size(self) -> int:
        return self.num_buckets

    def ids(self, chunk: Chunk) -> Array:
        values = np.nan_to_num(chunk.numbers[self.key], nan=-1)
        if (bad := (values < -1) | (values >= self.num_buckets) | (values != np.floor(values))).any():
            if self.default_value is None:
                raise ConfigError(
                    f"{self.key} is {values[bad][0]:g} ({chunk.place(int(bad.any(1).argmax()))}), and its column takes "
                    f"whole numbers from 0 to {self.num_buckets - 1}. Raise num_buckets, or set default_value."
                )
            values[bad] = self.default_value
        return values.astype(np.int64) + 1


@dataclass(frozen=True)
class Bucketized(Categorical):
    kind = "bucketized"

    source: Any
    boundaries: Any

    def check(self) -> None:
        self._set("source", column_of(self.source, "the source of a bucketized column", Numeric))
        try:
            edges = tuple(map(float, self.boundaries))
        except (TypeError, ValueError):
            edges = ()
        if not edges or not np.isfinite(edges).all() or any(low >= high for low, high in itertools.pairwise(edges)):
            raise SettingError("boundaries", f"must be rising numbers, not {self.boundaries!r:.80}")
        self._set("boundaries", edges)

    def sources(self) -> Sequence[Column]:
        return (self.source,)

    @property
    def name(self) -> str:
        return f"{self.source.key}_bucketized"

    @property
    def size(self) -> int:
        return (len(self.boundaries) + 1) * int(self.source.width)

    def ids(self, chunk: Chunk) -> Array:
        values = self.source.values(chunk)
        firsts = np.arange(self.source.width) * (len(self.boundaries) + 1) + 1
        # A boundary such as 0.7 is a little less in single precision, and so is the value 0.7 in such a column.
        edges = np.array(self.boundaries)
        edges = np.where(edges == np.floor(edges), edges, np.minimum(edges, edges.astype(np.float32)))
        return np.where(np.isnan(values), 0, np.searchsorted(edges, values, "right") + firsts)


@dataclass(frozen=True)
class _Text(Keyed):
    """A column's raw text as a part of a cross."""

    kind = "text"

    @property
    def size(self) -> int:
        return 0

    def ids(self, chunk: Chunk) -> Array:
        return looked_up(chunk, self.key, lambda text: text_hash(text) or 1, np.uint64)


@dataclass(frozen=True)
class Crossed(Categorical):
    kind = "crossed"

    keys: Any
    hash_bucket_size: Count

    def check(self) -> None:
        if not isinstance(self.keys, list | tuple) or len(self.keys) < 2:
            raise SettingError("keys", f"must be a list of two or more names or columns, not {self.keys!r:.80}")
        parts = (
            _Text(key) if isinstance(key, str) else column_of(key, "a crossed key", Categorical) for key in self.keys
        )
        self._set("keys", tuple(parts))
        super().check()

    def sources(self) -> Sequence[Column]:
        return tuple(self.keys)

    @property
    def name(self) -> str:
        return "_X_".join(key.name for key in self.keys)

    @property
    def size(self) -> int:
        return self.hash_bucket_size

    def ids(self, chunk: Chunk) -> Array:
        """Every combination of a row's values. Each part is added to the hash so far, which is then mixed."""
        mixed, present = np.zeros((chunk.rows, 1), np.uint64), np.ones((chunk.rows, 1), bool)
        for key in self.keys:
            ids = key.ids(chunk).astype(np.uint64)[:, None, :]
            mixed = split_mix(mixed[:, :, None] + ids).reshape(chunk.rows, -1)
            present = (present[:, :, None] & (ids != 0)).reshape(chunk.rows, -1)
        return np.where(present, (mixed % np.uint64(self.hash_bucket_size)).astype(np.int64) + 1, 0)


@dataclass(frozen=True)
class Indicator(Column):
    kind = "indicator"

    source: Any

    def check(self) -> None:
        self._set("source", column_of(self.source, f"the source of an {self.kind} column", Categorical))

    def sources(self) -> Sequence[Column]:
        return (self.source,)


@dataclass(frozen=True)
class Embedding(Indicator):
    kind = "embedding"

    dimension: Count
    combiner: Literal["mean", "sum", "sqrtn"] = "mean"
    trainable: bool = True


_KINDS = {
    cls.kind: cls for cls in (Numeric, Time, DatePart, Hashed, Words, Vocabulary, Identity, Bucketized, _Text, Crossed)
} | {cls.kind: cls for cls in (Indicator, Embedding)}


def column_of(value: Any, what: str, wanted: type[Column] = Column) -> Any:
    """A column, from itself or from its plain form."""
    if isinstance(value, Mapping):
        if not isinstance(kind := value.get("kind"), str) or kind not in _KINDS:
            raise ConfigError(f"{what} needs a known `kind`. {did_you_mean(str(kind), _KINDS)}")
        value = _KINDS[kind].from_mapping({key: item for key, item in value.items() if key != "kind"})
    if not isinstance(value, wanted):
        found = f"a {value.kind} column" if isinstance(value, Column) else f"{value!r:.80}"
        raise ConfigError(
            f"{what} must be a {'feature' if wanted is Column else wanted.__name__.lower()} column, not {found}"
        )
    return value
