"""What `milepost data` found, as a table."""

import os
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from milepost.report.tables import as_text, plain_table

_SHOWN_VALUES = 3
_SHOWN_PROBLEMS = 50
_COUNTS = ("rows", "images", "boxes", "classes", "columns", "examples", "characters", "distinct_characters", "lines")
_IF_ANY = ("images_without_boxes", "crowd", "difficult", "channels", "longest_side")


def view(found: Mapping[str, Any]) -> Group:
    splits = found.get("splits", {})
    heads = [as_text(f"{name}: {_summary(part) or 'not read'}  ({part['path']})") for name, part in splits.items()]
    count = found.get("errors", 0)
    lines = [
        *_listed("error", found["problems"][:count], "red"),
        *_listed("problem", found["problems"][count:], "yellow"),
    ]
    drawn = [as_text(f"drew {len(found['drawn'])} in {os.path.dirname(file)}") for file in found.get("drawn", [])[:1]]
    details = _details(found) or _details(splits.get("train", {}))
    return Group(as_text(_summary(found), "bold"), *heads, *details, *(lines or [as_text("no problems")]), *drawn)


def _summary(found: Mapping[str, Any]) -> str:
    keys = [*(key for key in _COUNTS if key in found), *(key for key in _IF_ANY if found.get(key))]
    counts = {key: len(found[key]) if isinstance(found[key], Mapping) else found[key] for key in keys}
    return "  ".join(f"{key.replace('_', ' ')}: {count:,}" for key, count in counts.items())


def _details(found: Mapping[str, Any]) -> list[Table]:
    if "columns" in found:
        head, rows = ["column", "type", "missing", "distinct", "values"], [*starmap(_column, found["columns"].items())]
    elif "arrays" in found:
        head, rows = (
            ["shape", "type"],
            [[" x ".join(map(str, item["shape"])), item["type"]] for item in found["arrays"]],
        )
    elif found.get("classes"):
        splits, ids = found.get("splits", {}), found.get("class_ids")
        head = ["class", *(["id", "boxes"] if ids else ["images"]), *splits]
        rows = [
            [name, *([str(ids.get(name, ""))] if ids else []), f"{count:,}"]
            + [f"{part.get('classes', {}).get(name, 0):,}" for part in splits.values()]
            for name, count in found["classes"].items()
        ]
    else:
        return []
    table = plain_table(head)
    for row in rows:
        table.add_row(*map(as_text, row))
    return [table]


def _column(name: str, column: Mapping[str, Any]) -> list[str]:
    kind = column["type"] + (f" x {column['width']}" if column["width"] > 1 else "")
    return [name, kind, f"{column['missing']:,}", f"{column['distinct']:,}{'+' * column['capped']}", _values(column)]


def _listed(kind: str, lines: Sequence[str], style: str) -> list[Text]:
    more = [f"{len(lines) - _SHOWN_PROBLEMS:,} more, which --json lists"] if len(lines) > _SHOWN_PROBLEMS else []
    return [as_text(f"{kind}: {line}", style) for line in [*lines[:_SHOWN_PROBLEMS], *more]]


def _values(column: Mapping[str, Any]) -> str:
    if "mean" in column:
        return f"{column['low']:.10g} to {column['high']:.10g}, mean {column['mean']:.6g}"
    common = [f"{' '.join(value.split()):.40} ({count:,})" for value, count in column["common"].items()]
    return ", ".join(common[:_SHOWN_VALUES]) + (", ..." if column["distinct"] > _SHOWN_VALUES else "")
