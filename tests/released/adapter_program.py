"""Runs with an adapter on a shared base, whose manifests have format 2.

`PYTHONPATH=.. python adapter_program.py format-2` wrote them.
"""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

from tasks_program import train

from tiny_models import PAIRS, published, write_records

COMMON = """\
data: {train: pairs.jsonl, eval: pairs.jsonl}
train: {max_steps: 2, schedule_steps: 4}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
"""
CONFIGS = {
    "language": "task: {kind: language, model: ./chat, lora: {rank: 1}, generate: [chrf, rouge_l], new_tokens: 4}\n",
    "text": "task: {kind: text, model: ./bert, lora: {rank: 1}, text: prompt, label: completion}\n",
}


def write(folder):
    socket.gethostname = lambda: "localhost"
    (work := Path("/runs")).mkdir()  # Runs record where they were written.
    os.chdir(work)
    write_records("pairs.jsonl", PAIRS * 2)
    for kind in ("chat", "bert"):
        shutil.copytree(published(kind), kind)
    for name, config in CONFIGS.items():
        Path(f"{name}.yaml").write_text(config + COMMON)
        train(name, work / name)
    shutil.copytree(work, folder)
    losses = {name: train(name, work / name, "train.max_steps=4")["metrics"]["loss"] for name in CONFIGS}
    (folder / "expected.json").write_text(json.dumps({"loss at step 4": losses}, indent=1) + "\n")
    shutil.rmtree(work)


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
