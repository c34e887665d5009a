"""Nothing hangs in silence, no child is left, and no cause is hidden."""

import contextlib
import ctypes
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import milepost as mp
from milepost.evaluate import watchdog
from milepost.runtime import signals

from support import Augmented, Call, at_step, eval_data, exported, on_disk, scored, train, wait_until

PROGRAM = """
import pickle, milepost as mp
from support import Plain, at_step, train_data
def fail(ctx):
    {}
def experiment():
    return mp.Estimator(Plain(), mp.RunConfig("run")), mp.TrainSpec(train_data(), 3, hooks=[at_step(2, fail)]), []
"""


def at_checkpoint(step, function):
    return [Call(start=lambda ctx: function() if ctx.step == step else None)]


def stuck_in_native_code():
    """As in a deadlock: no signal ends the wait, and Python's handlers never run."""
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(lock)


def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_hung_evaluation_is_reported_and_stopped_at_its_limit_and_blocks_no_other(run, caplog, monkeypatch):
    def hang():
        while True:
            with contextlib.suppress(Exception):
                time.sleep(600)

    monkeypatch.setattr(watchdog, "PATIENCE_SECS", 0.5)
    with pytest.raises(mp.EvaluationError, match=r"step 5: it took over 2 s \(max_secs\).*test_stuck.py, line"):
        train(run, evals=mp.EvalSpec(eval_data(), hooks=at_checkpoint(5, hang), max_secs=2, max_attempts=1))
    assert scored(run) == [10] and mp.status(run)["failures"][0]["cause"] == "timeout"
    assert "eval at step 5 has taken" in caplog.text and "and is in test_stuck.py" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("harm", [lambda: os.kill(os.getpid(), signal.SIGSEGV), stuck_in_native_code])
def test_what_kills_or_blocks_a_sidecar_never_reaches_the_trainer(run, spawn, harm):
    def job():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        settings = {"hooks": at_checkpoint(5, harm), "max_attempts": 1, "max_secs": 3}
        train(run, evals=mp.EvalSpec(eval_data(), when="sidecar", exporters=[mp.BestExporter()], **settings))

    trainer = spawn(job)
    assert trainer.wait(240) == 1 and "no result for step 5" in trainer.output and "test_stuck.py" in trainer.output
    assert scored(run) == exported(run, "best") == [10]


@pytest.mark.parametrize("hang", [lambda: time.sleep(600), stuck_in_native_code])
def test_a_second_sigterm_ends_the_process(run, spawn, tmp_path, hang):
    def job():
        signals._UNWIND_SECS = 0.2
        train(
            run, evals=mp.EvalSpec(eval_data(), hooks=at_checkpoint(5, lambda: ((tmp_path / "hung").touch(), hang())))
        )

    trainer = spawn(job)
    wait_until((tmp_path / "hung").exists)
    wait_until(lambda: not trainer.alive or os.kill(trainer.pid, signal.SIGTERM) or time.sleep(0.3))
    assert trainer.wait() == 143 and on_disk(run) == [5]


@pytest.mark.parametrize("sent", [[signal.SIGHUP] * 2, [signal.SIGUSR1], [signal.SIGTERM] * 2])
def test_other_stop_signals_and_an_echo_save_the_step(run, sent):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(mp.Interrupted) as stop:
            train(run, hooks=[at_step(3, lambda ctx: list(map(signal.raise_signal, sent)))])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert stop.value.code == 128 + sent[0] and on_disk(run) == [3]


def test_under_nohup_a_hangup_stays_ignored(run):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train(run, hooks=[at_step(3, lambda ctx: signal.raise_signal(signal.SIGHUP))])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert on_disk(run) == [5, 10]


def test_a_killed_watch_leaves_no_command_behind(run, tmp_path):
    (folder := tmp_path / "saved").mkdir()
    (folder / "step=1.ckpt").write_text("weights")
    command = f"sh -c 'sleep 600 & echo $! > {tmp_path}/pid; wait' sh {{checkpoint}}"
    line = [sys.executable, "-m", "milepost", "watch", folder, "--run", command, "--model-dir", run, "--settle=0"]
    with subprocess.Popen(line) as watcher:
        pid = int(wait_until((tmp_path / "pid").read_text))
        wait_until(lambda: len(psutil.Process(watcher.pid).children()) == 2)
        watcher.kill()
    assert wait_until(lambda: gone(pid))


def test_a_killed_trainer_leaves_no_stuck_worker_behind(run, spawn, tmp_path):
    class Stuck(Augmented):
        def __getitem__(self, index):
            if torch.utils.data.get_worker_info():
                (tmp_path / "pid").write_text(str(os.getpid()))
                time.sleep(600)
            return super().__getitem__(index)

    trainer = spawn(lambda: train(run, data=lambda: mp.Batches(Stuck(), 8, workers=1)))
    pid = int(wait_until((tmp_path / "pid").read_text))
    os.kill(trainer.pid, signal.SIGKILL)
    assert wait_until(lambda: gone(pid))


def test_a_loops_error_ends_its_workers_although_the_traceback_holds_them(run):
    class Failing(Augmented):
        def __getitem__(self, index):
            if index == 20:
                raise KeyError(index)
            return super().__getitem__(index)

    model, data = torch.nn.Linear(8, 3), torch.utils.data.DataLoader(Failing(36), 6, num_workers=1)
    before = set(multiprocessing.active_children())
    with pytest.raises(Exception, match="KeyError") as held, mp.Session(mp.RunConfig(run), model) as session:
        for x, _ in session.batches(data):
            model(x)
            assert set(multiprocessing.active_children()) > before
    assert held.tb and set(multiprocessing.active_children()) <= before


def test_an_error_of_the_users_own_is_not_taken_for_the_end_of_input_or_data(cli, run):
    Path("cut.py").write_text(PROGRAM.format('pickle.loads(b"")'))
    with pytest.raises(EOFError):
        cli("train", "cut.py")
    Path("pipe.py").write_text(PROGRAM.format('raise BrokenPipeError(32, "the tracker \\x1b[2J has gone")'))
    code, _, error = cli("train", "pipe.py")
    assert code == 1 and "the tracker ?[2J has gone (pipe.py, line 5)" in error

    class Ending(Augmented):
        def __getitem__(self, index):
            return super().__getitem__(index if index < 30 else next(iter(())))

    with pytest.raises(RuntimeError, match=r"raised StopIteration.*test_stuck\.py"):
        train(run, data=lambda: mp.Batches(Ending(), 8))


def test_status_names_the_error_of_the_rank_that_failed(run, jobs):
    def fail(ctx):
        if ctx.rank == 1:
            raise ValueError("the real cause")

    assert all(rank.wait() for rank in jobs.ranks(2, lambda: train(run, hooks=[at_step(3, fail)])))
    assert "rank 1 failed: ValueError: the real cause" in mp.status(run)["error"]


def test_a_run_goes_on_without_its_source_and_without_standard_error(run, other, monkeypatch):
    train(other, steps=5)
    train(run, resume=other)
    shutil.rmtree(other)
    monkeypatch.setattr(sys, "stderr", None)
    train(run, steps=15, resume=other)
    assert on_disk(run) == [10, 15]
