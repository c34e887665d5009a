import math
import os
import signal

import pytest
import torch
from torch.optim import lr_scheduler

import milepost as mp

from support import Call, Crash, Scripted, at_step, crash, eval_data, final, task_with, train


def rates(path, *arguments, hooks=(), **settings):
    seen = []
    train(
        path,
        *arguments,
        hooks=[Call(after_step=lambda ctx: seen.append(ctx.optimizer.param_groups[0]["lr"])), *hooks],
        **settings,
    )
    return seen


def test_warm_up_and_then_a_cosine(run):
    expected = [0.25, 0.5, 0.75, 1.0] + [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    assert rates(run, optimizer={"name": "sgd", "lr": 1.0}, schedule={"warmup_steps": 4}) == pytest.approx(expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total),
        lambda optimizer, total: lr_scheduler.CosineAnnealingLR(optimizer, total),
        lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total),
    ],
)
def test_past_its_horizon_a_schedule_holds_its_last_rate(run, build):
    task = task_with(build_scheduler=lambda self, optimizer, total: build(optimizer, total))
    last = rates(run, task, 10)[-1]
    assert last > 0 and rates(run, task, 14) == [last] * 4 and rates(run, task, 16) == [last] * 2


def test_schedule_steps_stretches_a_schedule(run, other):
    rates(run, schedule="cosine")
    assert rates(run, steps=20, schedule="cosine", schedule_steps=20) == rates(other, steps=20, schedule="cosine")[10:]


@pytest.mark.parametrize("schedule", [None, {"name": "step", "milestones": [3, 12], "factor": 0.5}])
def test_a_changed_rate_is_applied_and_the_optimizer_keeps_its_moments(run, other, caplog, schedule):
    rates(run, optimizer={"lr": 0.01}, schedule=schedule)
    counts = []
    count = Call(after_step=lambda ctx: counts.append(int(next(iter(ctx.optimizer.state.values()))["step"])))
    resumed = rates(run, steps=15, optimizer={"lr": 0.5}, schedule=schedule, hooks=[count])
    assert resumed == rates(other, steps=15, optimizer={"lr": 0.5}, schedule=schedule)[10:]
    assert counts == [11, 12, 13, 14, 15] and "lr from 0.01 to 0.5" in caplog.text


class Stalling(Scripted):
    def build_scheduler(self, optimizer, total_steps):
        return lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=1)


def test_a_plateau_scheduler_follows_inline_results_whatever_interrupts_the_run(run, other):
    arguments = Stalling(lambda step: min(step, 10)), 35, mp.EvalSpec(eval_data(), plateau_metric="score")
    assert rates(other, *arguments) == [0.01] * 20 + [0.005] * 10 + [0.0025] * 5
    with pytest.raises(mp.Interrupted):
        train(run, *arguments, hooks=[at_step(13, lambda ctx: os.kill(os.getpid(), signal.SIGTERM))])
    with pytest.raises(Crash):
        train(run, *arguments, hooks=[at_step(21, crash)])
    train(run, *arguments)
    assert final(run) == final(other)


def test_a_plateau_scheduler_without_inline_results_is_refused(run):
    with pytest.raises(mp.ConfigError, match="needs an inline evaluation"):
        train(run, schedule="plateau", evals=mp.EvalSpec(eval_data(), when="after"))


def test_the_horizon_in_epochs_is_converted_to_steps(run):
    seen = []
    train(run, task_with(build_scheduler=lambda self, optimizer, total: seen.append(total)), None, max_epochs=3)
    assert seen == [24]


def test_an_average_of_half_precision_weights_still_moves(run):
    task = task_with(
        build_model=lambda self: torch.nn.Linear(8, 3).bfloat16(),
        loss=lambda self, model, batch: model(batch[0].bfloat16()).sum() * 0,
    )
    fill = Call(start=lambda ctx: ctx.model.weight.data.add_(0.25))
    train(run, task, 200, hooks=[fill], ema_decay=0.999, ema_warmup=False, config={"save_checkpoints_steps": 200})
    gap = mp.load(run, task, weights="raw").weight.float() - mp.load(run, task, weights="ema").weight.float()
    assert gap.mean().item() == pytest.approx(0.25 * 0.999**200, abs=0.003)


def test_a_new_length_under_an_old_schedule_gets_a_warning(run, caplog):
    with pytest.raises(Crash):
        train(run, steps=100, schedule="cosine", hooks=[at_step(7, crash)])
    train(run, steps=10, schedule="cosine")
    train(run, steps=101, schedule="cosine")
    assert "is cut short" in caplog.text and "holds its last rate" in caplog.text


def test_a_rate_that_a_hook_set_survives_a_change_of_another_setting(run):
    train(run, optimizer="adamw", hooks=[at_step(2, lambda ctx: ctx.optimizer.param_groups[0].update(lr=0.5))])
    assert rates(run, steps=11, optimizer={"weight_decay": 0.2}) == [0.5]
