"""DNNClassifier on Adult against TensorFlow's, and how a run grows with its rows.

Its argument is the Python of an environment with TensorFlow 2.15. It needs MILEPOST_DATA.
"""

import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import milepost as mp

import adult_work
from timing import interleaved, report, scratch

ROUNDS = 5
# The hidden layers, the batch, and the steps of a round.
WORK = [([1024, 512, 256], 32, 300), ([1024, 512, 256], 128, 200), ([1024, 512, 256], 512, 80), ([100, 50], 128, 500)]


class Clock(mp.Hook):
    def start(self, ctx):
        self.times = []

    def after_step(self, ctx):
        self.times.append(time.perf_counter())


def against_tensorflow(python, folder):
    features, labels = adult_work.read()
    command = [python, Path(__file__).with_name("tables_tensorflow.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": sys.stderr}
    with subprocess.Popen(command, **pipes, text=True) as peer:

        def theirs(*work):
            print(json.dumps([f"{folder}/{uuid.uuid4()}", *work]), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        def ours(hidden_units, batch_size, steps):
            columns = adult_work.columns(mp.feature_column, features)
            estimator = mp.DNNClassifier(hidden_units, columns, f"{folder}/{uuid.uuid4()}", batch_size=batch_size)
            estimator.train(lambda: (features, labels), steps, [clock := Clock()])
            return adult_work.pace(clock.times)

        for work in WORK:
            sides = {"Milepost": lambda work=work: ours(*work), "tf.estimator": lambda work=work: theirs(*work)}
            report(f"A step of {work[1]} rows, hidden_units={work[0]}", interleaved(sides, ROUNDS))


def growth(folder):
    """A whole command, for one epoch and its evaluation: reading, inferring, encoding and training."""
    print("milepost train on a CSV file, with inferred columns")
    rows = Path(adult_work.path()).read_text()
    for copies in (1, 10, 100):
        Path(folder, "rows.csv").write_text(",".join(adult_work.NAMES) + "\n" + rows * copies)
        config = Path(folder, "growth.yaml")
        config.write_text("task: {kind: tabular, label: income}\ndata: rows.csv\ntrain: {max_epochs: 1}\n")
        command = [sys.executable, "-m", "milepost", "train", config, "--model-dir", f"{folder}/growth-{copies}"]
        began, process = time.perf_counter(), subprocess.Popen(command, stdout=sys.stderr, stderr=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        print(f"  {copies:>3} times the rows{time.perf_counter() - began:9.1f} s{usage.ru_maxrss / 1000:9.0f} MB")


if __name__ == "__main__":
    with scratch() as place:
        against_tensorflow(sys.argv[1], place)
        growth(place)
