"""Where the rows of delimited text begin and end, and how many fields each has.

polars parses the fields. It pads a short row without a word and knows no line numbers, so those are found here.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.datasets.tables.decoding import MOST_ROW_BYTES
from milepost.errors import ConfigError

_QUOTE, _NEWLINE = b'"\n'
HIDDEN_QUOTE = "\0"
"""Stands for a quote that is only a character, while fields are parsed. Text never has it."""
QUOTES_HINT = "Correct it, or set `quotes: false` if quotes are ordinary characters in this file."


@dataclass(frozen=True)
class CsvRows:
    """Rows that are not blank, in strict CSV."""

    data: bytes
    starts: NDArray[Any]
    stops: NDArray[Any]
    lines: NDArray[Any]
    widths: NDArray[Any]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "CsvRows":
        return CsvRows(self.data, self.starts[rows], self.stops[rows], self.lines[rows], self.widths[rows])

    def row(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.stops[index]]

    def fields(self, index: int, separator: str) -> list[str]:
        mark = re.escape(separator)
        found = re.findall(f'(?:"((?:[^"]++|"")*+)"|([^{mark}\n]*))[{mark}\n]', self.row(index).decode())
        return [quoted.replace('""', '"') or bare for quoted, bare in found]

    def joined(self) -> bytes:
        gaps = np.flatnonzero(self.starts[1:] != self.stops[:-1])
        runs = zip(self.starts[np.r_[0, gaps + 1]].tolist(), self.stops[np.r_[gaps, -1]].tolist(), strict=True)
        return b"".join(self.data[start:stop] for start, stop in runs)


def after_line(blocks: Iterable[bytes], skipped: int) -> Iterator[bytes]:
    for block in blocks:
        if skipped:
            *dropped, block = block.split(b"\n", skipped)
            skipped -= len(dropped)
        if block:
            yield block


def records(blocks: Iterable[bytes], separator: str, name: str, line: int) -> Iterator[CsvRows]:
    """`line` is the number of the first line in `blocks`."""
    rest = b""
    for block in blocks:
        found, rest = split(rest + block, separator, line)
        line += found.data.count(b"\n")
        if len(found):
            yield found
        if len(rest) > MOST_ROW_BYTES:
            break
    if rest:
        raise ConfigError(f'{name}, line {line}, opens a quote (") that is never closed. {QUOTES_HINT}')


def split(data: bytes, separator: str, line: int) -> tuple[CsvRows, bytes]:
    """The whole rows of `data`, and the start of one whose quotes are still open."""
    mark = ord(separator)
    if separator == " ":
        data = re.sub(rb'(?m)("[^"\n]*")|^ +| +$|( ) +', rb"\1\2", data)
    if b'"' in data and not _strictly_quoted(np.frombuffer(data, np.uint8), mark):
        data = _requoted(data, separator)
    array = np.frombuffer(data, np.uint8)
    newlines, marks = np.flatnonzero(array == _NEWLINE), array == mark
    ends = np.arange(len(newlines))
    if b'"' in data:
        outside = ~np.logical_xor.accumulate(array == _QUOTE)
        ends, marks = ends[outside[newlines]], marks & outside
    stops = newlines[ends] + 1
    starts, lines = np.r_[0, stops][:-1], line + np.r_[0, ends + 1][:-1]
    cut = int(stops[-1]) if len(stops) else 0
    widths = np.diff(np.searchsorted(np.flatnonzero(marks), stops), prepend=0) + 1
    found = CsvRows(data[:cut], starts, stops, lines, widths)
    if cut:
        filled = ~marks & (array > 32) & (array != _QUOTE)
        # In a table of one column, "" is how a missing value differs from a blank line.
        lone = (widths == 1) & (array[starts] == _QUOTE)
        found = found[np.logical_or.reduceat(filled[:cut], starts) | lone]
    return found, data[cut:]


def _strictly_quoted(array: NDArray[np.uint8], mark: int) -> bool:
    quotes = np.flatnonzero(array == _QUOTE)
    beside = np.r_[array[quotes[::2] - 1], array[quotes[1::2] + 1]]  # Index -1 is the last line's end.
    return bool(np.isin(beside, [mark, _NEWLINE, _QUOTE]).all())


def _requoted(data: bytes, separator: str) -> bytes:
    """Drops the spaces around a quoted field, and quotes a field with a quote inside it, such as `5" nail`."""
    mark, space = re.escape(separator), "" if separator == " " else " *+"
    inside = '(?:[^"]++|"")*+'
    field = (
        f'(?<![^{mark}\n])(?:{space}("{inside}"){space}(?=[{mark}\n])|{space}("{inside}\\Z)'
        f'|([^{mark}\n"]*+"[^{mark}\n]*+))'
    )
    return re.sub(field.encode(), lambda found: found[1] or found[2] or b'"%s"' % found[3].replace(b'"', b'""'), data)
