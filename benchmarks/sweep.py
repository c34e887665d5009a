"""Successive halving against training the same 27 trials to the end, and what it costs to start or promote a trial.

That cost is the time from the end of one trial's training to the start of the next one's, with one trial at a time.
"""

import itertools
import statistics
import sys
import time
from pathlib import Path

import milepost as mp
from milepost.notices import muted
from milepost.run.directory import Run
from milepost.run.logs.attempts import read_attempts

from timing import scratch

CONFIG = Path(__file__).parents[1] / "examples/digits_sweep.yaml"


def main(folder, trials):
    # Random search gives both sweeps the same trials. TPE would ask by what each has seen.
    settings, began = {"sampler": "random", "trials": trials}, time.time()
    with muted(True):
        halved = mp.sweep(CONFIG, f"{folder}/halved", parallel=1, **settings)
        whole = mp.sweep(CONFIG, f"{folder}/whole", halving=False, **settings)
    steps = [sum(trial["step"] for trial in found["trials"]) for found in (halved, whole)]
    print(f"steps: {steps[0]:,} with halving and {steps[1]:,} without, {steps[0] / steps[1]:.2f}")
    row = mp.compare(whole["best"]["path"], halved["best"]["path"])["metrics"][whole["metric"]]
    place = next(trial["rank"] for trial in whole["trials"] if trial["settings"] == halved["best"]["settings"])
    print(f"{whole['metric']}: {row['b']:.4f} with halving and {row['a']:.4f} without, {row['verdict']} (rank {place})")
    attempts = [item for trial in halved["trials"] for item in read_attempts(Run(trial["path"]).store)]
    attempts.sort(key=lambda item: item.started)
    for what, promoted in (("start", False), ("promotion", True)):
        gaps = [b.started - a.updated for a, b in itertools.pairwise(attempts) if bool(b.first_step) == promoted]
        print(f"each {what}: {statistics.median(gaps):.2f} s, and at most {max(gaps):.2f} s")
    print(f"once, before the first trial: {attempts[0].started - began:.1f} s")


if __name__ == "__main__":
    with scratch() as place:
        main(place, 9 if "--quick" in sys.argv else 27)
