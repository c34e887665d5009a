import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import milepost as mp

from support import eval_data, flip_byte, on_disk, points, results, scored, train, tree, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
SHORT = ("-o", "train.max_steps=6", "-o", "run.save_checkpoints_steps=3")

OWN_CODE = """
import torch, milepost as mp
print("imported")

class Mine(mp.Task):
    def __init__(self, width: int = 4):
        self.width = width
    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(8, self.width), torch.nn.ReLU(), torch.nn.Linear(self.width, 3))
    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

def held_out(count):
    return torch.ones(count, 8), torch.zeros(count).long()
"""


@pytest.fixture
def digits(cli, run):
    assert cli("train", EXAMPLES / "digits.yaml", "--model-dir", run, *SHORT, "-o", "eval.when=external")[0] == 0
    return run


def test_the_demo_reaches_95_percent_and_its_export_predicts_as_well(cli, run):
    code, out, _ = cli("train", EXAMPLES / "digits.yaml", "--model-dir", run, "--json")
    outcome = json.loads(out)
    assert code == 0 and outcome["metrics"]["eval"]["accuracy"] >= 0.95
    status = json.loads(cli("status", run, "--json")[1])
    assert (status["state"], status["step"], status["exports"][-1]["path"]) == (
        "finished",
        400,
        outcome["exports"]["best"],
    )
    assert [(item["step"], item["fingerprint"], item["examples"]) for item in status["evaluations"]] == [
        (item["step"], item["fingerprint"], 360) for item in status["checkpoints"]
    ]
    from sklearn.datasets import load_digits

    rows = list(csv.DictReader(io.StringIO(cli("predict", outcome["exports"]["best"], "sklearn:digits/test")[1])))
    accuracy = np.mean([int(row["classes"]) for row in rows] == load_digits().target[::5])
    assert accuracy == pytest.approx(max(item["metrics"]["accuracy"] for item in status["evaluations"]))
    assert cli("status", run)[1].count("* best") == 1 and cli("verify", run)[0] == 0


def test_a_python_config_trains_and_takes_overrides(cli, run):
    code, out, _ = cli(
        "train", EXAMPLES / "digits.py", "--model-dir", run, "-o", "run.save_checkpoints_epochs=20", "--json"
    )
    assert code == 0 and json.loads(out)["metrics"]["val"]["accuracy"] >= 0.95 and on_disk(run) == [900, 1000]
    code, _, error = cli("evaluate", run)
    assert code == 2 and "--config" in error
    assert cli("verify", run, "--config", EXAMPLES / "digits.py", "--replay")[1].count("replay") == 1


def test_evaluate_works_off_the_backlog_from_the_saved_config_wherever_the_run_has_moved(cli, digits, other):
    shutil.move(digits, other)
    size = sum(file.stat().st_size for file in other.glob("checkpoints/*/*") if file.name != "manifest.json")
    assert f"backlog: 2 checkpoints, {size / 1e3:.1f} kB" in cli("status", other)[1]
    assert cli("evaluate", other, "--step", 6)[0] == 0 and scored(other) == [6]
    code, out, _ = cli("evaluate", other, "--follow", "--json")
    assert code == 0 and [item["step"] for item in json.loads(out)["evaluations"]] == scored(other) == [3, 6]
    assert cli("evaluate", other, "--name", "seen", "--data", "sklearn:digits/train")[0] == 0
    assert [result["examples"] for result in results(other, "seen")] == [1437] * 2
    assert (
        cli("evaluate", other, "-o", "eval.steps=1")[0]
        == cli("evaluate", other, "-o", "data.eval=sklearn:digits")[0]
        == 0
    )
    assert sorted({result["examples"] for result in results(other)}) == [256, 360, 1797]


def test_save_prediction_only_leaves_the_scores_alone(cli, digits):
    assert cli("evaluate", digits)[0] == cli("evaluate", digits, "--save_prediction_only")[0] == 0
    assert all(result["current"] for result in results(digits))
    for result in results(digits, "eval-predictions"):
        assert result["metrics"] == {} and len(Path(result["predictions"]).read_text().splitlines()) == 360


def test_failed_checks_exit_1(cli, digits):
    first, second = digits / "checkpoints/3", digits / "checkpoints/6"
    assert cli("diff", first, first)[0] == cli("diff", first, second, "--tolerance", 10)[0] == 0
    code, out, _ = cli("diff", first / "model.safetensors", second, "--json")
    assert code == 1 and json.loads(out)["different"][0]["largest"] == 3
    flip_byte(first / "model.safetensors")
    code, out, _ = cli("verify", digits, "--json")
    assert code == 1 and [bool(item["problem"]) for item in json.loads(out)["verdicts"]] == [True, False]
    assert cli("evaluate", digits)[0] == 1 and scored(digits) == [6] and "FAILED (damaged)" in cli("status", digits)[1]


def test_resume_and_overwrite(cli, digits, other):
    arguments = ("train", EXAMPLES / "digits.yaml", "--model-dir", other, *SHORT)
    assert cli(*arguments, "-r", digits / "checkpoints/3")[0] == 0
    assert on_disk(other) == [6] and cli("diff", digits, other)[0] == 0
    assert cli(*arguments, "--overwrite", "-o", "run.seed=1")[0] == 0 and on_disk(other) == [3, 6]


def test_your_own_task_in_yaml_and_a_run_never_runs_it_unasked(cli, run, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CODE)
    np.savez(tmp_path / "train.npz", *(tensor.numpy() for tensor in points().tensors))
    (tmp_path / "job.yaml").write_text(
        "task: {kind: mine.py:Mine, width: 6}\ndata: {train: train.npz, eval: {path: mine.py:held_out, count: 5}}\n"
        "train: {max_epochs: 2, optimizer: {name: sgd, lr: 0.1}}\nrun: {model_dir: run}"
    )
    code, out, _ = cli("train", "job.yaml", "--json")
    assert code == 0 and json.loads(out)["step"] == 4 and [result["examples"] for result in results(run)] == [5, 5]
    for command in (["evaluate", run], ["verify", run], ["predict", run, "train.npz"]):
        code, _, error = cli(*command)
        assert code == 2 and "--config" in error
        assert cli(*command, "--config", "job.yaml")[0] == 0
    assert len(json.loads(cli("predict", run, "train.npz", "-c", "job.yaml", "--json")[1])["predictions"]) == 64
    assert "Did you mean task.width?" in cli("train", "job.yaml", "-o", "task.widht=2")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "train.max_stpes=1"], "Did you mean train.max_steps"),
        (["-o", "max_steps"], "KEY=VALUE"),
        (["-o", "data.train=nowhere"], "nowhere does not exist"),
        (["-o", "data.eval=nowhere"], "nowhere does not exist"),
        (["-o", "data.train=."], "holds no images"),
        (["-o", "run.device=cuda:7"], "device cuda:7 is not available"),
        (["-o", "task.model=resnet1"], "Did you mean resnet"),
        (["-o", "task.classes=[a, b]"], "which are not among a, b"),
        (["-o", "train.pretrain_weights=w.pt"], "w.pt does not exist"),
        (["-r", "nowhere"], "nowhere does not exist"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(cli, tmp_path, arguments, message):
    code, out, error = cli("train", EXAMPLES / "digits.yaml", *arguments)
    assert (code, out, error.count("error: ")) == (2, "", 1) and message in error and not list(tmp_path.iterdir())


def test_a_mistyped_run_is_named_and_a_follower_says_what_it_waits_for(cli, run):
    for command in ("status", "evaluate", "verify"):
        assert cli(command, run) == (2, "", f"error: {run} is not a Milepost run: it has no run.json\n")
    code, _, error = cli("evaluate", run, "--follow", "--timeout", 0.1)
    assert code == 1 and f"waiting up to 0.1 s for a run to appear at {run}" in error and not run.exists()


def test_status_imports_no_torch_and_writes_nothing(run):
    train(run, evals=mp.EvalSpec(eval_data()))
    before = tree(run)
    command = [sys.executable, "-X", "importtime", "-m", "milepost", "status", run]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "finished at step 10" in done.stdout and "milepost.run.status" in done.stderr
    assert "torch" not in done.stderr and tree(run) == before


def test_status_watch_keeps_up_and_ends_with_the_work(cli, digits, tmp_path):
    with (tmp_path / "seen").open("w") as seen:
        watcher = subprocess.Popen([sys.executable, "-u", "-m", "milepost", "status", digits, "--watch"], stdout=seen)
    try:
        wait_until(lambda: "waiting" in (tmp_path / "seen").read_text())
        cli("evaluate", digits)
        assert watcher.wait(60) == 0 and "* best" in (tmp_path / "seen").read_text()
    finally:
        watcher.kill()


def test_a_finished_run_keeps_its_config_and_that_config_takes_overrides(cli, digits, other):
    before = (digits / "resolved.yaml").read_text()
    code, _, error = cli("train", digits / "resolved.yaml", "-o", "train.optimizer.lr=0.5")
    assert code == 2 and "to 0.5" in error and "--overwrite" in error and "new model_dir" in error
    assert (digits / "resolved.yaml").read_text() == before
    assert (
        cli("train", digits / "resolved.yaml", "--model-dir", other, "-o", "eval.when=after", "-o", "eval.steps=1")[0]
        == 0
    )
    assert [result["examples"] for result in results(other)] == [256, 256] and cli("diff", digits, other)[0] == 0


def test_a_rate_alone_cannot_replace_a_tasks_own_optimizer(cli, run):
    code, _, error = cli("train", EXAMPLES / "digits.py", "--model-dir", run, "-o", "train.optimizer.lr=0.1")
    assert code == 2 and "needs a name" in error


def test_another_set_can_be_added_and_never_chooses_the_best_model(cli, digits):
    assert cli("evaluate", digits, "-o", "data.eval=sklearn:digits/train", "-o", "eval.name=test")[0] == 0
    assert scored(digits, "test") == [3, 6] and not mp.status(digits)["exports"]
    assert cli("evaluate", digits, "-o", "data.eval.extra=sklearn:digits")[0] == 0
    assert scored(digits, "extra") == scored(digits) == [3, 6] and mp.status(digits)["exports"]
