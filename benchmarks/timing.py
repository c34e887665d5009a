"""What the benchmarks share: their flags, interleaved rounds, and tables of ratios with their spread."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

HERE = Path(__file__).parent


def arguments(description, *, tensorflow=False, **more):
    """`more` has further flags, each with its default."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="run small, to see that it works")
    if tensorflow:
        parser.add_argument("--tensorflow", metavar="PYTHON", help="a Python with TensorFlow 2.15, for Estimator's row")
    for name, default in more.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"by default, {default}")
    return parser.parse_args()


def timed(function, *given):
    began = time.perf_counter()
    function(*given)
    return time.perf_counter() - began


def synchronize(device):
    import torch  # `start.py` times its import.

    torch.get_device_module(device).synchronize()


def interleaved(contenders, rounds, *, warm_up=1, secs=0):
    """Each contender returns its own time. The order alternates, and the rounds that warm up are left out.

    There are further rounds while they fit into `secs`.
    """
    times, began, done = {name: [] for name in contenders}, time.monotonic(), 0
    while done < warm_up + rounds or (time.monotonic() - began) * (done + 1) / done < secs:
        for name in list(contenders)[:: -1 if done % 2 else 1]:
            times[name].append(contenders[name]())
        done += 1
    return {name: found[warm_up:] for name, found in times.items()}


def ratio(found, base):
    """Round by round: the median, with the quartiles, or for under five rounds the range."""
    ratios = sorted(a / b for a, b in zip(found, base, strict=True))
    low, *_, high = statistics.quantiles(ratios, n=4) if len(ratios) >= 5 else (ratios[0], ratios[-1])
    return f"{statistics.median(ratios):.2f}" + f" ({low:.2f} to {high:.2f})" * (len(ratios) > 1)


def duration(seconds):
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1000, "ms")
    return f"{value:.{(value < 100) + (value < 10) + (value < 1)}f} {unit}"


def show(text):
    """On the real standard output, where `scratch` has taken the other."""
    print(f"{text}\n", file=sys.__stdout__, flush=True)


def table(title, header, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    show("\n".join([title, "", lines[0], "|---" * len(header) + "|", *lines[1:]]))


def report(title, times, **columns):
    """Every contender against the first. `columns` hold one more value for each."""
    base = next(iter(times.values()))
    rows = [
        [name, duration(statistics.median(found)), 1 if found is base else ratio(found, base)]
        + [column[name] for column in columns.values()]
        for name, found in times.items()
    ]
    table(title, ["Way", "Time", "Ratio", *columns], rows)


@contextlib.contextmanager
def scratch(*, peers=False):
    """A folder on a real disk. Log lines are still formatted and written, but to a file in it.

    `peers` print their progress to standard output, which then goes there too.
    """
    with (
        tempfile.TemporaryDirectory(prefix=".benchmark-", dir=os.getcwd()) as folder,
        open(f"{folder}/log", "w") as log,
        contextlib.redirect_stderr(log),
        contextlib.redirect_stdout(log if peers else sys.stdout),
    ):
        terminal = os.dup(2)  # Loggers hold the stream that they found when they were imported.
        os.dup2(log.fileno(), 2)
        try:
            yield folder
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


def fresh(folder):
    return f"{folder}/{uuid.uuid4().hex}"


@contextlib.contextmanager
def elsewhere(python, script):
    """A script in another environment, as a function. It answers each line of JSON with a number."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": sys.stderr}
    with subprocess.Popen([python, HERE / script], **pipes, text=True) as peer:

        def ask(*question):
            print(json.dumps(question), file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline()):
                sys.exit(f"{script} has failed. Run it with {python} to see why.")
            return float(answer)

        yield ask
