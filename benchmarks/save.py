"""How long a save of 400 MB (weights and Adam's moments) blocks training, with logging and the probe on."""

import time

import torch

import milepost as mp

from timing import report, scratch, timed

SAVES = 16


class Wide(mp.Task):
    def build_model(self):
        return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8)))

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

    def loss(self, model, batch):
        return model(batch).square().mean(1)


class Clock(mp.Hook):
    """A save lies between two steps. The plain copies are timed in the same loop, once the last write has ended."""

    def __init__(self, folder):
        self.folder, self.buffers, self.ended = folder, None, None
        self.times = {
            "copy into reused buffers": [],
            "copy into new memory": [],
            "torch.save": [],
            "one forward pass of the probe": [],
            "Milepost": [],
        }

    def before_step(self, ctx):
        if self.ended:
            self.times["Milepost"].append(time.perf_counter() - self.ended)
        while mp.status(ctx.model_dir)["step"] < ctx.step or len(mp.status(ctx.model_dir)["checkpoints"]) != bool(
            ctx.step
        ):
            time.sleep(0.05)

    def after_step(self, ctx):
        moments = [tensor for state in ctx.optimizer.state.values() for tensor in state.values()]
        tensors = [*ctx.model.state_dict().values(), *moments]
        self.size = sum(tensor.nbytes for tensor in tensors)
        self.buffers = self.buffers or [tensor.clone() for tensor in tensors]
        with torch.no_grad():
            self.times["one forward pass of the probe"].append(timed(lambda: ctx.model(ctx.batch[:4])))
        self.times["torch.save"].append(timed(lambda: torch.save(tensors, f"{self.folder}/state.pt")))
        self.times["copy into new memory"].append(timed(lambda: [tensor.clone() for tensor in tensors]))
        self.times["copy into reused buffers"].append(
            timed(lambda: list(map(torch.Tensor.copy_, self.buffers, tensors)))
        )
        self.ended = time.perf_counter()


if __name__ == "__main__":
    with scratch() as folder:
        for examples, title in ((4, __doc__), (0, "The same without the probe.")):
            clock = Clock(folder)
            settings = {"save_checkpoints_steps": 1, "keep_checkpoint_max": 1, "probe_examples": examples}
            config = mp.RunConfig(f"{folder}/run-{examples}", device="cpu", **settings)
            mp.Estimator(Wide(), config).train(lambda: mp.Batches(torch.randn(64, 2048), 8), SAVES + 1, [clock])
            report(title, {name: found[1:SAVES] for name, found in clock.times.items()})
            first = clock.times["Milepost"][0]
            print(f"  {clock.size / 1e6:.0f} MB. The first save, which also allocates: {first * 1000:.0f} ms.")
