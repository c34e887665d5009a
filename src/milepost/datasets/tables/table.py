"""One interface over every source of rows."""

import dataclasses
import functools
import glob
import os
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.datasets.decoding import unpacked
from milepost.datasets.splits import JSON_LINES, uniform, within
from milepost.datasets.tables import workbooks
from milepost.datasets.tables.cells import Block, Part, Texts, Typed, encoded, to_texts
from milepost.datasets.tables.decoding import line_blocks, unmarked_utf16
from milepost.datasets.tables.delimited import Delimited
from milepost.datasets.tables.numbers import NumberReader, Parsed
from milepost.datasets.tables.options import TableOptions
from milepost.datasets.tables.typed import JsonLines, Parquet, in_memory
from milepost.errors import ConfigError, some
from milepost.notices import warn


@dataclass(frozen=True)
class Chunk:
    rows: int
    numbers: dict[str, NDArray[np.float64]]
    """Of the shape (rows, width), with NaN where a value is missing."""
    texts: dict[str, Texts]
    place: Callable[[int], str]
    """Where one of the chunk's rows came from, such as "adult.test, line 7"."""


@dataclass(frozen=True)
class Stretch:
    """Some rows whose columns can still be read either way. `names` maps the caller's names to the file's."""

    block: Block
    names: dict[str, str]
    reader: NumberReader
    markers: dict[bool, frozenset[str]]

    def numbers(self, names: Sequence[str], verbatim: Container[str]) -> dict[str, Parsed]:
        parsed: dict[str, Parsed] = {}
        for kept, markers in self.markers.items():
            columns = [self.names[name] for name in names if (name in verbatim) == kept]
            found = self.reader.parse(self.block, columns, markers)
            parsed |= {name: found[self.names[name]] for name in names if (name in verbatim) == kept}
        return {name: parsed[name] for name in names}

    def encode(self, name: str) -> None:
        """Saves work for a column of words that is read both ways."""
        cells = self.block.cells[self.names[name]]
        if not isinstance(cells, Texts | Typed):
            self.block.cells[self.names[name]] = encoded(cells)

    def texts(self, name: str, verbatim: bool) -> Texts:
        return to_texts(self.block.cells[self.names[name]], self.markers[verbatim], verbatim=verbatim)


class Table:
    def __init__(self, name: str, parts: Sequence[Part], options: TableOptions) -> None:
        self.name, self.options = name, options
        self.columns: list[str] = list(parts[0].names.names)
        self._parts = [(part, NumberReader(part, options)) for part in parts]

    @property
    def markers(self) -> frozenset[str]:
        """What may stand for a missing label."""
        return self.options.label_markers(()) if self._parts[0][0].separator else self.options.markers(defaults=False)

    def find(self, name: str) -> str | None:
        """The column of that name, or else the one that differs only in letter case and spacing."""
        return self._parts[0][0].names.find(name)

    def read(
        self, numbers: Sequence[str] = (), texts: Sequence[str] = (), verbatim: Sequence[str] = ()
    ) -> Iterator[Chunk]:
        """The rows in order. In the columns named in `verbatim`, text stays as written and `NA` is a value."""
        names = [*numbers, *texts]
        kept = self.among(names, verbatim)
        return (_chunk(rows, numbers, texts, kept) for rows in self.stretches(names))

    def as_written(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Whole columns as text."""
        cells: dict[str, list[str]] = {name: [] for name in names}
        for chunk in self.read(texts=names, verbatim=names) if names else ():
            for name, values in cells.items():
                values += chunk.texts[name].strings()
        return cells

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each with its place. Cells are text as written, or in Parquet, any value."""
        if isinstance(self._parts[0][0], Parquet):
            yield from (row for part, _ in self._parts if isinstance(part, Parquet) for row in part.rows())
            return
        for chunk in self.read(texts=self.columns, verbatim=self.columns):
            cells = zip(*(chunk.texts[name].strings() for name in self.columns), strict=True)
            yield from ((chunk.place(at), dict(zip(self.columns, row, strict=True))) for at, row in enumerate(cells))

    def among(self, names: Sequence[str], others: Sequence[str]) -> set[str]:
        """Those of `names` that mean the same column as one of `others`."""
        columns = {self.find(other) for other in others} - {None}
        return {name for name in names if self.find(name) in columns}

    def stretches(self, names: Sequence[str]) -> Iterator[Stretch]:
        # Outside the generator, so that a column which the last file lacks is reported before any is read.
        return self._stretches([{name: part.names.need(name) for name in names} for part, _ in self._parts])

    def _stretches(self, names: list[dict[str, str]]) -> Iterator[Stretch]:
        options, seen, empty = self.options, 0, True
        for (part, reader), own in zip(self._parts, names, strict=True):
            markers = {kept: options.markers(defaults=not kept and bool(part.separator)) for kept in (False, True)}
            for block in part.blocks(list(dict.fromkeys(own.values()))):
                start, seen = seen, seen + len(block.positions)
                if options.split is not None:
                    draws = uniform(options.split_seed, start, seen - start)
                    draws[[row - start for row in options.split_first if start <= row < seen]] = 0
                    block = block.only(within(options.split, draws))
                if len(block.positions):
                    empty = False
                    yield Stretch(block, own, reader, markers)
        if empty:
            among = f" in the split {list(options.split or ())}, of {seen} in all" if seen else ""
            raise ConfigError(f"{self.name} has no rows{among}")


def _chunk(rows: Stretch, numbers: Sequence[str], texts: Sequence[str], verbatim: set[str]) -> Chunk:
    values = {}
    for name, parsed in rows.numbers(numbers, verbatim).items():
        if parsed.refused.any():
            raise ConfigError(parsed.complaint(rows.block, rows.names[name]))
        values[name] = parsed.values
    words = {name: rows.texts(name, name in verbatim) for name in texts}
    places = Block({}, rows.block.positions, rows.block.place)  # A chunk that is kept must not keep the raw cells.
    return Chunk(len(places.positions), values, words, places.where)


def open_table(
    source: Any,
    options: TableOptions | None = None,
    *,
    expect: Sequence[str] = (),
    layout: Sequence[Sequence[str]] = (),
) -> Table:
    """A path or glob, a pandas or polars DataFrame, or a dict of columns. Only the start of each file is read.

    `expect` names columns that help to find the header. A file with no header takes the order in `layout` that fits.
    """
    options = options or TableOptions()
    if not isinstance(source, str | os.PathLike):
        part = in_memory(source)
        return Table(part.name, [part], options)
    paths = _paths(os.fspath(source))
    short = len({path.name for path in paths}) == len(paths)
    parts = [_part(path, path.name if short else str(path), options, expect, layout) for path in paths]
    return Table(parts[0].name if len(parts) == 1 else Path(source).name, parts, options)


def _part(path: Path, name: str, options: TableOptions, expect: Sequence[str], layout: Sequence[Sequence[str]]) -> Part:
    with unpacked(path, name) as file:
        start = file.read(5)
    if start.startswith(b"PAR1") and (start[4:] < b" " or path.suffix == ".parquet"):
        return Parquet(path, name)
    if path.name.lower().removesuffix(".gz").endswith(JSON_LINES):
        return JsonLines(path, name, options.encoding)
    if start.startswith(b"PK\x03\x04") and (text := workbooks.sheet_as_csv(path, name, options.sheet)) is not None:
        options = dataclasses.replace(options, separator=workbooks.SEPARATOR, quotes=True)
        return Delimited(lambda _: workbooks.in_blocks(text), name, options, expect, layout)
    unmarked = None if options.encoding else unmarked_utf16(path, name)
    lines = functools.partial(line_blocks, path, name, options.encoding or unmarked)
    part = Delimited(lines, name, options, expect, layout)
    if unmarked:
        warn(f"{name} is read as {unmarked}, which gives the columns {some(part.names.names)}. Set `encoding`.")
    return part


def _paths(pattern: str) -> list[Path]:
    path = Path(os.path.expanduser(pattern))
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        raise ConfigError(f"{pattern} is a folder. Name a file, or several with a pattern such as {path / '*.csv'}")
    if os.path.exists(path):
        raise ConfigError(f"{pattern} is not a regular file. A table is read more than once, so save it to one.")
    # A folder that exists is taken by its name, even with brackets in it.
    root = next((parent for parent in path.parents if os.path.isdir(parent)), Path())
    found = [root / match for match in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)]
    if files := [match for match in found if match.is_file()]:
        return sorted(files)
    raise ConfigError(f"no file matches {pattern}" if re.search(r"[*?[]", pattern) else f"{pattern} does not exist")
