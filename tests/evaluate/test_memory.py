import json
import resource
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torchmetrics
from torch import nn

import milepost as mp
from milepost.evaluate import watchdog
from milepost.runtime import resources

from support import Call, Plain, estimator, eval_data, on_disk, results, scored, scores, task_with, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory limits on the CPU need Linux")


class Hungry(nn.Linear):
    def forward(self, x):
        if not self.training:
            torch.empty(len(x), 3 * 2**22)  # 48 MB for each example: more than malloc keeps in reserve.
        return super().forward(x)


HUNGRY = task_with(build_model=lambda self: Hungry(8, 3))


@pytest.mark.parametrize("streamed", [False, True])
def test_under_a_real_limit_the_batch_is_split_and_the_metrics_match(run, spawn, streamed):
    def job():
        data = (lambda: iter(eval_data(301, 128)())) if streamed else eval_data(301, 128)
        evals = [mp.EvalSpec(data, name="limited", memory_limit="1200MB", save_predictions=True), mp.EvalSpec(data)]
        train(run, HUNGRY, evals=evals)
        assert resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY

    process = spawn(job)
    assert process.wait() == 0 and "on a batch of 32, and goes on with 16" in process.output
    for limited, free in zip(results(run, "limited"), results(run), strict=True):
        assert limited["examples"] == 301 == len(Path(limited["predictions"]).read_text().splitlines())
        assert limited["metrics"] == pytest.approx(free["metrics"], abs=1e-6)


def test_a_limit_on_an_evaluators_own_process_holds_for_the_whole_process(run, spawn):
    def job(room):
        limit = psutil.Process().memory_info().data + room
        mp.evaluate_run(estimator(run, HUNGRY), mp.EvalSpec(eval_data(301, 128), memory_limit=limit))

    train(run, HUNGRY)
    too_low = spawn(lambda: job(-(2**26)))
    assert too_low.wait() == 2 and "before any work" in too_low.output
    process = spawn(lambda: job(1200 * 2**20))
    assert process.wait() == 0 and "ran out of memory" in process.output and scored(run) == [5, 10]


@pytest.mark.parametrize("where", ["forward", "metric"])
def test_running_out_of_memory_midway_counts_no_example_twice(run, other, where):
    def strike(place, targets):
        if place == where and len(targets) > 4 and any(map(is_late, targets)):
            raise torch.OutOfMemoryError

    def is_late(index):
        return index >= 20

    class Fragile(torchmetrics.SumMetric):
        def update(self, predictions, targets):
            super().update(targets.sum())
            strike("metric", targets)

    task = task_with(
        predict=lambda self, model, batch: (strike("forward", batch[2]), batch[2])[1],
        targets=lambda self, batch: batch[2],
        build_metrics=lambda self: {"sum": Fragile()},
    )
    train(run)
    data = lambda: mp.Batches((*eval_data()().dataset.tensors, torch.arange(37)), 16)  # noqa: E731
    metrics = estimator(run, task, on_mismatch="warn").evaluate(
        data, checkpoint=estimator(run).export(), save_predictions=True
    )
    assert (metrics["sum"], metrics.result.examples) == (sum(range(37)), 37)
    train(other, task, data=lambda: mp.Batches(data().dataset, 4))
    saved = estimator(other, task).evaluate(data, save_predictions=True).result.predictions
    assert [json.loads(line)["prediction"] for line in (other / saved).read_text().splitlines()] == list(range(37))


def test_if_one_example_does_not_fit_training_lives_and_evaluation_waits_for_its_end(run, spawn):
    def at_end(ctx):
        status = mp.status(run)
        assert [entry["state"] for entry in status["backlog"]] == ["deferred"] * 4
        assert {failure["cause"] for failure in status["failures"]} == {"memory"}

    def job():
        spec = mp.EvalSpec(eval_data(), memory_limit="8MB", max_backlog=1)
        train(run, HUNGRY, 20, spec, hooks=[Call(end=at_end)], config={"keep_checkpoint_max": 1})

    process = spawn(job)
    assert process.wait() == 0, process.output
    assert [step for step, _ in scores(run)] == [5, 10, 15, 20] and on_disk(run) == [20]


class Generated:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        for _ in range(self.count // 500):
            yield torch.randn(500, 8), torch.randint(3, (500,))


def test_peak_memory_is_flat_from_10000_to_100000_examples(run, spawn, tmp_path):
    wide = task_with(  # Keeping its outputs would take 800 MB.
        build_model=lambda self: nn.Linear(8, 2000),
        build_metrics=lambda self: {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=2000)},
    )
    train(run, wide, 1)

    def job(count):
        assert estimator(run, wide).evaluate(lambda: Generated(count)).result.examples == count
        (tmp_path / str(count)).write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))

    assert [spawn(lambda count=count: job(count)).wait() for count in (10_000, 100_000)] == [0, 0]
    small, large = (int((tmp_path / str(count)).read_text()) for count in (10_000, 100_000))
    print(f"peak: {small} kB and {large} kB")
    assert large - small < 30_000


def test_an_evaluation_has_its_own_threads_and_gives_them_back(run):
    seen = []
    note = Call(
        start=lambda ctx: seen.append(torch.get_num_threads()), end=lambda ctx: seen.append(torch.get_num_threads())
    )
    train(run, Plain(), 5, mp.EvalSpec(eval_data(), threads=2, hooks=[note]), hooks=[note])
    assert seen == [1, 2, 2, 1]


def test_a_probe_that_does_not_fit_costs_the_probe_and_not_the_result(run, spawn):
    train(run, HUNGRY)
    assert spawn(lambda: estimator(run, HUNGRY).evaluate(eval_data(), memory_limit="168MB")).wait() == 0
    assert results(run)[0]["checks"] == ["checksums", "fingerprint"] and "no memory" in results(run)[0]["notes"][0]


def test_a_time_limit_starts_where_the_memory_limit_has_no_room_for_its_thread(spawn):
    def job():
        threading.stack_size(2**27)
        with resources.allotted(torch.device("cpu"), None, 2**23, guest=True):
            limits = resource.getrlimit(resource.RLIMIT_DATA)
            with watchdog.limited(60):
                during = resource.getrlimit(resource.RLIMIT_DATA)
        assert during == limits

    process = spawn(job)
    assert process.wait() == 0, process.output
