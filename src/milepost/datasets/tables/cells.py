"""A stretch of one column as its source holds it, and how that becomes text."""

import datetime
import decimal
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from milepost.datasets.tables.names import Names
from milepost.errors import require

if TYPE_CHECKING:
    import polars as pl

BLOCK_CELLS = 2**20

_FEW_ROWS = 2048
"""Up to here, Python is done before polars has started."""
_BLANKS = " \t\n\r\x0b\x0c\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200C)))
_WHOLE_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]*)[.,]00?")
_BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}


@dataclass(frozen=True)
class Texts:
    values: list[str]
    codes: NDArray[Any]
    """Indices into `values`, of the shape (rows, width). -1 is a missing value, or padding."""

    def strings(self) -> list[str]:
        """Each row's first value, or an empty text."""
        values = [*self.values, ""]
        return [values[code] for code in self.codes[:, 0].tolist()]


@dataclass(frozen=True)
class Typed:
    """Numbers or booleans of the shape (rows, width). The mask lets large integers stay exact beside nulls."""

    values: NDArray[Any]
    absent: NDArray[np.bool_]


Cells: TypeAlias = "Typed | Texts | pl.Series"
"""A Series holds strings, one a row."""


@dataclass(frozen=True)
class Block:
    cells: dict[str, Cells]
    positions: NDArray[Any]
    """Each row's line in a text file, or its index elsewhere."""
    place: Callable[[int], str]

    def where(self, row: int) -> str:
        return self.place(int(self.positions[row]))

    def only(self, keep: NDArray[np.bool_]) -> "Block":
        return Block({name: _only(cells, keep) for name, cells in self.cells.items()}, self.positions[keep], self.place)


class Part(Protocol):
    """One file, or one object in memory."""

    name: str
    names: Names
    separator: str | None
    """None for a source with types of its own."""

    def blocks(self, columns: Sequence[str]) -> Iterator[Block]: ...


def polars() -> Any:
    return require("polars", "tabular")


def _only(cells: Cells, keep: NDArray[np.bool_]) -> Cells:
    if isinstance(cells, Typed):
        return Typed(cells.values[keep], cells.absent[keep])
    if isinstance(cells, Texts):
        return _recoded(cells, keep)
    return cells.filter(polars().Series(keep))


def _recoded(texts: Texts, keep: NDArray[np.bool_]) -> Texts:
    """Without the values that only the dropped rows had, which must not reach a vocabulary."""
    codes = texts.codes[keep]
    used = np.unique(codes[codes >= 0])
    return Texts([texts.values[code] for code in used], np.where(codes >= 0, np.searchsorted(used, codes), -1))


def stripped(series: "pl.Series") -> "pl.Series":
    return series.str.strip_chars(_BLANKS)


def written(value: Any) -> str:
    """A typed value as text. Raises TypeError for what has no one spelling, UnicodeError for bytes that are no text."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | np.integer):
        return str(int(value))
    if isinstance(value, decimal.Decimal):
        return format(value.normalize(decimal.Context(prec=80)), "f")
    if isinstance(value, float | np.floating):
        return "" if value != value else str(int(value)) if float(value).is_integer() else str(value)
    if isinstance(value, np.datetime64):
        return "" if np.isnat(value) else written(value.astype("datetime64[us]").item())
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(type(value).__name__)


def tidy(text: str) -> str:
    text = text.strip(_BLANKS)
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def plain_text(value: Any) -> str:
    """The text that a cell with this value reads as. Give a vocabulary's entries the same treatment."""
    return _folded(tidy(written(value)))


def _folded(text: str) -> str:
    """pandas saves 3 as 3.0 once a column has a gap, and a spreadsheet saves True as TRUE. They stay one category."""
    if text.endswith("0") and _WHOLE_FLOAT.fullmatch(text):
        return text.rstrip("0")[:-1]
    return _BOOLEANS.get(text, text)


def from_strings(flat: Sequence[str | None], width: int) -> Texts:
    index: dict[str, int] = {}
    codes = [-1 if text is None else index.setdefault(text, len(index)) for text in flat]
    return Texts(list(index), np.array(codes, np.int64).reshape(-1, width))


def encoded(series: "pl.Series") -> Texts:
    if len(series) <= _FEW_ROWS:
        return from_strings(series.to_list(), 1)
    pl = polars()
    values = series.drop_nulls().unique(maintain_order=True)
    if len(values) == len(series):
        return Texts(values.to_list(), np.arange(len(series))[:, None])
    codes = series.cast(pl.Enum(values)).to_physical().cast(pl.Int64).fill_null(-1)
    return Texts(values.to_list(), codes.to_numpy()[:, None])


def to_texts(cells: Cells, markers: frozenset[str], *, verbatim: bool) -> Texts:
    if isinstance(cells, Typed):
        present = ~cells.absent
        distinct, inverse = np.unique(cells.values[present], return_inverse=True)
        codes = np.full(cells.values.shape, -1)
        codes[present] = inverse
        # A float32 keeps its own shortest spelling only as NumPy's scalar.
        raw = Texts([written(value) for value in (distinct if distinct.itemsize < 8 else distinct.tolist())], codes)
    else:
        raw = cells if isinstance(cells, Texts) else encoded(cells)
    index: dict[str, int] = {}
    recode = []
    for text in map(tidy, raw.values):
        plain = _folded(text)
        absent = text in markers or plain in markers
        recode.append(-1 if absent else index.setdefault(text if verbatim else plain, len(index)))
    return Texts(list(index), np.array([*recode, -1], np.int64)[raw.codes])
