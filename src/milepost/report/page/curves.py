"""Curves of any length, cut down to what a chart can show."""

import math
import sys
from collections.abc import Sequence
from typing import Any

MOST_POINTS = 1000


def rounded(value: object) -> float | None:
    """A finite number to six digits, which halves the page. None for anything else."""
    return float(f"{value:.6g}") if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None


def curve(
    steps: Sequence[int],
    values: Sequence[float],
    intervals: Sequence[Sequence[float | None] | None] = (),
    most: int = MOST_POINTS,
) -> dict[str, Any]:
    """A point for every `per` values: their mean, in a band that holds them and their intervals, so no spike is lost.

    A point with no finite value is a gap.
    """
    per = max(math.ceil(len(steps) / most), 1)
    points: dict[str, list[Any]] = {"x": [], "y": [], "low": [], "high": []}
    for start in range(0, len(steps), per):
        finite = list(filter(math.isfinite, values[start : start + per]))
        ends = [end for interval in intervals[start : start + per] for end in interval or () if end is not None]
        band = finite + ends if finite else [math.nan]
        points["x"].append(steps[min(start + per, len(steps)) - 1])
        points["y"].append(rounded(sum(finite) / len(finite)) if finite else None)
        points["low"].append(rounded(min(band)))
        points["high"].append(rounded(max(band)))
    if points["low"] == points["high"]:
        del points["low"], points["high"]
    return {"per": per, **points}
