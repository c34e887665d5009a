import functools
import gc
import json
import os
import shutil
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from tensorboard.summary.writer.record_writer import masked_crc32c

from milepost.datasets.detection import (
    BadDataError,
    DetectionOptions,
    collecting,
    draw,
    format_of,
    open_detections,
    open_unlabelled,
)
from milepost.errors import ConfigError

from box_files import HEIGHT, TRUTH, WIDTH, coco, paddle, picture, put, records, voc, xml, yolo

DATA = Path(os.environ.get("MILEPOST_DATA", ""))
needs_data = pytest.mark.skipif(not os.environ.get("MILEPOST_DATA"), reason="MILEPOST_DATA is not set")

LAYOUTS = {
    "coco": coco,
    "coco, folder": lambda root: coco(root).parent.parent,
    "voc, split": voc,
    "voc, root": lambda root: voc(root).parents[2],
    "voc, beside": lambda root: voc(root, "all", "all").parents[2] / "all",
    "voc, near": lambda root: voc(root, "images", "xmls").parents[2] / "xmls",
    "voc, paddle": paddle,
    "yolo, root": yolo,
    "yolo, images": lambda root: yolo(root) / "images/val",
    "yolo, labels": lambda root: yolo(root) / "labels/val",
    "yolo, split": lambda root: yolo(root, "valid/images", "valid/labels") / "valid",
    "yolo, beside": lambda root: yolo(root, "obj", "obj") / "obj",
    "yolo, list": lambda root: yolo(root) / "val.txt",
    "tfrecord": records,
    "tfrecord, @": lambda root: records(root).with_name("val@2"),
    "tfrecord, folder": lambda root: records(root).parent,
    "tfrecord, numbers only": lambda root: records(root, ("object/class/text", "width", "height")),
}


def is_upright(image):
    return image.size == (WIDTH, HEIGHT) and image.getpixel((4, 4))[0] > 200 > image.getpixel((60, 44))[0]


def errors_of(path, **options):
    with pytest.raises(BadDataError) as caught:
        open_detections(path, DetectionOptions(**options))
    return "\n".join(caught.value.errors)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_set_reads_back_the_same_from_every_format(tmp_path, layout):
    path = LAYOUTS[layout](tmp_path)
    found, rows = open_detections(path), [box for boxes in TRUTH.values() for box in boxes]
    assert format_of(path) == layout.partition(",")[0]
    assert [found.file_name(index) for index in range(len(found))] == list(TRUTH)
    assert found.offsets.tolist() == [0, 2, 2, 3, 4]
    assert [found.classes[label] for label in found.labels] == [row[0] for row in rows]
    np.testing.assert_allclose(found.boxes, [row[1:] for row in rows], atol=1e-5)
    np.testing.assert_allclose(found.area, [396, 3072, 384, 1176], atol=1e-3)
    assert found.sizes.tolist() == [[WIDTH, HEIGHT]] * 4
    assert all(is_upright(found.image(index)) for index in range(4))
    assert not (found.problems or found.crowd.any() or found.difficult.any())
    np.testing.assert_array_equal(open_detections(path, images=False).boxes, found.boxes)
    assert open_unlabelled(path).image_id(3) == found.image_id(3)


@pytest.mark.parametrize(
    ("write", "ids", "image_id"),
    [
        (coco, {"cat": 7, "dog": 90}, 0),
        (records, {"cat": 7, "dog": 90}, 0),
        (voc, {"cat": 1, "dog": 2}, "a"),
        (paddle, {"dog": 1, "cat": 2}, "a"),
        (yolo, {"cat": 0, "dog": 1}, "a"),
    ],
)
def test_ids_are_the_datas_own(tmp_path, write, ids, image_id):
    found = open_detections(write(tmp_path))
    assert (found.classes, found.class_ids, found.image_id(0)) == (list(ids), list(ids.values()), image_id)


def test_string_and_64_bit_ids_survive(tmp_path):
    ids = ["007", 2**63 + 1, "é", 0]

    def change(document):
        for item in document["images"]:
            item["id"] = ids[item["id"]]
        for item in document["annotations"]:
            item["image_id"] = ids[item["image_id"]]

    found = open_detections(coco(tmp_path, change))
    assert [found.image_id(index) for index in range(4)] == ids


def test_classes_are_matched_by_name(tmp_path):
    found = open_detections(coco(tmp_path))
    matched = found.matched_to(["dog", "ant", "bee", "cat"], [1, 2, 7, 4])
    assert (matched.labels.tolist(), matched.class_ids) == ([0, 3, 3, 0], [90, 2, 91, 7])
    with pytest.raises(ConfigError, match=r"boxes of dog.*cat, dog.*ant, cat"):
        found.matched_to(["ant", "cat"], [1, 2])


def test_several_paths_are_joined_and_thinned(tmp_path):
    found = open_detections([coco(tmp_path / "1"), records(tmp_path / "2")], DetectionOptions(every=2))
    assert [found.image_id(index) for index in range(len(found))] == [0, 2, "0#2", "2#3"]
    assert (found.class_ids, found.labels.tolist()) == ([7, 90], [1, 0, 0] * 2)
    assert "id was taken" in found.problems[0]


def test_boxes_are_repaired_aloud_except_for_coco_scoring(tmp_path):
    def change(document):
        for item, box in zip(document["annotations"], ([5, 5, 0, 9], [-3, 40, 10, 20], [70, 5, 5, 5]), strict=False):
            item["bbox"] = box
        document["annotations"][3] |= {"iscrowd": 1, "area": 12.5}

    found = open_detections(path := coco(tmp_path, change))
    assert found.boxes.tolist() == [[0, 40, 7, 48], [32, 3, 60, 45]]
    assert (found.area.tolist(), found.crowd.tolist()) == ([56, 12.5], [False, True])
    assert [problem.partition(" (")[0] for problem in found.problems] == [
        "zero-area boxes dropped: 1",
        "boxes clipped to their image: 1",
        "boxes outside their image dropped: 1",
    ]
    shutil.rmtree(tmp_path / "val2017")
    assert open_detections(path, images=False).boxes[:3].tolist() == [[5, 5, 5, 14], [-3, 40, 7, 60], [70, 5, 75, 10]]


def test_all_errors_are_listed_by_file_and_id(tmp_path):
    def change(document):
        first = document["annotations"][0]
        document["annotations"] += [
            first,
            first | {"id": 11, "bbox": [9, 9, -4, 4]},
            first | {"id": 12, "bbox": [float("nan"), 9, 4, 4]},
            first | {"id": 13, "category_id": 3},
            first | {"id": 14, "image_id": 99},
            first | {"id": 15, "bbox": None},
        ]
        document["images"].append(document["images"][0])
        document["images"][3]["width"] = 640

    path = coco(tmp_path, change)
    (tmp_path / "val2017/b.JPG").unlink()
    put(tmp_path / "val2017/c.png", picture("c.png")[:-40])
    lines = errors_of(path).splitlines()
    assert all(line.startswith(str(path)) for line in lines)
    expected = [
        ("annotation 0", "duplicate"),
        ("annotation 13", "category 3"),
        ("annotation 15", "bbox must"),
        ("annotation 11", "inverted"),
        ("annotation 12", "NaN"),
        ("image 1", "b.JPG does not exist"),
        ("image 2", "c.png is damaged"),
        ("image 3", "640 x 48"),
        ("image 0", "duplicate"),
        ("annotation 14", "image 99"),
    ]
    for line, (place, cause) in zip(lines, expected, strict=True):
        assert place in line and cause in line


def test_a_cut_image_is_found_in_a_large_set_too(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "BYTES_TO_DECODE", 0)
    path = voc(tmp_path)
    put(tmp_path / "JPEGImages/a.jpg", picture()[:-30])
    put(tmp_path / "JPEGImages/b.JPG", picture() + b"what a phone appends")
    assert "a.jpg is damaged" in (errors := errors_of(path)) and "b.JPG" not in errors


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_every_exif_orientation_is_applied_once(tmp_path, suffix):
    for orientation in range(1, 9):
        put(tmp_path / f"{orientation}{suffix}", picture(f"a{suffix}", orientation))
    found = open_unlabelled(tmp_path)
    assert found.sizes.tolist() == [[WIDTH, HEIGHT]] * 8
    assert all(is_upright(ImageOps.exif_transpose(found.image(index))) for index in range(8))


def test_an_image_labelled_as_stored_is_used_as_stored(tmp_path):
    put(tmp_path / "turned.jpg", picture("turned.jpg"))
    put(tmp_path / "turned.xml", xml([("cat", 0, 48, 16, 64)], (HEIGHT, WIDTH), "<difficult>1</difficult>"))
    found = open_detections(tmp_path)
    assert np.asarray(found.image(0).crop(found.boxes[0].tolist()))[..., 0].mean() > 200
    assert "EXIF" in found.problems[0] and found.difficult.all()


def test_any_image_comes_out_as_rgb_and_a_jpeg_smaller_if_asked(tmp_path):
    for mode, suffix in {"CMYK": "jpg", "L": "jpg", "P": "gif", "RGBA": "png"}.items():
        Image.new("RGB", (400, 200), "white").convert(mode).save(tmp_path / f"{mode}.{suffix}")
    found = open_unlabelled(tmp_path)
    assert [found.image(index).getpixel((0, 0)) for index in range(4)] == [(255, 255, 255)] * 4
    assert found.image(1, at_least=(90, 40)).size == (100, 50)
    assert open_unlabelled(tmp_path / "L.jpg").image_id(0) == "L"


@pytest.mark.parametrize("write", [coco, records])
def test_the_fingerprint_follows_contents(tmp_path, write, monkeypatch):
    def fingerprint(name):
        return open_detections(write(tmp_path / name)).fingerprint()

    first = fingerprint("first")
    assert fingerprint("copy") == first
    monkeypatch.setitem(TRUTH, "c.png", [("cat", 8, 12, 40, 25)])
    assert (moved := fingerprint("moved")) != first
    monkeypatch.setattr("box_files.picture", functools.partial(picture, orientation=3))
    assert fingerprint("repainted") != moved


HUGE = struct.pack("<Q", 2**40)
BAD_FILES = [
    (voc, "Annotations/a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "entities"),
    (voc, "Annotations/a.xml", "<annotation>" + "<a>" * 10_000, "nested more than 32"),
    (voc, "Annotations/a.xml", xml([("cat", 1, "", 3, 4)]), "ymin of object 1 is missing"),
    (voc, "Annotations/a.xml", "<annotation><object>", "a.xml: is not valid XML"),
    (voc, "ImageSets/Main/val.txt", "a\nabsent", "absent.xml: cannot be read"),
    (voc, "ImageSets/Main/val.txt", "a\nb\0", "cannot be a file's name"),
    (voc, "JPEGImages/a.jpg", b"P5 9430 9450 255 ", "limit is 89,000,000"),
    (voc, "JPEGImages/a.jpg", b"P5 90000 90000 255 ", "limit is 89,000,000"),
    (paddle, "label_list.txt", "cat\n", "dog is not in .*label_list.txt"),
    (coco, "annotations/instances_val2017.json", "[" * 200_000, "nested too deeply"),
    (coco, "annotations/instances_val2017.json", '[{"score": 1}]', "results"),
    (yolo, "labels/val/a.txt", "0 .5 .5 .1 .1\n0 30 20 10 10", "a.txt, line 2: 30 is not a fraction"),
    (yolo, "labels/val/a.txt", "2 .5 .5 .1 .1", "class 2 is not in .*data.yaml"),
    (yolo, "labels/val/z.txt", "1 .5 .5 .1 .1", "z.txt: its image is not in"),
    (records, "val-00001-of-00002", HUGE + struct.pack("<I", masked_crc32c(HUGE)), "limit is 268,435,456"),
    (records, "val-00001-of-00002", b"\x1f\x8b" + bytes(30), "compressed"),
    (records, "label_map.pbtxt", "item { id: 7 name: 'cat' }", "class dog is not in"),
    (records, "label_map.pbtxt", "item { " + "a { " * 5000, "nested too deeply|not a valid label map"),
]


@pytest.mark.parametrize(("write", "name", "content", "message"), BAD_FILES, ids=[case[3] for case in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(tmp_path, write, name, content, message):
    path = write(tmp_path)
    put(tmp_path / name, content)
    with pytest.raises(ConfigError, match=message):
        open_detections(path)


def test_a_damaged_cut_or_missing_shard_is_refused(tmp_path):
    path, shard = records(tmp_path), tmp_path / "val-00001-of-00002"
    put(shard, shard.read_bytes().replace(b"dog", b"cat"))
    assert "does not match its checksum" in errors_of(path)
    put(shard, shard.read_bytes()[:-9])
    assert f"{shard}: is cut short" in errors_of(path)
    shard.unlink()
    with pytest.raises(ConfigError, match="2 shards, but matches 1"):
        open_detections(path)


def test_images_and_label_map_can_lie_elsewhere(tmp_path):
    yolo(tmp_path / "set", "../photos", "text")
    options = DetectionOptions(images=tmp_path / "photos", label_map=put(tmp_path / "n.txt", "\ufeffchat\r\nchien"))
    found = open_detections(tmp_path / "set/text", options)
    assert (found.classes, len(found.boxes)) == (["chat", "chien"], 4)


def test_many_images_leave_no_objects_behind(tmp_path):
    def written(count):
        images = [{"id": index, "file_name": f"{index}.jpg", "width": 9, "height": 9} for index in range(count)]
        boxes = [{"image_id": index, "category_id": 1, "bbox": [1, 2, 3, 4]} for index in range(count)]
        document = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
        return put(tmp_path / f"{count}.json", json.dumps(document))

    open_detections(written(1), images=False)
    path = written(5_000)
    gc.collect()
    before = sys.getallocatedblocks()
    tracemalloc.start()
    found = open_detections(path, images=False)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sys.getallocatedblocks() - before < 500
    assert held < 200 * len(found.boxes) == 1_000_000


def test_forked_workers_read_at_once_and_torch_is_not_needed(tmp_path):
    script = """
import multiprocessing, sys
from milepost.datasets.detection import open_detections
found = open_detections(sys.argv[1])
def read(index): return found.image(index % 4).tobytes()
expected = [read(index) for index in range(40)]
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(read, range(40), 1) == expected, "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, records(tmp_path)], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True", "False"]


def test_drawing_marks_the_box_on_a_copy():
    blank = Image.new("RGB", (200, 100))
    drawn = draw(blank, [[50, 40, 150, 90], [np.nan, 0, 1, 1]], ["猫", "dog"], [0.5, 0.25])
    assert any(drawn.getpixel((150, 70))) and not any(drawn.getpixel((100, 70))) and blank.getbbox() is None


def test_the_command_counts_draws_and_lists_errors(tmp_path, cli):
    path = voc(tmp_path / "set")
    code, shown, _ = cli("data", path, "--json", "--draw", "drawn")
    found = json.loads(shown)
    assert (found["images"], found["boxes"], found["classes"], found["problems"]) == (4, 4, {"cat": 2, "dog": 2}, [])
    assert (code, len(list((tmp_path / "drawn").iterdir()))) == (0, 4)
    (tmp_path / "set/JPEGImages/a.jpg").unlink()
    code, shown, error = cli("data", path, "-o", "every=2")
    assert code == 2 and "images: 2  boxes: 3" in shown and "a.xml" in shown and "has 1 error" in error


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "1 0.5 0.5 0.1 0.1\n"),
        ("t.txt", "label,file\n1,a.jpg\n"),
        ("t.json", '{"images": []}\n{"images": []}\n'),
        ("t.records.csv", "a,b\n1,2\n"),
    ],
)
def test_a_table_is_not_taken_for_boxes(tmp_path, name, content):
    assert format_of(put(tmp_path / name, content)) is None
    assert format_of(tmp_path) is None


@needs_data
def test_published_sets_give_their_counts():
    cells = open_detections(DATA / "bccd/ImageSets/Main/val.txt")
    assert (len(cells), len(cells.boxes), cells.classes) == (87, 1137, ["Platelets", "RBC", "WBC"])
    assert "zero-area boxes dropped: 1" in cells.problems[0] and "00338" in cells.problems[0]
    chess = open_detections(DATA / "chess")
    assert (len(chess), len(chess.boxes), chess.class_ids[0], np.diff(chess.offsets).min()) == (8, 82, 0, 0)


@needs_data
def test_coco_ground_truth_is_what_pycocotools_reads():
    path = DATA / "coco_scoring/instances_val2014_100.json"
    found, theirs = open_detections(path, images=False), pytest.importorskip("pycocotools.coco").COCO(path)
    items = [item for index in range(len(found)) for item in theirs.imgToAnns[found.image_id(index)]]
    np.testing.assert_allclose(found.boxes[:, 2:] - found.boxes[:, :2], [item["bbox"][2:] for item in items])
    ours = zip(np.array(found.class_ids)[found.labels], found.area, found.crowd, strict=True)
    assert list(ours) == [(item["category_id"], item["area"], item["iscrowd"]) for item in items]
