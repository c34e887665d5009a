"""`status` and `verify` as tables. Names and messages come from users, so they are always plain text, never markup."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from milepost.errors import printable, some
from milepost.notices import size_text
from milepost.run.records import MISSED, NOT_PROVED

if TYPE_CHECKING:
    from milepost.api.verify import Verification

_MOST_METRICS = 4
_MOST_FAILURES = 5
_MOST_TIED = 10


def as_text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style=style)


def plain_table(columns: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(as_text(column), justify="right" if column == "step" else "left", overflow="fold")
    return table


def _result_cell(result: Mapping[str, Any], best: Mapping[str, Any], tied: bool) -> Text:
    numbers = {name: value for name, value in result["metrics"].items() if isinstance(value, int | float | None)}
    names = sorted(numbers, key=lambda name: name != best.get("metric"))[:_MOST_METRICS]
    words = [f"{name} {'undefined' if numbers[name] is None else format(numbers[name], '.4g')}" for name in names]
    is_best = best.get("step") == result["step"]
    marks = {
        "EMA": result["weights"] == "ema",
        "partial": result["partial"],
        "MISMATCH": result["mismatch"],
        NOT_PROVED: any(note.startswith(NOT_PROVED) for note in result["notes"]),
        "* best": is_best,
        "= tied": tied,
    }
    words = (words or ["predictions"]) + [mark for mark, applies in marks.items() if applies]
    return as_text("  ".join(words), "red" if result["mismatch"] else "bold green" if is_best else "")


def status_view(status: Mapping[str, Any], rows: int | None) -> Group:
    """Checkpoints against evaluations. With `rows`, only the newest steps and the best ones."""
    cells: dict[tuple[str, int], Text] = {}
    for entry in status["backlog"]:
        cells[entry["name"], entry["step"]] = as_text(entry["state"], "yellow")
    for entry in status["skips"]:
        cells[entry["name"], entry["step"]] = (
            as_text("missed", "red") if entry["reason"] == MISSED else as_text("skipped", "dim")
        )
    for entry in status["failures"]:
        if entry["final"]:
            cells[entry["name"], entry["step"]] = as_text(f"FAILED ({entry['cause']})", "red")
    leading = _leading(status)
    tied = {(name, step) for name, best in status["best"].items() for step in best["tied"]}
    for result in status["evaluations"]:
        if result["current"]:
            place = result["name"], result["step"]
            cells[place] = _result_cell(result, leading.get(result["name"], {}), place in tied)
    on_disk = {entry["step"]: entry for entry in status["checkpoints"]}
    names, steps = sorted({name for name, _ in cells}), sorted({*on_disk, *(step for _, step in cells)})
    shown = sorted({*steps[-rows:], *(best["step"] for best in status["best"].values())}) if rows else steps
    table = plain_table(["step", "on disk", *names])
    for step in shown:
        entry = on_disk.get(step)
        disk = "-" if entry is None else "DAMAGED" if entry["damage"] else size_text(entry["bytes"])
        table.add_row(str(step), disk, *(cells.get((name, step), "") for name in names))
    notes = [f"{len(steps) - len(shown)} earlier steps are not shown: see --all"] * (len(steps) > len(shown))
    return Group(as_text(_headline(status), "bold"), table, *map(as_text, notes + _footer(status)))


def _leading(status: Mapping[str, Any]) -> dict[str, Any]:
    """`best`, but a test set's one result is the best of nothing, and shows the metric that chose its step."""
    best = dict(status["best"])
    tests = sum(result["name"] == "test" and result["current"] for result in status["evaluations"])
    if len(best) > 1 and tests == 1 and "test" not in status["declared"]:
        best["test"] = {"metric": next(item["metric"] for name, item in best.items() if name != "test")}
    return best


def _headline(status: Mapping[str, Any]) -> str:
    why = status["ending"]["detail"] if status["ending"] else status["error"]
    return f"{status['path']}: {status['state']} at step {status['step']}" + (f" ({why})" if why else "")


def _doubts(status: Mapping[str, Any]) -> Iterator[str]:
    leading = _leading(status)
    for result in status["evaluations"]:
        best, step = leading.get(result["name"], {}), result["step"]
        if result["current"] and step == best.get("step", step) and best.get("metric") in result["intervals"]:
            metric, tied = best["metric"], best.get("tied")
            low, high = result["intervals"][metric]
            line = f"{'best by ' * ('step' in best)}{result['name']}: step {step}, {metric} "
            line += f"{result['metrics'][metric]:.4g} (95% interval {low:.4g} to {high:.4g})"
            if tied:
                line += f". It cannot be told apart from step{'s' * (len(tied) > 1)} {some(tied, _MOST_TIED)}"
            yield line + (f" ({len(best['unpaired']):,} judged without pairing)" if best.get("unpaired") else "")


def _footer(status: Mapping[str, Any]) -> list[str]:
    lines = list(_doubts(status))
    lines += [f"live: {role['role']}, process {role['pid']} on {role['host']}" for role in status["roles"]]
    if watched := status["watched"]:
        lines += _watched(watched, status)
    if backlog := status["backlog"]:
        count = len({entry["step"] for entry in backlog})
        lines.append(f"backlog: {count} checkpoint{'s' * (count > 1)}, {size_text(status['backlog_bytes'])} on disk")
    lines += [
        f"export {item['name']}: step {item['step']}, {item['path']}" for item in status["exports"] if item["current"]
    ]
    return lines + [
        f"{item['name']} at step {item['step']}: {item['message']}" for item in status["failures"][-_MOST_FAILURES:]
    ]


def _watched(watched: Mapping[str, Any], status: Mapping[str, Any]) -> list[str]:
    paths = {entry["step"]: entry["path"] for entry in status["checkpoints"]}
    lines = [f"watched: {watched['directory']}"]
    lines += [
        f"best of {name}: {paths[best['step']]}" for name, best in status["best"].items() if best["step"] in paths
    ]
    missed = sorted({entry["step"] for entry in status["skips"] if entry["reason"] == MISSED})
    steps = {"missed": missed, "overwritten by the trainer": watched["overwritten"]}
    return lines + [f"{what}: {some(found, 10)}" for what, found in steps.items() if found]


def verification_view(verification: "Verification") -> Group:
    table = plain_table(["step", "what", "checks", "verdict"])
    for verdict in verification.verdicts:
        outcome = as_text("FAILED", "red") if verdict.problem else as_text("ok", "green")
        what = f"export {verdict.export}" if verdict.export else "checkpoint"
        table.add_row(str(verdict.step), as_text(what), ", ".join(verdict.checks), outcome)
    notes = dict.fromkeys(f"note: {note}" for verdict in verification.verdicts for note in verdict.notes)
    problems = [f"error: {verdict.problem}" for verdict in verification.verdicts if verdict.problem]
    return Group(table, *map(as_text, [*notes, *(f"warning: {item}" for item in verification.warnings), *problems]))
