"""What a user can say about a table, and the seeded split."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from milepost.errors import SettingError
from milepost.settings import Settings, Whole

MARKERS = frozenset(
    ["?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", "None", "\\N"]
)
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions(Settings):
    """Whatever is left as None is worked out from the file."""

    columns: Sequence[str] | None = None
    """Names for a file with no header."""
    header: bool | None = None
    """Whether the first row holds names. With `columns`, true replaces them."""
    separator: str | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    skip_rows: Whole | None = None
    """Lines above the header, or above the first row if there is no header."""
    skip_footer: Whole | None = None
    """Rows at the end that are no data. Blank ones do not count."""
    quotes: bool | None = None
    """False makes `"` a character like any other."""
    missing: Sequence[str] | None = None
    """Replaces the default markers. An empty cell is always missing."""
    split: Sequence[float] | None = None
    split_seed: Whole = 0

    def check(self) -> None:
        if self.separator is not None:
            mark = _SEPARATOR_NAMES.get(self.separator, self.separator.strip(" ") or self.separator[:1])
            if len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n\0':
                raise SettingError("separator", f"must be one character such as ';', or tab, not {self.separator!r}")
            object.__setattr__(self, "separator", mark)
        if self.encoding is not None:
            try:
                "a".encode(self.encoding).decode(self.encoding)
            except (LookupError, ValueError):
                raise SettingError("encoding", f"must be a name such as cp1252, not {self.encoding!r}") from None
        if self.columns is not None:
            names = {name.strip() for name in self.columns}
            if not names or "" in names or len(names) < len(self.columns):
                raise SettingError("columns", "must give each column a name of its own")
        if self.split is not None and not (len(self.split) == 2 and 0 <= self.split[0] < self.split[1] <= 1):
            raise SettingError("split", f"must be two rising numbers from 0 to 1, such as [0, 0.8], not {self.split}")

    def markers(self, *, defaults: bool) -> frozenset[str]:
        if self.missing is not None:
            return frozenset(["", *(marker.strip() for marker in self.missing)])
        return MARKERS | {""} if defaults else frozenset([""])


def uniform(seed: int, start: int, count: int) -> NDArray[np.float64]:
    """A number in [0, 1) for each index, by SplitMix64. It must never change: it decides who is held out."""
    origin = split_mix(np.array([seed % 2**64], np.uint64))
    steps = np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray((split_mix(origin + steps) >> np.uint64(11)) / 2**53, np.float64)


def split_mix(bits: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finalizer. Splits and the checkpoints of crossed columns depend on it, so it never changes."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))
