import csv
import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import milepost as mp
from milepost.config.load import load_experiment
from milepost.datasets.augmented import Augmented
from milepost.datasets.images import open_images, read_image
from milepost.tasks.images import ImageClassification

from support import final, results

FASHION = Path("/usr/share/datasets/fashion-mnist")


def folders(root, classes, count=12):
    generator = np.random.default_rng(0)
    for name, channel in classes.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.integers(0, 90, (20, 24, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(root / name / f"{index}.{('png', 'JPG')[index % 2]}")


@pytest.fixture
def job(tmp_path):
    folders(tmp_path / "train", {"=1+1": 0, "vert é": 1})
    folders(tmp_path / "val", {"vert é": 1, "=1+1": 0}, 4)
    (tmp_path / "train" / ".DS_Store").touch()
    (tmp_path / "train" / "=1+1" / "._0.png").touch()
    text = "task: images\ndata: {train: train, eval: val}\ntrain: {max_steps: 20, batch_size: 8}\nrun: {model_dir: run}"
    (tmp_path / "job.yaml").write_text(text)
    return "job.yaml"


def test_class_folders_train_and_predictions_carry_their_names_as_text(cli, job, run, tmp_path):
    assert cli("train", job)[0] == 0
    assert results(run)[0]["metrics"] | {"loss": 0} == {"loss": 0, "accuracy": 1.0, "auc": 1.0}
    assert cli("predict", run, "val", "--output", "out.csv")[0] == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["classes"] for row in rows] == ["'=1+1"] * 4 + ["vert é"] * 4 and float(
        rows[0]["probabilities[=1+1]"]
    ) > 0.5
    one = json.loads(cli("predict", run, "val/=1+1/0.png", "--json", "--keys", "classes")[1])
    assert one == {"predictions": [{"input": "val/=1+1/0.png", "classes": "=1+1"}]}
    assert mp.load(run / "export" / "best")(read_image(tmp_path / "val/vert é/0.png", 3, 24)[None]).argmax() == 1


def test_augmented_folders_resume_exactly_with_any_number_of_workers(cli, job, run, other):
    common = ("train", job, "-o", "task.augment=[flip, crop]", "-o", "train.schedule_steps=20")
    assert cli(*common, "--model-dir", other)[0] == cli(*common, "-o", "train.max_steps=7")[0] == 0
    assert cli(*common, "-o", "train.workers=2")[0] == 0 and final(run) == final(other)


def test_a_changed_image_is_changed_data(cli, job, run, tmp_path):
    cli("train", job)
    Image.open(tmp_path / "val/vert é/0.png").save(tmp_path / "val/=1+1/0.png")
    cli("evaluate", run)
    assert [result["metrics"]["accuracy"] for result in results(run)] == [1.0, 0.875]


def test_a_timm_model_trains_and_loads_without_its_config(cli, job, run):
    assert (
        cli("train", job, "-o", "task.model=resnet10t", "-o", "train.max_steps=2", "-o", "train.batch_size=23")[0] == 0
    )
    assert "probe" in results(run)[0]["checks"] and mp.load(run)(torch.zeros(1, 3, 32, 32)).shape == (1, 2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "train/=1+1/bad.png").write_text("no"), "bad.png cannot be read as an image"),
        (lambda root: folders(root / "val", {"blue": 2}), "has the classes blue, which are not among"),
        (lambda root: Image.new("L", (4, 4)).save(root / "train/loose.png"), "loose.png lie in no class's folder"),
        (lambda root: Image.new("1", (9500, 9500)).save(root / "val/=1+1/huge.png"), "the limit is 89,000,000"),
    ],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_folder_is_named_before_training(cli, job, run, tmp_path, spoil, message):
    spoil(tmp_path)
    code, _, error = cli("train", job)
    assert code == 2 and message in error and not run.exists()


def test_a_checkpoint_is_not_scored_with_other_classes(cli, job, run):
    cli("train", job, "-o", "eval.when=external")
    code, _, error = cli("evaluate", run, "-o", "task.classes=[vert é, =1+1]")
    assert code == 1 and "has 2 labels (=1+1, vert é), and the task has 2 (vert é, =1+1)" in error


@pytest.mark.parametrize("form", ["rotated", "cmyk", "palette", "alpha", "16 bits"])
def test_images_as_cameras_and_editors_save_them(tmp_path, form):
    expected = np.full((16, 16), 255, np.uint8)
    expected[:8] = 64
    image, file = Image.fromarray(expected), tmp_path / ("a.jpg" if form in ("rotated", "cmyk") else "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    {
        "rotated": lambda: image.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif, quality=100),
        "cmyk": lambda: image.convert("CMYK").save(file, quality=100),
        "palette": lambda: image.convert("P").save(file),
        "alpha": lambda: Image.fromarray(np.stack([expected % 255, (expected < 255) * np.uint8(255)], -1)).save(file),
        "16 bits": lambda: Image.fromarray(expected.astype(np.uint16) * 257).save(file),
    }[form]()
    assert np.abs(read_image(file, 3, 16).numpy().astype(int) - expected).max() <= 2


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(
    ("name", "pack"),
    [("a-{}-idx{}-ubyte.gz", gzip.compress), ("a-{}.idx{}-ubyte", bytes), ("a-{}-idx{}-ubyte.gz", bytes)],
)
def test_idx_files_are_read_plain_or_gzipped_and_damage_is_named(tmp_path, name, pack):
    pixels, images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4), tmp_path / name.format("images", 3)
    images.write_bytes(pack(idx(pixels)))
    (tmp_path / name.format("labels", 1)).write_bytes(pack(idx(np.array([7, 1], np.uint8))))
    found = open_images(str(images), labelled=True)
    assert found.pixels[:, 0].tolist() == pixels.tolist() and found.labels == [7, 1]
    for data, message in ((pack(idx(pixels))[:-9], "damaged"), (pack(b"\0\0\x08\x03" + b"\xff" * 12), "may hold")):
        images.write_bytes(data)
        with pytest.raises(mp.ConfigError, match=message):
            open_images(str(images), labelled=True)


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_fashion_mnist_example_learns(cli, run):
    example = Path(__file__).parents[2] / "examples" / "fashion_mnist.yaml"
    assert cli("train", example, "--model-dir", run, "-o", "train.max_steps=60")[0] == 0
    assert results(run, "test")[0]["examples"] == 10_000 and results(run, "test")[0]["metrics"]["accuracy"] > 0.7


def test_the_task_works_from_python_too(run):
    task = ImageClassification(**ImageClassification.infer({}, "sklearn:digits/train"))
    data = lambda: mp.Batches(task.read_data("sklearn:digits/train", "train"), 64)  # noqa: E731
    mp.Estimator(task, model_dir=run).train(data, 3)
    assert mp.fingerprint(mp.load(run)) == final(run)[1][0]


def new_task(tmp_path, side, settings="", **more):
    for name in "ab":
        (tmp_path / "set" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (side, side)).save(tmp_path / "set" / name / "0.png")
    (tmp_path / "c.yaml").write_text(f"task: {{kind: images, {settings}}}\ndata: {{train: set}}")
    return load_experiment(tmp_path / "c.yaml", model_dir=str(tmp_path / "run"), **more).task


@pytest.mark.parametrize(
    ("side", "settings", "expected"),
    [
        (300, "", ("resnet18", True, 224, None)),
        (96, "", ("resnet18", True, 128, None)),
        (32, "", ("cnn", False, 32, 24)),
        (300, "size: 48", ("cnn", False, 48, 24)),
        (300, "pretrained: false", ("cnn", False, 64, 24)),
        (300, "model: resnet10t", ("resnet10t", False, 176, None)),
    ],
)
def test_photos_get_a_pretrained_network_and_tiny_images_the_cnn(tmp_path, monkeypatch, side, settings, expected):
    monkeypatch.setattr("milepost.tasks.images.can_fetch", lambda name: True)
    task = new_task(tmp_path, side, settings)
    assert (task.model, task.pretrained, task.size, task.width) == expected


def test_without_the_weights_the_cnn_trains_and_its_run_keeps_it(cli, run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("milepost.tasks.images.can_fetch", lambda name: False)
    assert new_task(tmp_path, 300).plain() == ImageClassification(classes=["a", "b"], size=64).plain()
    assert "cannot be fetched" in caplog.text
    assert cli("train", "c.yaml", "--model-dir", run, "-o", "train.max_steps=1")[0] == 0
    monkeypatch.setattr("milepost.tasks.images.can_fetch", lambda name: True)
    assert [new_task(tmp_path, 300, overwrite=afresh).model for afresh in (False, True)] == ["cnn", "resnet18"]


def test_a_batch_is_augmented_as_its_images_would_be_one_by_one():
    class OneByOne:
        def __len__(self):
            return len(pixels)

        def __getitem__(self, index):
            image = pixels[index].flip(-1) if torch.rand(()) < 0.5 else pixels[index]
            top, left = torch.randint(5, (2,)).tolist()
            return torch.nn.functional.pad(image, [2] * 4)[:, top : top + 16, left : left + 16], index

    pixels = torch.randint(256, (20, 3, 16, 16), dtype=torch.uint8)
    together = Augmented(torch.utils.data.TensorDataset(pixels.clone(), torch.arange(20)), ["flip", "crop"], 16)
    for _ in range(2):
        torch.testing.assert_close(*(list(mp.Batches(own, 8, shuffle=True)) for own in (together, OneByOne())))


@pytest.mark.parametrize(("spare", "reads"), [(2**20, 1), (100, 3)])
def test_a_set_that_fits_in_memory_is_decoded_once(job, tmp_path, monkeypatch, spare, reads):
    calls = []
    monkeypatch.setattr("milepost.datasets.images.spare_memory", lambda: spare)
    monkeypatch.setattr("milepost.datasets.images.read_image", lambda *given: calls.append(1) or read_image(*given))
    dataset = ImageClassification(classes=["=1+1", "vert é"], size=8).read_data(str(tmp_path / "val"), "eval")
    first = dataset[0][0].clone()
    dataset[0][0].zero_()
    assert dataset[0][0].equal(first) and len(calls) == reads


def test_a_warm_start_keeps_the_augmentation_of_its_weights(cli, run, tmp_path):
    new_task(tmp_path, 32, "model: test_resnet, augment: [flip]")
    assert cli("train", "c.yaml", "--model-dir", run, "-o", "train.max_steps=1")[0] == 0
    task = new_task(tmp_path, 32, overrides=[f"train.pretrain_weights={run}"], overwrite=True)
    assert (task.model, list(task.augment)) == ("test_resnet", ["flip"])
