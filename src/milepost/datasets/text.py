"""Text files as people save them, and the windows of tokens that a language model reads."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from milepost.datasets.decoding import check_encoding, decoded, is_json, looks_like, unpacked
from milepost.datasets.splits import TEXTS, file_splits
from milepost.errors import ConfigError, some
from milepost.notices import size_text, warn
from milepost.spec.sets import EDITION, Options, Sets, Splits

MOST_BYTES = 2**32
PADDING = -1
"""Fills the last window. As a target it counts for nothing."""

_BETWEEN = re.compile(r"[\s,]*")
_LEAST_TO_HOLD_OUT = 2000
_LEAST_LINE = 60
"""Shorter lines, such as headings and the names of speakers, recur in any text."""


def read_text(
    path: str,
    encoding: str | None = None,
    split: Sequence[float] | None = None,
    field: str | None = None,
    edition: int = EDITION,
) -> str:
    """A file's text with `\\n` for every line end. `split` keeps the characters between two shares of its length."""
    start, stop = _shares(path, split)
    text = file_text(path, encoding)
    if field or holds_json(path, text):
        if edition > 1:
            text = _records(path, text, field or "text")
        else:
            warn(f"{path} is JSON, and this run began on its raw text, with the braces and keys. Start a new run.")
    text = text[round(start * len(text)) : round(stop * len(text))]
    if not text or text.isspace():
        raise ConfigError(f"{path} holds no text{'' if split is None else f' in the split {list(split)}'}")
    return text


def file_text(path: str, encoding: str | None) -> str:
    return _decoded(_bytes_of(Path(path)), path, encoding)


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
    with unpacked(path, str(path)) as file:
        while chunk := file.read(2**24):
            data += chunk
            if len(data) > MOST_BYTES:
                raise ConfigError(f"{path} holds more than the {size_text(MOST_BYTES)} that a text file may")
    if kind := looks_like(data, markup=False):
        raise ConfigError(f"{path} is {kind}. Unpack it, or save it as plain text.")
    return data


def _decoded(data: bytearray, path: str, encoding: str | None) -> str:
    check_encoding(encoding)
    text = _plain(decoded(data, path, encoding))
    if (at := text.find("\0")) >= 0:  # UTF-16 without its mark is often valid UTF-8.
        line = text.count("\n", 0, at) + 1
        raise ConfigError(
            f"{path}, line {line}, has a zero byte, which text does not. Save the file as UTF-8, or name its "
            f"encoding in the config, such as {{path: {Path(path).name}, encoding: utf-16-le}}."
        )
    return unicodedata.normalize("NFC", text)  # Some tools save é as e and an accent, which a model would see as two.


def _plain(text: str) -> str:
    """Files that were joined keep a byte order mark at each seam, and DOS tools end a file with Ctrl-Z."""
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def holds_json(path: str, text: str) -> bool:
    by_name = path.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))
    return by_name or is_json(text)


def json_values(path: str, text: str, *, arrays: bool = False) -> Iterator[tuple[int, Any]]:
    """Those of JSON Lines, or with `arrays` those of one array, each with the number of its line."""
    decoder, number = json.JSONDecoder(), 1
    try:
        if arrays and (opening := re.match(r"\s*\[\s*", text)):
            at, end = 0, opening.end()
            for value in json.loads(text):
                at, number = end, number + text.count("\n", at, end)
                end = _BETWEEN.match(text, decoder.raw_decode(text, at)[1]).end()  # type: ignore[union-attr]
                yield number, value
            return
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield number, json.loads(line)
    except (ValueError, RecursionError) as error:
        number += getattr(error, "lineno", 1) - 1
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ConfigError(f"{path}, line {number}, is not JSON Lines, with one record a line: {reason}") from None


def _records(path: str, text: str, field: str) -> str:
    """The texts of JSON Lines, each ending in a line break."""
    found = []
    for number, record in json_values(path, text):
        if not isinstance(own := record.get(field) if isinstance(record, dict) else record, str):
            keys = (
                f" Its keys are {some(record, 12)}, and the option `field` chooses one."
                if isinstance(record, dict)
                else ""
            )
            raise ConfigError(f"{path}, line {number}, is JSON with no text under {field!r}.{keys}")
        if re.search("[\ud800-\udfff]", own):
            raise ConfigError(f"{path}, line {number}, has half of a character in its JSON")
        found.append(own.removesuffix("\n") + "\n")
    return unicodedata.normalize("NFC", _plain("".join(found)))


class TextSets(Sets):
    noun = "lines"

    def splits(self, path: Any, options: Options) -> Splits:
        return file_splits(path, options, TEXTS)

    def is_enough(self, path: Any, options: Options) -> bool:
        return len(read_text(path, **options)) >= _LEAST_TO_HOLD_OUT

    def identities(self, path: Any, options: Options) -> list[int]:
        return [hash(line) for line in read_text(path, **options).split("\n") if len(line) >= _LEAST_LINE]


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
