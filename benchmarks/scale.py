"""A save, an evaluation, a poll and `status`, in a run of 10,000 checkpoints against one of 100.

The model is tiny and the times are CPU times, so that neither the weights nor the disk's flushes hide the bookkeeping.
They are means, which include the listings that a long run makes now and then.
"""

import contextlib
import dataclasses
import itertools
import shutil
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import milepost as mp
from milepost.evaluate.evaluator import Evaluator
from milepost.evaluate.follow import follow
from milepost.evaluate.running import open_evaluator
from milepost.run import documents
from milepost.run.directory import Run
from milepost.runtime.signals import StopSignals

from timing import scratch

SHORT, LONG = 100, 10_000
SAVES, POLLS, ROUNDS, WARM_UP = 60, 1000, 3, 4
SHAPES = {"all kept": None, "5 kept": 5}
POINTS = torch.utils.data.TensorDataset(torch.linspace(-1, 1, 32).view(8, 4), torch.ones(8, 1))


class Line(mp.Task):
    def build_model(self):
        return torch.nn.Linear(4, 1)

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=1e-5)  # So slow that every result is a new best, and is exported.

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1])


def batches():
    return mp.Batches(POINTS, 8)


SPEC = mp.EvalSpec(
    batches,
    exporters=mp.BestExporter(),
    keep_best=mp.KeepBest(),
    early_stopping=mp.EarlyStopping(patience=10 * LONG),
    max_backlog=10,
)


class Enough(BaseException):
    """Leaves a run without the last clean-up, which reads all of it."""


def config(path, keep, every=1):
    return mp.RunConfig(model_dir=path, save_checkpoints_steps=every, keep_checkpoint_max=keep)


def with_history(seed, path, count, keep):
    """A copy of the run `seed`, as if it had saved and scored each of the steps before its one checkpoint."""
    shutil.rmtree(path, ignore_errors=True)
    run = Run(shutil.copytree(seed, path))
    manifest = documents.read(run.store, f"checkpoints/{LONG}/manifest.json", sealed=True)
    records = run.records.of("eval")
    for step in range(LONG - count + 1, LONG):
        if keep is None or step > LONG - keep:
            (folder := path / f"checkpoints/{step}").mkdir()
            (folder / "manifest.json").write_bytes(documents.dump({**manifest, "step": step}, sealed=True))
        for record in records:
            worse = {"metrics": {"loss": 100.0}} if record.kind == "result" else {}
            record = dataclasses.replace(record, step=step, **worse)
            (path / record.file()).write_bytes(documents.dump({"kind": record.kind, **vars(record)}, sealed=True))


def save_and_evaluation(path, keep):
    """The save is all of a training step, with its checks and its clean-up, but the inline evaluation."""
    marks, evaluating, real = [], [0.0], Evaluator.round

    def timed_round(*arguments, **options):
        began = time.process_time()
        real(*arguments, **options)
        evaluating[0] += time.process_time() - began

    class Clock(mp.Hook):
        def before_step(self, ctx):
            marks.append((time.process_time() - evaluating[0], evaluating[0]))
            if len(marks) > WARM_UP + SAVES:
                raise Enough

    with mock.patch.object(Evaluator, "round", timed_round), contextlib.suppress(Enough):
        spec = mp.TrainSpec(batches, max_steps=2 * LONG, hooks=[Clock()])
        mp.train_and_evaluate(mp.Estimator(Line(), config=config(path, keep)), spec, SPEC)
    return [(last - first) / SAVES for first, last in zip(marks[WARM_UP], marks[-1], strict=True)]


def poll(path, keep):
    run, marks = Run(path), []

    def mark():
        marks.append(time.process_time())
        if len(marks) > WARM_UP + POLLS:
            raise Enough

    run.poll_secs = 0
    evaluator = open_evaluator(run, Line(), config(path, keep), [SPEC], StopSignals(), guest=True)
    with run.claim_training(), contextlib.suppress(Enough):
        follow(evaluator, 60, mark)
    return (marks[-1] - marks[WARM_UP]) / POLLS


def status(path):
    began = time.process_time()
    mp.status(path)
    return time.process_time() - began


def measure(path, keep):
    Run(path).reopen()
    times = {"`status`": status(path), "A poll": poll(path, keep)}
    times["A save"], times["One more evaluation"] = save_and_evaluation(path, keep)
    return times


def main():
    torch.set_num_threads(1)
    times = {}
    with scratch() as folder:
        seed = Path(folder, "seed")
        estimator = mp.Estimator(Line(), config=config(seed, None, every=LONG))
        mp.train_and_evaluate(estimator, mp.TrainSpec(batches, max_steps=LONG), SPEC)
        for (shape, keep), index in itertools.product(SHAPES.items(), range(ROUNDS)):
            for count in (SHORT, LONG)[:: -1 if index % 2 else 1]:
                path = Path(folder, str(count))
                if count == SHORT or index == 0:
                    with_history(seed, path, count, keep)
                for work, seconds in measure(path, keep).items():
                    times.setdefault((work, shape), {SHORT: [], LONG: []})[count].append(seconds)
    print(f"| Work | Checkpoints | At {SHORT} | At {LONG:,} | Ratio | Range |\n|---|---|---|---|---|---|")
    for work, shape in itertools.product(("A save", "A poll", "One more evaluation", "`status`"), SHAPES):
        found = times[work, shape]
        ratios = [long / short for short, long in zip(found[SHORT], found[LONG], strict=True)]
        short, long = (f"{statistics.median(found[count]) * 1000:.2f} ms" for count in (SHORT, LONG))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {work} | {shape} | {short} | {long} | {statistics.median(ratios):.2f} | {spread} |")


if __name__ == "__main__":
    main()
