"""What a user can say about a table."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from milepost.datasets.decoding import check_encoding
from milepost.datasets.splits import check_split
from milepost.errors import SettingError
from milepost.settings import Settings, Whole

MARKERS = frozenset(
    ["?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", "None", "\\N"]
)
_LABEL_MARKERS = frozenset(["na", "n.a.", "N.A.", "n.a", "N.A", "N/a", "Nan", "Null", "none", "NONE"])
"""More for a label. A feature that has them as categories loses nothing."""
_NONES = frozenset(["None", "none", "NONE"])
_ANSWER = re.compile(r"(?i)[-+0-9.,e]+|yes|no|y|n|true|false")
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
    split_first: Sequence[Whole] = ()
    """Rows, counted from 0, that belong to the split that begins at 0, whatever the seed draws for them."""
    sheet: str | None = None
    """Of an Excel workbook. By default, the first."""

    def check(self) -> None:
        if self.separator is not None:
            mark = _SEPARATOR_NAMES.get(self.separator, self.separator.strip(" ") or self.separator[:1])
            if len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n\0':
                raise SettingError("separator", f"must be one character such as ';', or tab, not {self.separator!r}")
            object.__setattr__(self, "separator", mark)
        check_encoding(self.encoding)
        if self.columns is not None:
            names = {name.strip() for name in self.columns}
            if not names or "" in names or len(names) < len(self.columns):
                raise SettingError("columns", "must give each column a name of its own")
        check_split(self.split)

    def markers(self, *, defaults: bool) -> frozenset[str]:
        if self.missing is not None:
            return frozenset(["", *(marker.strip() for marker in self.missing)])
        return MARKERS | {""} if defaults else frozenset([""])

    def label_markers(self, labels: Iterable[str]) -> frozenset[str]:
        """Beside words such as `Mild` and `Severe`, `None` is one of them. Beside numbers, or yes and no, it is not."""
        markers = self.markers(defaults=True) | (_LABEL_MARKERS if self.missing is None else set())
        are_words = not all(map(_ANSWER.fullmatch, set(labels) - markers))
        return markers - _NONES if are_words and self.missing is None else markers
