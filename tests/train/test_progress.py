import os
import pty
import re
import signal
import sys
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import milepost as mp
from milepost.run.logs.attempts import read_attempts
from milepost.storage.opening import open_files

from support import (
    Call,
    Crash,
    Plain,
    Scripted,
    at_step,
    crash,
    estimator,
    eval_data,
    scores,
    task_with,
    train,
    train_data,
)


def curve(folder, tag):
    events = [event for file in sorted(folder.iterdir()) for event in LegacyEventFileLoader(str(file)).Load()]
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag]


def test_a_log_line_has_each_loss_the_rate_the_times_and_the_eta(run, capsys):
    def loss(self, model, batch):
        total = Plain().loss(model, batch).sum()
        return mp.Loss(total, len(batch[0]), {"box": total / 4})

    train(run, task_with(loss=loss), config={"log_step_count_steps": 4})
    pattern = r"step (\d+)/10  box [\d.]+  loss [\d.]+  lr 0.01  [\d.]+ ms/step  data [\d.]+ ms  \d+ examples/s  ETA 0:"
    assert re.findall(pattern, capsys.readouterr().err) == ["4", "8", "10"]


def test_a_terminal_gets_a_bar_in_place_of_lines(run, monkeypatch):
    ours, theirs = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "150")
    with open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        train(run, config={"log_step_count_steps": 2})
        shown = os.read(ours, 2**16).decode()
    os.close(ours)
    assert "━" in shown and "step 10/10" in shown


def test_events_have_a_folder_per_evaluation_and_no_step_twice_after_a_resume(run):
    losses = {}
    hook = Call(after_step=lambda ctx: (ctx.log("mine", ctx.step * 2), losses.update({ctx.step: float(ctx.loss)})))
    evals = [mp.EvalSpec(eval_data()), mp.EvalSpec(eval_data(seed=2), name="other")]
    for step in (3, 9, 14):
        with pytest.raises(Crash):
            train(run, steps=15, evals=evals, hooks=[hook, at_step(step, crash)], config={"save_summary_steps": 1})
    train(run, steps=15, evals=evals, hooks=[hook], config={"save_summary_steps": 1})
    assert curve(run / "train", "loss") == list(losses.items())
    assert curve(run / "train", "mine") == [(step, step * 2) for step in range(1, 16)]
    for folder, name in (("eval", "eval"), ("eval_other", "other")):
        assert curve(run / folder, "accuracy") == [(step, metrics["accuracy"]) for step, metrics in scores(run, name)]


def test_every_attempt_is_recorded_with_how_it_ended(run, spawn):
    def send(number):
        return lambda ctx: os.kill(os.getpid(), number)

    with pytest.raises(Crash):
        train(run, steps=20, hooks=[at_step(7, crash)])
    assert spawn(lambda: train(run, steps=20, hooks=[at_step(8, send(signal.SIGKILL))])).wait() == -signal.SIGKILL
    with pytest.raises(mp.Interrupted):
        train(run, steps=20, hooks=[at_step(12, send(signal.SIGTERM))])
    train(run, steps=20)
    train(run, steps=20)  # Finished already, so this is no attempt.
    attempts = read_attempts(open_files(run))
    assert [(item.first_step, item.outcome) for item in attempts] == [
        (0, "failed"),
        (5, None),
        (5, "interrupted"),
        (12, "finished"),
    ]
    assert [item.step for item in attempts if item.outcome] == [7, 12, 20]
    assert attempts[0].detail.startswith("Crash") and attempts[3].detail == "max_steps is 20"
    mp.train_and_evaluate(estimator(run), mp.TrainSpec(train_data(), 5), overwrite=True)
    assert len(read_attempts(open_files(run))) == 1


def test_time_is_booked_to_what_took_it(run, monkeypatch):
    """Each kind of work moves the clock on by an amount of its own, which dwarfs the real time."""
    ahead = [0]
    for clock in (time.monotonic, time.perf_counter):
        monkeypatch.setattr(time, clock.__name__, lambda real=clock: real() + ahead[0])

    def spend(hours):
        ahead[0] += hours * 3600
        return 0.0

    def collate(examples):
        spend(1 if started else 0)
        return torch.utils.data.default_collate(examples)

    started = []
    hook = Call(start=started.append, after_step=lambda ctx: spend(2), end=lambda ctx: spend(7))
    hook.state_dict, hook.load_state_dict = lambda: {"spent": spend(3 if started else 0)}, lambda state: None
    data = train_data(collate_fn=collate)
    train(run, Scripted(lambda step: spend(50)), evals=mp.EvalSpec(eval_data()), hooks=[hook], data=data)
    (attempt,) = read_attempts(open_files(run))
    hours = {name: round(seconds / 3600) for name, seconds in attempt.seconds.items()}
    assert hours == {"data": 10, "step": 20, "save": 6, "evaluation": 100, "other": 7}
