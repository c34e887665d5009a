"""Milepost removes and replaces only what it wrote, and keeps the best."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest

import milepost as mp
from milepost.storage.files import LocalFiles

from support import Plain, Scripted, estimator, eval_data, on_disk, results, train, train_data, tree

CONFIG = """
task: {kind: tabular, label: y, model: linear}
data: {train: data.csv, eval: data.csv}
train: {max_steps: 4}
run: {save_checkpoints_steps: 2, keep_checkpoint_max: 1}
eval: {save_predictions: true, exporters: [{kind: best, metric: loss}, {kind: latest}]}
"""
NAMES = [
    "notes.txt",
    "7.json",
    "model.bin",
    "model.onnx",
    "events.out.tfevents.1700000000.laptop.7.0",
    ".hidden",
    "5/keep.txt",
]


def overwrite(run, task=None, **settings):
    return mp.train_and_evaluate(estimator(run, task), mp.TrainSpec(train_data(), 5, **settings), overwrite=True)


def state_of(path):
    return os.readlink(path) if path.is_symlink() else path.read_bytes()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 25))])
def test_whatever_is_run_under_whatever_alias_every_file_of_the_users_stays(cli, tmp_path, seed):
    chance, run, beside = random.Random(seed), tmp_path / "run", tmp_path / "beside"
    Path("data.csv").write_text("a,y\n" + "".join(f"{row / 40},{row % 2}\n" for row in range(40)))
    Path("job.yaml").write_text(CONFIG)
    assert cli("train", "job.yaml", "--model-dir", run)[0] == 0
    shutil.copytree(run, beside)
    Path("alias").symlink_to(run)
    Path("table").symlink_to("data.csv")
    os.link("data.csv", "hard.csv")
    theirs = {path: state_of(path) for path in (*tree(beside), *map(Path, ("data.csv", "job.yaml", "alias", "table")))}

    def scatter():
        folders = [run, *(Path(top, name) for top, names, _ in os.walk(run) for name in names)]
        path = chance.choice(sorted(item for item in folders if not item.is_symlink())) / chance.choice(NAMES)
        if os.path.lexists(path) or (path.name == "7.json" and path.parent.name in ("attempts", "journal")):
            return
        path.parent.mkdir(exist_ok=True)
        if chance.random() < 0.3:
            path.symlink_to(chance.choice([beside, beside / "checkpoints/4", tmp_path / "data.csv", "nowhere"]))
        else:
            path.write_text(str(chance.random()))
        theirs[path] = state_of(path)

    def place():
        return chance.choice([run, "run", "./run/", "alias", "beside/../run"])

    def output():
        return chance.choice(["table", "hard.csv", "./data.csv", "beside/run.json", "beside/checkpoints/4/task.json"])

    commands = [
        lambda: ("train", "job.yaml", "--model-dir", place(), "--overwrite"),
        lambda: ("train", "job.yaml", "--model-dir", place(), "-o", f"train.max_steps={chance.randrange(4, 12)}"),
        lambda: ("train", f"{place()}/resolved.yaml", "--overwrite", "-o", "train.max_steps=3"),
        lambda: ("evaluate", place(), "--name", "test", "--data", "table"),
        lambda: ("export", place()),
        lambda: ("export", place(), "--output", chance.choice(["beside", "beside/checkpoints/4", ".", place()])),
        lambda: ("predict", place(), chance.choice(["data.csv", "table"]), "--output", output()),
    ]
    succeeded = 0
    for command in chance.sample(commands * 2, 12):
        for _ in range(12):
            scatter()
        code, _, error = cli(*(arguments := command()))
        assert code == 0 or (code == 2 and arguments[0] != "train"), (arguments, error)
        succeeded += not code
        assert {path: state_of(path) for path in theirs if os.path.lexists(path)} == theirs, arguments
    assert succeeded >= 4 and mp.status(run)["state"] == "finished"


@pytest.mark.parametrize("part", ["", "checkpoints/10", "../link"])
def test_overwrite_refuses_to_delete_the_weights_that_it_starts_from(run, part):
    train(run)
    (run.parent / "link").symlink_to(run / "checkpoints/5")
    before = tree(run)
    with pytest.raises(mp.ConfigError, match="the very run that overwrite would delete"):
        overwrite(run, pretrain_weights=run / part)
    assert tree(run) == before


def test_checkpoints_may_be_a_link_to_another_disk_but_not_to_another_run(run, other, tmp_path):
    train(run)
    shutil.move(run / "checkpoints", disk := tmp_path / "disk")
    (run / "checkpoints").symlink_to(disk)
    (disk / "theirs.txt").write_text("kept")
    overwrite(run)
    assert sorted(os.listdir(disk)) == ["5", "theirs.txt"] and (run / "checkpoints").is_symlink()
    shutil.copytree(run, other, symlinks=True)
    with pytest.raises(mp.ConfigError, match="is a link to files of the run"):
        overwrite(other)
    assert on_disk(run) == [5]


def test_an_export_stays_whole_wherever_its_replacement_fails(run, tmp_path, monkeypatch):
    train(run)
    served, write = estimator(run).export(tmp_path / "served"), LocalFiles.write
    for fatal in range(1, 100):
        calls = iter(range(fatal - 1, -100, -1))

        def failing(*arguments, calls=calls):
            if not next(calls):
                raise KeyboardInterrupt
            write(*arguments)

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(LocalFiles, "write", failing)
            estimator(run).export(served)
            break
        mp.load(served, Plain())
    assert fatal > 4 and not [name for name in os.listdir(served) if name.startswith(".")]


def test_a_copy_of_the_resolved_config_never_overwrites_the_run_that_it_came_from(cli):
    Path("data.csv").write_text("a,y\n" + "".join(f"{row / 40},{row % 2}\n" for row in range(40)))
    Path("job.yaml").write_text(CONFIG)
    assert cli("train", "job.yaml")[0] == 0
    before, text = tree("runs/job"), Path("runs/job/resolved.yaml").read_text()
    Path("copy.yaml").write_text(text)
    Path("old.yaml").write_text(text.replace("\nrun:\n", "\nrun:\n  model_dir: runs/job\n"))
    assert cli("train", "copy.yaml", "--overwrite")[0] == 0 and on_disk("runs/copy")
    code, _, error = cli("train", "old.yaml", "--overwrite")
    assert code == 2 and "--model-dir" in error and tree("runs/job") == before


@pytest.mark.parametrize("rule", [{"early_stopping": mp.EarlyStopping("score", "max", patience=3)}, {}])
def test_the_step_that_status_calls_best_stays_on_disk_and_is_used_or_named(run, rule, caplog):
    task = Scripted(lambda step: -abs(step - 10))
    train(run, task, 40, mp.EvalSpec(eval_data(), **rule), config={"keep_checkpoint_max": 1})
    best = mp.status(run)["best"]["eval"]["step"]
    assert best in on_disk(run) and len(on_disk(run)) <= 2 < len(results(run))
    used = mp.load(run, task).steps
    assert used == best == 10 if rule else (used == best or f"and not {best}, the best by eval" in caplog.text)


def test_a_watch_restarted_with_one_flag_keeps_the_rest_of_its_rule(cli, tmp_path, run):
    (folder := tmp_path / "saved").mkdir()
    for step in range(1, 6):
        (folder / f"step={step}.ckpt").write_text(f'{{"accuracy": {1 / step}, "loss": {1 / step}}}')
    watch = ["watch", folder, "--run", "cat {checkpoint}", "--model-dir", run, "--once", "--settle=0", "--keep=1"]
    assert cli(*watch, "--metric", "accuracy", "--keep-best", 2)[0] == 0 and on_disk(run) == [1, 2, 5]
    for flags in (["--keep-best", 2], ["--metric", "accuracy"]):
        assert cli(*watch, *flags)[0] == 0 and on_disk(run) == [1, 2, 5]


def test_predict_replaces_neither_a_file_that_its_pattern_matches_nor_the_runs_data(cli):
    for name in ("data.csv", "new.csv"):
        Path(name).write_text("a,y\n" + "".join(f"{row / 40},{row % 2}\n" for row in range(40)))
    Path("job.yaml").write_text(CONFIG)
    assert cli("train", "job.yaml")[0] == 0
    for output in ("new.csv", "data.csv"):
        assert cli("predict", "runs/job", "ne*.csv", "--output", output)[0] == 2
        assert Path(output).read_text().startswith("a,y")


def test_a_rule_that_is_left_out_of_one_call_loses_no_best(run):
    task, config = Scripted(lambda step: -abs(step - 10)), {"keep_checkpoint_max": 1}
    for rule in ({"keep_best": mp.KeepBest("score", "max")}, {}, {}):
        train(run, task, 20, mp.EvalSpec(eval_data(), **rule), config=config)
        assert 10 in on_disk(run)
