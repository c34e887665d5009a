"""What `milepost data` found, as a table."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group
from rich.text import Text

from milepost.report.tables import as_text, plain_table

_SHOWN_VALUES = 3
_SHOWN_PROBLEMS = 50


def table_view(found: Mapping[str, Any]) -> Group:
    table = plain_table(["column", "type", "missing", "distinct", "values"])
    for name, column in found["columns"].items():
        kind = column["type"] + (f" x {column['width']}" if column["width"] > 1 else "")
        distinct = f"{column['distinct']:,}{'+' if column['capped'] else ''}"
        table.add_row(*map(as_text, (name, kind, f"{column['missing']:,}", distinct, _values(column))))
    summary = as_text(f"rows: {found['rows']:,}  columns: {len(found['columns']):,}", "bold")
    problems = [as_text(f"problem: {problem}", "yellow") for problem in found["problems"]]
    return Group(summary, table, *(problems or [as_text("no problems")]))


def detection_view(found: Mapping[str, Any]) -> Group:
    table = plain_table(["class", "id", "boxes"])
    for name, count in found["classes"].items():
        table.add_row(*map(as_text, (name, str(found["class_ids"][name]), f"{count:,}")))
    counts = {"images": found["images"], "boxes": found["boxes"], "classes": len(found["classes"])}
    counts |= {
        key.replace("_", " "): found[key] for key in ("images_without_boxes", "crowd", "difficult") if found[key]
    }
    summary = as_text("  ".join(f"{name}: {count:,}" for name, count in counts.items()), "bold")
    errors, others = found["problems"][: found["errors"]], found["problems"][found["errors"] :]
    lines = [*_listed("error", errors, "red"), *_listed("problem", others, "yellow")] or [as_text("no problems")]
    drawn = [as_text(f"drew {len(found['drawn'])} in {os.path.dirname(file)}") for file in found["drawn"][:1]]
    return Group(summary, table, *lines, *drawn)


def _listed(kind: str, lines: Sequence[str], style: str) -> list[Text]:
    more = [f"{len(lines) - _SHOWN_PROBLEMS:,} more, which --json lists"] if len(lines) > _SHOWN_PROBLEMS else []
    return [as_text(f"{kind}: {line}", style) for line in [*lines[:_SHOWN_PROBLEMS], *more]]


def _values(column: Mapping[str, Any]) -> str:
    if "mean" in column:
        return f"{column['low']:.10g} to {column['high']:.10g}, mean {column['mean']:.6g}"
    common = [f"{' '.join(value.split()):.40} ({count:,})" for value, count in column["common"].items()]
    return ", ".join(common[:_SHOWN_VALUES]) + (", ..." if column["distinct"] > _SHOWN_VALUES else "")
