"""One more evaluation of a 64-128-10 MLP: load a checkpoint, and find its loss and accuracy on 256 examples."""

import contextlib
import functools
import statistics
import time

import torch

import milepost as mp

import mlp
from mlp import with_milepost
from timing import arguments, elsewhere, fresh, interleaved, report, scratch, timed


def each(module, folder):
    evaluate = mlp.way(module).evaluator(fresh(folder))
    return statistics.mean(timed(evaluate, index) for index in range(mlp.CHECKPOINTS))


class Clock(mp.Hook):
    def __init__(self):
        self.times = []

    def on_result(self, ctx, result):
        assert "probe" in result.checks
        self.times.append(time.perf_counter())


def running_evaluator(folder):
    """From one result to the next lies all that a checkpoint costs: claim, load, proof, pass, record and clean-up."""
    estimator, clock = with_milepost.trained(fresh(folder), mlp.CHECKPOINTS + 1), Clock()
    mp.evaluate_run(estimator, mp.EvalSpec(with_milepost.evaluation_data, hooks=[clock]))
    return (clock.times[-1] - clock.times[0]) / mlp.CHECKPOINTS


if __name__ == "__main__":
    given = arguments(__doc__, tensorflow=True)
    torch.set_num_threads(1)
    with scratch(peers=True) as folder, contextlib.ExitStack() as stack:
        ways = {"A call of Milepost's `estimator.evaluate`": "with_milepost", "A bare loop": "bare", **mlp.PEERS}
        contenders = {"Milepost's evaluator": lambda: running_evaluator(folder)}
        contenders |= {name: functools.partial(each, module, folder) for name, module in ways.items()}
        if given.tensorflow:
            ask = stack.enter_context(elsewhere(given.tensorflow, "mlp_tensorflow.py"))
            contenders["Estimator"] = lambda: ask("evaluation", fresh(folder))
        report(__doc__, interleaved(contenders, 1 if given.quick else 7))
