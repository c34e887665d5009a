import math
import re

import numpy as np
import pytest
import torch
from torch import nn

import milepost as mp

from support import (
    Augmented,
    Call,
    Noisy,
    Plain,
    estimator,
    eval_data,
    fingerprints,
    flip_byte,
    task_with,
    train,
    train_data,
    tree,
)


def test_replay_trains_from_each_checkpoint_to_the_next_and_writes_nothing(run):
    spec = mp.TrainSpec(lambda: mp.Batches(Augmented(), 5, shuffle=True), 23, ema_decay=0.9, schedule="plateau")
    evals = mp.EvalSpec(eval_data(), exporters=mp.FinalExporter())
    mp.train_and_evaluate(estimator(run, Noisy()), spec, evals)
    before = tree(run)
    found = mp.verify(estimator(run, Noisy()), spec, evals, replay=True)
    assert found.ok and not found.warnings and tree(run) == before
    assert [(item.step, item.checks[-1]) for item in found.verdicts] == [
        (5, "probe"),
        (10, "replay"),
        (15, "replay"),
        (20, "replay"),
        (23, "replay"),
        (23, "fingerprint"),
    ]


def test_replay_finds_randomness_that_no_seed_reaches(run):
    noise = Call(before_step=lambda ctx: ctx.batch[0].add_(np.random.default_rng().random()))
    spec = mp.TrainSpec(train_data(), 10, hooks=[noise])
    mp.train_and_evaluate(estimator(run), spec)
    assert mp.verify(estimator(run)).ok
    assert "does not give checkpoint 10 again" in mp.verify(estimator(run), spec, replay=True).verdicts[1].problem


def test_verify_reads_files_that_evaluation_does_not(run):
    train(run)
    flip_byte(run / "checkpoints/5/training.safetensors")
    assert [bool(verdict.problem) for verdict in mp.verify(estimator(run)).verdicts] == [True, False]


@pytest.mark.parametrize("steps", [5, 10])
def test_verify_warns_of_faults_that_pass_every_check(run, steps):
    def build_model(self):
        model = nn.Sequential(nn.BatchNorm1d(8).eval(), nn.Linear(8, 3))
        model.forgotten = nn.Parameter(torch.ones(2))
        model.register_buffer("broken", torch.tensor(math.nan))
        return model

    train(run, task_with(build_model=build_model), steps)
    found = mp.verify(estimator(run, task_with(build_model=build_model)))
    assert found.ok and [warning[:32] for warning in found.warnings] == [
        "the BatchNorm statistics of 0 ne",
        "forgotten can be trained, but ne",
        "broken holds NaN or infinite val",
    ]


def test_diff_lists_keys_shapes_dtypes_and_the_worst_first():
    one = torch.ones(4)
    a = {"same": one, "a": one, "small": one, "large": one, "shape": one, "dtype": one, "nan": one * math.nan}
    b = a | {"b": a["a"], "small": one + 0.001, "large": one * 2, "shape": torch.ones(2, 2), "dtype": one.half()}
    del b["a"]
    found = mp.diff(a, b)
    assert (found.only_in_a, found.only_in_b, found.same) == (["a"], ["b"], 2)
    assert [item.name for item in found.different] == ["shape", "large", "small", "dtype"]
    assert (found.different[1].largest, found.different[1].relative) == (1.0, 0.5)
    assert [item.name for item in mp.diff(a, b, tolerance=0.01).different] == ["shape", "large"]


def test_dumped_parameters_show_that_evaluation_got_what_training_had(run):
    train(run, Noisy(), evals=mp.EvalSpec(eval_data(), hooks=[mp.DumpParameters()]), hooks=[mp.DumpParameters()])
    assert not mp.diff(run / "dumps/train-10.safetensors", run / "dumps/eval-eval-10.safetensors")
    assert mp.diff(run / "dumps/train-10.safetensors", run / "dumps/eval-eval-5.safetensors")


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("faulty", [False, True])
def test_frozen_steps_print_per_example_losses_side_by_side(run, capsys, faulty, mean):
    task = task_with(Noisy, loss=lambda self, model, batch: Plain().loss(model, batch).mean()) if mean else Noisy()
    hooks = [Call(start=lambda ctx: setattr(ctx.model[1], "eps", 0.5))] * faulty
    train(run, task, 12, freeze_last_steps=2, hooks=hooks)
    assert fingerprints(run)[10] == fingerprints(run)[12] != fingerprints(run)[5]
    out = capsys.readouterr().out
    rows = [line.split() for line in out.splitlines() if re.match(r"\s+1[12] ", line)]
    assert len(rows) == 16 and all((row[3] != row[4]) == faulty for row in rows)
    assert out.rstrip().endswith(": 0") != faulty


def test_a_checkpoint_equals_its_own_export_of_averaged_weights(run):
    _, exports = train(run, evals=mp.EvalSpec(eval_data(), exporters=mp.FinalExporter()), ema_decay=0.9)
    assert not mp.diff(run / "checkpoints/10", exports["final"])
    with pytest.raises(mp.ConfigError, match="holds no raw weights"):
        mp.diff(run, exports["final"], weights="raw")


def test_verify_misses_no_missing_last_checkpoint(run):
    train(run)
    (run / "checkpoints/10/manifest.json").unlink()
    assert not mp.verify(estimator(run)).ok
