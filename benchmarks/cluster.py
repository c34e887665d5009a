"""Examples a second on two ranks, against a bare DistributedDataParallel loop, and on a parameter server.

Two processes of one thread each run every contender in turn. For the parameter server, they are the chief and a
worker, and a third process is the server.
"""

import json
import logging
import multiprocessing
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import milepost as mp
from milepost.runtime.distributed.sockets import free_port

from timing import arguments, interleaved, report, scratch

ROUNDS, WARM_UP = 9, 3
# The widths of an MLP, the batch over both ranks, and the steps that are timed.
WORK = [((64, 128, 10), 64, 150), ((784, 1024, 1024, 10), 512, 15)]


class Work(mp.Task):
    def __init__(self, widths, batch, steps):
        self.widths, self.batch, self.steps = widths, batch, steps
        generator = torch.Generator().manual_seed(0)
        self.data = torch.randn(batch * 16, widths[0], generator=generator), torch.arange(batch * 16) % 10

    def build_model(self):
        layers = [
            part for pair in zip(self.widths, self.widths[1:], strict=False) for part in (nn.Linear(*pair), nn.ReLU())
        ]
        return nn.Sequential(*layers[:-1])

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters())

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


def bare(work):
    model = nn.parallel.DistributedDataParallel(work.build_model())
    optimizer, (x, y) = work.build_optimizer(model), work.data
    for step in range(WARM_UP + work.steps):
        if step == WARM_UP:
            began = time.perf_counter()
        if step % 16 == 0:
            order = torch.randperm(len(y)).view(16, 2, -1)
        rows = order[step % 16, dist.get_rank()]
        optimizer.zero_grad()
        work.loss(model, (x[rows], y[rows])).backward()
        optimizer.step()
    return (time.perf_counter() - began) / work.steps


class Timed(Work):
    """It reads the clock in the task, since a hook would make the ranks compare notes after every step."""

    def train_step(self, model, step):
        self.times.append(time.perf_counter())
        step.update(self.loss)


def train(work, folder, hooks=(), **config):
    task, config = Timed(work.widths, work.batch, work.steps), mp.RunConfig(folder, threads=1, **config)
    task.times = []
    spec = mp.TrainSpec(lambda: mp.Batches(work.data, work.batch, shuffle=True), WARM_UP + work.steps + 1, hooks)
    mp.train_and_evaluate(mp.Estimator(task, config), spec, overwrite=True)
    return task.times and (task.times[-1] - task.times[min(WARM_UP, len(task.times) - 1)]) / work.steps


class Pace(mp.Hook):
    """The time for each global step, from when the worker has joined."""

    def __init__(self):
        self.marks = []

    def after_step(self, ctx):
        self.marks.append((ctx.step, time.perf_counter()))

    def secs(self):
        joined = next(index for index, (step, _) in enumerate(self.marks) if step > index + 1)
        (first, began), (last, ended) = self.marks[joined], self.marks[-1]
        return (ended - began) / (last - first)


def served(work, folder, index, cluster):
    kind = ("chief", "worker", "ps")[index]
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": kind}})
    train(work, folder, [pace := Pace()])
    del os.environ["TF_CONFIG"]
    return pace.secs() if index == 0 else 0


def main(index, folder, cluster, meet, quick):
    torch.set_num_threads(1)
    logging.getLogger("milepost").setLevel("ERROR")
    if index < 2:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=2)

    def contender(function, processes=2):
        def run():
            meet.wait()
            return function() if index < processes else 0

        return run

    for work in (Work(*each) for each in (WORK[:1] if quick else WORK)):
        contenders = {
            "bare DistributedDataParallel": contender(lambda work=work: bare(work)),
            "Milepost, ddp": contender(lambda work=work: train(work, f"{folder}/run")),
            "Milepost, ddp, with a hook": contender(lambda work=work: train(work, f"{folder}/run", [mp.Hook()])),
            "Milepost, fsdp": contender(lambda work=work: train(work, f"{folder}/run", train_distribute="fsdp")),
            "Milepost, chief, worker and ps": contender(
                lambda work=work: served(work, f"{folder}/run", index, cluster), 3
            ),
        }
        times = interleaved(contenders, 1 if quick else ROUNDS)
        if index == 0:
            report(f"An update of {work.batch} examples, MLP {'-'.join(map(str, work.widths))}", times)


if __name__ == "__main__":
    given, meet = arguments(__doc__), multiprocessing.get_context("spawn").Barrier(3)
    addresses = {kind: [f"127.0.0.1:{free_port()}"] for kind in ("chief", "worker", "ps")}
    with scratch() as place:
        torch.multiprocessing.spawn(main, (place, addresses, meet, given.quick), 3)
