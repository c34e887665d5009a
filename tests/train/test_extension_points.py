"""Schedulers by epoch, hooks around epochs, updates and saves, gradients in evaluation, and a task's own attributes."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import milepost as mp

from support import Call, Crash, Noisy, Plain, at_step, crash, eval_data, final, points, results, task_with, train


class ByEpoch(Plain):
    scheduler_interval = "epoch"

    def build_scheduler(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)


@pytest.mark.parametrize("stream", [False, True], ids=["indexed", "a stream"])
def test_a_scheduler_and_a_hook_act_once_for_each_epoch_across_a_failure(run, other, stream):
    class Note(mp.Hook):
        def __init__(self):
            self.state = {"rates": [], "epochs": []}

        def after_step(self, ctx):
            self.state["rates"].append(ctx.optimizer.param_groups[0]["lr"])

        def after_epoch(self, ctx):
            self.state["epochs"].append((ctx.epoch, ctx.step))

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    def go(path, *hooks):
        def data():
            return iter(mp.Batches(points(40), 8)) if stream else mp.Batches(points(40), 8)

        with contextlib.suppress(Crash):
            train(path, ByEpoch(), None, data=data, max_epochs=3, hooks=[note := Note(), *hooks])
        return note.state

    go(run, at_step(7, crash))
    found = go(run)
    assert found == go(other) and final(run) == final(other) and found["epochs"] == [(0, 5), (1, 10), (2, 15)]
    assert found["rates"] == pytest.approx([rate for rate in (0.01, 0.0075, 0.0025) for _ in range(5)])


def test_a_hook_sees_unscaled_gradients_before_they_are_clipped_and_may_change_them(run):
    seen = []

    def look(ctx):
        seen.append(torch.cat([item.grad.flatten() for item in ctx.model.parameters()]).norm().item())
        ctx.model[0].weight.grad = None

    hook = Call(start=lambda ctx: seen.append(ctx.model[0].weight.clone()), before_optimizer_step=look)
    logged = Call(after_step=lambda ctx: seen.append(ctx.model[0].weight.clone()))
    train(run, steps=1, hooks=[hook, logged], clip_norm=1e-3, precision="fp16")
    before, norm, after = seen
    assert 0.05 < norm < 5 and before.equal(after)


class ScheduleFree(Noisy):
    def build_optimizer(self, model):
        (optimizer := pytest.importorskip("schedulefree").AdamWScheduleFree(model.parameters(), 0.05)).train()
        return optimizer

    def build_scheduler(self, optimizer, total_steps):
        return None


def test_a_schedule_free_optimizer_is_saved_scored_and_resumed_at_its_average(run, other, caplog):
    def at_the_end(ctx):
        ctx.optimizer.eval()
        x, y = points(37, 1).tensors
        live.extend([mp.fingerprint(ctx.model), F.cross_entropy(ctx.model.eval()(x), y).item()])

    live, spec = [], mp.EvalSpec(eval_data())
    metrics, _ = train(
        other, ScheduleFree(), 12, spec, hooks=[Call(end=at_the_end)], config={"save_checkpoints_steps": 99}
    )
    assert [final(other)[1][0], pytest.approx(metrics["loss"])] == live
    with pytest.raises(Crash):
        train(run, ScheduleFree(), 12, spec, hooks=[at_step(7, crash)])
    train(run, ScheduleFree(), 12, spec)
    assert final(run) == final(other) and "not exact" not in caplog.text
    data = mp.TrainSpec(lambda: mp.Batches(points(), 8, shuffle=True), 12)
    replayed = mp.verify(mp.Estimator(ScheduleFree(), mp.RunConfig(run, device="cpu")), data, replay=True)
    assert replayed.ok and "replay" in replayed.verdicts[-1].checks


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_what_a_hook_does_before_a_save_is_saved_and_never_trained_on(run, other, jobs, ranks):
    def program():
        calls, live = [], []
        config = {"train_distribute": "fsdp"}
        zeroing = Call(
            before_save=lambda ctx: ctx.model[0].bias.data.zero_(), after_save=lambda ctx: calls.append(ctx.step)
        )
        note = Call(end=lambda ctx: live.append(mp.fingerprint(ctx.model)))
        for steps in (7, 10):
            train(run, Noisy(), steps, hooks=[zeroing, note], config=config)
        train(other, Noisy(), 10, hooks=[note], config=config)
        return calls, live

    calls, live = jobs.run(ranks, program)[0]
    assert calls == [5, 7, 10] and live[1] == live[2] and not mp.load(run, Noisy())[0].bias.any()


class Physical(mp.Task):
    """It fits a function by its slope."""

    def build_model(self):
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, model, batch):
        x = batch[0].clone().requires_grad_()
        return (torch.autograd.grad(model(x).sum(), x, create_graph=True)[0] - 1).square().mean(1)


def test_an_evaluation_keeps_gradients_by_setting_and_is_proved(run):
    with pytest.raises(mp.ConfigError, match="failed in a trial"):
        train(run, Physical(), evals=mp.EvalSpec(eval_data()))
    metrics, _ = train(run, Physical(), evals=mp.EvalSpec(eval_data(), gradients=True))
    expected = Physical().loss(mp.load(run, Physical()), points(37, 1).tensors).mean().item()
    assert metrics["loss"] == pytest.approx(expected) and "probe" in results(run)[-1]["checks"]


CONFIG = "task: {kind: 'own.py:Own'}\ndata: {train: 'own.py:data'}\ntrain: {max_steps: 2}\n"
OWN = """
import torch, milepost as mp
def data():
    return torch.zeros(40, 2), torch.zeros(40, 1)
class Own(mp.Task):
    def build_model(self):
        return torch.nn.Linear(2, 1)
    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square()
"""


@pytest.mark.parametrize(
    ("members", "batch_size"),
    [
        ("defaults = {'width': 8}; infer = 3; data_options = ['a']; several_paths = eval_fraction = sync_bn = 'x'", 32),
        ("def defaults(self, width): raise NotImplementedError", 32),
        ("def defaults(self): return {'batch_size': 5}", 5),
        ("def config_defaults(self): return {'batch_size': 7}", 7),
    ],
)
def test_a_tasks_own_attributes_mean_nothing_to_a_config(run, cli, tmp_path, members, batch_size):
    (tmp_path / "own.py").write_text(f"{OWN}    {members}\n")
    (tmp_path / "own.yaml").write_text(CONFIG)
    code, _, error = cli("train", "own.yaml", "--model-dir", run)
    assert code == 0 and f"batch_size: {batch_size}\n" in (run / "resolved.yaml").read_text(), error


def test_a_task_gets_its_state_methods_from_any_base_class(run):
    class Counting:
        seen = 0

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    class Mixed(Plain, Counting):
        def loss(self, model, batch):
            self.seen += model.training
            return super().loss(model, batch)

    train(run, Mixed(), 5)
    train(run, task := Mixed(), 7)
    assert task.seen == 7
    with pytest.raises(mp.ConfigError, match="both state_dict and load_state_dict"):
        train(run, task_with(state_dict=lambda self: {}))
