"""How long a save of weights and Adam's moments blocks training, and how much memory it takes."""

import os
import resource
import shutil
import sys
import time
from unittest import mock

import torch
from torch import nn

import milepost as mp

from timing import arguments, fresh, report, scratch, show, synchronize

PROBE_EXAMPLES = 4
COPY, FORWARD = "A copy into reused buffers", "One forward pass of the probe's examples"


class Wide(mp.Task):
    def __init__(self, width):
        self.width = width

    def build_model(self):
        return nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(8)))

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

    def loss(self, model, batch):
        return model(batch).square().mean(1)

    def train(self, folder, steps, hook, **config):
        config = mp.RunConfig(folder, keep_checkpoint_max=1, **config)
        mp.Estimator(self, config).train(lambda: mp.Batches(torch.randn(64, self.width), 8), steps, [hook])


def state_of(ctx):
    moments = [tensor for state in ctx.optimizer.state.values() for tensor in state.values()]
    return [*ctx.model.state_dict().values(), *moments]


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Peak(mp.Hook):
    def after_step(self, ctx):
        if ctx.step == 2:  # Training has all its memory, and no save has begun.
            self.before, self.size = peak_bytes(), sum(tensor.nbytes for tensor in state_of(ctx))


def memory(task, folder, delay):
    """It must run before all else, since a process's peak never falls."""
    peak, flush = Peak(), os.fsync
    with mock.patch("os.fsync", lambda file: (time.sleep(delay), flush(file))):
        task.train(fresh(folder), 10, peak, device="cpu", save_checkpoints_steps=2)
    extra = peak_bytes() - peak.before
    show(
        f"With a save every second step, on a disk slowed by {delay} s for each flush, the peak memory grows by "
        f"{extra / 1e6:.0f} MB, which is {extra / peak.size:.2f} copies of the state."
    )


class Race(mp.Hook):
    """Milepost's save lies between two steps. The others are timed in the same loop, once its write has ended."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.peers, self.ended, self.times = None, None, {COPY: [], "Milepost": [], FORWARD: []}

    def now(self):
        synchronize(self.device)
        return time.perf_counter()

    def before_step(self, ctx):
        if not self.ended:
            return
        self.times["Milepost"].append(self.now() - self.ended)
        while [item["step"] for item in mp.status(ctx.model_dir)["checkpoints"]] != [ctx.step]:
            time.sleep(0.02)
        time.sleep(0.3)  # The older checkpoint's files go after its manifest.
        if self.peers is None:
            import save_peers

            self.peers = save_peers.savers(ctx.model, ctx.optimizer, fresh(self.folder))
        for name, save in self.peers.items():
            os.mkdir(place := fresh(self.folder))
            self.times.setdefault(name, []).append(save(place))
            shutil.rmtree(place)

    def after_step(self, ctx):
        tensors = state_of(ctx)
        if ctx.step == 1:
            self.buffers = [torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda) for tensor in tensors]
        began = self.now()
        with torch.no_grad():
            ctx.model(ctx.batch[:PROBE_EXAMPLES])
        self.times[FORWARD].append((passed := self.now()) - began)
        for buffer, tensor in zip(self.buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self.times[COPY].append(self.now() - passed)
        self.ended = self.now()


if __name__ == "__main__":
    given = arguments(__doc__, device="cpu")
    width, rounds, delay = (512, 2, 0.01) if given.quick else (2048, 7, 0.2)
    with scratch(peers=True) as folder:
        if given.device == "cpu":
            memory(Wide(width), folder, delay)
        race = Race(folder, given.device)
        Wide(width).train(fresh(folder), rounds + 2, race, device=given.device, save_checkpoints_steps=1)
        times = {name: found[1 : rounds + 1] for name, found in race.times.items()}
        rest = [whole - forward for whole, forward in zip(times["Milepost"], times[FORWARD], strict=True)]
        ordered = {COPY: None, "Milepost": None, FORWARD: None, "Milepost, less that pass": rest} | times
        report(f"A save of {sum(buffer.nbytes for buffer in race.buffers) / 1e6:.0f} MB.", ordered)
        show(f"A process's first save also allocates the buffers, and took {race.times['Milepost'][0] * 1000:.0f} ms.")
