"""What intervals cost: in one more evaluation, for mAP on a set of COCO's size, and in `status`. In CPU time."""

import dataclasses
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics

import milepost as mp
from milepost.run.directory import Run
from milepost.run.statistics.ties import ties
from milepost.tasks.detection.scores import DetectionScores, Found, Truth

from timing import scratch

CHECKPOINTS = 30


class Small(mp.Task):
    def build_model(self):
        return torch.nn.Linear(16, 10)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def build_metrics(self):
        return {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=10)}


class Clock(mp.Hook):
    def __init__(self):
        self.times = []

    def on_result(self, ctx, result):
        self.times.append(time.process_time())


def seconds(function):
    began = time.process_time()
    function()
    return time.process_time() - began


def one_more_evaluation(folder, examples):
    x = torch.randn(examples, 16, generator=torch.Generator().manual_seed(0))
    data = lambda: mp.Batches((x, x[:, :10].argmax(1)), 256)  # noqa: E731
    config = mp.RunConfig(folder, device="cpu", save_checkpoints_steps=1, keep_checkpoint_max=None)
    estimator, found = mp.Estimator(Small(), config), {}
    estimator.train(data, max_steps=CHECKPOINTS)
    for name, limit in {"without": 0, "with": examples}.items():
        clock = Clock()
        mp.evaluate_run(estimator, mp.EvalSpec(data, name=name, hooks=[clock], per_example_limit=limit))
        found[name] = 1000 * statistics.median(np.diff(clock.times))
    size = len(Run(folder).store.read(Run(folder).ledger().results("with")[0].per_example))
    print(f"{examples:,} examples: {found['without']:.1f} ms without, {found['with']:.1f} ms with, {size:,} bytes")


def ties_among_10000(folder):
    """Every result is close to the best, and each one has a file to be read."""
    store, result = Run(folder).store, Run(folder).ledger().results("with")[0]
    data, results = store.read(result.per_example), []
    for step in range(10_000):
        name = result.per_example.replace(f"/{result.step}.", f"/{step}.")
        if step >= 9_700 or not step:
            store.replace(name, data, durable=False)
        results.append(dataclasses.replace(result, step=step, per_example=name))
    print(f"ties among 10,000 results: {seconds(lambda: ties(store, results, 0, 'loss')):.2f} s")


def coco(images=5000, classes=80):
    generator = np.random.default_rng(0)
    owners, labels = np.repeat(np.arange(images), 7), generator.integers(classes, size=7 * images)
    corners = generator.uniform(0, 500, (len(owners), 2))
    boxes, none = np.hstack([corners, corners + 60]), np.zeros(len(owners), bool)
    truth = Truth(images=owners, labels=labels, boxes=boxes, crowd=none, difficult=none, area=none + 3600.0)
    of = np.repeat(np.arange(len(owners)), 14)  # 98 detections in each image, half of them of the object's class.
    guessed = np.where(generator.random(len(of)) < 0.5, labels[of], generator.integers(classes, size=len(of)))
    near = boxes[of] + generator.normal(0, 8, (len(of), 4))
    found = Found(images=owners[of], labels=guessed, boxes=near, scores=generator.random(len(of)))
    metric = DetectionScores([str(label) for label in range(classes)])
    times = [seconds(lambda job=job: job(truth, found, range(images))) for job in (metric.score, metric.resample)]
    print(f"{images:,} images, {len(of):,} detections: {times[0]:.2f} s to score, {times[1]:.2f} s to resample")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with scratch() as folder:
        for examples in (360, 10_000):
            one_more_evaluation(f"{folder}/{examples}", examples)
        ties_among_10000(f"{folder}/10000")
    coco(72, 3)
    coco()
