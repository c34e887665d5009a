"""A result is reused, or ranked, only while nothing that decides it has changed."""

import argparse
import datetime
import decimal
import functools
import os
import shutil
import time

import numpy as np
import polars as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import milepost as mp
from milepost.data.identity import DataDigest
from milepost.datasets import images
from milepost.evaluate import traces

from support import Augmented, Call, Plain, estimator, eval_data, points, results, task_with, train, train_data, tree


class Share:
    def __init__(self, chosen):
        self.kept_as, self.began = chosen, time.time()

    def reset(self):
        self.hits = []

    def update(self, predictions, targets):
        best = predictions.softmax(1).amax(1)
        self.hits += (self.kept_as(best) if callable(self.kept_as) else best > self.kept_as).tolist()

    def compute(self):
        return float(np.mean(self.hits))


class Above(nn.Module):
    def __init__(self, level):
        super().__init__()
        self.register_buffer("level", torch.tensor(level))

    def forward(self, x):
        return x > self.level


def through(holder, read):
    return lambda x: x > read(holder)


def decorated(level):
    def wrap(function):
        return functools.wraps(function)(lambda x: function(x - level))

    return wrap(lambda x: x > 0)


WAYS = {
    "an attribute of another name": lambda level: level,
    "a closure": lambda level: lambda x: x > level,
    "a default": lambda level: lambda x, at=level: x > at,
    "a partial": lambda level: functools.partial(torch.gt, other=level),
    "a list": lambda level: through([level], max),
    "a dict": lambda level: through({"level": level, "now": time.time()}, lambda own: own["level"]),
    "parsed arguments": lambda level: through(argparse.Namespace(level=level, now=time.time()), lambda own: own.level),
    "a class": lambda level: through(type("Config", (), {"level": level}), lambda own: own.level),
    "an array": lambda level: through(np.array([level]), lambda own: own.item()),
    "a decimal": lambda level: through(decimal.Decimal(level), float),
    "a decorator": decorated,
    "keywords": lambda level: (lambda own: lambda x: own["out"] or torch.gt(x, **own))({"out": None, "other": level}),
    "a tensor that is added": lambda level: (lambda own: lambda x: own.add(-x) < 0)(torch.tensor(level)),
    "a constructor": lambda level: through(
        type("Made", (), {"__init__": lambda self: setattr(self, "at", level)}), lambda own: own().at
    ),
    "a module": Above,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_metrics_digest_follows_its_argument_however_that_is_held(way):
    first, again, second = (traces.of_metrics([Share(WAYS[way](level))]).digest for level in (0.35, 0.35, 0.5))
    assert first == again != second


def test_a_library_metric_may_keep_its_argument_under_another_name():
    first, second = (traces.of_metrics([torchmetrics.text.SacreBLEUScore(tokenize=how)]) for how in ("13a", "char"))
    assert first.unseen or first.digest != second.digest


def current(run):
    return [(item["step"], item["metrics"]) for item in results(run) if item["current"]]


def test_a_changed_metric_is_scored_again_and_the_old_results_return_with_it(run, other):
    def go(where, level):
        train(where, task_with(build_metrics=lambda self: {"share": Share(level)}), evals=mp.EvalSpec(eval_data()))
        return current(where)

    first = go(run, 0.35)
    assert go(run, 0.5) == go(other, 0.5) != first
    assert go(run, 0.35) == first and len(results(run)) == 4


class Smoothed(Plain):
    def __init__(self, amount, label=""):
        self.amount, self.label = amount, label

    def loss(self, model, batch):
        assert self.label is not None
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none", label_smoothing=self.amount)


@pytest.mark.parametrize("probe_examples", [4, 0])
def test_losses_of_two_definitions_are_never_ranked_together_and_a_harmless_edit_retires_nothing(run, probe_examples):
    spec, config = mp.EvalSpec(eval_data()), {"probe_examples": probe_examples}
    train(run, Smoothed(0.0), 10, spec, config=config)
    train(run, Smoothed(0.0, "edited"), 15, spec, config=config)
    assert len(current(run)) == len(results(run)) == 3
    train(run, Smoothed(0.5), 20, spec, config=config)
    x, y = points(37, 1).tensors
    models = {item.step: mp.load(item, model=Plain().build_model()) for item in mp.checkpoints(run)}
    expected = [F.cross_entropy(model(x), y, label_smoothing=0.5).item() for model in models.values()]
    assert [metrics["loss"] for _, metrics in current(run)] == pytest.approx(expected)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "make",
    [
        decimal.Decimal,
        Slotted,
        complex,
        lambda n: {str(n), "a", "b"},
        lambda n: datetime.date(2020, 1, n),
        lambda n: pl.DataFrame({"a": [n]}),
        lambda n: [[1, 2][:n], [1, 2][n:]],
        lambda n: Image.new("L", (n, 2 // n)),
    ],
)
def test_the_datas_digest_sees_into_any_type(make):
    def exact(number):
        (digest := DataDigest(exact=True)).add(
            {"field": make(number) if make(number).__class__ is list else [make(number)]}
        )
        return digest.identity()["exact"]

    assert exact(1) == exact(1) != exact(2)


def test_a_large_image_set_is_known_by_its_bytes_and_not_by_its_place_or_dates(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MOST_BYTES_TO_HASH", 0)

    def draw(name, shade):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(path)
        os.utime(path, (1e9, 1e9))

    for number in range(8):
        draw(f"{'train' if number < 4 else 'val'}/{number % 2}/{number}.bmp", 200 * (number % 2) + number)
    (tmp_path / "job.yaml").write_text("task: images\ndata: {train: train, eval: val}\ntrain: {max_steps: 1}\n")
    assert cli("train", "job.yaml")[0] == 0
    shutil.copytree("val", "copy", copy_function=shutil.copyfile)
    assert cli("evaluate", "runs/job", "-o", "data.eval=copy")[0] == 0 and len(results("runs/job")) == 1
    draw("val/0/4.bmp", 255)
    assert cli("evaluate", "runs/job")[0] == 0 and [item["current"] for item in results("runs/job")] == [False, True]


def test_a_score_functions_data_counts_and_the_loops_own_state_does_not(run, caplog):
    def loop(steps, spoilt=False):
        torch.manual_seed(0)
        model, notes, data = nn.Linear(8, 3), {"seen": 0}, Augmented()
        data.y[20] += spoilt
        loader, optimizer = DataLoader(data, 8), torch.optim.SGD(model.parameters(), 0.1)
        spec = mp.EvalSpec(score=lambda own: {"sum": sum(own(x).sum() for x, _ in loader) + 0 * notes["seen"]})
        with mp.Session(run, model, state={"optimizer": optimizer, "notes": notes}, evaluate=spec) as session:
            for x, y in session.batches(train_data()(), max_steps=steps):
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                notes["seen"] += 1
        return [item["current"] for item in results(run)]

    assert loop(2) == [True] and loop(4) == [True, True]
    assert "A change would go unnoticed in any file that the score function reads" in caplog.text
    assert loop(4, spoilt=True) == [False, True, False, True]


def test_an_edit_to_a_score_function_retires_its_results_only_if_it_changes_a_score(run):
    def scoring(edit):
        began, x = time.time() - len(edit), points().tensors[0]
        return {
            "": lambda model: {"sum": model(x).sum()},
            "a print": lambda model: print(time.time() - began) or {"sum": model(x).sum()},
            "a constant": lambda model: {"sum": model(x).sum() * 2},
        }[edit]

    for edit, expected in (("", 2), ("a print", 2), ("a constant", 4)):
        train(run, evals=mp.EvalSpec(score=scoring(edit)))
        assert (len(results(run)), len(current(run))) == (expected, 2)


def test_a_watchs_function_is_known_by_its_arguments_too(tmp_path, run):
    (folder := tmp_path / "saved").mkdir()
    (folder / "step=1.ckpt").write_text("1")
    for factor in (1, 2, 1):
        score = functools.partial(lambda path, by: {"loss": by}, by=factor)
        assert mp.watch(folder, score, run, once=True, settle_secs=0)[0].metrics == {"loss": factor}
    assert len(results(run)) == 2


def test_results_of_a_branch_that_was_left_neither_rank_nor_stop_the_run(run):
    spec = mp.EvalSpec(eval_data(), early_stopping=mp.EarlyStopping(patience=2), exporters=[mp.BestExporter()])
    train(
        run,
        steps=50,
        evals=spec,
        hooks=[Call(after_step=lambda ctx: ctx.step > 5 and ctx.model[0].weight.data.zero_())],
    )
    for step in (10, 15):
        shutil.rmtree(run / f"checkpoints/{step}")
    train(run, steps=24, evals=spec, config={"save_checkpoints_steps": 8})
    assert [step for step, _ in current(run)] == [5, 8, 16, 24] and len(results(run)) == 6


def test_a_test_set_under_the_runs_own_name_chooses_nothing(run, caplog):
    train(run, evals=mp.EvalSpec(eval_data(), exporters=[mp.BestExporter()]))
    before, exports = current(run), tree(run / "export")
    found = mp.evaluate_run(estimator(run), mp.EvalSpec(eval_data(20, seed=5)))["eval"]
    assert [item.examples for item in found] == [20, 20] and "Give a test set a name of its own" in caplog.text
    assert (current(run), tree(run / "export")) == (before, exports)


def test_an_evaluator_that_outlives_an_overwrite_leaves_the_new_run_nothing_of_the_old(run, caplog):
    external = mp.EvalSpec(eval_data(), when="external")
    train(run, steps=5, evals=external)

    @torch.enable_grad()
    def overwrite(ctx):
        if ctx.step == 5:
            mp.train_and_evaluate(estimator(run, seed=1), mp.TrainSpec(train_data(), 3), external, overwrite=True)

    mp.evaluate_run(estimator(run), mp.EvalSpec(eval_data(), hooks=[Call(start=overwrite)]))
    assert [(item["step"], item["current"]) for item in results(run)] == [(3, True)]
    assert "was overwritten" in caplog.text
