"""The cost of evaluating one more checkpoint of the built-in task on Fashion-MNIST's test set."""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import milepost as mp
from milepost.tasks.images import ImageClassification

from timing import report, scratch, timed

TEST_SET = Path("/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz")
CHECKPOINTS = 14


def bare(model, dataset, file):
    model.load_state_dict(load_file(file))
    loss = right = 0
    with torch.no_grad():
        for x, y in zip(*(tensor.split(256) for tensor in dataset.tensors), strict=True):
            logits = model(x)
            loss += F.cross_entropy(logits, y, reduction="sum")
            right += (logits.argmax(1) == y).sum()
    return float(right) / len(dataset)


class Clock(mp.Hook):
    """From one result to the next lies all that a checkpoint costs: claim, load, proof, pass, record and clean-up."""

    def __init__(self, model, dataset):
        self.model, self.dataset, self.last = model, dataset, None
        self.times = {"bare load and loop": [], "Milepost": []}

    def on_result(self, ctx, result):
        if self.last:
            self.times["Milepost"].append(time.perf_counter() - self.last)
            file = f"{ctx.model_dir}/checkpoints/{result.step}/model.safetensors"
            self.times["bare load and loop"].append(timed(lambda: bare(self.model, self.dataset, file)))
        self.last = time.perf_counter()


if __name__ == "__main__":
    if not TEST_SET.exists():
        sys.exit("This needs Debian's dataset-fashion-mnist.")
    with scratch() as folder:
        task = ImageClassification(**ImageClassification.infer({}, str(TEST_SET)))
        dataset = task.read_data(str(TEST_SET), "eval")
        clock = Clock(task.build_model().eval(), dataset)
        mp.train_and_evaluate(
            mp.Estimator(
                task, mp.RunConfig(f"{folder}/run", device="cpu", save_checkpoints_steps=1, keep_checkpoint_max=1)
            ),
            mp.TrainSpec(lambda: mp.Batches(dataset, 64), CHECKPOINTS),
            mp.EvalSpec(lambda: mp.Batches(dataset, 256), when="after", hooks=[clock]),
        )
        report(__doc__, clock.times)
