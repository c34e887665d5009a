import os
import pty
import re
import sys

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import milepost as mp

from support import Call, Crash, Plain, at_step, crash, eval_data, scores, task_with, train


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
