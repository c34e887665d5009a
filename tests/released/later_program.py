"""The runs in `format-1/later/`: a user's loop, a sweep, and each network that a config now gets by default.

`PYTHONPATH=.. python later_program.py format-1/later` wrote them.
"""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import torch

import milepost as mp

COMMON = """\
train: {max_steps: 2, schedule_steps: 4}
eval: {exporters: [], pictures: 0}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
"""
CONFIGS = {
    "yolo": """\
task: {kind: detection, backbone: test_efficientnet, pretrained: false, channels: 8, size: 64, strides: [8]}
data: {train: data/boxes.json, eval: data/boxes.json}
""",
    "cnn": "task: {kind: images, size: 8, width: 4}\ndata: {train: data/pictures, eval: data/pictures}\n",
    "tabm": "task: {kind: tabular, label: three, model: tabm, hidden_units: [4]}\ndata: data/table.csv\n",
}
SWEEP = """\
task: {kind: tabular, label: amount, model: linear}
data: {train: data/table.csv, test: data/table.csv}
train: {max_steps: 3}
eval: {exporters: []}
run: {device: cpu, probe_examples: 1, keep_checkpoint_max: 1}
sweep: {space: {train.optimizer.lr: [0.001, 0.1]}, halving: {rungs: 1}, folds: 2}
"""


def own_loop(run, epochs):
    torch.manual_seed(0)
    x = torch.arange(48.0).reshape(24, 2).sin()
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    optimizer, notes = torch.optim.Adam(model.parameters(), lr=0.01), {"seen": 0}
    spec = mp.EvalSpec(score=lambda model: {"error": (model(x)[:, 0] - x[:, 0]).abs()})
    config = mp.RunConfig(run, save_checkpoints_epochs=1, threads=1)
    with mp.Session(config, model, state={"optimizer": optimizer, "notes": notes}, evaluate=spec) as session:
        for _ in session.epochs(epochs):
            for batch in session.batches(torch.utils.data.DataLoader(x, 8, shuffle=True)):
                optimizer.zero_grad()
                (model(batch)[:, 0] - batch[:, 0]).square().mean().backward()
                optimizer.step()
                notes["seen"] += len(batch)
    return {"error": session.metrics["error"], **notes}


def write(folder):
    from tasks_program import train, write_data

    socket.gethostname = lambda: "localhost"
    (work := Path("/runs")).mkdir()  # Runs record where they were written.
    os.chdir(work)
    write_data(work / "data")
    for name, config in CONFIGS.items():
        Path(f"{name}.yaml").write_text(config + COMMON)
        train(name, work / name)
    Path("sweep.yaml").write_text(SWEEP)
    expected = {"sweep": mp.sweep("sweep.yaml", "sweep")}
    own_loop("loop", 1)
    shutil.copytree(work, folder, ignore=shutil.ignore_patterns("logs"))
    expected["loss at step 4"] = {
        name: train(name, work / name, "train.max_steps=4")["metrics"]["loss"] for name in CONFIGS
    }
    expected["loop after two epochs"] = own_loop("loop", 2)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree(work)


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
