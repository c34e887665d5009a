"""`data`."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from milepost.cli.common import JsonOption, OverridesOption, print_json, show
from milepost.errors import ConfigError
from milepost.report.data import table_view

if TYPE_CHECKING:
    from milepost.datasets.tables import ColumnProfile

_COMMON_VALUES = 10


def data(
    path: Annotated[str, typer.Argument(metavar="FILE", help="A table, or a quoted glob.", show_default=False)],
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a table's rows, columns, types, missing values and problems. -o sets an option of the reader."""
    found = table_facts(path, _options(overrides or ()))
    if as_json:
        print_json(found)
    else:
        show(table_view(found))


def _options(overrides: Sequence[str]) -> dict[str, str]:
    for override in overrides:
        if "=" not in override:
            raise ConfigError(f"-o takes KEY=VALUE, such as decimal=, and not {override!r}")
    return {key.strip(): value for key, _, value in (override.partition("=") for override in overrides)}


def table_facts(path: str, options: Mapping[str, str]) -> dict[str, Any]:
    from milepost.datasets.tables import NoHeaderError, TableOptions, open_table, profile

    settings = TableOptions.from_mapping({key: _table_option(key, text) for key, text in options.items()})
    problems = []
    try:
        table = open_table(path, settings)
    except NoHeaderError as error:
        problems.append(str(error))
        names = [f"column_{index + 1}" for index in range(error.width)]
        table = open_table(path, dataclasses.replace(settings, columns=names))
    found = profile(table)
    columns = {name: _column_facts(column) for name, column in found.columns.items()}
    return {"rows": found.rows, "columns": columns, "problems": problems + found.problems}


def _table_option(key: str, text: str) -> Any:
    """Not YAML, in which the likeliest values, such as `,` `|` `-` and `?`, all mean something else."""
    if key in ("columns", "missing", "split"):
        items = [item.strip().strip("'\"") for item in text.strip().removeprefix("[").removesuffix("]").split(",")]
        return [_number(item) for item in items] if key == "split" else items
    if key in ("separator", "decimal", "encoding"):
        return text.strip("'\"") or text
    return {"true": True, "false": False}.get(text.lower(), _number(text))


def _number(text: str) -> int | float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def _column_facts(column: "ColumnProfile") -> dict[str, Any]:
    facts: dict[str, Any] = {"type": column.kind, "width": column.width, "missing": column.missing}
    facts |= {"distinct": len(column.counts), "capped": column.capped}
    if math.isnan(column.low):
        return facts | {"common": dict(itertools.islice(column.counts.items(), _COMMON_VALUES))}
    return facts | {"low": column.low, "high": column.high, "mean": column.mean, "std": column.std}
