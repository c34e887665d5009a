import io
import json
import os
import struct
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image
from ruamel.yaml import YAML
from tensorboard.summary.writer.record_writer import RecordWriter

import milepost as mp
from milepost.cli.spellings import respelt
from milepost.config.foreign import stand_ins
from milepost.config.foreign.flags import Flags
from milepost.config.load import load_experiment

DATA = Path(os.environ.get("MILEPOST_DATA", "/nowhere"))
needs_data = pytest.mark.skipif(not (DATA / "bccd").is_dir(), reason="MILEPOST_DATA is not set")

PIPELINE = """
model { center_net { num_classes: 1 feature_extractor { type: "mobilenet_v2" }
  image_resizer { fixed_shape_resizer { height: 64 width: 64 } } } }
train_config { batch_size: 2 num_steps: 100 optimizer { adam_optimizer {} use_moving_average: false } }
train_input_reader { label_map_path: "labels.pbtxt" tf_record_input_reader { input_path: ["a-?", "b-0"] } }
eval_input_reader { label_map_path: "labels.pbtxt" tf_record_input_reader { input_path: "b-0" } }
"""
PADDLE = """
architecture: FCOS
FCOS: {backbone: LCNet}
LCNet: {scale: 0.5}
epoch: 12
TrainDataset: &set {name: COCODataSet, anno_path: boxes.json}
EvalDataset: *set
TrainReader: {batch_size: 2, sample_transforms: [{Resize: {target_size: 64}}]}
"""


def field(number, data):
    size, length = len(data), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + data


def write_records(path, examples):
    """Each example is a JPEG and its boxes, as a name and four corners from 0 to 1."""
    with open(path, "wb") as file:
        for jpeg, boxes in examples:
            features = {"encoded": field(1, field(1, jpeg))}
            features["object/class/text"] = field(1, b"".join(field(1, box[0].encode()) for box in boxes))
            for index, corner in enumerate(("xmin", "ymin", "xmax", "ymax"), 1):
                packed = b"".join(struct.pack("<f", box[index]) for box in boxes)
                features[f"object/bbox/{corner}"] = field(2, field(1, packed))
            entries = (field(1, field(1, f"image/{key}".encode()) + field(2, item)) for key, item in features.items())
            RecordWriter(file).write(field(1, b"".join(entries)))


@pytest.fixture
def project(cli, tmp_path):
    jpeg = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(jpeg, "JPEG")
    for name in ("a-0", "b-0"):
        write_records(tmp_path / name, [(jpeg.getvalue(), [("cell", 0.1, 0.1, 0.8, 0.8)])] * 2)
    coco = {
        "images": [{"id": index, "file_name": "0.jpg", "width": 64, "height": 64} for index in (1, 2)],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 7, "bbox": [8, 8, 40, 40]}],
        "categories": [{"id": 7, "name": "cell"}],
    }
    (tmp_path / "0.jpg").write_bytes(jpeg.getvalue())
    files = {"pipeline.config": PIPELINE, "paddle.yml": PADDLE, "labels.pbtxt": "item { id: 1 name: 'cell' }"}
    for name, text in {**files, "boxes.json": json.dumps(coco)}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def succeeds(cli, *arguments):
    code, out, err = cli(*arguments)
    assert code == 0, err
    return out, err


def scored(run):
    return sorted((item["name"], item["step"], item["examples"]) for item in mp.status(run)["evaluations"])


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("-o a=1 b.c=2 x.yml --eval", "-o a=1 -o b.c=2 x.yml --eval"),
        ("--use_vdl=True --fp16 False --eval=false --amp x.yml", "--use_vdl --no-eval --amp x.yml"),
        ("--norecord_summaries --enable_ce true", "--no-record_summaries --enable_ce"),
    ],
)
def test_their_spellings(typed, read):
    assert respelt(["train", *typed.split()]) == ["train", *read.split()]


def test_tfs_trainer_and_evaluator(cli, project):
    common = ("train", "--pipeline_config_path=pipeline.config", "--model_dir=run", "--alsologtostderr")
    succeeds(cli, *common, "--num_train_steps=2", "--checkpoint_every_n=1", "--eval=False")
    assert scored("run") == []
    succeeds(cli, *common, "--checkpoint_dir=run", "--eval_timeout=5")
    assert scored("run") == [("eval", 1, 2), ("eval", 2, 2)]
    succeeds(cli, *common, "--checkpoint_dir=run", "--eval_training_data=True")
    assert scored("run")[2:] == [("train", 1, 1), ("train", 2, 1)]
    assert "stands in for center_net" in (project / "run/resolved.yaml").read_text()


def test_paddles_trainer_and_evaluator(cli, project):
    succeeds(cli, "train", "-c", "paddle.yml", "--eval", "-o", "epoch=2", "use_gpu=false", "task.score_threshold=0")
    assert scored("output/paddle") == [("eval", 1, 2), ("eval", 2, 2)]
    common = ("evaluate", "-c", "paddle.yml", "--classwise", "--json", "--output_eval", "saved")
    weights = ("-o", "weights=output/paddle/model_final", "task.score_threshold=0")
    metrics = json.loads(succeeds(cli, *common, *weights)[0])["evaluations"][-1]["metrics"]
    assert {box["category_id"] for box in json.loads((project / "saved/bbox.json").read_text())} == {7}
    again = json.loads(succeeds(cli, *common, "--json_eval")[0])
    assert any("cell" in name for name in again)
    assert again == pytest.approx({name: metrics[name] for name in again})
    code, _, error = cli(*common, *weights, "EvalDataset=null")
    assert code == 2 and "--output_eval needs an evaluation" in error


def test_what_is_printed_is_what_trains(cli, project):
    (project / "paddle.yaml").write_text(succeeds(cli, "convert", "paddle.yml", "-o", "epoch=3")[0])
    direct = load_experiment(Path("paddle.yml"), ["epoch=3"], flags=Flags(eval=True)).resolved
    assert YAML().load(direct) == YAML().load(load_experiment(Path("paddle.yaml")).resolved)


def test_flags_reach_the_settings(project):
    flags = Flags(amp=True, enable_ce=True, use_vdl=True, record_summaries=False, sample_1_of_n_eval_examples=2)
    experiment = load_experiment(Path("paddle.yml"), ["run.seed=3"], flags=flags)
    config = experiment.config
    assert (config.seed, config.save_summary_steps, config.vdl_log_dir) == (0, 0, str(project / "vdl_log_dir/scalar"))
    assert (experiment.train_spec.precision, experiment.eval_specs[0].when) == ("fp16", "external")
    assert experiment.eval_sets["eval"].options["every"] == 2


def test_a_stand_in_that_cannot_be_fetched_gives_way_for_good(project, monkeypatch):
    def load(*overrides):
        return load_experiment(Path("pipeline.config"), ["train_config.fine_tune_checkpoint=ckpt-0", *overrides])

    monkeypatch.setattr(stand_ins, "can_fetch", lambda name: name == "resnet18")
    first = load()
    assert first.task.backbone == "resnet18" and "could not be fetched" in first.resolved
    assert load("task.backbone=mobilenetv2_100").task.backbone == "mobilenetv2_100"
    monkeypatch.setattr(stand_ins, "can_fetch", lambda name: True)
    assert load().task.backbone == "mobilenetv2_100"
    (project / "runs/pipeline").mkdir(parents=True)
    (project / "runs/pipeline/resolved.yaml").write_text(first.resolved)
    assert load().task.backbone == "resnet18"


@pytest.mark.parametrize(("theirs", "ours"), [("PPYOLOE", "yolo"), ("PicoDet", "yolo"), ("DETR", "rt_detr")])
def test_paddles_detectors_get_their_own_family_unless_a_run_began_as_fcos(cli, project, theirs, ours):
    def model(*overrides, **more):
        return load_experiment(Path("paddle.yml"), overrides, **more).task.model

    text = PADDLE.replace("LCNet: {scale: 0.5}", "ResNet: {depth: 18}").replace("LCNet", "ResNet")
    (project / "paddle.yml").write_text(text)
    succeeds(cli, "train", "-c", "paddle.yml", "-o", "epoch=1")
    (project / "paddle.yml").write_text(text.replace("FCOS", theirs))
    assert (model(), model(overwrite=True), model(model_dir="new")) == ("fcos", ours, ours)
    assert model("pretrain_weights=output/paddle", model_dir="new") == "fcos"
    succeeds(cli, "train", "-c", "paddle.yml", "--model-dir", "new", "-o", "epoch=1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train -c paddle.yml --slim_config q.yml", "q.yml does not exist"),
        ("train -c paddle.yml -r output/5.pdparams", "Paddle checkpoint"),
        ("evaluate -c paddle.yml -o weights=best.pdparams", "Paddle checkpoint"),
        ("train -c paddle.yml --eval -o EvalDataset=null", "names none"),
        ("train pipeline.config -o train_input_reader=null", "can only evaluate"),
        ("train pipeline.config -o model.center_net.num_classes=90", "num_classes is 90"),
        ("train --eval", "name one config"),
        ("evaluate", "name the run"),
    ],
)
def test_refusals(cli, project, arguments, message):
    code, _, err = cli(*arguments.split())
    assert code == 2 and message in err


def bccd(split, count):
    return (DATA / f"bccd/ImageSets/Main/{split}.txt").read_text().split()[:count]


@needs_data
@pytest.mark.slow
def test_a_public_pipeline_config_trains_on_bccd(cli, tmp_path):
    def example(name):
        objects = ElementTree.parse(DATA / f"bccd/Annotations/{name}.xml").iter("object")
        sides = {"xmin": 640, "ymin": 480, "xmax": 640, "ymax": 480}
        return (DATA / f"bccd/JPEGImages/{name}.jpg").read_bytes(), [
            (item.findtext("name"), *(float(item.findtext(f"bndbox/{key}")) / side for key, side in sides.items()))
            for item in objects
        ]

    write_records(tmp_path / "train.record", map(example, bccd("train", 32)))
    write_records(tmp_path / "val.record", map(example, bccd("val", 4)))
    items = (f"item {{ id: {id} name: '{name}' }}" for id, name in enumerate(("RBC", "WBC", "Platelets"), 1))
    (tmp_path / "raccoon_labelmap.pbtxt").write_text("\n".join(items))
    text = (DATA / "configs/tfod/users/tf2_gaber_ssd_mobilenet_v2.config").read_text()
    text = text.replace("../data/raccoon_data/", "").replace("../models/", "")
    (tmp_path / "pipeline.config").write_text(text.replace("num_classes: 1", "num_classes: 3"))
    succeeds(cli, "train", "--pipeline_config_path", "pipeline.config", "--model_dir", "run", "--num_train_steps", 2)
    assert scored("run") == [("eval", 2, 4)]


@needs_data
@pytest.mark.slow
def test_a_public_paddle_config_trains_on_bccd(cli, tmp_path):
    for file, names in {"train.txt": bccd("train", 16), "valid.txt": bccd("val", 4)}.items():
        (tmp_path / file).write_text("".join(f"JPEGImages/{name}.jpg Annotations/{name}.xml\n" for name in names))
    (tmp_path / "label_list.txt").write_text("RBC\nWBC\nPlatelets\n")
    for folder in ("JPEGImages", "Annotations"):
        (tmp_path / folder).symlink_to(DATA / "bccd" / folder)
    config = DATA / "configs/paddle/configs/yolov3/yolov3_mobilenet_v1_roadsign.yml"
    paths = ("TrainDataset.dataset_dir=.", "EvalDataset.dataset_dir=.")
    succeeds(cli, "train", "-c", config, "--eval", "-o", *paths, "num_classes=3", "epoch=1")
    assert scored(f"output/{config.stem}") == [("eval", 2, 4)]
