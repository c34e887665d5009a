"""Small tasks and datasets that the tests share, and real processes that start quickly."""

import contextlib
import functools
import gc
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import milepost as mp
from milepost.run.leases import Clock
from milepost.runtime.pickling import packed


def points(count=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 8, generator=generator)
    return torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))


def train_data(batch_size=8, **settings):
    return lambda: mp.Batches(points(), batch_size, **{"shuffle": True, **settings})


def eval_data(count=37, batch_size=16, seed=1):
    return lambda: mp.Batches(points(count, seed), batch_size)


class Plain(mp.Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def build_metrics(self):
        import torchmetrics  # It takes twice as long as torch, and each sidecar imports this file.

        return {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}


class Noisy(Plain):
    """Has all that can make a resumed run drift: BatchNorm, dropout and a schedule."""

    def build_model(self):
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))

    def build_scheduler(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [6, 17], 0.5)


class Tuned(Plain):
    """Most of it is frozen."""

    def build_model(self):
        return nn.Sequential(nn.Linear(8, 256).requires_grad_(False), nn.Dropout(0.3), nn.Linear(256, 3))


def task_with(base=Plain, **methods):
    return type("Custom", (base,), methods)()


class Augmented(torch.utils.data.Dataset):
    """Draws on the generators of torch, NumPy and Python, and can log each read."""

    def __init__(self, count=37, log=None):
        self.x, self.y = points(count).tensors
        self.log = log

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        if self.log is not None:
            self.log.append(index)
        return self.x[index] + 0.1 * (torch.randn(8) + float(np.random.randn()) + random.random()), self.y[index]


class Counter(nn.Module):
    """Its buffer is the number of steps taken, so that a metric can know which checkpoint it is scoring."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 3)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        if self.training:
            self.steps += 1
        return self.linear(x)


class Script:
    def __init__(self, score):
        self._score = score

    def reset(self):
        self._step = 0

    def update(self, predictions, targets):
        self._step = int(predictions[0])

    def compute(self):
        return self._score(self._step) if self._step else 0.0


class Scripted(Plain):
    """Its metric `score` is `score(step)`."""

    def __init__(self, score):
        self.score = score

    def build_model(self):
        return Counter()

    def predict(self, model, batch):
        return model.steps.expand(len(batch[0]))

    def build_metrics(self):
        return {"score": Script(self.score)}


class Call(mp.Hook):
    def __init__(self, **points):
        for name, function in points.items():
            setattr(self, name, function)


def at_step(step, function):
    return Call(after_step=lambda ctx: function(ctx) if ctx.step == step else None)


class StillClock(Clock):
    """Time passes only when it is slept. Its date is wrong by `error`."""

    def __init__(self):
        self.now = self.error = 0.0

    def date(self):
        return self.now + self.error

    def stopwatch(self):
        return self.now

    def sleep(self, secs):
        self.now += secs


class Crash(Exception):
    pass


def crash(ctx=None):
    raise Crash


def estimator(path, task=None, **config):
    cadence = {} if any(key.startswith("save_checkpoints") for key in config) else {"save_checkpoints_steps": 5}
    config = {"keep_checkpoint_max": None, "device": "cpu", **cadence, **config}
    return mp.Estimator(task or Plain(), mp.RunConfig(path, **config))


def train(path, task=None, steps=10, evals=None, data=None, config=None, **settings):
    spec = mp.TrainSpec(data or train_data(), steps, **settings)
    return mp.train_and_evaluate(estimator(path, task, **(config or {})), spec, evals)


def on_disk(path):
    return [checkpoint["step"] for checkpoint in mp.status(path)["checkpoints"]]


def fingerprints(path):
    return {item["step"]: (item["fingerprint"], item["ema_fingerprint"]) for item in mp.status(path)["checkpoints"]}


def final(path):
    return max(fingerprints(path).items())


def results(path, name="eval"):
    return [result for result in mp.status(path)["evaluations"] if result["name"] == name]


def scores(path, name="eval"):
    return [(result["step"], result["metrics"]) for result in results(path, name)]


def scored(path, name="eval"):
    return [result["step"] for result in results(path, name)]


def exported(path, name):
    return [export["step"] for export in mp.status(path)["exports"] if export["name"] == name]


def flip_byte(file):
    data = bytearray(Path(file).read_bytes())
    data[-3] ^= 1
    Path(file).write_bytes(data)


def tree(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while True:
        with contextlib.suppress(mp.ConfigError, FileNotFoundError):  # The run may not exist yet.
            if found := condition():
                return found
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "torch._dynamo",
            "torch.distributed.fsdp",
            "torchmetrics",
            "pydantic.type_adapter",
            "tensorboard.compat.proto.event_pb2",
            "milepost.api.estimator",
        ]
    )
    return context


def _child(payload, log):
    gc.freeze()  # One full collection would copy every page of the server, and cost more than most tests.
    os.setsid()
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    try:
        cloudpickle.loads(payload)()
    except mp.MilepostError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


class Process:
    """A function in a process group of its own, forked from a server that has torch imported."""

    def __init__(self, function, log):
        self._log = log
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])  # Test modules cannot be imported.
        self._process = _context().Process(target=_child, args=(packed(function), str(log)))
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self._log.read_text()

    @property
    def alive(self):
        return self._process.is_alive()

    def wait(self, timeout=60):
        wait_until(lambda: not self.alive, timeout)  # Not `join`, which would also wait for orphaned loader workers.
        return self._process.exitcode

    def wake(self):
        if self.alive:
            os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, 9)
        self._process.kill()
        self.wait()
