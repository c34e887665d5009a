import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics as sk
from torch import nn

import milepost as mp

from support import (
    Augmented,
    Call,
    Noisy,
    Plain,
    estimator,
    eval_data,
    final,
    points,
    results,
    scored,
    scores,
    task_with,
    train,
    train_data,
    tree,
)


class Restless(Noisy):
    """Has a frozen BatchNorm, and draws random numbers whenever it is evaluated."""

    def build_model(self):
        return nn.Sequential(nn.BatchNorm1d(8).eval(), super().build_model())

    def predict(self, model, batch):
        return model(batch[0]) + torch.rand(1) + np.random.rand() + random.random()


@pytest.mark.parametrize("every", [1, 7])
def test_evaluating_often_equals_never_evaluating(run, other, every):
    data = lambda: mp.Batches(Augmented(), 5, shuffle=True)  # noqa: E731
    train(other, Restless(), 21, data=data, config={"save_checkpoints_steps": 100, "probe_examples": 0})
    live = Call(after_step=lambda ctx: estimator(run, Restless()).evaluate(data, model=ctx.model))
    evals = mp.EvalSpec(
        data, hooks=[Call(start=lambda ctx: torch.rand(1), on_result=lambda ctx, result: torch.rand(1))]
    )
    train(run, Restless(), 21, evals, data, {"save_checkpoints_steps": every}, hooks=[live])
    assert final(run) == final(other) and len(scored(run)) == 21 // every
    assert not mp.load(run, Restless())[0].running_mean.any()


def test_a_task_that_hands_out_one_model_is_not_touched_by_evaluation(run, other):
    def same_every_time():
        torch.manual_seed(0)
        model = Noisy().build_model()
        return task_with(Noisy, build_model=lambda self: model)

    train(run, same_every_time(), 15, mp.EvalSpec(eval_data()), ema_decay=0.5)
    train(other, same_every_time(), 15, ema_decay=0.5)
    assert final(run) == final(other)


def test_inline_equals_afterwards_equals_live_equals_the_export(run):
    live = {}
    hook = Call(
        after_step=lambda ctx: live.update({ctx.step: estimator(run, Noisy()).evaluate(eval_data(), model=ctx.model)})
    )
    evals = [
        mp.EvalSpec(eval_data(), name="inline", exporters=mp.FinalExporter()),
        mp.EvalSpec(eval_data(), name="after", when="after"),
        mp.EvalSpec(eval_data(), name="raw", weights="raw"),
    ]
    metrics, exports = train(
        run, Noisy(), 23, evals, hooks=[hook], ema_decay=0.9, precision="bf16", config={"keep_checkpoint_max": 1}
    )
    assert scored(run, "inline") == [5, 10, 15, 20, 23] and scores(run, "inline") == scores(run, "after")
    assert scores(run, "raw") == [(step, live[step]) for step in (5, 10, 15, 20, 23)] != scores(run, "inline")
    assert estimator(run, Noisy()).evaluate(eval_data(), checkpoint=exports["final"]) == metrics["inline"]
    assert (metrics["inline"].result.weights, metrics["raw"].result.weights) == ("ema", "raw")


def test_a_run_shorter_than_the_save_interval_is_saved_scored_and_exported(run):
    metrics, exports = train(run, steps=3, evals=mp.EvalSpec(eval_data(), exporters=[mp.BestExporter("best")]))
    assert scores(run) == [(3, metrics)] and exports == {"best": str(run / "export" / "best" / "3")}


@pytest.mark.parametrize("batch_size", [1, 4, 16])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_metrics_match_scikit_learn_at_any_batch_size(run, batch_size, reduction):
    task = task_with(
        loss=lambda self, model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction=reduction),
        build_metrics=lambda self: Plain().build_metrics() | {"auc": torchmetrics.AUROC("multiclass", num_classes=3)},
    )
    metrics, _ = train(run, task, 5, mp.EvalSpec(eval_data(11, batch_size)))
    x, y = points(11, 1).tensors
    chances = mp.load(run, task)(x).softmax(1).detach().numpy()
    expected = {
        "loss": sk.log_loss(y, chances),
        "accuracy": sk.accuracy_score(y, chances.argmax(1)),
        "auc": sk.roc_auc_score(y, chances, multi_class="ovr"),
    }
    assert metrics == pytest.approx(expected, abs=1e-6)
    assert (metrics.result.examples, metrics.result.partial) == (11, False)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("steps", "examples", "partial"), [(2, 32, True), (3, 37, False)])
def test_a_capped_evaluation_says_that_it_is_partial(run, streamed, steps, examples, partial):
    data = (lambda: iter(eval_data()())) if streamed else eval_data()
    train(run, evals=mp.EvalSpec(data, steps=steps))
    assert [(result["examples"], result["partial"]) for result in results(run)] == [(examples, partial)] * 2


def test_evaluation_runs_one_forward_pass_in_test_mode_without_gradients(run):
    train(run, Noisy())
    calls = []

    def watch(ctx):
        ctx.model.register_forward_hook(lambda model, *_: calls.append((model[3].training, torch.is_grad_enabled())))

    estimator(run, Noisy()).evaluate(eval_data(), hooks=[Call(start=watch)])
    assert calls == [(False, False)] * 3


def test_a_loss_that_alters_the_output_in_place_does_not_alter_the_predictions(run):
    task = task_with(loss=lambda self, model, batch: F.cross_entropy(model(batch[0]).neg_(), batch[1]))
    metrics, _ = train(run, task, evals=mp.EvalSpec(eval_data()))
    x, y = points(37, 1).tensors
    assert metrics["accuracy"] == pytest.approx(sk.accuracy_score(y, mp.load(run, task)(x).argmax(1)))


def test_hooks_see_each_batch_and_each_result(run):
    seen = []
    hook = Call(
        start=lambda ctx: seen.append(("start", ctx.step, ctx.name)),
        after_step=lambda ctx: seen.append(len(ctx.outputs["predictions"])),
        end=lambda ctx: seen.append("end"),
        on_result=lambda ctx, result: seen.append((ctx.mode, result.step)),
    )
    train(run, steps=5, evals=mp.EvalSpec(eval_data(), hooks=[hook]), hooks=[Call(on_result=hook.on_result)])
    assert seen == [("start", 5, "eval"), 16, 16, 5, "end", ("eval", 5), ("train", 5)]


class TwoHeads(nn.Module):
    def __init__(self, *heads):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.heads = nn.ModuleDict({name: nn.Linear(8, 3) for name in heads})

    def forward(self, x):
        return sum(head(self.body(x)) for head in self.heads.values())


def two_headed(*kept):
    return task_with(build_model=lambda self: TwoHeads("main", "extra"), build_eval_model=lambda self: TwoHeads(*kept))


def test_another_network_takes_the_trained_tensors_by_name(run):
    metrics, _ = train(run, two_headed("main"), evals=mp.EvalSpec(eval_data()))
    whole = mp.load(run, two_headed("main", "extra"))
    x, y = points(37, 1).tensors
    assert metrics["loss"] == pytest.approx(F.cross_entropy(whole.heads["main"](whole.body(x)), y).item())
    assert metrics.result.checks == ("checksums", "fingerprint", "probe")


@pytest.mark.parametrize("when", ["inline", "after"])
@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (two_headed("other"), {}, r"needs heads\.other\.weight"),
        (task_with(targets=lambda self, batch: batch[7]), {}, r"failed in a trial: IndexError.*test_scoring\.py"),
        (Plain(), {"exporters": mp.BestExporter(metric="acuracy", mode="max")}, "It has: loss, accuracy"),
        (Plain(), {"weights": "ema"}, "ema_decay is not set"),
        (Plain(), {"device": "cuda:7"}, "cuda:7 is not available"),
    ],
)
def test_a_broken_evaluation_is_found_before_anything_is_written(run, when, task, settings, message):
    with pytest.raises(mp.ConfigError, match=message):
        train(run, task, evals=mp.EvalSpec(eval_data(), when=when, **settings))
    assert not run.exists()


def test_a_metric_that_two_batches_cannot_satisfy_passes_the_trial(run):
    class Picky(torchmetrics.SumMetric):
        def update(self, predictions, targets):
            super().update(len(targets))

        def compute(self):
            if super().compute() < 37:
                raise ValueError("only one class is present")
            return 1.0

    assert (
        train(run, task_with(build_metrics=lambda self: {"picky": Picky()}), evals=mp.EvalSpec(eval_data()))[0]["picky"]
        == 1
    )


def test_an_untrained_model_is_never_scored_and_live_weights_are_never_recorded(run):
    with pytest.raises(mp.ConfigError, match="has no checkpoint"):
        estimator(run).evaluate(eval_data())
    estimator(run).train(train_data(), 5)
    before = tree(run)
    assert estimator(run).evaluate(eval_data(), model=mp.load(run, Plain())).result is None
    assert tree(run) == before


def test_predictions_are_saved_per_checkpoint_beside_metrics_or_without_labels(run):
    unlabelled = lambda: mp.Batches(points(37, 1).tensors[0], 16)  # noqa: E731
    evals = [
        mp.EvalSpec(eval_data(), save_predictions=True),
        mp.EvalSpec(unlabelled, name="only", save_prediction_only=True),
    ]
    metrics, _ = train(run, evals=evals)
    assert "accuracy" in metrics["eval"] and metrics["only"] == {}
    for result in results(run) + results(run, "only"):
        rows = [json.loads(line) for line in Path(result["predictions"]).read_text().splitlines()]
        expected = list(estimator(run).predict(eval_data(), checkpoint=result["step"]))
        assert [row["index"] for row in rows] == list(range(37))
        assert torch.equal(torch.tensor([row["prediction"] for row in rows]), torch.stack(expected))


def test_predict_chooses_keys_and_leaves_no_mode_on_between_examples(run):
    task = task_with(
        predict=lambda self, model, batch: {"ids": model(batch[0]).argmax(1), "name": ["x"] * len(batch[0])}
    )
    train(run, task)
    for row in estimator(run, task).predict(eval_data(3), keys=["name"]):
        assert row == {"name": "x"} and torch.is_grad_enabled()
    with pytest.raises(mp.ConfigError, match="Did you mean ids"):
        next(estimator(run, task).predict(eval_data(3), keys="idz"))


def test_a_list_of_heads_is_not_taken_for_a_list_of_examples(run):
    task = task_with(predict=lambda self, model, batch: [batch[1], batch[1] + 10], build_metrics=lambda self: {})
    train(run, task)
    rows = [[int(head) for head in row] for row in estimator(run, task).predict(eval_data(5, 3))]
    assert rows == [[label, label + 10] for label in points(5, 1).tensors[1].tolist()]


def test_a_list_of_examples_is_not_taken_for_a_list_of_heads(run):
    task = task_with(predict=lambda self, model, batch: list(batch[0]), build_metrics=lambda self: {})
    train(run, task)
    assert torch.equal(torch.stack(list(estimator(run, task).predict(eval_data(8, 8)))), points(8, 1).tensors[0])


def test_a_part_that_the_task_keeps_is_the_evaluated_networks_own(run, other):
    class Keeping(Plain):
        def build_model(self):
            model = super().build_model()
            self.head = model[2]
            return model

        def loss(self, model, batch):
            return F.cross_entropy(self.head(model[:2](batch[0])), batch[1], reduction="none")

    for path, task in ((run, Keeping()), (other, Plain())):
        train(path, task, 15, [mp.EvalSpec(eval_data(), when="after"), mp.EvalSpec(eval_data(), name="inline")])
    assert scores(run) == scores(run, "inline") == scores(other)
