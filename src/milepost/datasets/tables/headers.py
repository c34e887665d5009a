"""How a text file is laid out, from its first rows: the separator, the titles to pass over, and the header."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from milepost.datasets.tables.cells import tidy
from milepost.datasets.tables.csv_rows import HIDDEN_QUOTE, CsvRows, split
from milepost.datasets.tables.names import check_width, loose
from milepost.datasets.tables.options import MARKERS, TableOptions
from milepost.errors import ConfigError, some
from milepost.notices import say

_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 100_000
_SEPARATORS = "\t;|,"  # In a tie the rarer one wins: commas also occur in numbers and in prose.
_NUMBER = re.compile(r"[-+\u2212(]?[$€£¥]? ?[.,]?\d[\d.,'\u2019\s]*(?:[eE][-+]?\d+)?[%$€£)]?|\d{4}-\d\d-\d\d.*")
_TOTALS = frozenset(
    ["total", "totals", "grandtotal", "sum", "summe", "gesamt", "totale", "totaal", "итого", "合计", "总计", "合計"]
)


class NoHeaderError(ConfigError):
    def __init__(self, message: str, width: int = 0) -> None:
        super().__init__(message)
        self.width = width


@dataclass(frozen=True)
class Shape:
    separator: str
    names: list[str | None]
    """One for each field. None is a column with no name and no values, as a separator at each line's end makes."""
    first_line: int
    header: bytes | None


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    line: int
    data: bytes

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith(("# ", "// ", "```"))


def shape_of(
    head: bytes, line: int, name: str, options: TableOptions, expect: Sequence[str], layout: Sequence[Sequence[str]]
) -> Shape:
    """`head` is the start of the file, from the line numbered `line` on."""
    separator = options.separator
    if declared := re.match(rb'"?sep=([\t -~])"?\n', head):  # Excel's own way to say it.
        separator, head, line = separator or declared[1].decode(), head[declared.end() :], line + 1
    separator = separator or _separator(head, len(options.columns or ()))
    found = split(head, separator, line)[0][:_SAMPLE_ROWS]
    if not len(found):
        empty = f"{name} is empty{f' below line {line - 1}' if line > 1 else ''}"
        raise ConfigError(f"{name} opens a quote that is never closed" if b'"' in head else empty)
    check_width(int(found.widths.max()), name)
    count = min(len(found), max(20, _SAMPLE_CELLS // int(found.widths.max())))
    rows = [_Row(cells_of(found, i, separator), int(found.lines[i]), found.row(i)) for i in range(count)]
    markers = MARKERS | options.markers(defaults=True)
    known = {loose(column) for column in (*expect, *(options.columns or ()), *(n for order in layout for n in order))}
    at, is_header = _top(rows, known, markers, options)
    top, body = rows[at], rows[at + 1 :]
    if not is_header:
        if at and len(rows[at - 1].cells) == len(top.cells):
            say(f"{name}, line {rows[at - 1].line}, is taken for a title. Set `skip_rows` to say where the rows begin.")
        return Shape(separator, _given_names(rows[at:], name, options, layout), top.line, None)
    if options.columns is None or (not options.header and _names_most(top, options.columns)):
        names = _header_names(top, body)
    elif options.header:
        names = _given_names(body or [top], name, options, ())
    else:
        raise ConfigError(
            f"{name}, line {top.line}, looks like a header ({some(top.filled):.200}), but `columns` gives other names. "
            "Set `header: true` to replace it, or `header: false` if it is a row."
        )
    last = top
    if len(body) > 2 and _is_units(body[0], body[1:], markers):
        last = body[0]
        say(f"{name}, line {last.line}, is taken for units ({some(last.filled):.200}) and left out")
    return Shape(separator, names, last.line + last.data.count(b"\n"), top.data)


def cells_of(found: CsvRows, index: int, separator: str) -> list[str]:
    return [tidy(field).replace(HIDDEN_QUOTE, '"') for field in found.fields(index, separator)]


def is_total(cells: Sequence[str]) -> bool:
    """Whether a row is a word such as Total, and numbers."""
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and loose(filled[0]).rstrip(":") in _TOTALS and all(map(_NUMBER.fullmatch, filled[1:]))


def _separator(head: bytes, wanted: int) -> str:
    """The one that cuts most rows into the same number of fields."""
    head = head[: head.find(b"\n", max(2**16, 3 * head.find(b"\n"))) + 1] or head
    scores = {}
    for mark in _SEPARATORS:
        if mark.encode() in head and len(found := split(head, mark, 1)[0][:_SAMPLE_ROWS]):
            width = _usual(found.widths.tolist())
            if width > 1:
                scores[mark] = (width == wanted, float((found.widths == width).mean()), _opens_with_names(found, mark))
    if scores:
        return max(scores, key=scores.__getitem__)
    found = split(head, " ", 1)[0][:_SAMPLE_ROWS]
    # Spaces also occur in a single column of names, so they separate only where there are numbers.
    if len(found) and wanted != 1 and (width := _usual(found.widths.tolist())) > 1:
        numeric = any(map(_NUMBER.fullmatch, found.fields(len(found) - 1, " ")))
        if numeric and (found.widths == width).mean() > 0.9:
            return " "
    return ","


def _opens_with_names(found: CsvRows, mark: str) -> bool:
    return not any(other in field for field in found.fields(0, mark) for other in _SEPARATORS)


def _usual(widths: Sequence[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def _names_most(row: _Row, columns: Sequence[str]) -> bool:
    return 2 * len({*map(loose, row.filled)} & {*map(loose, columns)}) > len(columns)


def _top(rows: list[_Row], known: set[str], markers: frozenset[str], options: TableOptions) -> tuple[int, bool]:
    """The index of the table's first row, and whether that is a header."""
    width = _usual([len(row.cells) for row in rows])
    fixed = options.skip_rows is not None
    if options.header is not False:
        names = {name for name in known if not _NUMBER.fullmatch(name)}
        hits = [len(names.intersection(map(loose, row.filled))) for row in rows[: 1 if fixed else 50]]
        at = hits.index(max(hits))
        if hits[at] > 1 or (hits[at] and width == 1):
            return at, True
        # One name alone may be a value, or a word in a title.
        near = hits[at] and at <= _first_full(rows, width) + 1 and 2 * len(rows[at].filled) >= width
        if near and not options.columns and not any(names.intersection(map(loose, r.filled)) for r in rows[at + 1 :]):
            return at, True
    at = 0 if fixed else _first_full(rows, width)
    is_header = options.header
    if is_header is None:
        is_header = _is_header(rows[at], rows[at + 1 :], markers, named=options.columns is not None)
    if is_header:
        return at, True
    # With no header to mark the start, what might be a damaged row must not pass for a title.
    while at and not _is_title(rows[at - 1], rows[at:], width):
        at -= 1
        if options.header is None and not options.columns and _is_header(rows[at], rows[at + 1 :], markers, named=True):
            return at, True
    return at, False


def _first_full(rows: list[_Row], width: int) -> int:
    fullest = max(len(row.filled) for row in rows if len(row.cells) == width)
    for index, row in enumerate(rows):
        used = max((place + 1 for place, cell in enumerate(row.cells) if cell), default=0)
        fits = len(row.cells) == width or fullest <= used <= width
        beside_index = len(row.cells) == width == 2 and not row.cells[0]
        if fits and not row.is_comment and (2 * len(row.filled) > fullest or beside_index):
            return index
    return 0


def _is_title(row: _Row, body: list[_Row], width: int) -> bool:
    if row.is_comment:
        return True
    if len(row.cells) == width and (width <= 2 or not row.cells[0]):
        return False
    if any(below.cells[0] == row.cells[0] for below in body):
        return False
    short = len(row.filled) <= 1 or 2 * len(row.cells) <= width
    return short and not any(map(_NUMBER.fullmatch, row.filled[:1] if len(row.cells) > 2 else row.filled))


def _is_header(top: _Row, body: list[_Row], markers: frozenset[str], *, named: bool) -> bool:
    """`named` is whether there are names without it, so that a row which shows nothing either way is data."""
    body = [row for row in body if row.cells != top.cells]
    recurs = False
    for index, cell in enumerate(top.cells):
        if not cell or _NUMBER.fullmatch(cell):
            continue
        below = _values(body, index, markers)
        if _mostly_numbers(below) and cell not in markers:
            return True
        recurs = recurs or cell in below or _mostly_numbers(below)
    numbers = [cell for cell in top.cells if _NUMBER.fullmatch(cell)]
    if named or recurs:
        return False
    if len(numbers) < 2 or not all(cell.isdecimal() and len(cell) < 5 for cell in numbers):
        return not numbers
    # pandas numbers columns that have no names, and statistics offices give each year a column.
    first = int(numbers[0])
    return (first == 0 or 1900 < first < 2100) and numbers == [str(first + step) for step in range(len(numbers))]


def _values(rows: list[_Row], index: int, markers: frozenset[str]) -> list[str]:
    return [row.cells[index] for row in rows if index < len(row.cells) and row.cells[index] not in markers]


def _mostly_numbers(values: list[str]) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(value)) for value in values) > len(values)


def _is_units(row: _Row, body: list[_Row], markers: frozenset[str]) -> bool:
    """Words above the numbers, which occur nowhere else, and nothing above the text."""
    units = 0
    for index, cell in enumerate(row.cells):
        below = _values(body, index, markers)
        if cell and _mostly_numbers(below):
            if cell in markers or cell in below or _NUMBER.fullmatch(cell):
                return False
            units += 1
        elif cell not in ("", "-") and cell[0] + cell[-1] not in ("()", "[]"):
            return False
    # A row of different words, with no gaps, may as well be the header below a title.
    return units > 1 and len(set(row.filled)) < len(row.cells)


def _unused(rows: list[_Row], index: int) -> bool:
    return not any(index < len(row.cells) and row.cells[index] for row in rows)


def _header_names(top: _Row, body: list[_Row]) -> list[str | None]:
    cells = [" ".join(cell.split()) for cell in top.cells]
    body = [row for row in body if row.cells != top.cells]
    width = _usual([len(row.cells) for row in body or [top]])
    while len(cells) > width and not cells[-1]:
        cells.pop()
    while len(cells) < width and _unused(body, len(cells)):
        cells.append("")
    return [cell or (None if _unused(body, index) else f"column_{index + 1}") for index, cell in enumerate(cells)]


def _given_names(
    rows: list[_Row], name: str, options: TableOptions, layout: Sequence[Sequence[str]]
) -> list[str | None]:
    used = width = _usual([len(row.cells) for row in rows])
    while used > 1 and _unused(rows, used - 1):
        used -= 1
    orders = [options.columns] if options.columns else layout
    fitting = [order for order in orders if used <= len(order) <= width]
    order = max(fitting, key=len, default=())
    # A last column with no values could be a stray separator, so two orders may fit. They must then agree.
    if fitting and all(list(other) == list(order[: len(other)]) for other in fitting):
        if not options.columns:
            say(f"{name} has no header, so its columns are taken to be the training file's: {some(order, 20)}")
        return [*(column.strip() for column in order), *[None] * (width - len(order))]
    if options.columns:
        raise ConfigError(f"{name} has {width} fields a row, but `columns` names {len(options.columns)}")
    raise NoHeaderError(
        f"{name} has no header: line {rows[0].line} holds values ({some(rows[0].filled, 3):.200}). "
        f"Set `columns` to the names of its {used} columns, or `header: true` if those are names.",
        used,
    )
