"""A finished run answers only for the program that trained it."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import milepost as mp

from support import Augmented, Call, Plain, eval_data, points, results, train, train_data, tree


class Tuned(Plain):
    def __init__(self, lr=0.01, act=nn.ReLU, dropout=0.1, noise=0.0, smoothing=0.0, warmup=4, label="a", sign=1):
        self.lr, self.act, self.dropout, self.noise, self.smoothing = lr, act, dropout, noise, smoothing
        self.warmup, self.label, self.sign = warmup, label, sign

    def build_model(self):
        return nn.Sequential(nn.Linear(8, 16), self.act(), nn.Dropout(self.dropout), nn.Linear(16, 3))

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=self.lr)

    def build_scheduler(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / self.warmup, 1))

    def loss(self, model, batch):
        x = batch[0] + self.noise * model.training * torch.randn_like(batch[0])
        return F.cross_entropy(model(x), batch[1], label_smoothing=self.smoothing)

    def predict(self, model, batch):
        return model(batch[0]) * self.sign


def examples(changed=None):
    data = Augmented()
    if changed:
        data.y[changed] = (data.y[changed] + 1) % 3
    return lambda: mp.Batches(data, 8)


def stream(seed):
    return lambda: mp.Batches(iter(points(64, seed)), 8)


def go(run, task=None, steps=5, data=None, **settings):
    return train(run, task or Tuned(), steps, mp.EvalSpec(eval_data()), data or examples(), **settings)[0]


def test_other_work_is_refused_and_changes_nothing_until_the_limit_is_raised(run, other):
    first = go(run)
    train(other, Tuned(), 1)
    before = tree(run / "results"), (run / "run.json").read_bytes()
    for change, named in [
        ({"task": Tuned(lr=0.1)}, "lr from 0.01 to 0.1"),
        ({"task": Tuned(act=nn.Tanh)}, "the model: outputs first differ at `1`"),
        ({"task": Tuned(dropout=0.5)}, "dropout from 0.1 to 0.5"),
        ({"task": Tuned(noise=0.3)}, "noise from 0.0 to 0.3"),
        ({"task": Tuned(smoothing=0.1)}, "smoothing from 0.0 to 0.1"),
        ({"task": Tuned(warmup=2)}, "the schedule"),
        ({"clip_norm": 1.0}, "clip_norm from None to 1.0"),
        ({"pretrain_weights": other}, "pretrain_weights"),
        ({"data": examples(changed=23)}, "the training data"),
        ({"data": train_data(16)}, "batch_size from 8 to 16"),
    ]:
        with pytest.raises(mp.ConfigError, match=f"{named}.*new model_dir.*overwrite"):
            go(run, **change)
    assert before == (tree(run / "results"), (run / "run.json").read_bytes()) and go(run) == first
    later = go(run, Tuned(lr=0.1), 10)
    assert later.result.step == 10 and go(run, Tuned(lr=0.1), 10) == later


def test_an_edit_that_leaves_training_alone_returns_the_results_and_a_changed_evaluation_is_scored_again(run):
    class Edited(Tuned):
        def loss(self, model, batch):
            value = super().loss(model, batch)
            assert self.label
            return value

    first = go(run)
    assert go(run, Edited(label="b"), on_non_finite="skip") == first and len(results(run)) == 1
    turned, (x, y) = go(run, Edited(sign=-1)), points(37, 1).tensors
    assert turned["loss"] == first["loss"] and [item["current"] for item in results(run)] == [False, True]
    assert turned["accuracy"] == pytest.approx((mp.load(run, Tuned())(x).argmin(1) == y).float().mean())


def test_a_stream_is_known_by_its_first_batch_unless_it_never_repeats(run, other):
    assert go(run, data=stream(0)) == go(run, data=stream(0))
    with pytest.raises(mp.ConfigError, match="the training data"):
        go(run, data=stream(1))
    seeds = iter(range(100))
    assert go(other, data=lambda: stream(next(seeds))()) == go(other, data=lambda: stream(next(seeds))())


def test_data_with_a_generator_of_its_own_is_no_other_data(run):
    class Jittered(Augmented):
        def __getitem__(self, index):
            return self.x[index] + float(np.random.default_rng().normal()), self.y[index]

    assert go(run, data=lambda: mp.Batches(Jittered(), 8)) == go(run, data=lambda: mp.Batches(Jittered(), 8))


def test_starting_weights_count_by_their_content(run, other, tmp_path):
    train(other, Tuned(), 10)
    first = go(run, pretrain_weights=shutil.copytree(other / "checkpoints/5", tmp_path / "start"))
    assert go(run, pretrain_weights=other / "checkpoints/5") == first
    shutil.copytree(other / "checkpoints/10", tmp_path / "start", dirs_exist_ok=True)
    for weights in (tmp_path / "start", None):
        with pytest.raises(mp.ConfigError, match="changes pretrain_weights"):
            go(run, pretrain_weights=weights)


def test_what_a_hook_has_annealed_is_no_edit(run):
    class Anneal(mp.Hook):
        def after_step(self, ctx):
            task.smoothing += 0.01

    task = Tuned()
    train(run, task, hooks=[Anneal()])
    train(run, task, hooks=[Anneal()])
    train(run, task := Tuned(), hooks=[Anneal(), Call()])
    assert task.smoothing == 0 and mp.status(run)["step"] == 10


def test_a_session_is_held_to_the_same(run):
    def loop(lr=0.1, act=nn.ReLU, count=64):
        model = nn.Sequential(nn.Linear(8, 3), act())
        optimizer = torch.optim.SGD(model.parameters(), lr)
        with mp.Session(run, model, state={"optimizer": optimizer}) as session:
            for x, y in session.batches(torch.utils.data.DataLoader(points(count), 8), max_steps=3):
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
        return session.step

    assert loop() == loop() == 3
    for change in ({"lr": 0.5}, {"act": nn.Tanh}, {"count": 32}):
        with pytest.raises(mp.ConfigError, match=r"has finished at step 3.*overwrite"):
            loop(**change)
