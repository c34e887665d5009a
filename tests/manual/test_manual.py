"""Every snippet and command of the manual runs, page by page and in order, on small stand-ins for its data.

A block that begins with a comment such as `# train.py` is that file. Any other YAML is a config, and takes two steps.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import box_files
import tiny_models

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NOT_RUN = r"^(make |MILEPOST_\w+=\S+ make |source |pip install |export AWS|tensorboard |visualdl )|--serve"
"""Targets and installs have tests of their own, and servers never return."""

IMPORTS = "import json, subprocess, torch, torchmetrics, torchvision, milepost as mp\nimport torch.nn.functional as F\n"
LANGUAGE = "from milepost.tasks.language import LanguageModelling\n"
PHOTOS = "milepost train photos.yaml -o run.keep_checkpoint_max=0 train.max_epochs=4"
KEPT_AS_BEST = "'eval.exporters=[{kind: latest, name: best}]'"
TRAINED = "estimator, spec, evaluation = mp.load_config('runs/photos/resolved.yaml')\ninput_fn = evaluation.input_fn"
BEFORE = {
    "README": ("milepost train digits.yaml --model-dir runs/demo", Path(ROOT, "examples/plain_loop.py")),
    "data": (
        f"milepost train titanic.yaml --model-dir RUN -o train.max_steps=300 {KEPT_AS_BEST}",
        "",
    ),
    "detection": ("", "from milepost.tasks.detection.task import Detection"),
    "detection-scores": ("milepost train boxes.yaml --model-dir RUN", ""),
    "exporting": (f"{PHOTOS}\nmilepost train chat.yaml --model-dir runs/e2e", TRAINED),
    "fine-tuning": ("", f"{LANGUAGE}NAME = 'HuggingFaceTB/SmolLM2-135M-Instruct'"),
    "language": ("milepost train book.yaml", LANGUAGE),
    "report": ("milepost train photos.yaml --model-dir runs/a\nmilepost train photos.yaml --model-dir bucket/b", ""),
    "slim": ("milepost train mine.py --model-dir runs/mine", "from mine import Digits as MyTask"),
    "tables": ("", "features, labels = {'age': [20.0, 50.0] * 4, 'occupation': ['a', 'b'] * 4}, [0, 1] * 4"),
}
"""For a page: the commands, and the Python, that a reader would have run before."""
STAND_INS = {
    "s3://": "",
    "mp.EvalSpec(..., ": "mp.EvalSpec(lambda: [], ",
    'return {"accuracy": ...}': 'return {"accuracy": 1.0}',
    "max_steps=2000": "max_steps=2",
    "max_steps=500": "max_steps=2",
    "session.epochs(3)": "session.epochs(1, max_steps=2)",
    "model: facebook/detr-resnet-50": "model: facebook/detr-resnet-50, size: 64, max_size: 64",
    "CONFIG": "photos.yaml",
    "RESULTS.json": "results.json",
}
TASK = """
import torch, milepost as mp
class Mine(mp.Task):
    def __init__(self, width):
        self.width = width
    def build_model(self):
        return torch.nn.Linear(2, 1)
    def loss(self, model, batch):
        return model(batch[0]).square().mean()
def hard_cases(count):
    return torch.utils.data.TensorDataset(torch.ones(count, 2))
"""


def blocks(page):
    return re.findall(r"(?ms)^```(python|sh|yaml|json)\n(.*?)^```", PAGES[page].read_text())


def lay_out(here):
    def put(name, content):
        box_files.put(here / name, content)

    for number in range(24):
        (folder := here / "photos" / ["red", "blue"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (200 * (1 - number % 2), number, 200 * (number % 2))).save(folder / f"{number}.png")
    shutil.copytree(here / "photos/red", here / "new_photos")
    put("cat.jpg", box_files.picture())
    rows = [f"{at},{at % 2},{at % 7},{'abc'[at % 3]},what is {at} and why,{'xy'[at % 2]}\n" for at in range(60)]
    for name in ("train", "test", "penguins", "old", "questions"):
        put(f"{name}.csv", "".join(["PassengerId,Survived,age,species,text,category\n", *rows]))
    put("notes.jsonl", '{"body": "a post at every mile"}\n')
    put("book.txt", "ROMEO: a post at every mile, and a mile to every post\n" * 60)
    put("prompts.txt", "colour of sky?\n")
    tiny_models.write_records(here / "chats.jsonl", tiny_models.PAIRS * 2)
    for name, kind in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": "chat",
        "sentence-transformers/all-MiniLM-L6-v2": "bert",
    }.items():
        shutil.copytree(tiny_models.published(kind), here / name)
    for name in ("train", "val"):
        np.savez(here / name, x=np.ones((8, 2), np.float32))

    coco = box_files.coco(here)
    for folder in (here, here / "annotations"):
        shutil.copytree(here / "val2017", folder, dirs_exist_ok=True)
    for name in ("annotations/train.json", "annotations/val.json", "val.json"):
        shutil.copy(coco, here / name)
    put("results.json", json.dumps([{"image_id": 0, "category_id": 7, "bbox": [0, 0, 60, 48], "score": 0.9}]))
    box_files.voc(here / "BCCD")
    for shard in range(10):
        truth = {f"{shard}.jpg": box_files.TRUTH["a.jpg"]}
        box_files.write_records(here / f"val-{shard:05}-of-00010", truth, box_files.picture, (64, 48), box_files.IDS)
    put("pets.pbtxt", "".join(f"item {{ id: {number} name: '{name}' }}" for name, number in box_files.IDS.items()))
    reader = "{ label_map_path: 'pets.pbtxt' tf_record_input_reader { input_path: 'val-?????-of-00010' } }"
    put(
        "pipeline.config",
        "model { center_net { num_classes: 2 image_resizer { fixed_shape_resizer { height: 64 width: 64 } }\n"
        "  feature_extractor { type: 'mobilenet_v2' } } }\n"
        f"train_config {{ batch_size: 2 num_steps: 2 }}\ntrain_input_reader {reader}\neval_input_reader {reader}",
    )
    put(
        "yolov3_mobilenet_v1_roadsign.yml",
        "architecture: YOLOv3\nYOLOv3: {backbone: MobileNet}\nepoch: 1\nLearningRate: {base_lr: 0.001}\n"
        "TrainDataset: &set {name: COCODataSet, anno_path: annotations/val.json}\nEvalDataset: *set\n"
        "TrainReader: {batch_size: 4, sample_transforms: [{Resize: {target_size: 64}}]}",
    )

    short = "train: {max_steps: 2}"
    put("photos.yaml", "task: {kind: images}\ndata: photos")
    put("titanic.yaml", "task: {kind: tabular, label: Survived}\ndata: train.csv")
    put("boxes.yaml", f"task: {{kind: detection, size: 64}}\ndata: {{train: val.json, eval: val.json}}\n{short}")
    put("book.yaml", f"task: {{kind: language}}\ndata: book.txt\n{short}")
    put(
        "chat.yaml",
        f"task: {{kind: language, model: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {{}}}}\ndata: chats.jsonl\n{short}",
    )
    put("common.yaml", "run: {seed: 1}")
    put("my_task.py", TASK)
    put("train.py", "import torch\ntorch.save({}, 'output/model_0002.pth')")
    put("eval.py", "print('{\"accuracy\": 1}')")
    (here / "output").mkdir()
    shutil.copytree(ROOT / "examples", here / "examples")
    shutil.copy(ROOT / "examples/digits.yaml", here)
    shutil.copy(ROOT / "examples/digits.py", here / "mine.py")


def run_commands(cli, text):
    """Milepost's in this process, unless the block needs a shell."""
    lines = [line for line in text.splitlines() if not re.search(NOT_RUN, line)]
    if any(
        re.search(r"[&>$]", line.partition(" #")[0]) or not line.startswith("milepost ") or "*" in line
        for line in lines
    ):
        subprocess.run(["bash", "-e", "-c", "\n".join(lines)], check=True, timeout=400)
        return
    for line in lines:
        code, _, error = cli(*shlex.split(line, comments=True)[1:])
        assert code == 0, f"{line}\n{error}"


@pytest.mark.manual
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_each_block_runs(cli, tmp_path, monkeypatch, page):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DATA", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["manual"])
    monkeypatch.syspath_prepend(tmp_path)
    lay_out(tmp_path)
    (commands, program), names, rest = BEFORE.get(page, ("", "")), {}, []
    for language, text in blocks(page):
        for written, stand_in in STAND_INS.items():
            text = text.replace(written, stand_in)
        if file := re.match(r"# (\w+\.(py|yaml))", text):
            Path(file[1]).write_text(text)
        elif "lm_eval" in text:  # It downloads a benchmark.
            compile(text, page, "exec")
        else:
            rest.append((language, text.replace("milepost watch output/", "milepost watch --idle 1 output/")))
    run_commands(cli, commands)
    exec(IMPORTS + (program.read_text().partition("\nfor _ in")[0] if isinstance(program, Path) else program), names)
    for number, (language, text) in enumerate(rest):
        if language == "python":
            exec(compile(text, f"{page}, block {number}", "exec"), names)
        elif language == "yaml":
            Path(f"{number}.yaml").write_text(text if "data:" in text else f"{text}data: annotations/val.json")
            run_commands(cli, f"milepost train {number}.yaml -o train.max_steps=2")
        elif language == "json":
            json.loads(text)
        else:
            run_commands(cli, text)


def test_every_file_that_is_linked_to_exists_and_every_page_is_in_both_indexes():
    """`make docs` checks the links between pages, and their anchors."""
    for page in PAGES.values():
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).is_file(), f"{page.name}: {target}"
    for index in ("README.md", "mkdocs.yml"):
        assert {*re.findall(r"docs/([\w-]+)\.md", (ROOT / index).read_text())} == PAGES.keys() - {"README"}
