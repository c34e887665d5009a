"""A CSV file, or other delimited text, as blocks of strings."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from milepost.datasets.tables.cells import BLOCK_CELLS, Block, polars, stripped
from milepost.datasets.tables.csv_rows import HIDDEN_QUOTE, QUOTES_HINT, CsvRows, after_line, records
from milepost.datasets.tables.headers import cells_of, is_total, shape_of
from milepost.datasets.tables.names import Names
from milepost.datasets.tables.options import TableOptions
from milepost.errors import ConfigError
from milepost.notices import warn


class Delimited:
    def __init__(
        self,
        lines: Callable[[int], Iterator[bytes]],
        name: str,
        options: TableOptions,
        expect: Sequence[str],
        layout: Sequence[Sequence[str]],
    ) -> None:
        """`lines` gives the text in blocks of whole lines, at a multiple of their usual size."""
        self.name, self._source, self._options = name, lines, options
        self._warned = False
        skipped, head = options.skip_rows or 0, b""
        for count, block in enumerate(self._lines(skipped)):
            head += block
            if count == 2 or head.count(b"\n") > 20:
                break
        self._shape = shape_of(head, skipped + 1, name, options, expect, layout)
        self.separator: str | None = self._shape.separator
        self.names = Names([column for column in self._shape.names if column], name)

    def _lines(self, skipped: int, scale: int = 1) -> Iterator[bytes]:
        blocks = after_line(self._source(scale), skipped)
        if self._options.quotes is False:
            return (block.replace(b'"', HIDDEN_QUOTE.encode()) for block in blocks)
        return blocks

    def _place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def blocks(self, columns: Sequence[str]) -> Iterator[Block]:
        shape = self._shape
        scale = min(4, 1 + len(shape.names) // 100)  # Each column of a block has a fixed cost, which needs rows to pay.
        found = records(self._lines(shape.first_line - 1, scale), shape.separator, self.name, shape.first_line)
        step = max(1, BLOCK_CELLS // len(shape.names))
        for rows in self._without_footer(map(self._without_headers, found)):
            for start in range(0, len(rows), step):
                yield self._parsed(rows[start : start + step], columns)

    def _without_headers(self, rows: CsvRows) -> CsvRows:
        """Files that were joined repeat their header."""
        header = self._shape.header
        if header is None or len(self._shape.names) == 1 or header not in rows.data:
            return rows
        repeats = [found.start() for found in re.finditer(re.escape(header), rows.data)]
        return rows[~np.isin(rows.starts, repeats)]

    def _without_footer(self, blocks: Iterable[CsvRows]) -> Iterator[CsvRows]:
        count = self._options.skip_footer
        held: list[CsvRows] = []
        for block in blocks:
            held += [block] if len(block) else []
            while len(held) > 1 and sum(map(len, held[1:])) >= (count or 0):
                yield held.pop(0)
        if held:
            dropped = int(self._ends_in_footer(held[-1])) if count is None else count
            yield held[0][: max(0, sum(map(len, held)) - dropped)]

    def _ends_in_footer(self, rows: CsvRows) -> bool:
        if rows.row(-1).strip() == b"```":
            return True
        cells = cells_of(rows, -1, self._shape.separator)
        word = next((cell for cell in cells if cell), "")
        # A word that other rows have too is a category, and a file of one row has nothing to add up.
        follows = rows.lines[-1] > self._shape.first_line
        if not (follows and is_total(cells) and rows.data.count(word.encode(), rows.starts[0]) == 1):
            return False
        if not self._warned:
            self._warned = True
            warn(f"{self._place(rows.lines[-1])}, is taken for totals and left out. `skip_footer: 0` keeps it.")
        return True

    def _check_quotes(self, rows: CsvRows) -> None:
        """Two stray quotes join the rows between them into one field, and leave the count of fields right."""
        mark, width = self._shape.separator.encode(), len(self._shape.names)
        # In a narrow table, prose with commas fits the same pattern by chance.
        if self._options.quotes or width < (5 if mark == b"," else 2) or b'"' not in rows.data:
            return
        for index in np.flatnonzero(np.diff(rows.lines, append=-1) != 1).tolist():
            lines = rows.row(index).splitlines()
            if len(lines) > 1 and all(line.count(mark) == width - 1 for line in lines):
                raise ConfigError(
                    f"{self._place(rows.lines[index])}, opens a quote that joins {len(lines)} lines, each of which "
                    f"looks like a row. {QUOTES_HINT} If they are one row, set `quotes: true`."
                )

    def _parsed(self, rows: CsvRows, columns: Sequence[str]) -> Block:
        pl, names = polars(), self._shape.names
        if len(ragged := np.flatnonzero(rows.widths != len(names))):
            raise self._ragged(rows, int(ragged[0]))
        self._check_quotes(rows)
        position = {name: index for index, name in enumerate(names)}
        unnamed = [index for index, name in enumerate(names) if name is None]
        wanted = sorted({*(position[name] for name in columns), *unnamed}) or [0]
        # A header of our own keeps polars from taking a first row for a blank line or for a compressed file.
        header = self._shape.separator.join(f"c{index}" for index in range(len(names)))
        frame = pl.read_csv(
            f"{header}\n".encode() + rows.joined(), separator=self.separator, columns=wanted, infer_schema=False
        )
        if self._options.quotes is False:
            frame = frame.select(pl.all().str.replace_all(HIDDEN_QUOTE, '"', literal=True))
        series = dict(zip(wanted, frame.get_columns(), strict=True))
        for index in unnamed:
            if len(used := (stripped(series[index]) != "").arg_true()):
                raise ConfigError(
                    f"{self._place(rows.lines[used[0]])}, has {series[index][used[0]]!r:.80} in field "
                    f"{index + 1}, which has no name. Quote a value that holds {self.separator!r}, or name the column."
                )
        return Block({name: series[position[name]] for name in columns}, rows.lines, self._place)

    def _ragged(self, rows: CsvRows, index: int) -> ConfigError:
        width, wanted = int(rows.widths[index]), len(self._shape.names)
        if width > wanted:
            hint = f"Put quotes around a value that holds {self.separator!r}, or set `separator` if that is not it."
        else:
            hint = "Complete or delete the row. For notes below the table, set `skip_footer`."
        text = rows.row(index)[:400].decode(errors="ignore").rstrip("\n")
        return ConfigError(
            f"{self._place(rows.lines[index])}, has {width} field{'s' * (width != 1)} where the table has {wanted}: "
            f"{text[:100]!r}. {hint}"
        )
