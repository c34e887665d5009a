import collections
import os
import random
import shutil
import signal
import time

import pytest
import torch
from torch import nn

import milepost as mp

from support import (
    Augmented,
    Call,
    Crash,
    Noisy,
    Plain,
    at_step,
    crash,
    estimator,
    eval_data,
    final,
    fingerprints,
    flip_byte,
    on_disk,
    points,
    scored,
    scores,
    task_with,
    train,
    train_data,
    tree,
    wait_until,
)

EVERYTHING = {
    "schedule": {"name": "cosine", "warmup_steps": 4},
    "ema_decay": 0.9,
    "clip_norm": 1.0,
    "precision": "fp16",
}


def augmented(workers=0):
    return lambda: mp.Batches(Augmented(), 5, shuffle=True, workers=workers)


def broken_at(path, breaks, *arguments, hooks=(), **settings):
    for step in breaks:
        with pytest.raises(Crash):
            train(path, *arguments, hooks=[*hooks, at_step(step, crash)], **settings)
    return train(path, *arguments, hooks=hooks, **settings)


@pytest.mark.parametrize("workers", [0, 2])
def test_resumed_equals_unbroken_mid_epoch_at_an_epoch_end_and_twice_in_a_row(run, other, workers):
    settings = {"config": {"save_checkpoints_steps": 1}, **EVERYTHING}
    train(other, Noisy(), 20, data=augmented(), **settings)
    broken_at(run, [4, 8, 9, 10], Noisy(), 20, data=augmented(workers), **settings)
    assert fingerprints(run) == fingerprints(other)


@pytest.mark.parametrize("workers", [0, 2])
def test_kill_9_at_random_moments_changes_no_weight_and_no_result(run, other, spawn, workers):
    def job(path, workers):
        evals = mp.EvalSpec(eval_data(), exporters=mp.BestExporter())
        train(path, Noisy(), 150, evals, augmented(workers), {"keep_checkpoint_max": 2}, **EVERYTHING)

    job(other, 0)
    moments, kills = random.Random(workers), 0
    for target in (5, 25, 45, 65, 85):
        process = spawn(lambda: job(run, workers))
        wait_until(lambda target=target: max(on_disk(run), default=0) >= target)
        time.sleep(moments.uniform(0, 0.04))
        kills += process.alive
        process.kill()
    assert kills >= 3 and spawn(lambda: job(run, workers)).wait() == 0
    assert fingerprints(run) == fingerprints(other)
    assert scores(run) == scores(other)
    assert [item["step"] for item in mp.status(run)["exports"]] == [
        item["step"] for item in mp.status(other)["exports"]
    ]
    assert sorted(os.listdir(run / "checkpoints")) == ["145", "150"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_to_the_whole_group_saves_and_exits_and_the_run_resumes(run, other, spawn, number, code):
    stop = at_step(7, lambda ctx: os.killpg(0, number))
    assert spawn(lambda: train(run, Noisy(), 20, mp.EvalSpec(eval_data()), augmented(2), hooks=[stop])).wait() == code
    assert (mp.status(run)["state"], on_disk(run)) == ("interrupted", [5, 7])
    train(run, Noisy(), 20, mp.EvalSpec(eval_data()), augmented())
    train(other, Noisy(), 20, data=augmented())
    assert final(run) == final(other) and scored(run) == [5, 7, 10, 15, 20]


def test_a_second_trainer_is_refused_and_a_dead_one_blocks_nobody(run, spawn):
    first = spawn(lambda: train(run, steps=20, hooks=[at_step(7, lambda ctx: time.sleep(600))]))
    wait_until(lambda: on_disk(run) == [5])
    assert mp.status(run)["state"] == "running"
    with pytest.raises(mp.RunBusyError, match=f"process {first.pid}"):
        train(run, steps=20)
    first.kill()
    assert mp.status(run)["state"] == "interrupted"
    train(run, steps=20)
    assert on_disk(run) == [5, 10, 15, 20]


def test_resuming_seeks_and_reads_nothing_again(run):
    log = []
    data = lambda: mp.Batches(Augmented(log=log), 5, shuffle=True)  # noqa: E731
    train(run, steps=100, data=data, config={"save_checkpoints_steps": 100})
    log.clear()
    train(run, steps=101, data=data)
    assert len(log) == 5 + 4 + 1  # One batch, the probe's examples, and one to notice changed data.


def test_a_finished_run_stays_finished_and_a_higher_limit_extends_it(run, other):
    first = train(run, Noisy(), 10, mp.EvalSpec(eval_data()))
    before = tree(run / "checkpoints") | tree(run / "results")
    assert train(run, Noisy(), 10, mp.EvalSpec(eval_data()), hooks=[Call(start=crash)]) == first
    assert tree(run / "checkpoints") | tree(run / "results") == before
    train(run, Noisy(), 23)
    train(other, Noisy(), 23)
    assert fingerprints(run) == fingerprints(other)


def test_a_stop_by_a_hook_holds_even_if_the_trainer_died_before_saying_so(run):
    stop = [at_step(7, lambda ctx: ctx.request_stop())]
    train(run, steps=20, hooks=stop)
    (run / "ended.json").unlink()
    train(run, steps=20, hooks=stop)
    assert (mp.status(run)["state"], on_disk(run)) == ("finished", [5, 7])
    train(run, steps=21, hooks=stop)
    assert on_disk(run)[-1] == 21


def test_the_state_of_tasks_hooks_generators_and_frozen_blocks_is_resumed(run, other):
    class Annealed(Noisy):
        weight = 1.0

        def build_model(self):
            model = super().build_model()
            model.own = torch.Generator().manual_seed(3)
            return model

        def loss(self, model, batch):
            self.weight *= 0.9 if model.training else 1
            return self.weight * super().loss(model, [batch[0] + torch.rand(8, generator=model.own), batch[1]])

        def state_dict(self):
            return {"weight": self.weight}

        def load_state_dict(self, state):
            self.weight = state["weight"]

    class Freezer(mp.Hook):
        def __init__(self):
            self.seen = collections.Counter()

        def start(self, ctx):
            torch.rand(3)

        def after_step(self, ctx):
            self.seen[ctx.step % 2] += 1
            ctx.model[4].bias.data += 0.01 * self.seen[1]
            if ctx.step == 3:
                ctx.model[1].eval().requires_grad_(False)

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    train(other, Annealed(), 15, hooks=[Freezer()])
    train(run, Annealed(), 7, mp.EvalSpec(eval_data()), hooks=[Freezer()])
    train(run, Annealed(), 15, mp.EvalSpec(eval_data()), hooks=[Freezer()])
    assert final(run) == final(other)


def test_a_fused_optimizer_over_channels_last_weights_resumes_exactly(run, other):
    def build_model(self):
        layers = [nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.Flatten()]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    settings = {"optimizer": {"name": "adam", "fused": True}}
    train(other, task_with(build_model=build_model), 10, **settings)
    broken_at(run, [7], task_with(build_model=build_model), 10, **settings)
    assert final(run) == final(other)


def test_state_that_needs_pickle_is_refused_before_anything_is_written(run):
    task = task_with(state_dict=lambda self: {"lookup": [random.Random()]}, load_state_dict=lambda self, state: None)
    with pytest.raises(mp.ConfigError, match=r"lookup\[0\] is a Random"):
        train(run, task)
    assert not run.exists()


@pytest.mark.parametrize("damage", ["truncate", "flip", "no optimizer", "manifest"])
def test_a_damaged_newest_checkpoint_is_passed_over_aloud(run, other, caplog, damage):
    train(other, Noisy(), 20, mp.EvalSpec(eval_data()))
    train(run, Noisy(), 10, mp.EvalSpec(eval_data()))
    newest = run / "checkpoints" / "10"
    {
        "truncate": lambda: os.truncate(newest / "model.safetensors", 100),
        "flip": lambda: flip_byte(newest / "model.safetensors"),
        "no optimizer": (newest / "training.safetensors").unlink,
        "manifest": lambda: os.truncate(newest / "manifest.json", 100),
    }[damage]()
    train(run, Noisy(), 20, mp.EvalSpec(eval_data()))
    assert "checkpoint 10 is damaged" in caplog.text and "resuming from step 5" in caplog.text
    assert fingerprints(run) == fingerprints(other) and scores(run) == scores(other)


def test_a_run_whose_checkpoints_are_all_damaged_or_gone_does_not_start_afresh(run):
    train(run)
    for file in run.glob("checkpoints/*/model.safetensors"):
        os.truncate(file, 10)
    before = tree(run)
    with pytest.raises(mp.DamagedError, match="no sound checkpoint"):
        train(run, steps=20)
    assert tree(run) == before
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(mp.DamagedError, match="no sound checkpoint"):
        train(run, steps=20)


def test_a_full_disk_is_reported_and_loses_nothing_older(run, other, spawn):
    def fill(ctx):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))

    hook = Call(on_checkpoint=lambda ctx, checkpoint: fill(ctx))
    process = spawn(
        lambda: train(run, Noisy(), 30, mp.EvalSpec(eval_data()), config={"keep_checkpoint_max": 1}, hooks=[hook])
    )
    assert process.wait() == 1 and "checkpoint 10 could not be written" in process.output
    assert os.listdir(run / "checkpoints") == ["5"] and mp.status(run)["state"] == "failed"
    train(run, Noisy(), 30)
    train(other, Noisy(), 30)
    assert final(run) == final(other)


def test_a_slow_writer_still_saves_the_weights_of_its_own_step(run, monkeypatch):
    from milepost.storage.files import LocalFiles

    write = LocalFiles.write
    monkeypatch.setattr(LocalFiles, "write", lambda *arguments: (time.sleep(0.02), write(*arguments)))
    fill = Call(after_step=lambda ctx: [parameter.data.fill_(ctx.step) for parameter in ctx.model.parameters()])
    train(run, steps=15, hooks=[fill])
    for step in (5, 10, 15):
        assert all((item == step).all() for item in mp.load(run / "checkpoints" / str(step), Plain()).parameters())


def test_resuming_from_another_run_leaves_that_run_alone(run, other):
    train(other, Noisy(), 20)
    before = tree(other)
    settings = {"resume": other / "checkpoints" / "5", "config": {"keep_checkpoint_max": 1}}
    broken_at(run, [17], Noisy(), 20, **settings)
    assert final(run) == final(other) and tree(other) == before
    with pytest.raises(mp.ConfigError, match="new model_dir"):
        train(other, Noisy(), 30, resume=other / "checkpoints" / "5")
    with pytest.raises(mp.ConfigError, match="do not come from"):
        train(run, Noisy(), 30, resume=other / "checkpoints" / "10")


def test_overwrite_starts_afresh_and_spares_the_users_files(run):
    train(run, steps=20, evals=mp.EvalSpec(eval_data(), name="val"))
    (run / "notes.txt").write_text("mine")
    mp.train_and_evaluate(estimator(run), mp.TrainSpec(train_data(), 5), overwrite=True)
    assert on_disk(run) == [5] and not mp.status(run)["evaluations"] and not (run / "eval_val").exists()
    assert (run / "notes.txt").read_text() == "mine"


def test_a_folder_that_holds_somebody_elses_data_is_refused(run):
    (run / "train").mkdir(parents=True)
    with pytest.raises(mp.ConfigError, match="already holds train"):
        train(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": {"seed": 1}}, "seed 0"),
        ({"optimizer": "sgd"}, "Adam over 4 tensors, and cannot resume with SGD"),
        ({"task": Noisy()}, "does not fit the model"),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused(run, change, message):
    train(run)
    before = tree(run)
    with pytest.raises(mp.ConfigError, match=message):
        train(run, steps=20, **change)
    assert tree(run) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": train_data(16)}, "batch_size from 8 to 16"),
        ({"clip_norm": 1.0}, "clip_norm from None to 1.0"),
        ({"data": lambda: mp.Batches(points(seed=5), 8, shuffle=True)}, "training data changed"),
        ({"task": type("Plain", (Plain,), {"loss": lambda self, model, batch: model(batch[0]).sum()})()}, "not exact"),
    ],
)
def test_other_changes_are_reported(run, caplog, change, message):
    train(run)
    train(run, steps=11)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    train(run, steps=12, **change)
    assert message in caplog.text


def test_edited_code_is_reported(run, caplog):
    train(run, task_with(loss=lambda self, model, batch: Plain().loss(model, batch)))
    train(run, task_with(loss=lambda self, model, batch: 1 * Plain().loss(model, batch)), 11)
    assert "the code of Custom changed" in caplog.text


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_that_kills_a_streams_own_workers_still_saves(run, spawn, number, code):
    def data():
        yield from torch.utils.data.DataLoader(points(), 4, num_workers=2)

    stop = at_step(7, lambda ctx: (os.killpg(0, number), time.sleep(0.3)))
    assert spawn(lambda: train(run, steps=20, data=data, hooks=[stop])).wait() == code and on_disk(run) == [5, 7]


def test_gradual_unfreezing_resumes(run, other):
    task = task_with(build_optimizer=lambda self, model: torch.optim.Adam(model[2].parameters()))
    thaw = at_step(3, lambda ctx: ctx.optimizer.add_param_group({"params": ctx.model[0].parameters(), "lr": 0.1}))
    train(other, task, 15, hooks=[thaw])
    broken_at(run, [7, 12], task, 15, hooks=[thaw])
    assert final(run) == final(other)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (task_with(loss=lambda self, model, batch: 1.0), "must return a tensor"),
        (task_with(loss=lambda self, model, batch: model(batch[0].double())), "failed on a training batch"),
        (task_with(state_dict=lambda self: {}), "both state_dict and load_state_dict"),
        (
            task_with(build_optimizer=lambda self, model: torch.optim.SGD([nn.Parameter(torch.ones(1))])),
            "no checkpoint would",
        ),
        (task_with(build_scheduler=lambda self, optimizer, total: []), "one scheduler"),
    ],
)
def test_a_task_that_cannot_train_neither_writes_nor_overwrites_a_run(run, other, task, message):
    train(other)
    before = tree(other)
    for path, examples in ((run, 4), (other, 0)):
        with pytest.raises(mp.ConfigError, match=message):
            mp.train_and_evaluate(
                estimator(path, task, probe_examples=examples), mp.TrainSpec(train_data(), 5), overwrite=True
            )
    assert tree(other) == before and not run.exists()
