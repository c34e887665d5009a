"""How long exported files take over one call."""

import statistics
import time
from collections.abc import Callable, Sequence

_ROUNDS, _MOST_ROUNDS, _SECS = 5, 500, 1.0


def median_secs(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The calls take turns, so that a busy machine slows them all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for call in [*calls, *calls]:
        call()
    deadline = time.monotonic() + _SECS
    while len(times[0]) < (_MOST_ROUNDS if time.monotonic() < deadline else _ROUNDS):
        for own, call in zip(times, calls, strict=True):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return list(map(statistics.median, times))
