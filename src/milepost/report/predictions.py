"""Predictions as CSV, in which text stays text."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from milepost.errors import ConfigError

_MOST_COLUMNS = 1000


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run such text as a formula. A plain number is harmless, and a label may well be `-1`.
    if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) and not re.fullmatch(r"[-+]\d+(\.\d+)?", value):
        return f"'{value}"
    return value


def _columns(row: Mapping[str, Any], labels: Sequence[str]) -> dict[str, Any]:
    """A vector gets a column for each entry, named by label where there is one for each."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        if (
            isinstance(value, list)
            and len(value) <= _MOST_COLUMNS
            and all(isinstance(item, int | float | None) for item in value)
        ):
            names = labels if len(labels) == len(value) else range(len(value))
            flat |= {f"{key}[{name}]": item for name, item in zip(names, value, strict=True)}
        else:
            flat[key] = value
    return flat


def write_csv(
    rows: Iterable[Mapping[str, Any]], labels: Sequence[str], stream: TextIO, if_empty: Sequence[str] = ()
) -> None:
    """`if_empty` is the header for when there is no row to take it from."""
    writer, header = csv.writer(stream, lineterminator="\n"), None
    for row in rows:
        flat = _columns(row, labels)
        if header is None:
            writer.writerow(map(_cell, header := list(flat)))
        if list(flat) != header:
            raise ConfigError(
                "the predictions differ in length from one example to the next, so they need .jsonl or --json"
            )
        writer.writerow(map(_cell, flat.values()))
    if header is None and if_empty:
        writer.writerow(if_empty)
