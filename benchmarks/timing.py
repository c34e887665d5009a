"""What the benchmarks share: interleaved rounds, and ratios with their spread."""

import contextlib
import os
import statistics
import tempfile
import time


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def interleaved(contenders, rounds):
    """Each contender returns its own time. The first round warms up, and the order alternates."""
    times = {name: [] for name in contenders}
    for index in range(rounds + 1):
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            times[name].append(contenders[name]())
    return {name: found[1:] for name, found in times.items()}


def report(title, times):
    """Every contender against the first, round by round: the median ratio, and its quartiles."""
    print(title)
    base = next(iter(times.values()))
    for name, found in times.items():
        low, middle, high = statistics.quantiles([a / b for a, b in zip(found, base, strict=True)], n=4)
        print(f"  {name:<44}{statistics.median(found) * 1000:9.3f} ms  {middle:5.2f} x  ({low:.2f} to {high:.2f})")


@contextlib.contextmanager
def scratch():
    """A folder on a real disk. Log lines are still formatted and written, but to a file in it."""
    with (
        tempfile.TemporaryDirectory(prefix=".benchmark-", dir=os.getcwd()) as folder,
        open(f"{folder}/log", "w") as log,
        contextlib.redirect_stderr(log),
    ):
        yield folder
