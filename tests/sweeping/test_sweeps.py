import contextlib
import csv
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import milepost as mp
from milepost.errors import explain
from milepost.sweeping import driver, jobs
from milepost.sweeping.slots import Answer

from support import final, fingerprints, results, scores, tree, wait_until

CODE = """
import os, pathlib, torch, torchmetrics, milepost as mp
from torch import nn

def points(count, seed):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))

class Net(mp.Task):
    dropout = 0.2
    def __init__(self, width=16):
        self.width = width
    def build_model(self):
        width = self.width
        return nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(self.dropout), nn.Linear(width, 3))
    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
    def build_metrics(self):
        return {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}

class Stop(mp.Hook):
    def after_step(self, ctx):
        if ctx.optimizer.defaults["lr"] == 0.02 and ctx.step == 6:
            ctx.request_stop("enough")

class Die(mp.Hook):
    def after_step(self, ctx):
        mark = pathlib.Path(ctx.model_dir, "died")
        if ctx.step == 3 and (ctx.optimizer.defaults["lr"] == 0.5 or not mark.exists()):
            mark.touch()
            os.kill(os.getpid(), 9)

def experiment(batch_size=8, noise=0.0):
    train = mp.TrainSpec(lambda: mp.Batches(points(64, 0), batch_size, shuffle=True), 18, optimizer="sgd")
    return mp.Estimator(Net()), train, mp.EvalSpec(lambda: mp.Batches(points(50, 1), 64))

sweep = {"space": {"task.width": [4, 8], "batch_size": [4, 16]}, "halving": False}
"""
CONFIG = """
task: {kind: "net.py:Net"}
data:
  train: {path: "net.py:points", count: 64, seed: 0}
  eval: {path: "net.py:points", count: 200, seed: 1}
  test: {path: "net.py:points", count: 50, seed: 2}
train: {max_steps: 36, batch_size: 8, optimizer: {name: sgd, lr: 0.1}, schedule: cosine}
eval: {exporters: best}
run: {save_checkpoints_steps: 4, keep_checkpoint_max: null, device: cpu}
sweep:
  space: {train.optimizer.lr: [0.001, 0.02, 0.3], task.width: [4, 16]}
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "net.py").write_text(CODE)
    (path := tmp_path / "net.yaml").write_text(CONFIG)
    return path


@pytest.fixture
def here(monkeypatch):
    """Jobs run in this process, where a test is not about their processes. It is the main thread that waits."""

    class Here:
        def run(self, job, slot):
            try:
                return Answer(value=getattr(jobs, job.function)(job.load(), **job.arguments))
            except Exception as error:  # noqa: BLE001
                return Answer(error=explain(error))

        def share_out(self, *needs):
            return 1

    monkeypatch.setattr(driver, "open_pool", lambda cluster: contextlib.nullcontext(Here()))
    monkeypatch.setattr(sys, "path", list(sys.path))


def outcome(found):
    """All that a sweep has decided, and every checkpoint that its trials have."""
    facts = ("number", "settings", "state", "step", "best_step", "metrics", "tied", "test")
    return [([trial[key] for key in facts], fingerprints(trial["path"])) for trial in found["trials"]]


def test_a_promoted_trial_is_a_plain_run_and_only_the_winner_meets_the_test_set(here, cli, config, run, other):
    code, printed, _ = cli("sweep", config, "--model-dir", run, "--json")
    found = json.loads(printed)
    best, trials = found["best"], found["trials"]
    assert code == 0 and best == trials[0] and [trial["step"] for trial in trials] == [36, 12, 4, 4, 4, 4]
    first = sorted(trials, key=lambda trial: scores(trial["path"])[0][1]["loss"])
    assert {trial["number"] for trial in first[:2]} == {trial["number"] for trial in trials[:2]}
    assert [mp.status(trial["path"])["state"] for trial in trials] == ["finished"] * 6
    assert [len(results(trial["path"], "test")) for trial in trials] == [1, 0, 0, 0, 0, 0]
    assert results(best["path"], "test")[0]["step"] == best["best_step"] == mp.best(best["path"]).step

    assert (
        cli("train", config, "--model-dir", other, *(f"-o{key}={item}" for key, item in best["settings"].items()))[0]
        == 0
    )
    assert fingerprints(other) == fingerprints(best["path"]) and scores(other) == scores(best["path"])
    assert scores(other, "test")[0][1] == best["test"]["metrics"]
    assert cli("train", found["config"], "--model-dir", "again")[0] == 0 and final("again") == final(other)
    assert mp.fingerprint(mp.load(run, mp.load_config(found["config"])[0].task)) == mp.best(other).fingerprint

    for trial in trials[1:]:
        verdict = mp.compare(best["path"], trial["path"])["metrics"]["loss"]["verdict"]
        assert trial["tied"] == (verdict == "tied")
    table = cli("status", run)[1]
    assert "* best" in table and "train.optimizer.lr" in table and "test: loss" in table and found["config"] in table

    kept = tree(run / "trials")
    assert json.loads(cli("sweep", config, "--model-dir", run, "--json")[1]) == found and tree(run / "trials") == kept
    assert [row["state"] for row in mp.status([run])["runs"]].count("stopped") == 5


def test_a_trial_that_was_finished_by_hand_has_no_advantage_at_a_later_rung(here, cli, config, run):
    stopped = mp.sweep(config, run, space={"train.optimizer.lr": [0.02, 0.3]})["trials"][1]
    assert cli("train", f"{stopped['path']}/resolved.yaml")[0] == 0 and final(stopped["path"])[0] == 36
    found = mp.sweep(config, run, space={"train.optimizer.lr": [0.02, 0.3, 1e-6, 2e-6]})
    assert [found["trials"][1][key] for key in ("number", "step", "best_step", "state")] == [0, 12, 12, "stopped"]
    assert "The test set has scored trials 0, 1" in found["notes"][-1]


def test_failed_and_diverged_trials_come_last_and_a_hooks_stop_is_no_failure(here, config, run):
    space = {"train.optimizer.lr": [1e30, -1, 0.02, 0.001]}
    found = mp.sweep(config, run, {"train.hooks": [f"{config.parent}/net.py:Stop"]}, space=space, halving=False)
    rows = [(trial["settings"]["train.optimizer.lr"], trial["state"], trial["rank"]) for trial in found["trials"]]
    assert sorted(rows[:2])[1][:2] == (0.02, "finished") and rows[2:] == [(1e30, "failed", None), (-1, "failed", None)]
    assert sorted(trial["step"] for trial in found["trials"][:2]) == [6, 36]
    assert "train.optimizer.lr must" in found["trials"][3]["error"]


def test_when_every_trial_fails_so_does_the_sweep(here, config, run):
    with pytest.raises(mp.MilepostError, match="every trial has failed"):
        mp.sweep(config, run, space={"train.optimizer.lr": [1e30]}, halving=False)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("sweep.space={train.optimiser.lr: [1]}", "Did you mean train.optimizer?"),
        ("sweep.space={task.depth: [1]}", "task.depth is not a setting"),
        ("sweep.metric=acc", "has no metric 'acc'. It has: loss, accuracy"),
        ("sweep.metric=nothing", "nothing"),
        ("sweep.name=val", "no such evaluation"),
        ("sweep.folds=3", "needs data that can be held out"),
        ("train.max_steps=null", "halving needs a length"),
    ],
)
def test_bad_input_is_refused_before_any_trial(here, cli, config, run, override, said):
    code, _, error = cli("sweep", config, "--model-dir", run, "-o", override)
    assert code == 2 and said in error and not run.exists()


def test_a_folder_with_other_things_is_left_alone(here, cli, config, run):
    run.mkdir()
    (run / "best.yaml").write_text("mine")
    assert "already holds best.yaml" in cli("sweep", config, "--model-dir", run)[2] and len(tree(run)) == 1


def test_a_change_is_applied_or_refused_and_an_edited_winners_config_stays(here, config, run):
    def again(rates, overrides=None, **settings):
        return mp.sweep(config, run, overrides, space={"train.optimizer.lr": rates}, **{"halving": False, **settings})

    again([0.001])
    kept = tree(run)
    for said, arguments, settings in [
        ("no longer fits trial 0", [[0.3]], {}),
        ("sweep.halving was", [[0.001]], {"halving": True}),
        ("sweep.metric from loss to accuracy", [[0.001]], {"metric": "accuracy"}),
        ("batch_size from 8 to 4", [[0.001], {"train.batch_size": 4}], {}),
        ("the training data", [[0.001], {"data.train.seed": 5}], {}),
        ("the evaluation data", [[0.001], {"data.eval.seed": 5}], {}),
    ]:
        with pytest.raises(mp.ConfigError, match=said):
            again(*arguments, **settings)
    assert tree(run) == kept
    (run / "best.yaml").write_text("# mine")
    found = again([0.001, 0.3])
    assert found["best"]["number"] == 1 and "The test set has scored trials 0, 1" in found["notes"][-1]
    assert (run / "best.yaml").read_text() == "# mine" and "lr: 0.3" in (run / "best-2.yaml").read_text()
    with pytest.raises(mp.ConfigError, match="holds a sweep"):
        mp.train_and_evaluate(*mp.load_config(config, model_dir=run))


def test_a_python_config_sweeps_its_task_and_its_own_parameters(here, cli, config, run, other):
    found = json.loads(cli("sweep", "net.py", "--model-dir", run, "--json", "-o", "task.dropout=0")[1])
    for trial in found["trials"]:
        settings = json.loads((run / trial["path"] / "run.json").read_text())["settings"]
        assert [settings["task"]["width"], settings["train"]["batch_size"]] == list(trial["settings"].values())
        assert settings["task"]["dropout"] == 0
    assert len(found["trials"]) == 4 and cli("train", found["config"], "--model-dir", other)[0] == 0
    assert final(other) == final(found["best"]["path"])
    assert "experiment.batch_size" in cli("status", *(trial["path"] for trial in found["trials"]))[1]
    assert "noise from 0.0 to 1" in cli("sweep", "net.py", "--model-dir", run, "-o", "task.dropout=0", "noise=1")[2]
    assert cli("train", "net.py", "--model-dir", "dumped", "-o", "train.hooks=dump_parameters")[0] == 0
    assert os.listdir("dumped/dumps") == ["train-18.safetensors"]
    assert "task.widht is not a setting" in cli("train", "net.py", "-o", "task.widht=3")[2]


def test_a_loaded_config_trains_as_the_command_does(cli, config, run, other):
    metrics, _ = mp.train_and_evaluate(*mp.load_config(config, {"train.max_steps": 8, "task.width": 4}, model_dir=run))
    assert cli("train", config, "--model-dir", other, "-o", "train.max_steps=8", "task.width=4")[0] == 0
    assert final(run) == final(other) and metrics.test == scores(other, "test")[0][1]
    assert (run / "resolved.yaml").read_text() == (other / "resolved.yaml").read_text()
    estimator, train, evaluate = mp.load_config(config, ["train.max_steps=8"], model_dir="changed")
    mp.train_and_evaluate(estimator, mp.TrainSpec(train.input_fn, 4), evaluate)
    assert not os.path.exists("changed/resolved.yaml")  # It would describe another run.


@pytest.mark.parametrize("label", ["kind", "size"])
def test_folds_hold_each_row_out_once_and_a_table_is_predicted_by_their_average(here, cli, tmp_path, run, label):
    x = np.random.default_rng(0).normal(size=(90, 2))
    rows = [f"{a:.3f},{b:.3f},{'rare' if at == 7 else 'xy'[int(a > 0)]},{a + b:.3f}" for at, (a, b) in enumerate(x)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,kind,size", *rows]))
    (tmp_path / "t.yaml").write_text(
        f"task: {{kind: tabular, label: {label}, model: linear}}\ndata: t.csv\ntrain: {{max_steps: 4}}\n"
        "sweep: {space: {train.optimizer.lr: [0.1]}, folds: 3, halving: false}"
    )
    best = mp.sweep("t.yaml", run)["best"]
    own = [mp.best(path) for path in best["runs"]]
    losses = [result.metrics["loss"] for result in own]
    assert best["metrics"]["loss"] == pytest.approx(statistics.fmean(losses))
    assert best["spread"]["loss"] == pytest.approx(statistics.stdev(losses))
    assert sum(result.examples for result in own) == 90 - (label == "kind")  # A class's only row always trains.
    for path, result in zip(best["runs"], own, strict=True):
        assert len(mp.load_config(f"{path}/resolved.yaml")[1].input_fn().dataset) == 90 - result.examples

    assert mp.status(best["path"])["best"]["metrics"] == best["metrics"] and "such as" in cli("verify", best["path"])[2]

    def predicted(place):
        return json.loads(cli("predict", place, "t.csv", "--json")[1])["predictions"]

    key = "probabilities" if label == "kind" else "predictions"
    mean = np.mean([[row[key] for row in predicted(path)] for path in best["runs"]], 0)
    assert np.array([row[key] for row in predicted(run)]) == pytest.approx(mean, abs=1e-5)
    if label == "kind":
        table = list(csv.DictReader(cli("predict", best["path"], "t.csv")[1].splitlines()))
        assert [int(row["class_ids"]) for row in table] == mean.argmax(1).tolist()


def test_several_runs_are_ranked_without_torch_and_other_examples_are_set_apart(cli, config, tmp_path):
    changes = {"slow": {"train.optimizer.lr": 0.001}, "fast": {}, "capped": {"eval.steps": 1, "eval.batch_size": 9}}
    for name, own in changes.items():
        mp.train_and_evaluate(*mp.load_config(config, own | {"train.max_steps": 8}, model_dir=name))
    (tmp_path / "empty").mkdir()
    code = "import sys; sys.modules['torch'] = None; from milepost.cli.main import main; main()"
    command = [sys.executable, "-c", code, "status", *changes, "empty", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [(row["path"].rpartition("/")[2], row["rank"]) for row in found["runs"]] == [
        ("fast", 1),
        ("slow", 2),
        ("capped", None),
    ]
    assert found["best"]["settings"] == {"train.optimizer.lr": "0.1", "eval.eval.steps": None}
    mp.train_and_evaluate(*mp.load_config(config, {"train.max_steps": 4, "eval.name": "val"}, model_dir="renamed"))
    table = cli("status", *changes, "empty", "renamed", "--metric", "accuracy")[1]
    assert f"no accuracy on `eval`, and are not ranked: {tmp_path}/renamed" in table
    assert "different examples (9 against 200)" in table and "empty is not a Milepost run" in table
    assert (
        "by the highest accuracy on eval" in table
        and "no run has the metric" in cli("status", *changes, "--metric", "f")[2]
    )


@pytest.mark.slow
def test_a_process_that_dies_goes_on_and_only_one_that_always_dies_has_failed(config, run, other):
    settings = {"space": {"train.optimizer.lr": [0.5, 0.1]}, "halving": False}
    found = mp.sweep(config, run, {"train.hooks": [f"{config.parent}/net.py:Die"]}, parallel=2, **settings)
    assert [trial["error"] for trial in found["trials"]] == [None, "its process was killed by SIGKILL"]
    mp.train_and_evaluate(*mp.load_config(config, model_dir=other))
    assert fingerprints(other) == fingerprints(found["best"]["path"])
    assert "training Net" in (run / "logs/001.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [1, 2])
def test_a_sweep_that_is_killed_at_random_moments_decides_as_an_unbroken_one(config, run, other, parallel):
    space = "{train.optimizer.lr: {min: 0.001, max: 3, log: true}, task.width: [4, 16]}"
    config.write_text(f"{CONFIG.partition('sweep:')[0]}sweep: {{space: {space}, trials: 12, batch: 4}}")
    command = [sys.executable, "-m", "milepost", "sweep", config, "--json", "--model-dir"]
    unbroken = json.loads(subprocess.run([*command, other, "--parallel", "1"], capture_output=True, check=True).stdout)
    chance, kills = random.Random(parallel), 0
    while True:
        sweep = subprocess.Popen(
            [*command, run, "--parallel", str(parallel)], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        lines = [sweep.stderr.readline() for _ in range(chance.randint(3, 5))]
        time.sleep(chance.random() * 0.6)
        if sweep.poll() is not None or not all(lines):
            break
        family = psutil.Process(sweep.pid).children(recursive=True)
        number, whom = chance.choice([signal.SIGKILL, signal.SIGTERM]), chance.choice([[], family])
        for process in (sweep, *whom):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        sweep.communicate()
        kills += 1
        wait_until(lambda: not any(map(is_alive, family)), 10)  # noqa: B023
    found = json.loads(sweep.communicate()[0])
    assert kills >= 3 and outcome(found) == outcome(unbroken)
    assert (run / "best.yaml").read_text() == (other / "best.yaml").read_text()
    assert [len(results(trial["path"], "test")) for trial in found["trials"]] == [1] + [0] * 11


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_failed_trial_starts_again_once_its_folder_is_gone(here, config, run):
    settings = {"space": {"train.optimizer.lr": [1e30, 0.1]}, "halving": False}
    failed = mp.sweep(config, run, **settings)["trials"][1]
    shutil.rmtree(failed["path"])
    assert mp.sweep(config, run, **settings)["trials"][1] == failed and mp.status(failed["path"])["state"] == "failed"
