"""A user's program, as it was when the runs in `format-1/` were written. Neither may change.

For a new format, `python program.py FOLDER` writes its runs. Commit them beside the old ones.
"""

import json
import shutil
import socket
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import milepost as mp
from milepost.cli.main import main

CONFIG = """\
task: {kind: images, dropout: 0}
data: {train: 'sklearn:digits/train', eval: 'sklearn:digits/test'}
train: {max_steps: 4, schedule_steps: 8}
eval: {steps: 1, batch_size: 32, exporters: []}
run: {save_checkpoints_steps: 4, threads: 1}
slim: {prune: 0.9}
"""


class Tiny(mp.Task):
    def __init__(self):
        self.seen = 0

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

    def build_scheduler(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 10], 0.5)

    def loss(self, model, batch):
        self.seen += model.training
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def build_metrics(self):
        return {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def rows(count, start):
    x = (torch.arange(start, start + 4 * count) ** 2 % 17 - 8).view(count, 4) / 4
    return x, x[:, :3].argmax(1)


def held_out():
    return mp.Batches(rows(20, 1000), 8)


def train(run, steps):
    return mp.train_and_evaluate(
        mp.Estimator(Tiny(), mp.RunConfig(run, device="cpu", threads=1, save_checkpoints_steps=4)),
        mp.TrainSpec(lambda: mp.Batches(rows(37, 0), 8, shuffle=True), steps, ema_decay=0.5),
        mp.EvalSpec(held_out, name="val", exporters=mp.BestExporter(exports_to_keep=1), save_predictions=True),
    )


def size_of(path):
    return {"loss": 1 / Path(path).stat().st_size}


def write(folder):
    socket.gethostname = lambda: "localhost"
    work = Path("/runs")  # Runs record where they were written.
    (theirs := work / "theirs").mkdir(parents=True)
    (work / "digits.yaml").write_text(CONFIG)
    for step in (1, 2):
        (theirs / f"model_{step}.bin").write_bytes(b"x" * step)
    train(work / "own", 8)
    mp.watch(theirs, size_of, work / "watched", once=True, pattern="model_{step}.bin", settle_secs=0)
    try:
        main(["train", str(work / "digits.yaml"), "--model-dir", str(work / "built-in")])
    except SystemExit as ended:
        assert not ended.code
    expected = {name: mp.status(work / name) for name in ("own", "built-in", "watched")}
    for name in expected:
        shutil.copytree(work / name, folder / name)
    metrics, _ = train(work / "own", 12)
    weights = mp.load(work / "own/checkpoints/12", Tiny(), weights="raw").state_dict()
    expected["at step 12"] = {"metrics": metrics, "weights": {name: item.tolist() for name, item in weights.items()}}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree(work)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
