"""A text file of any encoding, gzipped or not, as blocks of whole UTF-8 lines."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from milepost.errors import ConfigError
from milepost.notices import size_text

BLOCK_BYTES = 2**21
MOST_ROW_BYTES = 4_000_000

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
    ("\ufeff".encode("gb18030"), "gb18030"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ\0": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"%PDF-": "a PDF",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"\x93NUMPY": "a NumPy array",
    b"ARROW1": "an Arrow file",
    b"SQLite format 3\0": "an SQLite database",
    b"PAR1\x15": "Parquet inside gzip",
    b"<!DOCTYPE": "a web page",
    b"<!doctype": "a web page",
    b"<html": "a web page",
    b"<?xml": "XML",
    b'{"': "JSON",
    b"[{": "JSON",
    b"version https://git-lfs": "a Git LFS pointer",
}


@contextlib.contextmanager
def opened(path: Path, name: str) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ConfigError(f"{name} is cut short or damaged: {error}") from error
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}") from error


def line_blocks(path: Path, name: str, encoding: str | None, scale: int = 1) -> Iterator[bytes]:
    """Each block ends with a line feed, which stands for every kind of line end."""
    with opened(path, name) as raw:
        # By content: browsers often unpack a download and leave its name alone.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        data = file.read(BLOCK_BYTES * scale)
        for start, kind in _NOT_TEXT.items():
            if data[:200].lstrip(b" \r\n").startswith(start):
                raise ConfigError(f"{name} is {kind}. A table must be CSV or other delimited text, or Parquet.")
        encoding = _encoding(data, encoding)
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line, rest = 1, b""
        while True:
            try:
                text = newlines.decode(decoder.decode(data, final=not data), final=not data)
                # Files that were joined keep a byte order mark at each seam.
                block = rest + text.replace("\ufeff", "").encode()
            except UnicodeError as error:
                raise _undecodable(name, line, encoding, error) from None
            if (zero := block.find(b"\0")) >= 0:
                line += block.count(b"\n", 0, zero)
                raise ConfigError(
                    f"{name}, line {line}, has a zero byte, which text does not. "
                    "If it is text, set `encoding`, such as utf-16-le."
                )
            if not data:
                if block := block.rstrip(b"\x1a"):  # DOS tools end a file with Ctrl-Z.
                    yield block if block.endswith(b"\n") else block + b"\n"
                return
            cut = block.rfind(b"\n") + 1
            if (block.find(b"\n") if cut else len(block)) > MOST_ROW_BYTES:
                raise ConfigError(f"{name}, line {line}, is longer than the {size_text(MOST_ROW_BYTES)} that a row may")
            if cut:
                yield block[:cut]
            line, rest, data = line + block.count(b"\n"), block[cut:], file.read(BLOCK_BYTES * scale)


def _encoding(head: bytes, given: str | None) -> str:
    """A byte order mark outranks the option, so that one option serves files that were saved in two ways."""
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    if given:
        return given
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(len(head[:4096]) // 16, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _undecodable(name: str, line: int, encoding: str, error: UnicodeError) -> ConfigError:
    """Most bytes are valid in many legacy encodings, so a guess could be silently wrong. The user is shown a few."""
    readings = []
    if isinstance(error, UnicodeDecodeError):
        data = bytes(error.object)
        before = data[: error.start].decode(encoding, "replace")
        line += before.count("\n") + before.count("\r") - before.count("\r\n")
        start = max(error.start - 12, *(data.rfind(mark, 0, error.start) + 1 for mark in b"\r\n,;\t"))
        near = (data[start : start + 32].splitlines() or [b""])[0]
        for other in ("cp1252", "gb18030", "cp1251", "cp932") if encoding == "utf-8" else ():
            with contextlib.suppress(UnicodeError):
                readings.append(f"{codecs.getincrementaldecoder(other)().decode(near)!r} in {other}")
    shown = f" It reads {', '.join(readings)}." if readings else ""
    return ConfigError(
        f"{name}, line {line}, is not {encoding.upper()} text.{shown} Set `encoding`, or save the file as UTF-8."
    )
