"""The configs of the built-in tasks' runs in `format-1/tasks/`, and the data that they read. None may change.

For a new format, `python tasks_program.py FOLDER/tasks` writes its runs. Commit them beside the old ones.
"""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

from PIL import Image

import milepost as mp
from milepost.cli.main import main

COMMON = """\
eval: {exporters: [], pictures: 0}
run: {device: cpu, threads: 1, save_checkpoints_steps: 2, probe_examples: 1}
"""
CONFIGS = {
    "tabular": """\
task: {kind: tabular, label: two, types: {three: category}, hidden_units: [4], dropout: 0}
data: {train: data/table.csv, eval: data/table.csv}
train: {max_steps: 2, schedule_steps: 4}
""",
    "detection": """\
task: {kind: detection, model: ssdlite, backbone: test_efficientnet, pretrained: false, channels: 4, size: 64}
data: {train: data/boxes.json, eval: data/boxes.json}
train: {max_steps: 2, schedule_steps: 4, optimizer: {name: sgd, lr: 0.0001, momentum: 0}}
""",
    "language": """\
task: {kind: language, context: 8, width: 8, layers: 1, heads: 2, dropout: 0, new_tokens: 4}
data: {train: data/text.txt, eval: data/text.txt}
train: {max_steps: 2, schedule_steps: 4}
""",
    "images": """\
task: {kind: images, size: 8}
data: {train: data/pictures, eval: data/pictures}
train: {max_steps: 2}
""",
}
RUNS = ["tabular", "detection", "language"]
"""`program.py` writes that of `images`."""
VARIANTS = {
    "tabular, two classes": ["tabular"],
    "tabular, three classes": ["tabular", "task.label=three", "task.types={}"],
    "tabular, regression": ["tabular", "task.label=amount"],
    "detection, coco": ["detection"],
    "detection, voc": ["detection", "task.metric=voc"],
    "language": ["language"],
    "images, two classes": ["images"],
    "images, three classes": ["images", "task.classes=[blue,red,green]"],
}
"""One for each set of metrics that a built-in task builds: a config, and what to change in it."""


def train(config, run, *changes):
    try:
        main(["train", f"{config}.yaml", "--model-dir", str(run), *(word for item in changes for word in ("-o", item))])
    except SystemExit as ended:
        assert not ended.code
    return mp.status(run)["evaluations"][-1]


def identity(variant, run):
    config, *changes = VARIANTS[variant]
    result = train(config, run, "train.max_steps=1", *changes)
    return {"settings": result["settings"], "digest": result["digest"]}


def write_data(folder):
    """The table's means are exact, so that they are the same on any CPU."""
    folder.mkdir()
    rows = [f"{row % 4},{('no', 'yes')[row % 2]},{'abc'[row % 3]},{row % 8 / 2}\n" for row in range(32)]
    (folder / "table.csv").write_text("".join(["count,two,three,amount\n", *rows]))
    (folder / "text.txt").write_text("one mile, two miles, a post at every mile\n" * 4)
    boxes = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "blue"}, {"id": 2, "name": "red"}]}
    for number in range(4):
        kind, corner = boxes["categories"][number % 2], 4 + 8 * number
        picture, name = Image.new("RGB", (64, 64), "gray"), f"pictures/{kind['name']}/{number}.png"
        picture.paste(kind["name"], (corner, corner, corner + 24, corner + 30))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(folder / name)
        boxes["images"].append({"id": number, "file_name": name, "width": 64, "height": 64})
        box = {"id": number + 1, "image_id": number, "category_id": kind["id"], "bbox": [corner, corner, 24, 30]}
        boxes["annotations"].append(box)
    (folder / "boxes.json").write_text(json.dumps(boxes) + "\n")


def write(folder):
    socket.gethostname = lambda: "localhost"
    (work := Path("/runs")).mkdir()  # Runs record where they were written.
    os.chdir(work)
    write_data(work / "data")
    for name, config in CONFIGS.items():
        (work / f"{name}.yaml").write_text(config + COMMON)
    for name in RUNS:
        train(name, work / name)
    shutil.copytree(work, folder)
    expected = {
        "status": {name: mp.status(work / name) for name in RUNS},
        "loss at step 4": {name: train(name, work / name, "train.max_steps=4")["metrics"]["loss"] for name in RUNS},
        "identity": {variant: identity(variant, work / str(place)) for place, variant in enumerate(VARIANTS)},
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree(work)


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
