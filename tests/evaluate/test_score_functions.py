"""`EvalSpec(score=...)` on a task's run, and the functions for an evaluation script of one's own."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch

import milepost as mp
from milepost.evaluate.traces import TracedFunction

from loop_shapes import score
from support import Noisy, Plain, Scripted, estimator, eval_data, final, points, results, scores, train


def held_out():
    return mp.Batches(points(20, 1), 8)


def test_per_example_values_get_the_intervals_and_ties_that_the_tasks_own_metrics_get(run):
    train(run, steps=20, evals=[mp.EvalSpec(held_out, name="own"), mp.EvalSpec(score=score, name="function")])
    for own, function in zip(results(run, "own"), results(run, "function"), strict=True):
        assert function["metrics"] == pytest.approx(own["metrics"]) and function["examples"] == 20
        for metric in ("loss", "accuracy"):
            assert function["intervals"][metric] == pytest.approx(own["intervals"][metric], rel=1e-5)
    assert mp.status(run)["best"]["function"] == mp.status(run)["best"]["own"]


@pytest.mark.parametrize(
    ("given", "metrics", "examples"),
    [
        (0.5, {"score": 0.5}, 0),
        ({"a": torch.tensor([2.0]), "b": np.float32(1), "c": True}, {"a": 2, "b": 1, "c": 1}, 0),
        ({"a": [True, False, False, False]}, {"a": 0.25}, 4),
        ({"a": [torch.ones(3), torch.zeros(1)]}, {"a": 0.75}, 4),
        ({"a": torch.ones(5, 1, dtype=torch.bfloat16)}, {"a": 1}, 5),
    ],
)
def test_the_forms_that_a_score_may_take(run, given, metrics, examples):
    found, _ = train(run, steps=1, evals=mp.EvalSpec(score=lambda model: given))
    assert found == metrics and found.result.examples == examples and bool(found.result.intervals) == bool(examples)


@pytest.mark.parametrize("given", [{}, {"a": None}, {"a": []}, {"a": ["1"]}, {"a": {"b": 1}}, {"a": torch.ones(2, 2)}])
def test_a_score_that_is_no_number_is_refused_before_training(run, given):
    with pytest.raises(mp.ConfigError, match="the score function of `eval`"):
        train(run, evals=mp.EvalSpec(score=lambda model: given))
    assert not run.exists()


def test_another_program_scores_the_checkpoints_files(run):
    def size(model, checkpoint):
        program = "import os, sys; print(os.path.getsize(sys.argv[1] + '/model.safetensors'))"
        return {
            "bytes": int(subprocess.check_output([sys.executable, "-c", program, checkpoint.path])),
            "at": checkpoint.step,
        }

    train(run, evals=mp.EvalSpec(score=size))
    written = (run / "checkpoints/5/model.safetensors").stat().st_size
    assert scores(run) == [(step, {"bytes": written, "at": step}) for step in (5, 10)]


def test_it_leaves_training_as_it_is_and_is_tried_only_once(run, other):
    calls = []
    spec = mp.EvalSpec(score=lambda model: calls.append(model.training) or torch.rand(3))
    train(other, Noisy(), 15)
    train(run, Noisy(), 10, spec)
    train(run, Noisy(), 15, spec)
    assert final(run) == final(other) and calls == [False] * 4


def test_on_several_ranks_it_runs_on_rank_0_beside_a_shared_evaluation(run, jobs):
    specs = [mp.EvalSpec(score=score, name="function"), mp.EvalSpec(held_out, name="own")]
    metrics, _ = jobs.run(2, lambda: train(run, evals=specs)[0])
    assert metrics["function"] == pytest.approx(metrics["own"])


def test_the_digest_follows_what_the_function_computes_with_and_not_its_logs():
    def made(threshold=0.5, data=(1.0, 2.0), log=(), default=1):
        x, seen = torch.tensor(data), list(log)

        def helper(model):
            return model(x) > threshold

        return lambda model, k=default: seen.append(k) or helper(model)

    def digest_callable(function):
        return TracedFunction(function).trace.digest

    assert digest_callable(made()) == digest_callable(made(log=[1]))
    others = [
        made(),
        made(0.6),
        made(data=(1.0, 3.0)),
        made(default=2),
        *(functools.partial(made(), k=k) for k in (1, 2)),
    ]
    assert len(set(map(digest_callable, others))) == len(others)


def test_a_script_of_ones_own_goes_through_a_tasks_checkpoints_with_a_bare_model(run, caplog):
    train(run, steps=15, evals=mp.EvalSpec(held_out, keep_best=mp.KeepBest()))
    expected = [metrics["loss"] for _, metrics in scores(run)]
    models = [mp.load(checkpoint, model=Plain().build_model()) for checkpoint in mp.checkpoints(run)]
    assert [score(model)["loss"].mean().item() for model in models] == pytest.approx(expected)
    assert "its probe needs the task" in caplog.text and not models[0].training
    found = mp.evaluate_run(run, mp.EvalSpec(score=score, name="mine"), model=Plain().build_model())["mine"]
    assert [result.metrics["loss"] for result in found] == pytest.approx(expected)
    assert mp.best(run).name == "eval" and mp.best(run, "mine").metrics["loss"] == pytest.approx(min(expected))
    with pytest.raises(mp.ConfigError, match=r"has no evaluation 'mien'\. Did you mean mine"):
        mp.best(run, "mien")
    with pytest.raises(mp.ConfigError, match="together with model="):
        mp.evaluate_run(run, mp.EvalSpec(score=score))


def test_status_best_compare_and_loading_agree_on_the_best_or_say_why_not(run, caplog):
    task = Scripted(lambda step: 0)
    train(run, task, 15, mp.EvalSpec(score=lambda model: {"accuracy": -abs(model.steps - 10)}))
    assert mp.best(run).step == mp.status(run)["best"]["eval"]["step"] == mp.compare(run, "best", 5)["a"]["step"] == 10
    assert estimator(run, task).evaluate(eval_data(), checkpoint="best", name="again").result.step == 10
    assert mp.load(run, task).steps == 15 and "step 15 is used, and not 10, the best by eval" in caplog.text
