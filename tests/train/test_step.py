import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import milepost as mp

from support import (
    Call,
    Noisy,
    Plain,
    at_step,
    estimator,
    eval_data,
    final,
    on_disk,
    points,
    task_with,
    train,
    train_data,
)


def by_hand(task, steps, *, clip=None, dtype=None, decay=None):
    torch.manual_seed(0)
    model = task.build_model()
    optimizer = task.build_optimizer(model)
    scheduler = task.build_scheduler(optimizer, steps)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    x, y = points().tensors
    for step in range(steps):
        rows = slice(step % 8 * 8, step % 8 * 8 + 8)
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = task.loss(model, (x[rows], y[rows])).mean()
        scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        for name, tensor in model.state_dict().items() if decay else ():
            average[name] = average[name].lerp(tensor, 1 - decay) if tensor.is_floating_point() else tensor
    return mp.fingerprint(model), mp.fingerprint(average) if decay else None


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({}, {}),
        ({"clip_norm": 0.5}, {"clip": 0.5}),
        ({"precision": "bf16"}, {"dtype": torch.bfloat16}),
        ({"precision": "fp16", "clip_norm": 0.5}, {"dtype": torch.float16, "clip": 0.5}),
        ({"ema_decay": 0.9, "ema_warmup": False}, {"decay": 0.9}),
    ],
)
def test_the_loop_equals_a_hand_written_one_bit_for_bit(run, settings, reference):
    train(run, Noisy(), 23, mp.EvalSpec(eval_data()), train_data(shuffle=False), **settings)
    assert final(run) == (23, by_hand(Noisy(), 23, **reference))


class Tokens(mp.Task):
    def build_model(self):
        return nn.Linear(4, 5)

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.5)

    def build_scheduler(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def loss(self, model, batch):
        total = F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction="sum")
        return mp.Loss(total, (batch[1] >= 0).sum(), {"half": total / 2})


def tokens(valid):
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(5, (len(valid), 20), generator=generator)
    targets[torch.arange(20) >= torch.tensor(valid)[:, None]] = -100
    return torch.randn(len(valid), 20, 4, generator=generator), targets


@pytest.mark.parametrize("valid", [[1, 3, 20, 0], [0, 1, 3, 20, 7], [0, 0, 0, 0, 2]])
def test_micro_batches_give_the_update_of_the_whole_batch(run, other, valid):
    logs = {}
    for path, parts in ((run, 1), (other, 4)):
        logs[parts] = log = []
        hook = Call(after_step=lambda ctx, log=log: log.extend([float(ctx.loss), float(ctx.outputs["half"])]))
        data = lambda parts=parts: mp.Batches(tokens(valid), 4, micro_batches=parts)  # noqa: E731
        train(path, Tokens(), 4, data=data, hooks=[hook], clip_norm=0.3, ema_decay=0.5)
    assert not mp.diff(run, other, tolerance=1e-6)
    assert not mp.diff(run, other, tolerance=1e-6, weights="ema")
    assert logs[4] == pytest.approx(logs[1]) and all(map(math.isfinite, logs[4]))


def test_a_mean_loss_is_weighted_by_the_size_of_each_micro_batch(run, other):
    task = task_with(loss=lambda self, model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    train(run, task, data=train_data(7), optimizer={"name": "sgd", "lr": 0.1})
    train(other, task, data=train_data(7, micro_batches=3), optimizer={"name": "sgd", "lr": 0.1})
    assert not mp.diff(run, other, tolerance=1e-6)


def poisoned(step):
    return Call(before_step=lambda ctx: ctx.batch[0].fill_(math.nan) if ctx.step + 1 == step else None)


def test_a_nan_loss_stops_the_run_and_names_the_step(run):
    with pytest.raises(mp.NonFiniteError, match="loss is nan at step 7"):
        train(run, Noisy(), hooks=[poisoned(7)])
    assert on_disk(run) == [5]
    assert mp.status(run)["state"] == "failed"


def test_a_skipped_step_leaves_weights_and_batch_norm_statistics_alone(run, caplog):
    seen = {}
    note = Call(after_step=lambda ctx: seen.update({ctx.step: mp.fingerprint(ctx.model)}))
    train(run, Noisy(), hooks=[poisoned(7), note], on_non_finite="skip")
    assert seen[7] == seen[6] != seen[8]
    assert "at step 7" in caplog.text and on_disk(run) == [5, 10]


def test_skipping_gives_up_when_no_step_is_finite(run):
    with pytest.raises(mp.NonFiniteError, match="100 skipped updates"):
        train(run, steps=500, hooks=[Call(before_step=lambda ctx: ctx.batch[0].fill_(math.nan))], on_non_finite="skip")


@pytest.mark.parametrize("clipping", [{}, {"clip_value": 1.0}, {"clip_norm": 1.0}])
def test_an_infinite_gradient_under_a_finite_loss_is_caught(run, clipping):
    spoil = at_step(2, lambda ctx: ctx.model[0].bias.register_hook(lambda gradient: gradient + math.inf))
    with pytest.raises(mp.NonFiniteError, match="gradient of the loss is not finite at step 3"):
        train(run, hooks=[spoil], **clipping)


def test_a_deferred_check_as_on_an_accelerator_still_names_the_step_and_saves_nothing(run, monkeypatch):
    from milepost.train.update import Updater

    build = Updater.__init__
    monkeypatch.setattr(Updater, "__init__", lambda *arguments: build(*arguments[:-1], 100))
    with pytest.raises(mp.NonFiniteError, match="at step 7"):
        train(run, steps=20, hooks=[poisoned(7)])
    assert on_disk(run) == [5]


def test_a_deferred_check_falls_on_the_steps_of_log_lines_whatever_saves_and_resumes_lie_between(run, monkeypatch):
    from milepost.train.update import Updater

    build, check, looks = Updater.__init__, Updater.check, set()
    monkeypatch.setattr(Updater, "__init__", lambda *arguments: build(*arguments[:-1], 10))
    monkeypatch.setattr(Updater, "check", lambda self: looks.add(self._step) or check(self))
    for steps in (3, 33):
        train(run, steps=steps, config={"save_checkpoints_steps": 14})
    assert looks == {10, 20, 30} | {3, 14, 28, 33}


def test_non_finite_weights_are_never_saved_and_push_nothing_out(run):
    spoil = at_step(10, lambda ctx: ctx.model[0].weight.data.fill_(math.inf))
    with pytest.raises(mp.NonFiniteError, match=r"0\.weight"):
        train(run, hooks=[spoil], config={"keep_checkpoint_max": 1})
    assert on_disk(run) == [5]


def test_a_mask_of_infinities_is_no_fault(run):
    def build_model(self):
        model = Plain().build_model()
        model.register_buffer("mask", torch.tensor([0.0, -math.inf]))
        return model

    task = task_with(build_model=build_model)
    train(run, task, evals=mp.EvalSpec(eval_data()), ema_decay=0.9)
    assert mp.load(run, task).mask.tolist() == [0.0, -math.inf]


def test_an_fp16_overflow_is_routine(run):
    seen = []
    task = task_with(loss=lambda self, model, batch: 50 * Plain().loss(model, batch))
    train(run, task, 20, hooks=[Call(after_step=lambda ctx: seen.append(mp.fingerprint(ctx.model)))], precision="fp16")
    assert seen[0] == seen[1] and seen[-2] != seen[-1]


class Adversarial(mp.Task):
    def build_model(self):
        return nn.ModuleDict({"maker": nn.Linear(8, 8), "critic": nn.Linear(8, 1)})

    def build_optimizer(self, model):
        return {name: torch.optim.Adam(part.parameters(), lr=0.01) for name, part in model.items()}

    def loss(self, model, batch):
        return -model["critic"](model["maker"](torch.randn_like(batch[0]))).mean()

    def critic_loss(self, model, batch):
        return -self.loss(model, batch) - model["critic"](batch[0]).mean()

    def train_step(self, model, step):
        step.update(self.critic_loss, "critic", name="critic_loss")
        step.update(self.loss, "maker")


def test_a_task_can_update_several_optimizers_in_turn_and_resume(run):
    task = Adversarial()
    for steps in (3, 8):
        train(run, task, steps, data=train_data(shuffle=False))
    torch.manual_seed(0)
    model = task.build_model()
    optimizers = task.build_optimizer(model)
    for x in points().tensors[0].split(8):
        for name, loss in (("critic", task.critic_loss), ("maker", task.loss)):
            optimizers[name].zero_grad()
            loss(model, [x]).backward()
            optimizers[name].step()
    assert final(run) == (8, (mp.fingerprint(model), None))


def test_sparse_gradients_train_and_resume(run, other):
    task = task_with(
        build_model=lambda self: nn.Embedding(3, 3, sparse=True),
        build_optimizer=lambda self, model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        loss=lambda self, model, batch: F.cross_entropy(model(batch[1]), batch[1]),
    )
    train(run, task, 9, clip_norm=0.1)
    for steps in (4, 9):
        train(other, task, steps, clip_norm=0.1)
    assert final(run) == final(other)


def test_lazy_modules_train_evaluate_and_resume(run, other):
    task = task_with(build_model=lambda self: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 3)))
    train(run, task, 9)
    for steps in (4, 9):
        metrics, _ = train(other, task, steps, mp.EvalSpec(eval_data()))
    assert final(run) == final(other) and "probe" in metrics.result.checks


def test_the_limits_on_epochs_and_time_and_a_hook_each_end_the_run(tmp_path):
    cases = {
        "max_epochs": {"max_epochs": 2},
        "max_secs": {"max_secs": 0.05},
        "hook": {"hooks": [at_step(7, lambda ctx: ctx.request_stop("enough"))]},
    }
    for reason, settings in cases.items():
        for _ in range(2):
            estimator(tmp_path / reason, save_checkpoints_epochs=1).train(train_data(10), **settings)
            status = mp.status(tmp_path / reason)
            assert (status["state"], status["ending"]["reason"]) == ("finished", reason)
    assert on_disk(tmp_path / "max_epochs") == [7, 14]
    assert on_disk(tmp_path / "hook") == [7]


def test_a_run_that_ran_out_of_time_stays_finished_until_it_gets_more(run):
    steps = []
    for secs in (0.05, 0.05, 1.0):
        train(run, steps=None, max_secs=secs, config={"save_checkpoints_secs": 0.2})
        steps.append(mp.status(run)["step"])
    assert steps[0] == steps[1] < steps[2] and len(on_disk(run)) > 2
