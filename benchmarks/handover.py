"""The examples, exported and slimmed.

    python benchmarks/handover.py [served] [fashion] [bccd]

Runs go into runs/, and those that are there are reused. MILEPOST_DATA must hold Adult and BCCD. `served` fails unless
an environment with only onnxruntime and NumPy reproduces each export's recorded scores.
"""

import contextlib
import csv
import gzip
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).absolute().parents[1] / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
SIDES = ("xmin", "ymin", "xmax", "ymax")
ALLOWED = 0.002
SERVE = """
import importlib.util, json, runpy, sys
import numpy as np
assert not any(map(importlib.util.find_spec, ["torch", "milepost", "PIL"]))
export, inputs = runpy.run_path(sys.argv[1])["Export"](sys.argv[2]), sys.argv[3]
if inputs.endswith(".json"):
    found = export.predict_rows(json.load(open(inputs)))
elif "resize_to" in export.facts:
    found = [export.detect(image) for image in np.load(inputs)]
else:
    found = export.classify(np.load(inputs))
print(json.dumps(found, default=np.ndarray.tolist))
"""


def milepost(*arguments):
    command = [sys.executable, "-m", "milepost", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def trained(example):
    run = Path("runs", example)
    if not (run / "ended.json").exists():
        milepost("train", EXAMPLES / f"{example}.yaml")
    return run


def slimmed(example, slim, *overrides, suffix=""):
    """The rows of the table that the run ends with."""
    trained(example)
    run = Path("runs", f"{example}-{slim}{suffix}")
    if not (done := list(run.glob("export/slim/*/manifest.json"))):
        options = [part for override in overrides for part in ("-o", override)]
        slim_config = EXAMPLES / "slim" / f"{slim}.yaml"
        milepost("train", EXAMPLES / f"{example}.yaml", "--slim_config", slim_config, "--model-dir", run, *options)
        done = list(run.glob("export/slim/*/manifest.json"))
    return json.loads(done[-1].with_name("metadata.json").read_text())["table"]


def print_tables(tables, metrics):
    print(f"| Model | {' | '.join(metrics)} | Parameters | File | Latency |\n{'|---' * (len(metrics) + 4)}|")
    first = next(iter(tables.values()))[0]
    for name, (before, after) in {"Original": (first, first), **tables}.items():
        scores = " | ".join(f"{after['metrics'][metric]:.4f}" for metric in metrics)
        shares = [after[key] / before[key] for key in ("parameters", "bytes", "latency_ms")]
        sizes = f"{after['parameters']:,} ({shares[0]:.2f}) | {after['bytes'] / 1e6:.2f} MB ({shares[1]:.2f})"
        print(f"| {name} | {scores} | {sizes} | {shares[2]:.2f} |")
    print(f"\nThe original takes {first['latency_ms']:.3g} ms.\n", flush=True)


def fashion():
    example, students = "fashion_mnist", {"alone": ["slim.distill=null"], "distilled": []}
    tables = {
        "Pruned": slimmed(example, "fashion_prune"),
        "int8, after training": milepost("export", trained(example), "--int8")["table"],
        "int8, with `qat`": slimmed(example, "fashion_qat"),
    }
    print_tables(tables, ["accuracy"])
    print("| Student | Seed 0 | Seed 1 | Seed 2 | Mean | Parameters |\n" + "|---" * 6 + "|")
    for name, overrides in students.items():
        rows = [
            slimmed(example, "fashion_distill", f"run.seed={seed}", *overrides, suffix=f"-{name}-{seed}")[-1]
            for seed in range(3)
        ]
        scores = [row["metrics"]["accuracy"] for row in rows]
        cells = " | ".join(f"{score:.4f}" for score in [*scores, statistics.fmean(scores)])
        print(f"| {name.title()} | {cells} | {rows[0]['parameters']:,} |", flush=True)


def bccd():
    tables = {
        "Pruned": slimmed("bccd", "bccd_prune"),
        "Pruned and distilled": slimmed("bccd", "bccd_distill"),
        "int8, after training": milepost("export", trained("bccd"), "--int8")["table"],
    }
    print_tables(tables, ["AP", "AP50"])


def fashion_scores(serve, folder, facts):
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    np.save(file := folder / "images.npy", images.reshape(-1, 28, 28))
    return {"accuracy": np.mean(np.array(serve(file)) == np.array(facts["labels"])[labels])}


def adult_scores(serve, folder, facts):
    from sklearn.metrics import roc_auc_score

    lines = Path(os.environ["MILEPOST_DATA"], "adult/adult.test").read_text().splitlines()[1:]
    rows = list(csv.DictReader(lines, facts["settings"]["layout"], skipinitialspace=True))
    truth = np.array([row.pop(facts["settings"]["label"]).rstrip(".") == facts["labels"][1] for row in rows])
    (file := folder / "rows.json").write_text(json.dumps(rows))
    chances = np.array(serve(file))[:, 1]
    return {"accuracy": np.mean((chances > 0.5) == truth), "auc": roc_auc_score(truth, chances)}


def bccd_scores(serve, folder, facts):
    from PIL import Image
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def entry(image, name, left, top, right, bottom):
        box = [left, top, right - left, bottom - top]
        return {"image_id": image, "category_id": facts["labels"].index(name), "bbox": box, "area": box[2] * box[3]}

    root = Path(os.environ["MILEPOST_DATA"], "bccd")
    names = (root / "ImageSets/Main/val.txt").read_text().split()
    np.save(file := folder / "images.npy", [np.asarray(Image.open(root / f"JPEGImages/{name}.jpg")) for name in names])
    boxes = [
        entry(image, item.findtext("name"), *(float(item.findtext(f"bndbox/{side}")) for side in SIDES))
        for image, name in enumerate(names)
        for item in ElementTree.parse(root / f"Annotations/{name}.xml").iter("object")
    ]
    found = [
        {**entry(image, name, *box), "score": score}
        for image, each in enumerate(serve(file))
        for box, score, name in zip(*each, strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(names))],
            "categories": [{"id": index} for index in range(len(facts["labels"]))],
            "annotations": [{**box, "id": index, "iscrowd": 0} for index, box in enumerate(boxes, 1)],
        }
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(found), "bbox")
        for step in (scorer.evaluate, scorer.accumulate, scorer.summarize):
            step()
    return {"AP": scorer.stats[0], "AP50": scorer.stats[1]}


def served():
    worst = 0.0
    print("| Export | Score | Recorded | Served |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        python = Path(scratch, "bare/bin/python")
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-I", "-m", "pip", "install", "--quiet", "onnxruntime", "numpy"], check=True)
        for example, score in {"fashion_mnist": fashion_scores, "adult": adult_scores, "bccd": bccd_scores}.items():
            folder = Path(scratch, example)
            milepost("export", trained(example), "--output", folder)
            facts = json.loads((folder / "metadata.json").read_text())

            def serve(inputs, folder=folder):
                command = [python, "-I", "-c", SERVE, EXAMPLES / "serve.py", folder, inputs]
                return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

            for name, value in score(serve, Path(scratch), facts).items():
                print(f"| `{example}.yaml` | {name} | {facts['metrics'][name]:.4f} | {value:.4f} |", flush=True)
                worst = max(worst, abs(value - facts["metrics"][name]))
    if worst > ALLOWED:
        sys.exit(f"a served score is {worst:.4f} from the recorded one")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (served, fashion, bccd)}
    for name in sys.argv[1:] or parts:
        parts[name]()
