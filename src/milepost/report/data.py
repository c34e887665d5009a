"""What `milepost data` found, as a table."""

from collections.abc import Mapping
from typing import Any

from rich.console import Group

from milepost.report.tables import as_text, plain_table

_SHOWN_VALUES = 3


def table_view(found: Mapping[str, Any]) -> Group:
    table = plain_table(["column", "type", "missing", "distinct", "values"])
    for name, column in found["columns"].items():
        kind = column["type"] + (f" x {column['width']}" if column["width"] > 1 else "")
        distinct = f"{column['distinct']:,}{'+' if column['capped'] else ''}"
        table.add_row(*map(as_text, (name, kind, f"{column['missing']:,}", distinct, _values(column))))
    summary = as_text(f"rows: {found['rows']:,}  columns: {len(found['columns']):,}", "bold")
    problems = [as_text(f"problem: {problem}", "yellow") for problem in found["problems"]]
    return Group(summary, table, *(problems or [as_text("no problems")]))


def _values(column: Mapping[str, Any]) -> str:
    if "mean" in column:
        return f"{column['low']:.10g} to {column['high']:.10g}, mean {column['mean']:.6g}"
    common = [f"{' '.join(value.split()):.40} ({count:,})" for value, count in column["common"].items()]
    return ", ".join(common[:_SHOWN_VALUES]) + (", ..." if column["distinct"] > _SHOWN_VALUES else "")
