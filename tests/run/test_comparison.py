import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import milepost as mp
from milepost.run.statistics import ties

from support import Plain, eval_data, flip_byte, points, results, task_with, train

LABELS = ["[red]a", "b", "c"]
TASK = task_with(describe=lambda self: {"labels": LABELS})
X, Y = points(200, 1).tensors


def best_accuracy(data=None, **settings):
    return mp.EvalSpec(data or eval_data(200, 64), keep_best=mp.KeepBest("accuracy"), **settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("compare") / "run"
    train(path, TASK, 60, best_accuracy())
    return path


def logits(run, step):
    return mp.load(run / "checkpoints" / str(step), TASK)(X).detach()


def test_two_steps_get_the_paired_t_and_agresti_min_intervals_and_the_examples_that_changed(trained):
    found, outputs = mp.compare(trained, 10, 60, examples=200), [logits(trained, step) for step in (10, 60)]
    before, after = (F.cross_entropy(own, Y, reduction="none").double() for own in outputs)
    loss = found["metrics"]["loss"]
    assert loss["interval"] == pytest.approx(list(stats.ttest_rel(after, before).confidence_interval()), abs=1e-6)
    assert loss["difference"] == pytest.approx(float((after - before).mean())) and loss["verdict"] == "better"
    was, now = (own.argmax(1) for own in outputs)
    for way, changed in {"right": (was != Y) & (now == Y), "wrong": (was == Y) & (now != Y)}.items():
        places = changed.nonzero()[:, 0].tolist()
        named = [{"index": at, "truth": LABELS[Y[at]], "a": LABELS[was[at]], "b": LABELS[now[at]]} for at in places]
        assert named and found[f"became_{way}"] == {"metric": "accuracy", "count": len(named), "examples": named}
    gained, lost = (found[f"became_{way}"]["count"] + 0.5 for way in ("right", "wrong"))
    reach = 1.959964 * np.sqrt(gained + lost - (gained - lost) ** 2 / 202)
    expected = [(gained - lost - reach) / 202, (gained - lost + reach) / 202]
    assert found["metrics"]["accuracy"]["interval"] == pytest.approx(expected, abs=1e-6)
    moved = mp.compare(trained, 10, 60, metric="loss", examples=3)["moved_most"]["examples"]
    assert [example["index"] for example in moved] == (after - before).abs().topk(3).indices.tolist()
    assert mp.compare(trained, 60, 10)["metrics"]["loss"]["verdict"] == "worse"
    assert {row["verdict"] for row in mp.compare(trained, 10, 10)["metrics"].values()} == {"tied"}


def test_status_ties_exactly_the_steps_that_compare_cannot_tell_from_the_best(trained, cli):
    best = mp.status(trained)["best"]["eval"]
    others = [step for step in range(5, 65, 5) if step != best["step"]]
    verdicts = {step: mp.compare(trained, step, "best")["metrics"]["accuracy"]["verdict"] for step in others}
    assert best["tied"] == [step for step in others if verdicts[step] == "tied"] and best["unpaired"] == []
    assert 0 < len(best["tied"]) < len(others)
    output = cli("status", trained)[1]
    assert output.count("= tied") == len(best["tied"]) and "cannot be told apart from step" in output


def test_past_its_budget_or_without_the_files_status_errs_towards_a_tie(trained, run, cli, monkeypatch):
    paired = mp.status(trained)["best"]["eval"]
    shutil.copytree(trained, run)
    flip_byte(next(run.glob(f"results/eval/examples/{paired['step']}.*")))
    damaged = mp.status(run)["best"]["eval"]
    assert damaged["tied"] == damaged["unpaired"] and set(damaged["tied"]) > set(paired["tied"])
    code, _, error = cli("compare", run, 5, "best")
    assert code == 1 and "is damaged" in error
    monkeypatch.setattr(ties, "MOST_PAIRS", 1)
    assert mp.status(trained)["best"]["eval"]["unpaired"] == damaged["tied"][:-1]


def test_the_command_prints_labels_as_text_and_needs_no_checkpoint_torch_or_numpy(trained, run, cli):
    shutil.copytree(trained, run, ignore=shutil.ignore_patterns("checkpoints"))
    code, output, _ = cli("compare", run, 10, "best", "--examples", 200)
    assert code == 0 and "B is better" in output and "became right" in output and "[red]a" in output
    assert "B is the best of 12" in output
    assert json.loads(cli("compare", run, 10, "latest", "--json")[1]) == mp.compare(run, 10, 60)
    script = "import sys, milepost as mp; p = sys.argv[1]; mp.compare(p, 5, 10), mp.status(p); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, run], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "numpy"} & set(modules.split())


def test_two_runs_are_paired_on_the_same_examples_however_they_prepare_them(trained, run):
    evals = [
        best_accuracy(eval_data(200, 7)),
        mp.EvalSpec(lambda: mp.Batches((X * 2, Y), 64), name="scaled"),
        mp.EvalSpec(eval_data(200, 64, seed=2), name="others"),
    ]
    train(run, TASK, 10, evals, config={"seed": 1})
    found = mp.compare(trained, run)
    assert [found[side]["step"] for side in "ab"] == [mp.status(at)["best"]["eval"]["step"] for at in (trained, run)]
    assert found["metrics"]["accuracy"]["verdict"] == "worse"
    assert mp.compare(trained, 5, run, 10)["b"]["fingerprint"] == results(run)[1]["fingerprint"]
    both = run.parent / "both"
    train(both, TASK, 5, [mp.EvalSpec(eval_data(200), name=name) for name in ("scaled", "others")])
    assert "labels agree" in mp.compare(run, both, name="scaled")["notes"][0]
    with pytest.raises(mp.ConfigError, match="scored on different examples"):
        mp.compare(run, both, name="others")
    with pytest.raises(mp.ConfigError, match="no evaluation in common"):
        mp.compare(trained, both)


def test_a_loss_that_is_a_batchs_mean_gets_a_difference_and_no_verdict(run):
    mean = task_with(Plain, loss=lambda *given: Plain.loss(*given).mean(), build_metrics=lambda self: {})
    train(run, mean, 10, mp.EvalSpec(eval_data(33)))
    found = mp.compare(run, 5, 10)
    assert found["metrics"]["loss"]["difference"] < 0 and found["metrics"]["loss"]["verdict"] is None
    assert "no per-example values" in found["notes"][0] and mp.status(run)["best"]["eval"]["tied"] == []
    assert not list(Path(run).glob("results/eval/examples/*"))


def test_a_weighted_loss_is_paired_by_its_counts(run):
    counts = torch.arange(200) % 7

    def loss(self, model, batch):
        own = batch[2] if len(batch) > 2 else torch.ones(len(batch[0]))
        totals = Plain.loss(self, model, batch) * own
        return mp.Loss(totals.sum(), own.sum(), each=(totals, own))

    train(run, task := task_with(loss=loss), 10, mp.EvalSpec(lambda: mp.Batches((X, Y, counts), 64)))
    outputs = [mp.load(run / "checkpoints" / step, task)(X).detach() for step in ("5", "10")]
    change = np.diff([F.cross_entropy(own, Y, reduction="none").numpy() for own in outputs], axis=0)[0]
    expected = stats.bootstrap(
        (change * counts.numpy(), counts.numpy()),
        lambda totals, counts, axis: totals.sum(axis) / counts.sum(axis),
        paired=True,
        rng=np.random.default_rng(0),
    )
    low, high = mp.compare(run, 5, 10)["metrics"]["loss"]["interval"]
    assert high - low == pytest.approx(2 * 1.96 * expected.standard_error, rel=0.04)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "compare takes RUN STEP STEP"),
        ([5], "5 is not a run"),
        ([5, "last"], "'last' is not a step"),
        ([5, 12], "no result of eval at step 12. The nearest are at 5, 10, 15"),
        ([5, 10, "--name", "val"], "It has: eval"),
        ([5, 10, "--metric", "acuracy"], "Did you mean accuracy?"),
        (["nowhere"], "is not a Milepost run"),
    ],
)
def test_wrong_usage_says_the_way_out(trained, cli, arguments, message):
    code, output, error = cli("compare", trained, *arguments)
    assert (code, output) == (2, "") and message in error
