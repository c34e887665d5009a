"""One evaluation as the page shows it: its curves, a row for each checkpoint, and its best. All from `status`."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from milepost.report.page.curves import curve, rounded
from milepost.run.records import NOT_PROVED
from milepost.storage.retries import without_secrets

Status = Mapping[str, Any]
Result = Mapping[str, Any]

MOST_METRICS = 40
_LONGEST_NOTE = 2000


def evaluation_names(status: Status) -> list[str]:
    kinds = ("evaluations", "backlog", "failures", "skips")
    return list(dict.fromkeys(entry["name"] for kind in kinds for entry in status[kind]))


def featured_result(status: Status, name: str) -> Result | None:
    """The best, or else the latest."""
    results = {result["step"]: result for result in _own(status, "evaluations", name) if result["current"]}
    return results.get(status["best"].get(name, {}).get("step")) or results.get(max(results, default=None))


def evaluation_view(status: Status, name: str, points: int) -> dict[str, Any]:
    everything, best = _own(status, "evaluations", name), status["best"].get(name, {})
    results = [result for result in everything if result["current"]]
    metrics = _metric_names(results, best.get("metric"))
    shown, featured = metrics[:MOST_METRICS], featured_result(status, name)
    return {
        "name": name,
        "metrics": shown,
        "metrics_left_out": len(metrics) - len(shown),
        "superseded": len(everything) - len(results),
        "seconds": sum(result["seconds"] for result in everything),
        "goal": best.get("metric"),
        "curves": [{"metric": metric, **_curve(results, metric, points)} for metric in shown],
        "rows": _rows(status, name, results, shown),
        "featured": featured and {key: featured[key] for key in ("step", "examples", "details")},
    }


def _own(status: Status, kind: str, name: str) -> list[Mapping[str, Any]]:
    return [entry for entry in status[kind] if entry["name"] == name]


def _metric_names(results: Sequence[Result], goal: str | None) -> list[str]:
    """Those that are single numbers, with the one that decides first."""
    numbers = (
        name
        for result in results
        for name, value in result["metrics"].items()
        if not isinstance(value, list | dict | str)
    )
    return sorted(dict.fromkeys(numbers), key=lambda name: (name != goal, name != "loss", "/" in name))


def _curve(results: Sequence[Result], metric: str, points: int) -> dict[str, Any]:
    values = (rounded(result["metrics"].get(metric)) for result in results)
    return curve(
        [result["step"] for result in results],
        [math.nan if value is None else value for value in values],
        [result["intervals"].get(metric) for result in results],
        points,
    )


def _proof(result: Result) -> str:
    if result["mismatch"]:
        return "mismatch"
    if any(note.startswith(NOT_PROVED) for note in result["notes"]):
        return NOT_PROVED
    return "proved" if "probe" in result["checks"] else "no probe" if "fingerprint" in result["checks"] else "unproved"


def _scored(result: Result, metrics: Sequence[str]) -> dict[str, Any]:
    intervals = [result["intervals"].get(metric) for metric in metrics]
    return {
        "state": "scored",
        "values": [rounded(result["metrics"].get(metric)) for metric in metrics],
        "intervals": any(intervals) and [ends and [rounded(end) for end in ends] for ends in intervals],
        "proof": _proof(result),
        "ema": result["weights"] == "ema",
        "partial": result["partial"],
        "note": _note(result["mismatch"] or ""),
    }


def _note(text: str) -> str:
    """Its start says what failed, and its end why."""
    text, half = without_secrets(text), _LONGEST_NOTE // 2
    return text if len(text) <= _LONGEST_NOTE else f"{text[:half]} … {text[-half:]}"


def _rows(status: Status, name: str, results: Sequence[Result], metrics: Sequence[str]) -> list[dict[str, Any]]:
    """By step. What is false or empty is left out, as there may be 10,000."""
    rows: dict[int, dict[str, Any]] = defaultdict(dict)
    for entry in _own(status, "failures", name):
        proof = "mismatch" if entry["cause"] == "mismatch" else None
        rows[entry["step"]] |= {
            "state": "failed",
            "cause": entry["cause"],
            "note": _note(entry["message"]),
            "proof": proof,
        }
    for entry in _own(status, "backlog", name):  # After the failures, since one that will be retried is waiting.
        rows[entry["step"]]["state"] = entry["state"]
    for entry in _own(status, "skips", name):
        rows[entry["step"]] |= {"state": "skipped", "note": _note(entry["reason"])}
    for result in results:
        rows[result["step"]] |= _scored(result, metrics)
    for entry in status["checkpoints"]:
        rows[entry["step"]] |= {"kept": True, "bytes": entry["bytes"], "damage": entry["damage"]}
    for entry in status["exports"]:
        rows[entry["step"]].setdefault("exports", []).append(
            {key: entry[key] for key in ("name", "formats", "path", "current")}
        )
    if best := status["best"].get(name):
        for step in best["tied"]:
            rows[step]["tied"] = step != best["step"]
        rows[best["step"]]["best"] = True
    return [{"step": step, **{key: item for key, item in rows[step].items() if item}} for step in sorted(rows)]
