"""For each parser of ours: sound files, and the work that a command does with them."""

import contextlib
import gzip
import io
import itertools
import json
import shutil
import struct
import zipfile

import xlsxwriter
from tensorboard.summary.writer.record_writer import RecordWriter

from milepost.cli.data import detection_facts, facts
from milepost.cli.data_facts import table_facts
from milepost.cli.main import app
from milepost.config.foreign import conversion
from milepost.config.load import load_experiment
from milepost.datasets.idx import read_idx
from milepost.run import documents
from milepost.runtime.distributed.tf_config import from_tf_config

import box_files
import foreign_configs
from box_files import put
from faults.fuzzing import Target
from faults.mutations import mutated

TABLE = "size,weight,colour,born,label\n" + "".join(
    f"{row},{row * 1.5},{['red', '?', chr(34) + 'a, b' + chr(34)][row % 3]},2020-01-{row + 1:02},{'yn'[row % 2]}\n"
    for row in range(12)
)
COMMON = """
train:
  max_steps: 4
  batch_size: 4
  optimizer: {name: sgd, lr: 1e-2, momentum: 0.9}
  schedule: {name: cosine, warmup_steps: 1}
  ema_decay: 0.9
run: &run {seed: 1, save_checkpoints_steps: 2, keep_checkpoint_max: 3, device: cpu}
"""
CONFIG = """
base: [common.yaml]
task:
  kind: tabular
  label: label
data:
  train: {path: table.csv, missing: ['?']}
  eval: {val: table.csv}
eval:
  when: inline
  batch_size: 8
  exporters: [{kind: best, metric: loss}]
  early_stopping: {metric: accuracy, patience: 9}
  keep_best: {metric: loss, count: 2}
"""


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return app(list(map(str, arguments)), standalone_mode=False, obj=[])


def yaml_configs(folder):
    put(folder / "table.csv", TABLE)
    files = [put(folder / "config.yaml", CONFIG), put(folder / "common.yaml", COMMON)]
    return [Target(files, lambda: load_experiment(files[0]))]


def _foreign(*files):
    def read():
        return conversion.convert(files[0], conversion.tool_of(files[0]) or conversion.PADDLE).text()

    return [Target(list(files), read)]


def paddle_configs(folder):
    base = put(folder / "base.yml", foreign_configs.BASE)
    return _foreign(put(folder / "paddle.yml", foreign_configs.PADDLE), base, base)


def pipeline_configs(folder):
    return _foreign(put(folder / "pipeline.config", foreign_configs.PIPELINE))


def _boxes(path, files, damage=mutated):
    def read():
        return json.dumps(detection_facts(str(path), {}, None))

    assert not json.loads(read())["errors"]
    return Target(list(files), read, damage)


def _within_a_record(data, chance):
    """With the right checksums, or nothing behind them would be reached."""
    [length], file = struct.unpack_from("<Q", data), io.BytesIO()
    record = bytearray(data[12 : 12 + length])
    image = range(record.index(b"image/encoded") + 24, record.index(b"image/filename") - 8)
    for _ in range(chance.randint(1, 3)):  # In place, since any other change only makes the lengths wrong.
        at = chance.choice([at for at in range(length) if at not in image] if chance.random() < 0.8 else image)
        record[at] = chance.choice([0, 1, 10, 18, 26, 127, 128, 255, chance.randrange(256)])
    RecordWriter(file).write(bytes(record))
    return file.getvalue() + data[16 + length :]


def tfrecords(folder):
    path, shards = box_files.records(folder), sorted(folder.glob("val-*"))
    inside = _boxes(path, shards, _within_a_record)
    return [inside, inside, _boxes(path, [*shards, folder / "label_map.pbtxt"])]


def annotations(folder):
    targets = []
    for write in (box_files.coco, box_files.voc, box_files.paddle, box_files.yolo):
        path = write(root := folder / write.__name__)
        files = [file for file in sorted(root.rglob("*.*")) if file.suffix in (".json", ".xml", ".txt", ".yaml")]
        targets.append(_boxes(path, files))
    found = [{"image_id": index, "category_id": 7, "bbox": [1, 2, 30, 20], "score": 0.5} for index in range(3)]
    truth, found = box_files.coco(folder / "scored"), put(folder / "found.json", json.dumps(found))
    return [*targets, Target([truth, found], lambda: command("score", truth, found))]


def tables(folder):
    texts = {"a.csv": TABLE, "a.tsv": TABLE.replace(",", "\t"), "b.csv": TABLE.replace(",", ";").replace(".", ",")}
    files = [put(folder / name, text) for name, text in texts.items()]
    return [Target([file], lambda file=file: table_facts(str(file), {})) for file in files]


def _described(path, files, damage=mutated):
    assert not facts(str(path), {}).get("errors")
    return Target(list(files), lambda: json.dumps(facts(str(path), {})), damage)


def labelling_tools(folder):
    targets = [
        _described(path := write(folder / write.__name__), [path]) for write in (box_files.cvat, box_files.table)
    ]
    targets.append(_described(root := box_files.labelme(folder / "labelme"), sorted(root.glob("*.json"))))
    text = "path: .\ntrain: [images/val, val.txt]\nval: ../images/val\nkpt_shape: [1, 3]\nnames: [cat, dog]\n"
    return [*targets, _described(file := put(box_files.yolo(folder / "yolo") / "data.yaml", text), [file])]


def image_sets(folder):
    files = [put(folder / f"a.{suffix}", box_files.picture(f"a.{suffix}")) for suffix in ("png", "tif", "webp", "tga")]
    targets = [_described(file, [file]) for file in files]
    for name, text in {
        "ids": "id,label\na,cat\nb,dog\n",
        "columns": "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1\n",
    }.items():
        for image in ("a.jpg", "b.jpg"):
            put(folder / name / image, box_files.picture())
        targets += [_described(folder / name, [put(folder / name / "labels.csv", text)])] * 2
    return targets


def _within_a_workbook(data, chance):
    """With the right checksums, or nothing behind them would be reached."""
    with zipfile.ZipFile(io.BytesIO(data)) as sound, zipfile.ZipFile(file := io.BytesIO(), "w") as damaged:
        chosen = chance.choice(["xl/workbook.xml", "xl/sharedStrings.xml", *["xl/worksheets/sheet1.xml"] * 3])
        for name in sound.namelist():
            damaged.writestr(name, mutated(sound.read(name), chance) if name == chosen else sound.read(name))
    return file.getvalue()


def workbooks(folder):
    with xlsxwriter.Workbook(path := folder / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate([["size", "colour"], [1.5, "red"], [2, "blue"]]):
            sheet.write_row(row, 0, cells)
    return [_described(path, [path]), *[_described(path, [path], _within_a_workbook)] * 3]


def json_lines(folder):
    path = put(
        folder / "a.jsonl", "".join(json.dumps({"text": f"caf\xe9\n{row}", "n": [row]}) + "\n" for row in range(4))
    )
    return [_described(path, [path])]


def idx_files(folder):
    data = struct.pack(">4I", 0x803, 2, 3, 3) + bytes(18)
    files = [put(folder / "idx3-ubyte", data), put(folder / "idx3-ubyte.gz", gzip.compress(data, mtime=0))]
    return [Target([file], lambda file=file: read_idx(file)) for file in files]


def tf_configs(folder):
    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2", "[::1]:3"], "ps": {"0": "localhost:4"}}
    targets = []
    for kind in ("chief", "worker", "ps", "evaluator"):
        file = put(
            folder / kind, json.dumps({"cluster": cluster, "task": {"type": kind, "index": 0}, "model_dir": "a"})
        )
        targets.append(Target([file], lambda file=file: str(from_tf_config(file.read_text(errors="surrogateescape")))))
    return targets


def _resealed(data, chance):
    """Most get the right checksum again, or nothing behind it would be reached."""
    damaged = mutated(data, chance)
    with contextlib.suppress(ValueError, RecursionError, AttributeError, TypeError, KeyError):
        document = json.loads(damaged)
        document.pop("checksum")
        if chance.random() < 0.8:
            return json.dumps({**document, "checksum": documents.digest(document)}).encode()
    return damaged


def run_documents(folder):
    yaml_configs(folder)
    sound, run = folder / "sound", folder / "run"
    command("train", "config.yaml", "--model-dir", sound)
    claim = {"host": "a", "namespace": "", "pid": 1, "started": 1.0, "token": "t", "expires": 1.0, "note": {"step": 4}}
    put(sound / "leases/trainer.1.json", documents.dump(claim | {"expires": 1e12}))
    put(sound / "failed.json", documents.dump({"step": 4, "message": "an earlier error"}))
    works = [
        ("evaluate", run),
        ("verify", run),
        ("compare", run, 2, 4),
        ("report", run, "--output", folder / "report.html"),
        ("train", "config.yaml", "--model-dir", run, "-o", "train.max_steps=5"),
    ]

    def read(work):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(sound, run)
        for arguments in (("status", run), ("status", run, "--json"), work):
            command(*arguments)

    inside = sorted(sound.glob("checkpoints/4/*"))
    own = [file for file in sorted(sound.rglob("*.json")) if file.name == "manifest.json" or "results" in file.parts]
    own += [*sorted(sound.glob("*.*")), *sorted(sound.glob("[al]*/*.json")), sound / "run.json", sound / "run.json"]
    return [
        Target(files, lambda work=work: read(work), _resealed)
        for work, files in itertools.product(works, [own, own, own, own, inside])
    ]
