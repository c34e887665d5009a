"""`compare` as tables."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType

from milepost.report.tables import as_text, plain_table

_VERDICTS = {"tied": "cannot be told apart", None: ""}
_STYLES = {"better": "green", "worse": "red"}
_HEADINGS = {"index": "example", "a": "A says", "b": "B says"}


def comparison_view(comparison: Mapping[str, Any]) -> Group:
    sides = [f"{key.upper()}: step {comparison[key]['step']} of {comparison[key]['run']}" for key in "ab"]
    count = f" on the same {comparison['examples']:,} examples" if comparison["examples"] else ""
    table = plain_table([f"{comparison['name']}", "A", "B", "B - A", "95% interval", ""])
    for name, row in comparison["metrics"].items():
        interval = " to ".join(_number(end, "+") for end in row["interval"]) if row["interval"] else "-"
        verdict = _VERDICTS.get(row["verdict"], f"B is {row['verdict']}")
        cells = (name, _number(row["a"]), _number(row["b"]), _number(row["difference"], "+"), interval)
        table.add_row(*map(as_text, cells), as_text(verdict, _STYLES.get(row["verdict"], "")))
    notes = ["", *(f"note: {note}" for note in comparison["notes"])] if comparison["notes"] else []
    head: list[RenderableType] = [as_text(sides[0], "bold"), as_text(sides[1] + count, "bold"), ""]
    return Group(*head, table, *_changes(comparison), *map(as_text, notes))


def _number(value: float | None, sign: str = "") -> str:
    return "undefined" if value is None else format(value, f"{sign}.4g")


def _changes(comparison: Mapping[str, Any]) -> Iterator[RenderableType]:
    titles = {}
    for way in ("right", "wrong"):
        if change := comparison[f"became_{way}"]:
            listed, count = len(change["examples"]), change["count"]
            more = f" (the first {listed}: see --examples)" if 0 < listed < count else ""
            titles[f"became_{way}"] = f"{count:,} became {way}{more}"
    if not titles and (moved := comparison["moved_most"]) and moved["examples"]:
        titles["moved_most"] = f"What adds most to the difference in {moved['metric']}"
    for key, title in titles.items():
        yield from ("", as_text(title, "bold"))
        if examples := comparison[key]["examples"]:
            table = plain_table(_HEADINGS.get(column, column) for column in examples[0])
            for example in examples:
                table.add_row(*(as_text(_number(item, "+") if at == "adds" else item) for at, item in example.items()))
            yield table
