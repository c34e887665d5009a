"""DNNClassifier on Adult against TensorFlow's, and how a run grows with its rows.

It needs MILEPOST_DATA.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import milepost as mp

import adult_work
from timing import arguments, elsewhere, fresh, interleaved, report, scratch, table

ROUNDS = 5
# The hidden layers, the batch, and the steps of a round.
WORK = [([1024, 512, 256], 32, 300), ([1024, 512, 256], 128, 200), ([1024, 512, 256], 512, 80), ([100, 50], 128, 500)]


class Clock(mp.Hook):
    def start(self, ctx):
        self.times = []

    def after_step(self, ctx):
        self.times.append(time.perf_counter())


def against_tensorflow(python, folder, quick):
    features, labels = adult_work.read()
    with elsewhere(python, "tables_tensorflow.py") as ask:

        def theirs(*work):
            return ask(fresh(folder), *work)

        def ours(hidden_units, batch_size, steps):
            columns = adult_work.columns(mp.feature_column, features)
            estimator = mp.DNNClassifier(hidden_units, columns, fresh(folder), batch_size=batch_size)
            estimator.train(lambda: (features, labels), steps, [clock := Clock()])
            return adult_work.pace(clock.times)

        for work in WORK[-1:] if quick else WORK:
            sides = {"Milepost": lambda work=work: ours(*work), "tf.estimator": lambda work=work: theirs(*work)}
            report(f"A step of {work[1]} rows, hidden_units={work[0]}", interleaved(sides, 1 if quick else ROUNDS))


def growth(folder, sizes):
    """A whole command, for one epoch and its evaluation: reading, inferring, encoding and training."""
    found = []
    rows = Path(adult_work.path()).read_text()
    for copies in sizes:
        Path(folder, "rows.csv").write_text(",".join(adult_work.NAMES) + "\n" + rows * copies)
        config = Path(folder, "growth.yaml")
        config.write_text("task: {kind: tabular, label: income}\ndata: rows.csv\ntrain: {max_epochs: 1}\n")
        command = [sys.executable, "-m", "milepost", "train", config, "--model-dir", f"{folder}/growth-{copies}"]
        began, process = time.perf_counter(), subprocess.Popen(command, stdout=sys.stderr, stderr=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        found.append([copies, f"{time.perf_counter() - began:.0f} s", f"{usage.ru_maxrss / 1000:,.0f} MB"])
    table("`milepost train` on a CSV file.", ["Copies of Adult's rows", "Time", "Peak memory"], found)


if __name__ == "__main__":
    given = arguments(__doc__, tensorflow=True)
    with scratch() as place:
        if given.tensorflow:
            against_tensorflow(given.tensorflow, place, given.quick)
        growth(place, (1,) if given.quick else (1, 10, 100))
