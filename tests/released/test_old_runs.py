"""A run that a release wrote opens, whole, in every later one."""

import json
import pkgutil
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import milepost as mp
from milepost.tasks import BUILT_IN

HERE = Path(__file__).parent
program = runpy.run_path(str(HERE / "program.py"))
later_program = runpy.run_path(str(HERE / "later_program.py"))
tasks_program = runpy.run_path(str(HERE / "tasks_program.py"))


@pytest.fixture
def old(tmp_path):
    return Path(shutil.copytree(HERE / "format-1", tmp_path / "old", ignore=shutil.ignore_patterns("later")))


def expected(old):
    return json.loads((old / "expected.json").read_text())


def holds(now, then):
    """A later release may say more, and a run may be moved."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], item) for key, item in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return (
        now.endswith(then.removeprefix("/runs")) if isinstance(then, str) and then.startswith("/runs") else now == then
    )


@pytest.mark.parametrize("name", ["own", "built-in", "watched"])
def test_status_and_the_report_say_what_they_said(old, name, tmp_path):
    then = expected(old)[name]
    assert then["evaluations"] and holds(mp.status(old / name), then)
    assert not holds(mp.status(old / name), {**then, "step": 99})
    mp.write_report(old / name, tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size


def test_its_checkpoints_are_proved_scored_again_and_compared(old, cli):
    estimator = mp.Estimator(program["Tiny"](), model_dir=old / "own")
    for then in expected(old)["own"]["evaluations"]:
        metrics = estimator.evaluate(program["held_out"], checkpoint=then["step"], name="again", save_predictions=True)
        assert metrics == pytest.approx(then["metrics"], abs=1e-5) and "probe" in metrics.result.checks
        assert metrics.result.digest == then["digest"]
    assert mp.fingerprint(mp.load(old / "own/export/best", program["Tiny"]())) == then["fingerprint"]
    assert cli("compare", old / "own", 4, 8, "--name", "val")[0] == 0


def test_it_resumes_to_where_it_would_have_come(old):
    metrics, _ = program["train"](old / "own", 12)
    then = expected(old)["at step 12"]
    assert metrics == pytest.approx(then["metrics"], abs=1e-5)
    model = mp.load(old / "own/checkpoints/12", program["Tiny"](), weights="raw")
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(tensor, torch.tensor(then["weights"][name]), atol=1e-5, rtol=1e-4)
    assert [item["step"] for item in mp.status(old / "own")["evaluations"]] == [4, 8, 12]


def test_a_built_in_tasks_run_needs_nothing_but_itself(old, cli):
    run, (then,) = old / "built-in", expected(old)["built-in"]["evaluations"]
    assert cli("verify", run)[0] == 0
    (served,) = json.loads(cli("evaluate", run / "export/slim/4", "--json")[1])["evaluations"]
    assert served["metrics"] == pytest.approx(then["metrics"], abs=1e-4)
    shutil.copy(run / "resolved.yaml", "again.yaml")
    code, _, error = cli("train", "again.yaml", "--model-dir", run, "-o", "train.max_steps=8")
    assert code == 0 and "resuming from step 4" in error and "not exact" not in error
    assert [item["step"] for item in mp.status(run)["evaluations"] if item["current"]] == [4, 8]


@pytest.fixture
def tasks(old, cli, monkeypatch):
    monkeypatch.chdir(old / "tasks")
    return old / "tasks"


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [("tabular", "table.csv", 32), ("detection", "pictures/red/1.png", 1), ("language", "text.txt", 4)],
)
def test_each_built_in_tasks_run_is_proved_predicts_and_resumes_with_its_results(tasks, cli, kind, inputs, outputs):
    run, then = tasks / kind, expected(tasks)
    assert holds(mp.status(run), then["status"][kind])
    assert cli("verify", run)[0] == 0
    assert cli("predict", run, f"data/{inputs}", "--output", "found.jsonl")[0] == 0
    assert len(Path("found.jsonl").read_text().splitlines()) == outputs
    code, _, error = cli("train", f"{kind}.yaml", "--model-dir", run, "-o", "train.max_steps=4")
    assert code == 0 and "resuming from step 2" in error and "not exact" not in error
    first, second = mp.status(run)["evaluations"]
    assert holds([first], then["status"][kind]["evaluations"]) and first["current"] and second["current"]
    assert second["metrics"]["loss"] == pytest.approx(then["loss at step 4"][kind], abs=1e-4)


def test_the_built_in_tasks_are_where_their_runs_say():
    """A run whose `class` is not the one in `BUILT_IN` is taken for a user's own, and no longer opens by itself."""
    saved = [json.loads(file.read_text()) for file in HERE.glob("**/checkpoints/*/task.json")]
    built_in = [item for item in saved if item["class"].startswith("milepost.tasks.")]
    stored = {item["description"]["kind"]: item["class"] for item in built_in}
    assert stored == BUILT_IN
    for path in stored.values():  # New runs store where the class is defined, not where it can be imported.
        cls = pkgutil.resolve_name(path)
        assert f"{cls.__module__}:{cls.__name__}" == path


@pytest.mark.parametrize("variant", tasks_program["VARIANTS"])
def test_a_built_in_tasks_evaluation_has_the_digest_that_it_had(tasks, variant):
    """A metric's class name and its constructor's arguments are in it, so a rename would retire users' results."""
    assert tasks_program["identity"](variant, "new") == expected(tasks)["identity"][variant]


@pytest.mark.parametrize("name", ["table", "lines"])
def test_a_run_keeps_its_hold_out_features_and_labels_where_todays_rules_differ(old, cli, monkeypatch, name):
    monkeypatch.chdir(old / "defaults")
    for _ in range(2):  # The second time, the run's resolved.yaml is this release's.
        code, _, error = cli("train", f"{name}.yaml", "--model-dir", name, "-o", "train.max_steps=4")
        assert code == 0 and "not exact" not in error
    assert cli("evaluate", name)[0] == cli("export", name, "--format", "safetensors")[0] == 0
    first, second = mp.status(name)["evaluations"]
    assert first["current"] and second["current"]
    assert second["metrics"]["loss"] == pytest.approx(expected(old / "defaults")["loss at step 4"][name], abs=1e-4)


@pytest.mark.parametrize("name", ["language", "text"])
def test_a_run_with_a_shared_base_is_proved_and_resumes_with_its_results(cli, tmp_path, monkeypatch, name):
    pytest.importorskip("peft")
    monkeypatch.chdir(old := Path(shutil.copytree(HERE / "format-2", tmp_path / "old")))
    assert cli("verify", name)[0] == 0
    resumes(cli, name, expected(old)["loss at step 4"][name])


def resumes(cli, name, loss):
    code, _, error = cli("train", f"{name}.yaml", "--model-dir", name, "-o", "train.max_steps=4")
    assert code == 0 and "resuming from step 2" in error and "not exact" not in error
    first, second = mp.status(name)["evaluations"]
    assert first["current"] and second["current"]
    assert second["metrics"]["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.fixture
def later(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := Path(shutil.copytree(HERE / "format-1/later", tmp_path / "old")))
    return expected(folder)


@pytest.mark.parametrize("name", later_program["CONFIGS"])
def test_a_run_of_each_later_network_is_proved_and_resumes_with_its_results(later, cli, name):
    assert cli("verify", name)[0] == 0
    resumes(cli, name, later["loss at step 4"][name])


def test_a_users_loop_resumes_with_its_state_and_its_results(later):
    assert later_program["own_loop"]("loop", 2) == pytest.approx(later["loop after two epochs"], abs=1e-5)
    assert [item["step"] for item in mp.status("loop")["evaluations"] if item["current"]] == [3, 6]


def test_a_sweep_ranks_and_predicts_as_it_did(later, cli):
    assert later["sweep"]["best"]["test"] and holds(mp.status("sweep"), later["sweep"])
    assert cli("predict", "sweep", "data/table.csv")[0] == cli("report", "sweep", "--output", "sweep.html")[0] == 0


@pytest.mark.slow
def test_a_sweep_is_extended_from_its_config(later):
    found = mp.sweep("sweep.yaml", "sweep", space={"train.optimizer.lr": [0.001, 0.1, 1e-6]})
    assert len(found["trials"]) == 3 and holds(found["trials"][:2], later["sweep"]["trials"])
