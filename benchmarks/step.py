"""The cost of a step of a 64-128-10 MLP: batch 32, Adam, one thread, a TensorDataset, logging on."""

import itertools
import time
import uuid

import torch
import torch.nn.functional as F

import milepost as mp

from timing import interleaved, report, scratch

STEPS = 600
DATA = torch.utils.data.TensorDataset(torch.randn(1600, 64), torch.randint(10, (1600,)))


class Mlp(mp.Task):
    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=1e-3)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


def bare(epoch):
    model = Mlp().build_model()
    optimizer = Mlp().build_optimizer(model)
    began = time.perf_counter()
    for x, y in itertools.islice(itertools.chain.from_iterable(epoch() for _ in itertools.count()), STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return (time.perf_counter() - began) / STEPS


def sliced():
    x, y = DATA.tensors
    return ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(32))


class Clock(mp.Hook):
    def start(self, ctx):
        self.began = time.perf_counter()

    def end(self, ctx):
        self.took = time.perf_counter() - self.began


def milepost(folder):
    """From the first step until the last checkpoint is on disk."""
    clock, config = Clock(), mp.RunConfig(f"{folder}/{uuid.uuid4().hex}", device="cpu")
    mp.Estimator(Mlp(), config).train(lambda: mp.Batches(DATA, 32, shuffle=True), STEPS, [clock])
    return clock.took / STEPS


if __name__ == "__main__":
    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(DATA, 32, shuffle=True)
    with scratch() as folder:
        contenders = {
            "bare DataLoader loop": lambda: bare(lambda: loader),
            "bare loop that slices tensors": lambda: bare(sliced),
            "Milepost": lambda: milepost(folder),
        }
        report(__doc__, interleaved(contenders, rounds=31))
