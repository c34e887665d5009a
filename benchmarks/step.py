"""A step of a 64-128-10 MLP: batch 32, the same Adam, one thread, logging on."""

import contextlib
import functools
import time

import torch

import mlp
from timing import arguments, elsewhere, fresh, interleaved, report, scratch, synchronize


def pace(train, folder, steps, device):
    times = []

    def after_step():
        if device != "cpu" and len(times) in (mlp.WARM_UP, steps - 1):
            synchronize(device)
        times.append(time.perf_counter())

    train(fresh(folder), steps, after_step, device)
    assert len(times) == steps
    return mlp.pace(times)


if __name__ == "__main__":
    given = arguments(__doc__, tensorflow=True, device="cpu")
    steps, rounds = (151, 1) if given.quick else (651, 15)
    torch.set_num_threads(1)
    with scratch(peers=True) as folder, contextlib.ExitStack() as stack:
        ways = {
            "A bare loop that slices tensors": mlp.way("bare").train,
            "Milepost": mlp.way("with_milepost").train,
            "A bare loop with a `DataLoader`": mlp.way("bare").train_with_a_loader,
            **{name: mlp.way(module).train for name, module in mlp.PEERS.items()},
        }
        contenders = {name: functools.partial(pace, train, folder, steps, given.device) for name, train in ways.items()}
        if given.tensorflow:
            ask = stack.enter_context(elsewhere(given.tensorflow, "mlp_tensorflow.py"))
            contenders["Estimator"] = lambda: ask("step", fresh(folder), steps)
        report(__doc__, interleaved(contenders, rounds))
