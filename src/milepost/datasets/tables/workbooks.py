"""A sheet of an Excel workbook as delimited text, so that its titles, units and totals are found as in any table."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from milepost.datasets.tables.cells import polars
from milepost.datasets.tables.decoding import BLOCK_BYTES
from milepost.errors import ConfigError, did_you_mean, require, some
from milepost.notices import size_text, warn

MOST_BYTES = 2**30
MOST_CELLS = 20_000_000
SEPARATOR = ","

_CELL = re.compile(rb"""\br=["']([A-Za-z]+)([0-9]{1,12})["']""")


def sheet_as_csv(path: Path, name: str, sheet: str | None) -> bytes | None:
    """None for a zip archive that is no workbook."""
    try:
        with zipfile.ZipFile(path) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                return None
            _check_size(archive, name)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"{name} is a zip archive or an Excel workbook that is cut short or damaged: {error}"
        ) from error
    pl, excel = polars(), require("fastexcel", "tabular")
    try:
        book = excel.read_excel(path.read_bytes())
        if not (sheets := book.sheet_names) or (sheet is not None and sheet not in sheets):
            raise ConfigError(f"{name} has no sheet {sheet!r}. {did_you_mean(str(sheet), sheets)}")
        if sheet is None and len(sheets) > 1:
            warn(f"{name} has the sheets {some(sheets)}, and only the first is read. The option `sheet` chooses one.")
        texts, numbers = (
            book.load_sheet(sheet or 0, header_row=None, skip_rows=0, dtypes=kind).to_polars()
            for kind in ("string", "float")
        )
    except (excel.FastExcelError, pl.exceptions.PolarsError) as error:
        raise ConfigError(f"{name} is a damaged workbook: {str(error).partition(chr(10))[0]}") from error
    except BaseException as error:  # A panic of the reader, which is written in Rust, is no Exception.
        if type(error).__name__ != "PanicException":
            raise
        raise ConfigError(f"{name} is a damaged workbook: {error}") from error
    frame = pl.DataFrame([_exact(*pair) for pair in zip(texts, numbers, strict=True)])
    return bytes(frame.write_csv(include_header=False, separator=SEPARATOR).encode()) if frame.width else b""


def _exact(text: Any, number: Any) -> Any:
    """As text, a number has only nine decimals, and a date has a time."""
    pl = polars()
    rounded = (text.cast(pl.Float64, strict=False) != number).fill_null(False)
    return number.cast(pl.String).zip_with(rounded, text.str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "${1}"))


def _check_size(archive: zipfile.ZipFile, name: str) -> None:
    if (size := sum(item.file_size for item in archive.infolist())) > MOST_BYTES:
        raise ConfigError(f"{name} unpacks to {size_text(size)}, and a workbook may to {size_text(MOST_BYTES)}")
    for member in archive.namelist():
        if member.startswith("xl/") and member.endswith(".xml"):
            with archive.open(member) as file:
                if (cells := _extent(file)) > MOST_CELLS:
                    raise ConfigError(f"a sheet of {name} spans {cells:,} cells or more, and may span {MOST_CELLS:,}")


def _extent(file: IO[bytes]) -> int:
    """The reader sets memory aside for every cell above and to the left of the last ones."""
    rows, columns, rest = 0, 0, b""
    while rows * columns <= MOST_CELLS and (block := file.read(BLOCK_BYTES)):
        cells, rest = _CELL.findall(rest + block), block[-32:]
        rows = max([rows, *(int(row) for _, row in cells)])
        for letters in {letters.upper()[:6] for letters, _ in cells}:
            columns = max(columns, sum((letter - 64) * 26**at for at, letter in enumerate(reversed(letters))))
    return rows * columns


def in_blocks(text: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        stop = text.find(b"\n", start + BLOCK_BYTES) + 1 or len(text)
        yield text[start:stop].replace(b"\r\n", b"\n")
        start = stop
