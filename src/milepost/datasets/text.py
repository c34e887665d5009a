"""Text files as people save them, and the windows of tokens that a language model reads."""

import codecs
import gzip
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from milepost.errors import ConfigError
from milepost.notices import size_text

MOST_BYTES = 2**32
PADDING = -1
"""Fills the last window. As a target it counts for nothing."""

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an office document",
    b"\xfd7zXZ\0": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
}


def read_text(path: str, encoding: str | None = None, split: Sequence[float] | None = None) -> str:
    """A file's text with `\\n` for every line end. `split` keeps the characters between two shares of its length."""
    start, stop = _shares(path, split)
    text = _decoded(_bytes_of(Path(path)), path, encoding)
    text = text[round(start * len(text)) : round(stop * len(text))]
    if not text or text.isspace():
        raise ConfigError(f"{path} holds no text{'' if split is None else f' in the split {list(split)}'}")
    return text


def _shares(path: str, split: Any) -> tuple[float, float]:
    match split:
        case None:
            return 0, 1
        case [int() | float() as start, int() | float() as stop] if 0 <= start < stop <= 1:
            return start, stop
    raise ConfigError(f"the split of {path} must be two rising numbers from 0 to 1, such as [0, 0.9], not {split!r}")


def _bytes_of(path: Path) -> bytearray:
    if not path.is_file():
        raise ConfigError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    data = bytearray()
    try:
        with path.open("rb") as raw:
            # By content: browsers often unpack a download and leave its name alone.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            while chunk := file.read(2**24):
                data += chunk
                if len(data) > MOST_BYTES:
                    raise ConfigError(f"{path} holds more than the {size_text(MOST_BYTES)} that a text file may")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ConfigError(f"{path} is cut short or damaged: {error}") from error
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from error
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise ConfigError(f"{path} is {kind}. Unpack it, or save it as plain text.")
    return data


def _decoded(data: bytearray, path: str, encoding: str | None) -> str:
    encoding = encoding or next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = _plain(data.decode(encoding))
    except UnicodeDecodeError as error:
        before = _plain(data[: error.start].decode(encoding, "replace"))
        raise _undecodable(path, before, f"is not {encoding.upper()} text", "cp1252") from None
    except (LookupError, TypeError, UnicodeError):
        raise ConfigError(f"the encoding of {path} must be a name such as cp1252, not {encoding!r}") from None
    if (at := text.find("\0")) >= 0:  # UTF-16 without its mark is often valid UTF-8.
        raise _undecodable(path, text[:at], "has a zero byte, which text does not", "utf-16-le")
    return unicodedata.normalize("NFC", text)  # Some tools save é as e and an accent, which a model would see as two.


def _plain(text: str) -> str:
    """Files that were joined keep a byte order mark at each seam, and DOS tools end a file with Ctrl-Z."""
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _undecodable(path: str, before: str, problem: str, example: str) -> ConfigError:
    line = before.count("\n") + 1
    return ConfigError(
        f"{path}, line {line}, {problem}. Save the file as UTF-8, or name its encoding in the config, "
        f"such as {{path: {Path(path).name}, encoding: {example}}}."
    )


def windows(tokens: np.ndarray[Any, Any], start: int, context: int) -> TensorDataset:
    """Inputs and targets of the shape (windows, context), in which each token is a target exactly once.

    `start` stands before the first token. The two tensors are views of one array, a token apart.
    """
    count = -(-len(tokens) // context)
    narrow = max(int(tokens.max()), start) <= np.iinfo(np.int16).max
    stream = np.full(count * context + 1, PADDING, np.int16 if narrow else np.int32)
    stream[0], stream[1 : len(tokens) + 1] = start, tokens
    whole = torch.from_numpy(stream)
    return TensorDataset(whole[:-1].view(count, context), whole[1:].view(count, context))


class Prompts:
    """The lines of a text that are not blank."""

    def __init__(self, text: str) -> None:
        self.names = [line for line in text.split("\n") if line.strip()]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"prompt": self.names[index], "seed": index}
