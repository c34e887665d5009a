"""A model before and after it was made smaller, as lines of text."""

from collections.abc import Mapping, Sequence
from typing import Any

from milepost.notices import size_text

_MOST_METRICS = 2


def table(rows: Sequence[Mapping[str, Any]], first: str | None) -> str:
    """`first` is the metric that chooses the run's best."""
    shared = [name for name, value in rows[-1]["metrics"].items() if isinstance(value, int | float)]
    names = sorted(shared, key=lambda name: (name != first, name.startswith("loss")))[:_MOST_METRICS]
    sparse = any(row["nonzero"] < 0.95 * row["parameters"] for row in rows)
    lines = [["model", *names, "parameters", *["not zero"] * sparse, "file", "latency"]]
    for row in rows:
        scores = [f"{value:.4f}" if (value := row["metrics"].get(name)) is not None else "-" for name in names]
        counts = [f"{row[key]:,}" for key in ("parameters", "nonzero")[: 1 + sparse]]
        latency = "-" if row["latency_ms"] is None else f"{row['latency_ms']:.3g} ms"
        lines.append([row["model"], *scores, *counts, size_text(row["bytes"]), latency])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)
