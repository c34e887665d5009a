"""The runs in `format-1/defaults/`. Their configs leave open what later rules decide otherwise. None may change.

The first release wrote them, with `python defaults_program.py FOLDER/defaults`.
"""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

from tasks_program import train

COMMON = """\
train: {max_steps: 2, schedule_steps: 4}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
"""
CONFIGS = {
    "table": "task: {kind: tabular, label: late, hidden_units: [4], dropout: 0}\ndata: table.csv\n",
    "lines": """\
task: {kind: language, context: 8, width: 8, layers: 1, heads: 2, dropout: 0}
data: {train: lines.jsonl, eval: lines.jsonl}
""",
}


def write(folder):
    """The table has an id with a repeat, dates, and a missing marker among its labels."""
    socket.gethostname = lambda: "localhost"
    (work := Path("/runs")).mkdir()  # Runs record where they were written.
    os.chdir(work)
    rows = [f"{max(row, 1)},2024-01-{10 + row % 16},{('0', '1', 'NA')[row % 3]}\n" for row in range(64)]
    Path("table.csv").write_text("".join(["trip_id,day,late\n", *rows]))
    Path("lines.jsonl").write_text('{"text": "a post at every mile"}\n' * 4)
    for name, config in CONFIGS.items():
        Path(f"{name}.yaml").write_text(config + COMMON)
        train(name, work / name)
    shutil.copytree(work, folder)
    losses = {name: train(name, work / name, "train.max_steps=4")["metrics"]["loss"] for name in CONFIGS}
    (folder / "expected.json").write_text(json.dumps({"loss at step 4": losses}, indent=1) + "\n")
    shutil.rmtree(work)


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
