import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from milepost.config import yaml_files
from milepost.config.foreign import conversion, text_proto
from milepost.config.from_yaml import Builder

from foreign_configs import BASE, PADDLE, PIPELINE

DATA = Path(os.environ.get("MILEPOST_DATA", "/nowhere"))
PUBLIC = [
    *sorted(DATA.glob("configs/tfod/*/*.config")),
    *(path for path in sorted(DATA.glob("configs/paddle/configs/*/*.yml")) if path.parent.name != "datasets"),
]


@pytest.fixture
def convert(cli, tmp_path):
    for name, text in {"pipeline.config": PIPELINE, "base.yml": BASE, "paddle.yml": PADDLE}.items():
        (tmp_path / name).write_text(text)

    def call(*arguments):
        code, out, err = cli("convert", *arguments)
        assert code == 0, err
        return YAML(typ="safe").load(out), " ".join(re.findall(r"(?m)^#\s+(.*)", out))

    return call


def test_a_pipeline_config_carries_over(convert, tmp_path):
    config, notes = convert("pipeline.config")
    wanted = {"model": "retinanet", "backbone": "resnet50", "size": 96, "max_size": 128, "nms_threshold": 0.6}
    assert config["task"].items() >= wanted.items()
    assert config["data"]["train"]["path"] == [str(tmp_path / "a-?????"), str(tmp_path / "b.record")]
    assert config["train"] == {
        "max_steps": 900,
        "batch_size": 2,
        "optimizer": {"name": "sgd", "lr": 0.08, "momentum": 0.9, "weight_decay": 4e-4},
        "schedule": {"name": "cosine", "period": 1000, "warmup_steps": 100, "warmup_start": 0.25},
        "ema_decay": 0.9999,
    }
    assert config["eval"] == {"batch_size": 3, "weights": "raw", "throttle_secs": 30}
    assert config["run"]["keep_checkpoint_max"] == 0
    assert "zoo/ckpt-0 is a TensorFlow checkpoint, which cannot be loaded" in notes
    assert "matcher" in notes and "random_rotation90" in notes
    assert "num_classes" not in notes and "horizontal_flip" not in notes


def test_a_pods_batch_is_computed_in_pieces(convert):
    big = ("pipeline.config", "-o", "train_config.batch_size=800")
    assert convert(*big)[0]["train"]["micro_batches"] == 4
    assert convert(*big, "train.batch_size=2")[0]["train"]["micro_batches"] == 1


def test_tfs_class_count_is_the_highest_id(convert, tmp_path):
    (tmp_path / "labels.pbtxt").write_text("item { id: 1 name: 'a' } item { id: 7 name: 'b' }")
    assert convert("pipeline.config", "-o", "model.ssd.num_classes=7")[0]["task"]["num_classes"] == 2
    assert convert("pipeline.config", "-o", "model.ssd.num_classes=9")[0]["task"]["num_classes"] == 9


@pytest.mark.parametrize(
    ("written", "rate", "schedule"),
    [
        (
            "manual_step_learning_rate { initial_learning_rate: .01 warmup: true "
            "schedule { step: 5 learning_rate: .1 } schedule { step: 9 learning_rate: .03 } }",
            0.1,
            {"name": "step", "milestones": [9], "levels": [0.3], "warmup_steps": 5, "warmup_start": 0.1},
        ),
        (
            "exponential_decay_learning_rate { initial_learning_rate: .004 decay_steps: 80 decay_factor: .9 }",
            0.004,
            {"name": "exponential", "period": 80, "factor": 0.9},
        ),
    ],
)
def test_tfs_other_schedules(convert, tmp_path, written, rate, schedule):
    (tmp_path / "pipeline.config").write_text(re.sub(r"cosine_decay[^}]*}", written, PIPELINE))
    train = convert("pipeline.config")[0]["train"]
    assert (train["optimizer"]["lr"], train["schedule"]) == (rate, schedule)


def test_a_paddle_config_carries_over_with_its_bases_and_overrides(convert, tmp_path):
    config, notes = convert("paddle.yml", "-o", "epoch=24", "use_gpu=False", "train.workers=1", "-o", "log_iter=5")
    assert config["task"].items() >= {"backbone": "resnet18", "norm_type": "frozen", "max_detections": 30}.items()
    voc = tmp_path / "voc"
    assert config["data"] == {
        "train": {"path": f"{voc}/train.txt", "images": str(voc), "label_map": f"{voc}/labels.txt"}
    }
    assert config["train"].items() >= {"max_epochs": 24, "workers": 1, "ema_decay": 0.9998}.items()
    assert config["train"]["schedule"] == {
        "name": "step",
        "unit": "epochs",
        "milestones": [8, 11],
        "levels": [0.5, 0.05],
        "warmup_epochs": 1,
        "warmup_start": 0,
    }
    assert config["run"].items() >= {"device": "cpu", "log_step_count_steps": 5, "keep_checkpoint_max": 0}.items()
    assert "Mixup" in notes and "prior_prob" in notes


@pytest.mark.skipif(not PUBLIC, reason="MILEPOST_DATA is not set")
@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: path.stem)
def test_public_configs_become_valid_yaml(path, tmp_path):
    text = conversion.convert(path, conversion.tool_of(path)).text()
    config = yaml_files.parse(text, "converted.yaml", tmp_path)
    if not config.get("data", "train"):
        assert "cannot train" in text
        return
    without_data = ["task.classes=[a]", "task.category_ids=[1]", "task.num_classes=null"]
    experiment = Builder(yaml_files.overridden(config, without_data), "run", trusted=True).build(training=True)
    assert experiment.train_spec.optimizer and experiment.train_spec.schedule and experiment.eval_specs


def test_a_key_added_to_any_group_is_listed(convert, tmp_path):
    for brace in re.finditer(r"\{", PIPELINE):
        (tmp_path / "pipeline.config").write_text(f"{PIPELINE[: brace.end()]} novel: 1 {PIPELINE[brace.end() :]}")
        group = re.search(r"(\w+):? $", PIPELINE[: brace.start()])[1]
        if group not in ("model", "image_resizer", "learning_rate"):  # Each is one choice, and refuses a second.
            notes = convert("pipeline.config")[1]
            assert "novel" in notes or group in ("matcher", "argmax_matcher", "random_rotation90"), group


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.config", "model { ssd {\n num_classes: }", "line 2, has '}' where a value belongs"),
        ("x.config", "model { ssd { ", "the end of the file"),
        ("x.config", 'model { ssd { type: "open\n} }', "closed on the same line"),
        ("x.config", "a {" * 10_000, "nested more than 32"),
        ("x.config", "a: 1 " * 100_000, "over 200,000"),
        ("x.config", "#" * 2**23, "larger than"),
        ("x.config", "", "no pipeline config"),
        (
            "x.config",
            PIPELINE.replace("900", "many"),
            "num_steps must be a whole number, not 'many' (x.config, line 12)",
        ),
        ("x.config", PIPELINE.replace("900", "1 num_steps: 2"), "set once"),
        ("x.config", PIPELINE.replace("val.record", "mine.py:f"), "names code"),
        ("x.yml", "architecture: !!python/object/apply:os.mkdir [made]", "tags are not supported"),
        ("x.yml", "_BASE_: [x.yml]", "its own base"),
        ("x.yml", "_BASE_: [gone.yml]", "the base of x.yml, does not exist"),
        ("x.yml", f"_BASE_: [{'base.yml,' * 100}]", "over 64"),
        ("x.yml", "task: {kind: images}", "is neither"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_refused(convert, cli, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    code, _, err = cli("convert", name)
    assert code == 2 and message in err
    assert not (tmp_path / "made").exists()


def test_a_misspelt_override_is_refused(convert, cli):
    code, _, err = cli("convert", "paddle.yml", "-o", "TrainReader.batchsize=4")
    assert code == 2 and "Did you mean TrainReader.batch_size?" in err


def test_a_key_cannot_leave_its_comment(convert, tmp_path):
    (tmp_path / "paddle.yml").write_text(PADDLE + '"x\\nbase: other.yaml\\u2028": 1')
    assert "base" not in convert("paddle.yml")[0]


def test_texts_keep_windows_paths_and_decode_escapes():
    parsed = text_proto.parse(r"""a: "C:\new\\2024\train" b: 'it\'s \303\251 # here'""", "x").value
    assert (parsed["a"].value, parsed["b"].value) == (r"C:\new\2024\train", "it's é # here")


def test_converting_needs_no_torch(convert):
    script = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('milepost', run_name='__main__')"
    subprocess.run([sys.executable, "-c", script, "convert", "paddle.yml"], check=True, capture_output=True)


def test_a_repeated_key_takes_its_last_value_only_in_paddles_files(convert, cli, tmp_path):
    (tmp_path / "paddle.yml").write_text(PADDLE + "epoch: 3\nTrainReader: {batch_size: 4, batch_size: 6}\nepoch: 5\n")
    assert convert("paddle.yml")[0]["train"].items() >= {"max_epochs": 5, "batch_size": 6}.items()
    (tmp_path / "own.yaml").write_text("task: images\ntask: tabular\n")
    assert "task is set twice" in cli("train", "own.yaml")[2]


@pytest.mark.parametrize(
    ("text", "section", "wanted", "note"),
    [
        (
            "OptimizerBuilder: {optimizer: {type: AdamWDL, betas: [0.8, 0.9], weight_decay: 0.05, layer_decay: 0.7}}",
            "train",
            {"optimizer": {"name": "adamw", "lr": 0.01, "betas": [0.8, 0.9], "weight_decay": 0.05}},
            "AdamW for AdamWDL",
        ),
        ("SemiTrainReader: {sup_batch_size: 3}\nUnsupTrainDataset: {a: b}", "train", {"batch_size": 3}, "labelled"),
        (
            "EvalDataset: !SlicedCOCODataSet {anno_path: /a.json, image_dir: /b}",
            "data",
            {"eval": {"path": "/a.json", "images": "/b"}},
            "SlicedCOCODataSet",
        ),
        ("FCOS: {neck: [A, B]}\nA: {out_channel: 32}\nB: {out_channel: 64}", "task", {"channels": 64}, "stands in"),
    ],
)
def test_what_milepost_lacks_is_substituted_and_listed(convert, tmp_path, text, section, wanted, note):
    (tmp_path / "paddle.yml").write_text(PADDLE + text)
    config, notes = convert("paddle.yml")
    assert config[section].items() >= wanted.items() and note in notes
