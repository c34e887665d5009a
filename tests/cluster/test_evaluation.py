import json
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn.metrics import roc_auc_score
from torch import nn

import milepost as mp

from jobs import rank, succeeded
from support import Call, Plain, estimator, eval_data, flip_byte, points, results, scored, task_with, train

BOTH = pytest.mark.parametrize("distribute", ["ddp", "fsdp"])


class InOrder:
    """It has no rule for merging, and it would show any change in the order of the examples."""

    def reset(self):
        self.targets = []

    def update(self, predictions, targets):
        self.targets += targets.tolist()

    def compute(self):
        return sum(index * target for index, target in enumerate(self.targets))


class Wrapper:
    def __init__(self):
        self.inner = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.update, self.compute, self.reset = self.inner.update, lambda: self.inner.compute(), self.inner.reset


class Many(Plain):
    def build_metrics(self):
        auc = torchmetrics.AUROC("multiclass", num_classes=3)
        return {**super().build_metrics(), "auc": auc, "order": InOrder(), "wrapped": Wrapper()}


def by_hand(path, count):
    x, y = points(count, 1).tensors
    logits = mp.load(path, Many())(x).detach()
    accuracy = (logits.argmax(1) == y).double().mean().item()
    found = {"loss": F.cross_entropy(logits, y).item(), "accuracy": accuracy, "wrapped": accuracy}
    found["order"] = (torch.arange(count) * y).sum().item()
    return found | ({"auc": roc_auc_score(y, logits.softmax(1), multi_class="ovr")} if count > 2 else {})


def stream(count, size):
    x, y = points(count, 1).tensors
    return list(zip(x.split(size), y.split(size), strict=True))


@pytest.mark.parametrize(("ranks", "distribute"), [(1, "ddp"), (2, "ddp"), (3, "ddp"), (3, "fsdp"), (2, "chief")])
def test_every_example_counts_once_on_any_number_of_ranks(run, jobs, ranks, distribute):
    train(run, Many(), 5)

    def program():
        seen = []
        specs = [
            mp.EvalSpec(eval_data(101, 16), name="uneven", save_predictions=True),
            mp.EvalSpec(eval_data(101, 4), name="hooked", hooks=[Call(after_step=lambda ctx: seen.append(ctx.step))]),
            mp.EvalSpec(eval_data(2, 1), name="two"),
            mp.EvalSpec(lambda: iter(stream(101, 7)), name="stream"),
            mp.EvalSpec(eval_data(101, 4), 5, name="capped"),
        ]
        mp.evaluate_run(estimator(run, Many(), eval_distribute=distribute), specs)
        return len(seen)

    batches = jobs.run(ranks, program)
    assert batches == ([26, 0] if distribute == "chief" else {1: [26], 2: [13, 13], 3: [9, 9, 8]}[ranks])
    for name, count in {"uneven": 101, "hooked": 101, "two": 2, "stream": 101, "capped": 20}.items():
        (result,), expected = results(run, name), by_hand(run, count)
        assert (result["examples"], result["partial"]) == (count, name == "capped") and "probe" in result["checks"]
        assert {key: result["metrics"][key] for key in expected} == pytest.approx(expected, abs=1e-6)
    x, y = points(101, 1).tensors
    losses = F.cross_entropy(mp.load(run, Many())(x), y, reduction="none").tolist()
    alone = estimator(run, Many()).evaluate(eval_data(101, 50), name="alone").result
    for (result,) in (results(run, name) for name in ("uneven", "hooked", "stream")):
        assert safetensors.numpy.load_file(result["per_example"])["values/loss"] == pytest.approx(losses, abs=1e-6)
        assert result["details"] == alone.details and list(result["intervals"]) == ["loss", "accuracy", "auc"]
        assert np.allclose(list(result["intervals"].values()), list(alone.intervals.values()), atol=1e-6)
    lines = [json.loads(line) for line in Path(results(run, "uneven")[0]["predictions"]).read_text().splitlines()]
    expected = mp.load(run, Many())(points(101, 1).tensors[0])
    assert torch.allclose(torch.tensor([line["prediction"] for line in lines]), expected, atol=1e-6)


@BOTH
def test_uneven_streams_of_the_ranks_own_are_all_counted(run, jobs, distribute):
    train(run, Many(), 5)

    def program():
        own = lambda: mp.Batches([[], stream(101, 7)[:3], stream(101, 7)[3:]][rank()], None, per_rank=True)  # noqa: E731
        return estimator(run, Many(), eval_distribute=distribute).evaluate(own)

    found, expected = jobs.run(3, program), by_hand(run, 101)
    del expected["order"]
    assert (
        safetensors.numpy.load_file(run / found[0].result.per_example)["truth"].tolist()
        == points(101, 1)[:][1].tolist()
    )
    assert found[0] == found[1] == found[2] and found[0].result.examples == 101
    assert {key: found[0][key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_a_stream_that_divides_itself_unannounced_is_refused(run, jobs):
    for process in jobs.ranks(2, lambda: train(run, evals=mp.EvalSpec(lambda: stream(20, 5)[rank() :: 2]))):
        assert process.wait() == 2 and "per_rank=True" in process.output


def test_the_chief_alone_can_evaluate_afterwards(run, jobs):
    def program():
        metrics, _ = train(run, Many(), evals=mp.EvalSpec(eval_data()))
        return metrics and (metrics, estimator(run, Many()).evaluate(eval_data()))

    (together, alone), nothing = jobs.run(2, program)
    assert together == pytest.approx(alone) and nothing == {}


def test_scoring_that_outlasts_the_peer_timeout_is_waited_for(run, jobs):
    slow = Call(end=lambda ctx: time.sleep(2.5 * ctx.is_chief))
    jobs.run(2, lambda: train(run, None, 5, mp.EvalSpec(eval_data(), hooks=[slow]), config={"peer_timeout_secs": 1}))
    assert scored(run) == [5]


@BOTH
def test_an_error_on_one_rank_is_recorded_or_ends_the_job_by_name(run, jobs, distribute):
    def program():
        fail = Call(before_step=lambda ctx: ctx.rank == 1 and ctx.step == 5 and {}["missing"])
        train(run, evals=mp.EvalSpec(eval_data(), hooks=[fail]), config={"train_distribute": distribute})

    for process in jobs.ranks(2, program):
        assert process.wait() == 1 and "KeyError: 'missing'" in process.output
    status = mp.status(run)
    if distribute == "ddp":
        assert scored(run) == [10] and "on rank 1, KeyError" in status["failures"][0]["message"]
    else:
        assert not status["failures"] and status["backlog"][0]["step"] == 5


def test_a_rank_that_runs_out_of_memory_makes_all_halve_the_batch(run, jobs):
    def predict(self, model, batch):
        if rank() == 1 and len(batch[0]) > 4:
            raise MemoryError
        return model(batch[0])

    jobs.run(2, lambda: train(run, task_with(Many, predict=predict), 5, mp.EvalSpec(eval_data(101, 16))))
    assert results(run)[0]["examples"] == 101 and results(run)[0]["metrics"] == pytest.approx(by_hand(run, 101))


@BOTH
def test_the_proof_finds_unsaved_state_and_damage_on_several_ranks(run, jobs, distribute):
    class Drifting(nn.Linear):
        shift = 0.0

        def forward(self, x):
            self.shift += 0.1 * self.training
            return super().forward(x) + self.shift

    def program():
        task = task_with(build_model=lambda _: nn.Sequential(nn.Linear(8, 8), Drifting(8, 3)))
        damage = Call(on_checkpoint=lambda ctx, saved: saved.step == 10 and flip_byte(shard()), chief_only=True)
        train(run, task, 10, mp.EvalSpec(eval_data()), hooks=[damage], config={"train_distribute": distribute})

    def shard():
        return max(run.glob("checkpoints/10/model*"))

    assert [process.wait() for process in jobs.ranks(2, program)] == [1, 1]
    first, second = mp.status(run)["failures"]
    assert "outputs first differ at `1`" in first["message"] and shard().name in second["message"]


def test_a_separate_evaluation_network_is_sharded_too(run, jobs):
    task = task_with(build_eval_model=lambda self: nn.Sequential(*self.build_model(), nn.LogSoftmax(1)))
    ranks = jobs.ranks(2, lambda: train(run, task, evals=mp.EvalSpec(eval_data()), config={"train_distribute": "fsdp"}))
    assert succeeded(ranks)[0][0] == pytest.approx(estimator(run, task).evaluate(eval_data()))
