import pytest
import torch

import milepost as mp

from support import Call, train


def rates(steps, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler, seen = mp.ScheduleSpec(**settings).build(optimizer, steps), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(seen)


def test_the_shapes_that_other_tools_have():
    assert rates(3, name="constant", warmup_steps=2, warmup_start=0.5) == [0.5, 0.75, 1]
    assert rates(4, name="step", milestones=[1, 3], levels=[0.5, 0.4]) == [1, 0.5, 0.5, 0.4]
    assert rates(5, name="exponential", period=2, factor=0.5, final_factor=0.3) == [1, 1, 0.5, 0.5, 0.3]
    assert rates(4, name="cosine", period=2) == [1, 0.5, 0, 0]


def test_epochs_stay_where_they_are_when_a_run_is_extended(run):
    seen = []
    schedule = mp.ScheduleSpec("step", unit="epochs", milestones=[2], warmup_epochs=0.25, warmup_start=0)
    hook = Call(before_step=lambda ctx: seen.extend(item.param_groups[0]["lr"] for item in ctx.optimizers.values()))
    for steps in (11, 18):  # An epoch has 8.
        train(run, steps=steps, optimizer=mp.OptimizerSpec("sgd", lr=0.1), schedule=schedule, hooks=[hook])
    assert seen == pytest.approx([0, 0.05] + [0.1] * 14 + [0.01] * 2)
