"""A step of the 64-128-10 MLP in a user's own loop: on a `Session`, with logging on, and the same loop without one."""

import contextlib
import functools
import time

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import milepost as mp

import mlp
from mlp import parts
from timing import arguments, duration, fresh, interleaved, ratio, scratch, table


class OneByOne(torch.utils.data.Dataset):
    """It does no work of its own, so that the seeding of each example shows in full."""

    def __init__(self, count):
        self.x, self.y = parts.examples(count).tensors

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def ready(steps):
    return list(zip(*(part.split(mlp.BATCH) for part in parts.examples(steps * mlp.BATCH).tensors), strict=True))


DATA = {
    "A list of ready batches": ready,
    "A `DataLoader` over a `TensorDataset`": parts.training_loader,
    "A `DataLoader` over a dataset of one's own": lambda steps: DataLoader(
        OneByOne(steps * mlp.BATCH), mlp.BATCH, True
    ),
    "A generator": lambda steps: (batch for batch in ready(steps)),
}


def pace(data, steps, folder):
    model, batches, times = parts.network(), data(steps), []
    optimizer = parts.adam(model)
    with (
        mp.Session(fresh(folder), model, state={"optimizer": optimizer})
        if folder
        else contextlib.nullcontext() as session
    ):
        for x, y in session.batches(batches) if session else batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            if session:
                session.log(loss=loss)
            times.append(time.perf_counter())
    assert len(times) == steps
    return mlp.pace(times)


if __name__ == "__main__":
    steps, rounds = (151, 1) if arguments(__doc__).quick else (351, 61)
    torch.set_num_threads(1)
    with scratch() as folder:
        rows = []
        for name, data in DATA.items():
            ways = {
                way: functools.partial(pace, data, steps, place)
                for way, place in (("plain", None), ("session", folder))
            }
            plain, session = interleaved(ways, rounds).values()
            rows.append([name, duration(sorted(plain)[rounds // 2]), ratio(session, plain)])
        table(__doc__, ["Data", "Without a session", "Ratio with one"], rows)
