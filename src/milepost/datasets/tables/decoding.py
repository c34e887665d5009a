"""A text file of any encoding, gzipped or not, as blocks of whole UTF-8 lines."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from milepost.datasets.decoding import encoding_of, looks_like, undecodable, unpacked
from milepost.errors import ConfigError
from milepost.notices import size_text

BLOCK_BYTES = 2**21
MOST_ROW_BYTES = 4_000_000


def line_blocks(path: Path, name: str, encoding: str | None, scale: int = 1) -> Iterator[bytes]:
    """Each block ends with a line feed, which stands for every kind of line end."""
    with unpacked(path, name) as file:
        data = file.read(BLOCK_BYTES * scale)
        if kind := looks_like(data):
            raise ConfigError(f"{name} is {kind}. A table must be CSV or other delimited text, Parquet or .xlsx.")
        encoding = encoding_of(data, encoding)
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line, rest = 1, b""
        while True:
            try:
                text = newlines.decode(decoder.decode(data, final=not data), final=not data)
                # Files that were joined keep a byte order mark at each seam.
                block = rest + text.replace("\ufeff", "").encode()
            except UnicodeError as error:
                raise undecodable(name, line, encoding, error) from None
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


def unmarked_utf16(path: Path, name: str) -> str | None:
    """The encoding of a table in UTF-16 that lacks its byte order mark."""
    with unpacked(path, name) as file:
        head = file.read(4096)
    even, odd = head[::2].count(0), head[1::2].count(0)
    if encoding_of(head, "none") == "none" and max(even, odd) > max(len(head) // 16, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
