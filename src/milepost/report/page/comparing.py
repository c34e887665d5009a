"""Several runs as the page shows them: their ranking, and their settings side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

from milepost.report.page.curves import rounded
from milepost.report.ranking import short_names
from milepost.run.settings import text_of
from milepost.storage.retries import without_secrets

_LONGEST_VALUE = 2000
_MOST_COLUMNS = 12


def _short(text: str | None) -> str | None:
    return text if text is None or len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "…"


def side_by_side(settings: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    """A row for each name, with None where a run does not set it. A value that all have stands once."""
    groups = list(dict.fromkeys(name.partition(".")[0] for own in settings for name in own))
    names = dict.fromkeys(name for own in settings for name in own)
    rows = []
    for name in sorted(names, key=lambda name: groups.index(name.partition(".")[0])):
        differs = len(set(values := [own.get(name) for own in settings])) > 1
        rows.append({"name": name, "values": list(map(_short, values if differs else values[:1])), "differs": differs})
    return rows


def ranking_view(ranking: Mapping[str, Any], paths: Sequence[str]) -> dict[str, Any]:
    """Each row names its runs by their place among `paths`. A trial that has not begun has none."""
    rows, metric, places = (
        ranking.get("trials") or ranking["runs"],
        ranking["metric"],
        {path: at for at, path in enumerate(paths)},
    )
    keys = list(rows[0]["settings"])[:_MOST_COLUMNS]

    def score(row: Mapping[str, Any]) -> dict[str, Any]:
        ends = row["intervals"].get(metric)
        value, spread = (rounded(row[kind].get(metric)) for kind in ("metrics", "spread"))
        return {"value": value, "spread": spread, "ends": ends and list(map(rounded, ends))}

    def text(value: Any) -> str | None:
        return None if value is None else _short(without_secrets(text_of(value)))

    shown = [
        {
            **{
                key: row.get(key) for key in ("rank", "tied", "state", "step", "best_step", "partial", "other_examples")
            },
            **score(row),
            "name": without_secrets(name),
            "runs": [places[path] for path in row["runs"] if path in places],
            "settings": [text(row["settings"][key]) for key in keys],
            "error": text(row["error"]),
            "test": row.get("test") and score(row["test"]),
        }
        for row, name in zip(rows, short_names([row["path"] for row in rows]), strict=True)
    ]
    return {
        **{key: ranking.get(key) for key in ("name", "metric", "mode", "state")},
        **{key: text(ranking.get(key)) for key in ("path", "config")},
        "keys": keys,
        "rows": shown,
        "notes": list(map(text, ranking["notes"])),
    }
