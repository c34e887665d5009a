"""From a file to its bytes, and from bytes to text. Every reader of users' files does both here."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from milepost.errors import ConfigError, SettingError, some
from milepost.notices import warn

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
    ("\ufeff".encode("gb18030"), "gb18030"),
)
_BINARY = {
    b"PK\x03\x04": "a zip archive or an office document",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook",
    b"\xfd7zXZ\0": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!\x1a": "a RAR archive",
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"ARROW1": "an Arrow file",
    b"SQLite format 3\0": "an SQLite database",
    b"PAR1\x15": "Parquet inside gzip",
    b"version https://git-lfs": "a Git LFS pointer",
}
_MARKUP = {
    rb"(?i)<(!doctype|html)": "a web page",
    rb"<(\?xml|annotation)": "XML",
    rb'\{["\r\n]|\[[{\r\n]': "JSON",
}
_WORD = re.compile(r"[^\s<>\"',:/\\\[\]{}]+")
_MOST_WORDS = 12


@contextlib.contextmanager
def unpacked(path: Path, name: str) -> Iterator[io.BufferedIOBase]:
    """Gzip is known by its first bytes, since browsers often unpack a download and leave its name alone."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ConfigError(f"{name} is cut short or damaged: {error}") from error
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}") from error


def looks_like(head: bytes | bytearray, *, markup: bool = True) -> str | None:
    """What a file is, where its first bytes show that it is no plain text. It only words a refusal."""
    if head[257:263] in (b"ustar\0", b"ustar "):
        return "a tar archive"
    start = bytes(head[:200]).removeprefix(codecs.BOM_UTF8).lstrip(b" \r\n")
    marked = (kind for pattern, kind in _MARKUP.items() if markup and re.match(pattern, start))
    return next((kind for first, kind in _BINARY.items() if start.startswith(first)), next(marked, None))


def is_json(text: str) -> bool:
    """Whether it is one object or array, or begins as JSON Lines of them do."""
    if re.match(r'\s*\{\s*"[^"\n]*"\s*:[^\n]*\}[ \t\r]*(\n|$)', text):
        return True
    if not (start := re.match(r"\s*(?=[\[{])", text)):
        return False
    try:
        end = json.JSONDecoder().raw_decode(text, start.end())[1]
    except (ValueError, RecursionError):
        return False
    return bool(re.compile(r"\s*\Z|[ \t\r]*\n\s*[\[{]").match(text, end))


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8").decode(encoding or "utf-8")
    except (LookupError, ValueError, TypeError):
        raise SettingError("encoding", f"must be a name such as cp1252, not {encoding!r}") from None


def encoding_of(head: bytes | bytearray, given: str | None) -> str:
    """A byte order mark outranks the option, so that one option serves files that were saved in two ways."""
    return next((name for mark, name in _MARKS if head.startswith(mark)), given or "utf-8")


def decoded(data: bytes | bytearray, name: str, encoding: str | None = None) -> str:
    encoding = encoding_of(data, encoding)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise undecodable(name, 1, encoding, error) from None


def undecodable(name: str, line: int, encoding: str, error: UnicodeError) -> ConfigError:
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
        f"{name}, line {line}, is not {encoding.upper()} text.{shown} "
        "Save the file as UTF-8, or set the option `encoding`, as in {path: FILE, encoding: cp1252}."
    )


class LabelTexts:
    """Decodes a set's annotations. Without the option, what is not UTF-8 passes as cp1252, and `report` says so."""

    def __init__(self, encoding: str | None = None) -> None:
        self.encoding = encoding
        self._files: dict[str, None] = {}
        self._words: dict[str, None] = {}

    def decode(self, data: bytes, name: str, declared: str | None = None) -> str:
        """`declared` is the encoding that the file itself states."""
        try:
            return decoded(data, name, self.encoding or declared)
        except ConfigError:
            if self.encoding or encoding_of(data, "cp1252") != "cp1252":
                raise
        text = data.decode("cp1252", "replace")
        self._files[name] = None
        self._words |= dict.fromkeys(word[0][:60] for word in _WORD.finditer(text) if not word[0].isascii())
        return text

    def report(self) -> None:
        if self._files:
            warn(
                f"{some(self._files, 3)}: not UTF-8, and so read as cp1252, which gives the names "
                f"{some(self._words, _MOST_WORDS)}. Set the option `encoding`, such as cp1252 or gb18030."
            )


def check_size(path: Path, limit: int) -> None:
    if path.is_file() and (size := path.stat().st_size) > limit:
        raise ConfigError(f"{path} has {size:,} bytes, and the limit is {limit:,}")
