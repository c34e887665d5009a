"""Several runs, or a sweep, as a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group

from milepost.errors import some
from milepost.report.tables import as_text, plain_table
from milepost.run.settings import text_of

Row = Mapping[str, Any]

_MOST_SETTINGS = 6
_MOST_ERRORS = 5
_LONGEST_VALUE = 40


def short_names(paths: Sequence[str]) -> list[str]:
    """The fewest last parts that tell the paths apart."""
    parts = [path.split("/") for path in paths]
    for count in range(1, max(map(len, parts), default=0)):
        if len(set(names := ["/".join(own[-count:]) for own in parts])) == len(paths):
            return names
    return list(paths)


def ranking_view(ranking: Mapping[str, Any], most: int | None) -> Group:
    rows, metric, noun = (
        ranking.get("trials") or ranking["runs"],
        ranking["metric"],
        "trial" if "trials" in ranking else "run",
    )
    names = dict(zip((row["path"] for row in rows), short_names([row["path"] for row in rows]), strict=True))
    keys = list(rows[0]["settings"])
    shown = {key: _values([row["settings"][key] for row in rows]) for key in keys[:_MOST_SETTINGS]}
    table = plain_table(["", noun, metric or "", "step", "state", *shown])
    for at, row in enumerate(rows[:most]):
        style = "bold green" if row["rank"] == 1 else "red" if row["state"] == "failed" else ""
        mark = "  * best" if row["rank"] == 1 else "  = tied" if row["tied"] else ""
        cells = [row["rank"] or "-", names[row["path"]], _score(row, metric) + mark, row["step"], row["state"]]
        table.add_row(*(as_text(cell, style) for cell in [*cells, *(values[at] for values in shown.values())]))
    goal = f", by the {'lowest' if ranking['mode'] == 'min' else 'highest'} {metric} on {ranking['name']}" * bool(
        metric
    )
    head = f"{ranking['path']}: {ranking['state']}, " if noun == "trial" else ""
    head += f"{len(rows):,} {noun}{'s' * (len(rows) > 1)}{goal}"
    lines = [f"{len(rows) - most:,} more are not shown: see milepost status --all"] if most and len(rows) > most else []
    lines += [f"These differ too: {some(keys[_MOST_SETTINGS:], 20)}"] * (len(keys) > _MOST_SETTINGS)
    lines += _verdict(ranking, rows, names)
    return Group(as_text(head, "bold"), table, *map(as_text, lines))


def _values(values: Sequence[Any]) -> list[str]:
    """Long ones lose the start that they share, as paths do."""
    texts = ["-" if value is None else text_of(value) for value in values]
    columns = zip(*(text for text in texts if text != "-"), strict=False)
    shared = next((at for at, letters in enumerate(columns) if len(set(letters)) > 1), 0)
    cut = shared - 10 if shared > 12 and max(map(len, texts)) > _LONGEST_VALUE else 0
    texts = [f"…{text[cut:]}" if cut and text != "-" else text for text in texts]
    return [text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 1]}…" for text in texts]


def _score(row: Row, metric: str | None) -> str:
    if not isinstance(value := row["metrics"].get(metric), int | float):
        return "-"
    return f"{value:.4g}" + (f" ± {row['spread'][metric]:.2g}" if metric in row["spread"] else "")


def _with_doubt(row: Row, metric: str, runs: int) -> str:
    ends = row["intervals"].get(metric)
    doubt = f" (95% interval {ends[0]:.4g} to {ends[1]:.4g})" if ends else ""
    return f"{metric} {_score(row, metric)}{doubt}" + f" (mean and standard deviation of {runs} runs)" * (runs > 1)


def _verdict(ranking: Mapping[str, Any], rows: Sequence[Row], names: Mapping[str, str]) -> Iterator[str]:
    if best := ranking["best"]:
        metric, runs = ranking["metric"], len(best["runs"])
        step = f" at step {best['best_step']}" if best["best_step"] else ""
        title = "best" if ranking.get("state", "finished") == "finished" else "best so far"
        yield f"{title}: {best['path']}{step}, {_with_doubt(best, metric, runs)}"
        if tied := [names[row["path"]] for row in rows if row["tied"]]:
            yield f"It cannot be told apart from {some(tied, 10)}"
        if best.get("test"):
            yield f"test: {_with_doubt(best['test'], metric, runs)}"
        if ranking.get("config"):
            yield f"its settings: {ranking['config']}"
    yield from [f"{names[row['path']]}: {row['error']}" for row in rows if row["error"]][:_MOST_ERRORS]
    yield from (f"note: {note}" for note in ranking["notes"])
