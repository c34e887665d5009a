"""Every checkpoint of another trainer gets one result, whatever that trainer does to its files."""

import errno
import json
import os
import shutil
import tempfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import milepost as mp
from milepost.run.directory import Run
from milepost.run.leases import Leases

from support import Plain, estimator, eval_data, on_disk, scored, train, tree, wait_until

CAT = "cat {checkpoint}"


def save(folder, step, loss=None):
    """An archive, as torch.save writes. An earlier one of that step is overwritten in place."""
    with zipfile.ZipFile(path := folder / f"step={step}.ckpt", "w") as archive:
        archive.writestr("metrics", json.dumps({"loss": step if loss is None else loss}))
    return path


def read(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("metrics"))


def once(folder, run, score=read, **settings):
    return mp.watch(folder, score, run, once=True, **{"settle_secs": 0, **settings})


def losses(results):
    return {result.step: result.metrics["loss"] for result in results}


class Gated:
    """Scores only once it is let."""

    def __init__(self):
        self.entered, self.let, self.calls = threading.Event(), threading.Event(), []

    def __call__(self, path):
        self.calls.append(metrics := read(path))
        self.entered.set()
        assert self.let.wait(60)
        return metrics


def test_pinning_goes_on_while_a_checkpoint_is_scored(watching, folder, run):
    finish = watching(score := Gated(), keep_best=mp.KeepBest("loss", count=2), keep_checkpoint_max=1)
    for step in range(1, 9):
        path = save(folder, step, abs(step - 3.25))
        wait_until(lambda: step in on_disk(run))  # noqa: B023
        assert path.samefile(run / "checkpoints" / str(step) / path.name)
        path.unlink()
    assert score.entered.wait(60)
    status = mp.status(run)
    assert (status["state"], [item["state"] for item in status["backlog"]]) == (
        "running",
        ["running"] + ["waiting"] * 7,
    )
    score.let.set()
    expected = {step: abs(step - 3.25) for step in range(1, 9)}
    assert losses(finish()) == expected
    assert [call["loss"] for call in score.calls] == list(expected.values())
    status = mp.status(run)
    assert (status["state"], status["best"]["eval"]["step"], on_disk(run)) == ("finished", 3, [3, 4, 8])
    assert read(status["checkpoints"][0]["path"]) == {"loss": 0.25}
    events = EventAccumulator(str(run / "eval")).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == expected


def test_a_restart_repeats_nothing_and_changes_nothing_in_the_folder(folder, run):
    def state():
        return {file: (data, file.stat().st_mtime_ns, file.stat().st_mode) for file, data in tree(folder).items()}

    (score := Gated()).let.set()
    for step in (1, 2, 3):
        save(folder, step)
    once(folder, run, score, keep_best=mp.KeepBest(), keep_checkpoint_max=1)
    save(folder, 4)
    os.utime(folder / "step=2.ckpt")
    before = state()
    assert losses(once(folder, run, score)) == {1: 1, 2: 2, 3: 3, 4: 4}
    assert (len(score.calls), state(), mp.status(run)["watched"]["overwritten"]) == (4, before, [])
    assert on_disk(run) == [1, 4], "the rules of the first start still hold"


def test_a_changed_command_scores_again_all_that_can_still_be_had(folder, run):
    for step in (1, 2, 3, 4):
        save(folder, step)
    once(folder, run, keep_checkpoint_max=1)
    for step in (1, 2, 4):  # The best and the newest are pinned.
        (folder / f"step={step}.ckpt").unlink()
    assert losses(once(folder, run, lambda path: {"loss": -read(path)["loss"]})) == {1: -1, 3: -3, 4: -4}
    assert [item["step"] for item in mp.status(run)["evaluations"] if not item["current"]] == [1, 2, 3, 4]


def test_several_watchers_share_the_work(watching, folder, run):
    first, second, other = Gated(), Gated(), []
    finishes = [watching(first), watching(second), watching(lambda path: other.append(path) or {"n": 1}, name="b")]
    with pytest.raises(mp.RunBusyError, match="another command"):
        mp.watch(folder, read, run, once=True)
    for step in range(1, 9):
        save(folder, step)
    assert first.entered.wait(60) and second.entered.wait(60)
    first.let.set()
    second.let.set()
    assert [[result.step for result in finish()] for finish in finishes] == [list(range(1, 9))] * 3
    assert sorted(call["loss"] for call in first.calls + second.calls) == list(range(1, 9))
    assert (len(other), mp.status(run)["state"]) == (8, "finished")


def test_a_file_that_is_cut_short_waits_however_long_it_rests(folder, run, caplog):
    data = save(folder, 2).read_bytes()
    save(folder, 1)
    (folder / "step=2.ckpt").write_bytes(data[:-30])
    assert losses(once(folder, run)) == {1: 1}
    assert "step=2.ckpt is cut short" in caplog.text
    (folder / "step=2.ckpt").write_bytes(data)
    assert losses(once(folder, run)) == {1: 1, 2: 2}


def test_a_file_of_an_unknown_format_waits_for_its_writer(folder, run, caplog):
    with (folder / "step=1.ckpt").open("w") as file:
        file.write('{"loss": ')
        file.flush()
        assert once(folder, run, CAT) == []
        file.write("3}")
    assert "open for writing" in caplog.text
    assert losses(once(folder, run, CAT)) == {1: 3}


def test_a_file_that_is_cleaned_up_while_it_settles_is_not_lost(watching, folder, run):
    finish = watching(CAT, settle_secs=1)
    (first := folder / "step=1.ckpt").write_text('{"loss"')
    wait_until(lambda: any(link.resolve() == first for link in Path("/proc/self/fd").iterdir()))
    (folder / "step=2.ckpt").write_text('{"loss": 2}')
    first.write_text('{"loss": 1}')
    first.unlink()
    assert losses(finish()) == {1: 1, 2: 2}


def test_a_checkpoint_that_vanishes_before_it_is_whole_is_missed(watching, folder, run, cli):
    (folder / "step=1.ckpt").write_bytes(save(folder, 1).read_bytes()[:-30])
    save(folder, 2)
    finish = watching(read)
    wait_until(lambda: scored(run))
    (folder / "step=1.ckpt").unlink()
    assert losses(finish()) == {2: 2}
    assert mp.status(run)["skips"] == [{"name": "eval", "step": 1, "reason": "missed"}]
    assert "missed: 1" in cli("status", run)[1]
    assert cli("report", run, "--output", "report.html")[0] == 0
    assert "missed" in Path("report.html").read_text()


def test_what_tensorflow_lists_or_numbers_and_has_deleted_is_missed(folder, run):
    def keep(*steps, listed):
        shutil.rmtree(folder)
        folder.mkdir()
        for name in (f"ckpt-{step}.{part}" for step in steps for part in ("index", "data-00000-of-00001")):
            (folder / name).write_text(name)
        (folder / "checkpoint").write_text("".join(f'all_model_checkpoint_paths: "/a/ckpt-{n}"\n' for n in listed))
        once(folder, run, lambda path: {"loss": 1})

    keep(2, 3, listed=[1, 2, 3])
    keep(6, 7, listed=[3, 6, 7])
    assert (scored(run), [skip["step"] for skip in mp.status(run)["skips"]]) == ([2, 3, 6, 7], [1, 4, 5])


def test_a_checkpoint_overwritten_in_place_gets_the_result_of_what_it_now_is(watching, folder, run):
    save(folder, 1, "old")
    finish = watching(score := Gated())
    assert score.entered.wait(60)
    save(folder, 1, 10)  # While it is being scored.
    score.let.set()
    wait_until(lambda: scored(run))
    save(folder, 1, 200)  # After it was.
    wait_until(lambda: len(scored(run)) == 2)
    later = save(folder, 2)
    assert losses(finish()) == {1: 200, 2: 2}
    status = mp.status(run)
    assert [(item["metrics"]["loss"], item["current"]) for item in status["evaluations"]][:2] == [
        (10, False),
        (200, True),
    ]
    assert (status["watched"]["overwritten"], status["failures"]) == ([1], [])
    assert later.stat().st_nlink == 1, "a trainer that overwrites gets copies"


def test_a_reader_that_stays_open_sees_a_step_that_was_saved_again(folder, run):
    save(folder, 1)
    once(folder, run)
    mp.status(reader := Run(run))  # As `status --watch` and `report --serve` keep one.
    save(folder, 1, 200)
    once(folder, run)
    assert [item["metrics"]["loss"] for item in mp.status(reader)["evaluations"] if item["current"]] == [200]


@pytest.mark.parametrize("examples", [True, 2**70])
def test_a_metric_named_examples_that_is_no_count_is_scored_once(folder, run, examples):
    calls = []

    def score(path):
        calls.append(path)
        if len(calls) > 1:
            pytest.fail("its result could not be read back, and this would never end")
        return {"loss": 1, "examples": examples}

    save(folder, 1)
    assert [result.examples for result in once(folder, run, score)] == [0]


def test_a_header_that_names_no_watched_folder_is_called_damaged(folder, run):
    save(folder, 1)
    once(folder, run)
    (run / "run.json").write_text(json.dumps({"format": 1, "watched": {"pattern": None}}))
    with pytest.raises(mp.DamagedError, match="`watched`"):
        once(folder, run)


def test_a_score_of_bytes_that_changed_under_it_is_never_recorded(folder, run):
    def score(path):
        metrics = read(path)
        save(folder, 1, 50) if metrics == {"loss": 1} else None
        return metrics

    save(folder, 1)
    assert losses(once(folder, run, score)) == {1: 50}
    assert scored(run) == [1]


def test_a_sweep_cannot_take_a_pin_that_replaces_what_a_killed_deleter_left(watching, folder, run, monkeypatch):
    save(folder, 2)
    finish = watching(read)
    wait_until(lambda: scored(run))
    sweeper, acquire, refused = Run(run), Leases.acquire, threading.Event()
    remove = sweeper.store.remove_folder

    def note_refusals(leases, name, **note):
        if (lease := acquire(leases, name, **note)) is None and threading.current_thread().name.startswith(
            "milepost-pin"
        ):
            refused.set()
        return lease

    def remove_late(place):
        save(folder, 1)
        wait_until(lambda: refused.is_set() or (run / "watched/seen/1.json").exists())
        remove(place)

    monkeypatch.setattr(Leases, "acquire", note_refusals)
    monkeypatch.setattr(sweeper.store, "remove_folder", remove_late)
    (run / "checkpoints/1").mkdir()
    sweeper.tidy()
    assert (losses(finish()), on_disk(run)) == ({1: 1, 2: 2}, [1, 2])


def test_on_another_file_system_a_pin_is_a_copy(run, tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        save(Path(elsewhere), 1)
        assert losses(once(elsewhere, run)) == {1: 1}
    assert read(mp.status(run)["checkpoints"][0]["path"]) == {"loss": 1}


def test_a_full_disk_is_reported_and_leaves_no_half_pin(folder, run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(folder, 1)
    with monkeypatch.context() as patch, pytest.raises(mp.StoreError, match=r"step=1.ckpt is not pinned.*No space"):
        patch.setattr(os, "rename", full)
        once(folder, run)
    assert (mp.status(run)["state"], list(run.rglob("*.ckpt"))) == ("failed", [])
    assert losses(once(folder, run)) == {1: 1}


def test_a_failure_keeps_its_pin_blocks_no_other_and_is_tried_again(folder, run):
    broken = {2}

    def score(path):
        return {"loss": torch.tensor(1 / (read(path)["loss"] not in broken)), "per": {"cat": np.float32(0.5)}}

    for step in (1, 2, 3):
        save(folder, step)
    with pytest.raises(mp.EvaluationError, match="no result for step 2: ZeroDivisionError"):
        once(folder, run, score, keep_checkpoint_max=1, max_attempts=2)
    assert (scored(run), on_disk(run), mp.status(run)["failures"][0]["attempts"]) == ([1, 3], [1, 2, 3], 2)
    broken.clear()
    assert [result.metrics for result in once(folder, run, score)] == [{"loss": 1.0, "per/cat": 0.5}] * 3


def test_a_mistyped_metric_deletes_no_pin(folder, run):
    for step in (1, 2):
        save(folder, step)
    with pytest.raises(mp.EvaluationError, match="Did you mean loss"):
        once(folder, run, keep_best=mp.KeepBest("los", "min"), keep_checkpoint_max=1, max_attempts=1)
    assert on_disk(run) == [1, 2]
    once(folder, run, keep_best=mp.KeepBest("loss"))
    with pytest.raises(mp.ConfigError, match="Did you mean loss"):
        once(folder, run, keep_best=mp.KeepBest("los", "min"))
    assert (on_disk(run), mp.status(run)["state"]) == ([1, 2], "finished")


def test_a_watch_may_begin_before_the_folder_and_end_when_idle(folder, run, caplog):
    def until():
        if "does not exist" in caplog.text and not folder.exists():
            folder.mkdir()
            save(folder, 1)
        return False

    folder.rmdir()
    assert losses(mp.watch(folder, read, run, until=until, idle_secs=0.5)) == {1: 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"DIR": "savd"}, "savd does not exist. Did you mean"),
        ({"DIR": "saved/step=1.ckpt"}, "is a file"),
        ({"DIR": "logs"}, "logs/v0: watch that"),
        ({"DIR": "logs/v0/odd"}, "only net.bin. Say how they are named"),
        ({"DIR": "memory://saved"}, "on a file system"),
        ({"--model-dir": "saved/run"}, "lies in the other"),
        ({"--model-dir": "."}, "lies in the other"),
        ({"--run": "cat"}, "--run must have {checkpoint}"),
        ({"--run": "cat '{checkpoint}"}, "no closing quotation"),
        ({"--run": "cat {checkpoint} | tail"}, "no shell"),
        ({"--run": "A=1 cat {checkpoint}"}, "begin with `env`"),
        ({"--pattern": "a.pt"}, "--pattern must be"),
        ({"--pattern": "a{step}.pt"}, "fits the pattern"),
        ({"--metric": "novelty"}, "--mode is required"),
        ({"--keep-best": "0"}, "--keep-best must be greater than 0"),
        ({"--timeout": "nan"}, "--timeout must"),
        ({"--name": "a/b"}, "--name must be"),
    ],
)
def test_wrong_usage_is_refused_before_anything_is_written(cli, folder, tmp_path, changes, message):
    (tmp_path / "logs/v0/odd").mkdir(parents=True)
    (tmp_path / "logs/v0/odd/net.bin").touch()
    save(folder, 1)
    save(tmp_path / "logs/v0", 1)
    before, given = set(tmp_path.rglob("*")), {"DIR": "saved", "--run": CAT, "--model-dir": "run", **changes}
    code, _, error = cli("watch", given.pop("DIR"), "--once", *(word for pair in given.items() for word in pair))
    assert (code, message in error, set(tmp_path.rglob("*"))) == (2, True, before), error


def test_a_watched_run_and_a_trained_one_are_not_taken_for_each_other(cli, folder, run, other, tmp_path):
    save(folder, 1)
    once(folder, run)
    before = tree(run)
    for line in (
        ["verify", run],
        ["evaluate", run],
        ["evaluate", run, "--follow"],
        ["predict", run, folder],
        ["diff", run, run],
    ):
        code, _, error = cli(*line)
        assert (code, "was made by `milepost watch`" in error) == (2, True), (line, error)
    for call in (
        lambda: train(run),
        lambda: estimator(run).evaluate(eval_data()),
        lambda: mp.evaluate_run(estimator(run), mp.EvalSpec(eval_data()), follow=True),
        lambda: mp.load(run / "checkpoints/1", Plain()),
    ):
        with pytest.raises(mp.ConfigError, match="another trainer's checkpoint"):
            call()
    assert tree(run) == before
    train(other, steps=1)
    shutil.copytree(folder, tmp_path / "second")
    for places, message in [
        ((folder, other), "a run that Milepost trained"),
        ((other, run), "is a Milepost run"),
        ((tmp_path / "second", run), "holds the results of"),
    ]:
        with pytest.raises(mp.ConfigError, match=message):
            once(*places)
