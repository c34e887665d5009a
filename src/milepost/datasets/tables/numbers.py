"""Numbers as people write them. Whether a comma is a decimal mark is decided from the whole file, never guessed."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from milepost.datasets.tables.cells import Block, Cells, Part, Texts, Typed, encoded, polars, stripped
from milepost.datasets.tables.options import TableOptions

if TYPE_CHECKING:
    import polars as pl

_FEW = 256
_SIMPLE = re.compile(r"(?:-?[0-9]+(?:\.[0-9]+)?)?")
_SUSPICIOUSLY_MANY = 5
_EITHER = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:e-2)?$"
_CURRENCY = "[$€£¥₹]"
_SIGNS = {"\u2212": "-", "\u2013": "-", "\u2019": "'", "\xa0": " ", "\u202f": " ", "\u2009": " "}
_PLAIN = _SIGNS | {chr(ord(mark) + 0xFEE0): mark for mark in "0123456789.,+-%"}


def _grammar(point: str, group: str) -> str:
    grouped = "|".join(f"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+" for mark in (group, " ", "'"))
    indian = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if group == "," else ""
    return f"^[+-]?(?:(?:[0-9]+|{grouped}{indian})(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:[eE][+-]?[0-9]+)?$"


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


@dataclass(frozen=True)
class Parsed:
    values: NDArray[np.float64]
    """NaN where a cell is missing or refused."""
    refused: NDArray[np.bool_]
    doubtful: NDArray[np.bool_]
    """The refused cells that are numbers of some kind."""
    cells: Cells

    def complaint(self, block: Block, column: str) -> str:
        row, entry = map(int, np.argwhere(self.refused)[0])
        if isinstance(self.cells, Typed):
            text = str(self.cells.values[row, entry])
        else:
            text = self.cells.values[self.cells.codes[row, entry]] if isinstance(self.cells, Texts) else self.cells[row]
        start = f"{block.where(row)}, column {column!r}: {text.strip()!r:.80}"
        if not self.doubtful[row, entry]:
            return f"{start} is not a number. Correct it, or list it under `missing`."
        if "," not in text and ("." not in text or "e" in text.lower()):
            return f"{start} is not finite. Correct it, or list it under `missing`."
        return (
            f"{start} is ambiguous, or does not use the decimal mark of the other numbers. "
            "Set `decimal` to '.' or ',', and write every number that way."
        )


class NumberReader:
    """Reads the numbers of one file."""

    def __init__(self, part: Part, options: TableOptions) -> None:
        self._part, self._options = part, options
        self._sentinels = []
        for marker in options.missing or ():
            with contextlib.suppress(ValueError):
                self._sentinels.append(float(marker))

    def parse(self, block: Block, columns: Sequence[str], markers: frozenset[str]) -> dict[str, Parsed]:
        strings = {name: cells for name in columns if not isinstance(cells := block.cells[name], Typed | Texts)}
        plain = dict(zip(strings, self._plain(list(strings.values()), markers), strict=True)) if strings else {}
        return {name: self._parse(block.cells[name], name, markers, plain.get(name)) for name in columns}

    def _parse(self, cells: Cells, column: str, markers: frozenset[str], plain: NDArray[Any] | None) -> Parsed:
        if isinstance(cells, Typed):
            values = np.where(cells.absent, np.nan, cells.values.astype(np.float64))
            refused = doubtful = np.zeros(values.shape, bool)
        elif plain is not None:
            values = plain[:, None]
            refused = doubtful = np.zeros(values.shape, bool)
        else:
            texts = cells if isinstance(cells, Texts) else encoded(cells)
            found = self._distinct(texts.values, column, markers)
            values = np.append(found[0], np.nan)[texts.codes]
            refused, doubtful = (np.append(flags, False)[texts.codes] for flags in found[1:])
        if self._sentinels:
            values = np.where(np.isin(values, self._sentinels), np.nan, values)
        if (infinite := np.isinf(values)).any():
            return Parsed(np.where(infinite, np.nan, values), refused | infinite, doubtful | infinite, cells)
        return Parsed(values, refused, doubtful, cells)

    def _plain(self, columns: list["pl.Series"], markers: frozenset[str]) -> list[NDArray[Any] | None]:
        """Each column whose numbers are as programs write them, and need no look at the rest of the file.

        The columns go to polars as one, since a call costs as much as a thousand cells.
        """
        texts, shape = stripped(polars().concat(columns, rechunk=True)), (len(columns), -1)

        def grid(flags: "pl.Series") -> NDArray[Any]:
            return flags.fill_null(False).to_numpy().reshape(shape)

        present = grid(~texts.is_in(list(markers)))
        values = np.where(present, _floats(texts).reshape(shape), np.nan)
        doubt = (present & np.isnan(values)).any(1)
        if self._options.decimal != "." and (dotted := present & grid(texts.str.contains(".", literal=True))).any():
            if self._options.decimal or self._part.separator == ";":
                doubt |= dotted.any(1)
            else:
                doubt |= dotted.any(1) & ~(dotted & ~grid(texts.str.contains(_EITHER))).any(1)
        return [None if doubtful else column for column, doubtful in zip(values, doubt, strict=True)]

    def _distinct(self, distinct: list[str], column: str, markers: frozenset[str]) -> tuple[NDArray[Any], ...]:
        """The values, which of them are refused, and which of those are numbers of some kind."""
        nothing = np.zeros(len(distinct), bool)
        if not distinct:
            return np.empty(0), nothing, nothing
        small_batch = not self._part.separator and len(distinct) <= _FEW and self._options.decimal != ","
        if small_batch and all(map(_SIMPLE.fullmatch, distinct)):  # polars would take longer to start.
            return np.array([float(text or "nan") for text in distinct]), nothing, nothing
        texts = stripped(polars().Series(distinct, dtype=polars().String))
        if (plain := self._plain([texts], markers)[0]) is not None:
            return plain, nothing, nothing
        present = ~texts.is_in(list(markers)).to_numpy()
        bare = _undressed(texts)
        point, comma = (np.where(present, _read(bare, mark), np.nan) for mark in ".,")
        numeric = ~(np.isnan(point) & np.isnan(comma))
        mark = self._options.decimal or (self._mark(column) if (numeric & (point != comma)).any() else ".")
        values = np.where(point == comma, point, np.nan) if mark is None else point if mark == "." else comma
        values = np.where(present & np.isinf(_floats(texts)), np.inf, values)
        refused = present & np.isnan(values)
        return values, refused, refused & numeric

    def _mark(self, column: str) -> str | None:
        """The column's own evidence comes first, then the other columns'. None is that nothing decides."""
        columns, anywhere = self._evidence
        own, separator = columns[column], self._part.separator
        if own["."] or own[","]:
            # Where both occur, one kind is refused. Points can lose only where `_plain` has let none pass.
            return "," if not own["."] or (separator == ";" and own[","] > own["."]) else "."
        if anywhere:
            return next(iter(anywhere)) if len(anywhere) == 1 else None
        # Only values such as 1.234 remain. Programs write those, but seldom beside 950 and never beside 1.23.
        like_thousands = own["bare"] and own["points"] >= (_SUSPICIOUSLY_MANY if separator == "," else 1)
        return None if own["commas"] or separator == ";" or (separator and like_thousands) else "."

    @functools.cached_property
    def _evidence(self) -> tuple[dict[str, Counter[str]], set[str]]:
        pl, columns = polars(), self._part.names.names
        markers = list(self._options.markers(defaults=True))
        own: dict[str, Counter[str]] = {column: Counter() for column in columns}
        for block in self._part.blocks(columns):
            for column, cells in block.cells.items():
                if isinstance(cells, Typed):
                    continue
                texts = stripped(pl.Series(cells.values, dtype=pl.String) if isinstance(cells, Texts) else cells)
                texts = texts.filter(~texts.is_in(markers))
                marked = _undressed(texts.filter(texts.str.contains("[.,\uff0e\uff0c]")))
                point, comma = (marked.str.contains(grammar) for grammar in _GRAMMARS.values())
                own[column].update(
                    {
                        ".": int((point & ~comma).sum()),
                        ",": int((comma & ~point).sum()),
                        "commas": int((point & comma & marked.str.contains(",")).sum()),
                        "points": int((point & comma & ~marked.str.contains(",")).sum()),
                        "bare": len(texts) - len(marked),
                        "words": int((~texts.str.contains("[0-9\uff10-\uff19]")).sum()) + int((~point & ~comma).sum()),
                        "cells": len(texts),
                    }
                )
        numeric = [seen for seen in own.values() if 10 * seen["words"] <= seen["cells"]]
        return own, {mark for mark in ".," for seen in numeric if seen[mark]}


def _floats(texts: "pl.Series") -> NDArray[np.float64]:
    return texts.cast(polars().Float64, strict=False).to_numpy()


def _undressed(texts: "pl.Series") -> "pl.Series":
    """Without what a spreadsheet's number formats add."""
    if not texts.str.contains("[^0-9.,-]").any():
        return texts
    return (
        texts.str.replace_many(list(_PLAIN), list(_PLAIN.values()))
        .str.replace(f"^([-+(]?){_CURRENCY} ?| ?{_CURRENCY}$", "${1}")
        .str.replace(r"^\(([0-9][^()]*)\)$", "-${1}")
        .str.replace(r" ?%$", "e-2")
        .str.replace("^(?i)true$", "1")
        .str.replace("^(?i)false$", "0")
    )


def _read(texts: "pl.Series", mark: str) -> NDArray[np.float64]:
    fits = texts.str.contains(_GRAMMARS[mark]).fill_null(False).to_numpy()
    if not fits.any():
        return np.full(len(texts), np.nan)
    bare = texts.str.replace_many([" ", "'", "," if mark == "." else ".", mark], ["", "", "", "."])
    return np.where(fits, _floats(bare), np.nan)
