import json
import os
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import milepost as mp
from milepost.slim import wrapping

EXAMPLES = Path(__file__).parents[2] / "examples"
PADDLE = Path(os.environ.get("MILEPOST_DATA", "")) / "configs/paddle/configs/slim"
SHORT = ("-o", "train.max_steps=4")

needs_paddle = pytest.mark.skipif(not PADDLE.is_dir(), reason="MILEPOST_DATA does not hold PaddleDetection's configs")


@pytest.fixture(autouse=True)
def no_table(monkeypatch):
    monkeypatch.setattr(wrapping._Slimmed, "finish_run", lambda self, experiment: None)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_a_slim_config_starts_from_the_configs_own_run_and_every_command_reads_the_result(cli, tmp_path):
    config = EXAMPLES / "digits.yaml"
    Path("small.yaml").write_text("slim:\n  prune: 0.5\n  distill: {temperature: 2}\ntrain: {optimizer: {lr: 1e-4}}\n")
    assert cli("train", config, *SHORT)[0] == 0
    assert cli("train", config, "--slim_config", "small.yaml", *SHORT)[0] == 0
    kept = YAML().load(Path("runs/digits-small/resolved.yaml"))
    assert kept["slim"]["original"] == kept["slim"]["distill"]["teacher"] == str(tmp_path / "runs/digits")
    assert kept["train"]["optimizer"]["lr"] == 1e-4
    assert size(mp.load("runs/digits-small")) < 0.3 * size(mp.load("runs/digits"))
    (tmp_path / "runs/digits").rename(tmp_path / "gone")
    for command in (
        ["verify"],
        ["verify", "--config", config],
        ["evaluate", "--name", "x", "--data", "sklearn:digits"],
    ):
        assert cli(command[0], "runs/digits-small", *command[1:])[0] == 0
    assert cli("predict", "runs/digits-small", "sklearn:digits/test")[1].count("\n") == 361


def test_a_python_config_is_slimmed_and_read_back_without_the_slim_file(cli):
    Path("small.yaml").write_text("prune: {ratio: 0.5}\n")
    assert cli("train", EXAMPLES / "digits.py", "--slim-config", "small.yaml", "--model-dir", "run", *SHORT)[0] == 0
    code, out, _ = cli("export", "run", "--config", EXAMPLES / "digits.py", "--format", "safetensors", "--json")
    assert code == 0 and json.loads(Path(json.loads(out)["path"], "metadata.json").read_text())["slim"]["prune"]


@pytest.mark.parametrize("batches", [(), ("--batches", 2)])
def test_export_refuses_a_slim_config_that_trains(cli, batches):
    Path("small.yaml").write_text("prune: {ratio: 0.5}\n")
    assert cli("train", EXAMPLES / "digits.yaml", *SHORT)[0] == 0
    code, _, error = cli("export", "runs/digits", "--slim_config", "small.yaml", *batches)
    assert code == 2 and "small.yaml needs training" in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slim:\n  prun: 0.5", "slim.prun is not a setting (s.yaml, line 2). Did you mean slim.prune?"),
        ("slim:\n  prune: 50", "slim.prune.ratio must be less than 1, not 50 (s.yaml, line 2)"),
        ("slim:\n  distill: {weight: 1}", "Name the teacher's run"),
        ("train: {max_steps: 1}", "has no `slim` section"),
        ("slim: Prunner", "Did you mean Pruner?"),
        ("slim: Pruner\nPruner: {pruned_ratios: [1.5]}", "between 0 and 1"),
    ],
)
def test_a_wrong_slim_config_names_its_fault(cli, text, message):
    Path("s.yaml").write_text(text)
    code, _, error = cli("train", EXAMPLES / "digits.yaml", "--slim_config", "s.yaml")
    assert code == 2 and message in error and not Path("runs").exists()


@needs_paddle
@pytest.mark.parametrize(
    ("name", "expected", "listed"),
    [
        ("prune/yolov3_prune_l1_norm", {"prune": {"criterion": "l1", "ratio": 0.26}}, "Pruner.pruned_params"),
        ("prune/yolov3_prune_fpgm", {"prune": {"criterion": "fpgm", "ratio": 0.26}}, "Paddle checkpoint"),
        (
            "prune/picodet_m_unstructured_prune_75",
            {
                "sparsify": {
                    "ratio": 0.75,
                    "initial_ratio": 0.15,
                    "start": 0,
                    "end": 0.5,
                    "rounds": 300,
                    "pointwise_only": True,
                }
            },
            "keep their shares",
        ),
        ("quant/yolov3_mobilenet_v1_qat", {"quantize": {"method": "qat"}}, "window_size"),
        ("quant/picodet_s_416_lcnet_quant", {"quantize": {"method": "qat"}}, "activation_preprocess_type"),
        ("distill/yolov3_mobilenet_v1_coco_distill", {"distill": {}}, "slim.distill.teacher=RUN"),
        ("distill/ppyoloe_plus_distill_m_distill_s", {"distill": {}}, "DistillPPYOLOELoss"),
        (
            "extensions/yolov3_mobilenetv1_prune_qat",
            {"prune": {"criterion": "fpgm", "ratio": 0.26}, "quantize": {"method": "qat"}},
            "PrunerQAT.pruned_params",
        ),
        (
            "extensions/yolov3_mobilenet_v1_coco_distill_prune",
            {"prune": {"criterion": "l1", "ratio": 0.67}, "distill": {}},
            "describes the teacher",
        ),
    ],
)
def test_paddles_slim_files_are_read_with_a_list_of_what_is_lost(cli, name, expected, listed):
    code, out, _ = cli("convert", PADDLE / f"{name}.yml")
    assert code == 0 and YAML(typ="safe").load(out)["slim"] == expected and listed in out.replace("\n#  ", "")


@needs_paddle
def test_paddles_slim_file_trains_with_its_own_rate_and_says_what_it_left(cli):
    slim = PADDLE / "quant/picodet_s_416_lcnet_quant.yml"
    code, _, error = cli("train", EXAMPLES / "digits.yaml", "--slim_config", slim, "--model-dir", "run", *SHORT)
    train = YAML().load(Path("run/resolved.yaml"))["train"]
    assert code == 0 and "activation_preprocess_type" in error
    assert (train["batch_size"], train["optimizer"]["lr"], train["schedule"]["warmup_steps"]) == (48, 0.024, 300)
