"""Text files as people save them, and the JSON records in them. Needs no torch."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from milepost.datasets.decoding import check_encoding, decoded, is_json, looks_like, unpacked
from milepost.datasets.splits import JSON_LINES
from milepost.errors import ConfigError
from milepost.notices import size_text

MOST_BYTES = 2**32
_BETWEEN = re.compile(r"[\s,]*")


def file_text(path: str, encoding: str | None) -> str:
    return _decoded(_bytes_of(Path(path)), path, encoding)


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
    text = plain_lines(decoded(data, path, encoding))
    if (at := text.find("\0")) >= 0:  # UTF-16 without its mark is often valid UTF-8.
        line = text.count("\n", 0, at) + 1
        raise ConfigError(
            f"{path}, line {line}, has a zero byte, which text does not. Save the file as UTF-8, or name its "
            f"encoding in the config, such as {{path: {Path(path).name}, encoding: utf-16-le}}."
        )
    return unicodedata.normalize("NFC", text)  # Some tools save é as e and an accent, which a model would see as two.


def plain_lines(text: str) -> str:
    """Files that were joined keep a byte order mark at each seam, and DOS tools end a file with Ctrl-Z."""
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def holds_json(path: str, text: str) -> bool:
    by_name = path.lower().removesuffix(".gz").endswith((*JSON_LINES, ".json"))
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
