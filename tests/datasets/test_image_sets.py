"""Images with a table of labels, in any format and of any depth."""

import numpy as np
import pytest
from PIL import Image, features

from milepost.datasets.images import open_images
from milepost.datasets.pictures import range_of
from milepost.errors import ConfigError
from milepost.tasks.images import ImageClassification

from box_files import picture, put


def labels_of(path, **options):
    found = open_images(str(path), labelled=True, **options)
    return {file.name: label for file, label in zip(found.files, found.labels, strict=True)}


@pytest.fixture
def folder(tmp_path):
    for name in ("007.jpg", "1.png", "2.jpg"):
        put(tmp_path / "train" / name, picture(name))
    return tmp_path / "train"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", "id,label\n2,ant\n007,bee\n1,ant\n"),
        ("labels.csv", "breed;file\nant;train\\2.JPG\nbee;train\\007.jpg\nant;train\\1.png\n"),
        ("train/_classes.csv", "filename, ant, bee\n2.jpg, 1, 0\n007.jpg, 0, 1\n1.png, 1, 0\n"),
        ("train.csv", "id,ant,bee,note\n2.0,1.0,0,a\n007,0,1e0,b\n1.0,1,0,c\n"),
    ],
)
def test_a_table_gives_each_image_its_class(folder, name, text):
    table = put(folder.parent / name, text)
    expected = {"007.jpg": "bee", "1.png": "ant", "2.jpg": "ant"}
    assert labels_of(folder) == labels_of(table) == labels_of(folder, labels=table) == expected


def test_images_without_a_label_are_named(folder, caplog):
    assert labels_of(put(folder / "a.csv", "id,label\n1,0\n2,NA\n")) == {"1.png": "0"}
    assert "007.jpg, 2.jpg" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n1,ant\n9,bee\n", "lacks, or has twice: 9"),
        ("id,label\n1,ant\n1,bee\n", "both ant and bee"),
        ("id,ant,bee\n1,1,1\n", "an image has one class"),
        ("id,ant,bee\n1,1,0\n2,0,1\n007,x,0\n", "gives 007 'x' for ant"),
        ("id,age,sex\n1,30,f\n", "the option `label`"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(folder, text, message):
    with pytest.raises(ConfigError, match=message):
        labels_of(put(folder / "a.csv", text))


def test_every_format_of_pillows_is_read_and_other_files_are_named(tmp_path, caplog):
    suffixes = ["tga", "pcx", "sgi", *(["avif"] if "avif" in features.get_supported() else [])]
    for suffix in suffixes:
        Image.new("RGB", (8, 8), "white").save(tmp_path / f"a.{suffix}")
    put(tmp_path / "b.heic", "x")
    dataset = ImageClassification(classes=["a", "b"], size=4).read_data(str(tmp_path), "predict")
    assert [int(pixels.min()) > 250 for (pixels,) in dataset] == [True] * len(suffixes) and "b.heic" in caplog.text


@pytest.mark.parametrize(
    ("kind", "suffix", "top"), [(np.float32, "tif", 0.5), (np.uint16, "png", 200), (np.int32, "tif", 10**6)]
)
def test_deep_images_keep_their_content_by_one_scaling(tmp_path, kind, suffix, top):
    for label, level in (("dim", top / 4), ("lit", top)):
        (tmp_path / label).mkdir()
        Image.fromarray(np.array([[0, level], [level, 0]], kind)).save(tmp_path / label / f"a.{suffix}")
    task = ImageClassification(**ImageClassification.infer({}, str(tmp_path), edition=2))
    assert task.describe()["preprocessing"]["pixel_range"] == [0, top]
    assert task.read_data(str(tmp_path / "dim"), "predict")[0][0].tolist() == [[[0, 64], [64, 0]]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp"])
def test_every_cut_image_is_named_before_one_is_used(tmp_path, suffix):
    for name in (f"a/1.{suffix}", f"b/2.{suffix}"):
        put(tmp_path / name, picture(name)[:-30])
    with pytest.raises(ConfigError, match=rf"(?s)1\.{suffix}.*2\.{suffix}"):
        ImageClassification(classes=["a", "b"], size=4).read_data(str(tmp_path), "train")


@pytest.mark.parametrize(("mark", "low"), [(-3.4e38, 1), (-9999, -9999)])
def test_a_pixel_without_data_is_no_part_of_the_range_or_is_warned_of(mark, low, caplog):
    assert range_of([Image.fromarray(np.array([[mark, 1, 2, 3]], np.float32))]) == [low, 3]
    assert ("no data" in caplog.text) == (low < 0)
