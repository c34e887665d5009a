"""What labelling tools write is read as the boxes that were drawn."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from milepost.datasets.detection import DetectionOptions, box_tables, cvat, labelme, open_detections, open_unlabelled
from milepost.datasets.detection.layouts import DetectionSets
from milepost.errors import ConfigError

import box_files
from box_files import TRUTH, picture, put

BCCD = Path(os.environ.get("MILEPOST_DATA", "/nowhere")) / "bccd"
WRITERS = [box_files.labelme, box_files.cvat, box_files.table]


def boxes_of(path, **options):
    found = open_detections(path, DetectionOptions.from_mapping(options))
    rows = [
        (found.classes[label], *box) for label, box in zip(found.labels, found.boxes.round(2).tolist(), strict=True)
    ]
    return {Path(found.file_name(at)).name: rows[slice(*found.offsets[at : at + 2])] for at in range(len(found))}


@pytest.mark.parametrize("write", WRITERS)
def test_the_file_and_its_folder_give_the_same_boxes(tmp_path, write):
    assert boxes_of(write(tmp_path)) == boxes_of(tmp_path) == TRUTH


def test_every_shape_gives_the_box_around_it_or_is_counted(tmp_path):
    put(tmp_path / "one/a.jpg", picture())
    shapes = {"polygon": [[5, 9], [20, 2], [11, 30]], "circle": [[30, 20], [33, 24]], "point": [[1, 1]]}
    listed = [{"label": "cat", "shape_type": kind, "points": points} for kind, points in shapes.items()]
    put(tmp_path / "one/a.json", json.dumps({"shapes": listed, "imagePath": "a.jpg"}))
    tags = '<polygon label="cat" points="5,9;20,2;11,30"/><ellipse label="cat" cx="30" cy="20" rx="5" ry="5"/>'
    tags += '<points label="cat" points="1,1"/><box label="cat" xtl="10" ytl="18" xbr="30" ybr="22" rotation="90"/>'
    put(tmp_path / "one/x.xml", f'<annotations><image name="a.jpg">{tags}</image></annotations>')
    expected = [("cat", 5, 2, 20, 30), ("cat", 25, 15, 35, 25), ("cat", 18, 10, 22, 30)]
    for name, count in (("a.json", 2), ("x.xml", 3)):
        assert boxes_of(tmp_path / "one" / name) == {"a.jpg": expected[:count]}
        assert "which have no box, left out: 1" in " ".join(open_detections(tmp_path / "one" / name).problems)


def test_classes_that_are_typed_in_two_ways_are_pointed_out(tmp_path):
    path = box_files.table(
        tmp_path, {"a.jpg": [("dog", 1, 1, 9, 9), ("Dog", 1, 1, 9, 9), ("a", 1, 1, 9, 9), ("A", 1, 1, 9, 9)]}
    )
    assert open_detections(path).problems == ["'Dog' and 'dog' count as different classes"]


def test_a_file_that_is_no_image_is_named_when_predicting(tmp_path, caplog):
    put(tmp_path / "a.jpg", picture()), put(tmp_path / "b.heic", "x")
    assert len(open_unlabelled(tmp_path)) == 1 and "b.heic" in caplog.text


def test_a_table_without_a_header_and_cvats_yolo_lists(tmp_path):
    put(tmp_path / "pictures/a.jpg", picture())
    assert boxes_of(put(tmp_path / "a.csv", "pictures/a.jpg,4,6,20,30,dog\n")) == {"a.jpg": [("dog", 4, 6, 20, 30)]}
    box_files.yolo(root := tmp_path / "export", "obj_train_data", "obj_train_data")
    for name in ("data.yaml", "val.txt"):
        (root / name).unlink()
    put(root / "obj.names", "cat\ndog\n")
    put(root / "obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\n")
    assert boxes_of(put(root / "train.txt", "".join(f"data/obj_train_data/{name}\n" for name in TRUTH))) == TRUTH


@pytest.mark.parametrize(
    ("shape", "points"),
    [("kpt_shape: [2, 2]", "0.1 0.1 0.9 0.9"), ("kpt_shape: [2, 3]", "0.1 0.1 1 0 0 0"), ("", "0.1 0.1 2 0.9 0.9 1")],
)
def test_a_pose_label_gives_its_box(tmp_path, shape, points):
    put(tmp_path / "images/a.jpg", picture())
    put(tmp_path / "labels/a.txt", f"0 0.5 0.5 0.25 0.5 {points}\n")
    assert boxes_of(put(tmp_path / "data.yaml", f"names: [kite]\n{shape}")) == {"a.jpg": [("kite", 24, 12, 40, 36)]}


@pytest.mark.parametrize("write", [box_files.labelme, box_files.paddle])
def test_names_in_another_encoding_are_shown_as_read_until_the_option_says(tmp_path, caplog, write):
    path = write(tmp_path)
    for file in (file for file in tmp_path.rglob("*") if file.suffix in (".json", ".xml", ".txt")):
        file.write_bytes(file.read_text().replace("dog", "\u72d7").encode("gbk"))
    assert "\u72d7" in open_detections(path, DetectionOptions(encoding="gbk")).classes and not caplog.text
    assert (
        "\xb9\xb7" in open_detections(path).classes and "names \xb9\xb7" in caplog.text and "`encoding`" in caplog.text
    )


@pytest.mark.parametrize(("write", "reader"), [*zip(WRITERS, [labelme, cvat, box_tables], strict=True)])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, write, reader):
    path = write(tmp_path)
    os.truncate(path / "a.json" if path.is_dir() else path, reader.MOST_BYTES + 1)
    with pytest.raises(ConfigError, match=f"the limit is {reader.MOST_BYTES:,}"):
        open_detections(path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,0.1,0.1,0.5,0.5\n", "must be pixels"),
        ("a.csv", "filename,class,x,y,w,h\na.jpg,cat,1,1,5,5\n", "no column for xmin, ymin, xmax, ymax"),
        ("a.json", '{"shapes": [{"label": "cat", "shape_type": "box"}]}', "the shape_type 'box'"),
        ("a.xml", '<annotations><track id="0"/></annotations>', "tracks of a video"),
        ("a.json", '{"shapes": [{"label": "cat", "points": [[1, 1]]}]}', "shape 1 must have two or more"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, text, message):
    put(tmp_path / "a.jpg", picture())
    with pytest.raises(ConfigError, match=message):
        open_detections(put(tmp_path / name, text))


def test_deep_images_are_scaled_alike_whatever_each_one_holds(tmp_path):
    from milepost.tasks.detection.task import Detection

    for name, top in (("a.png", 1000), ("b.png", 4000)):
        Image.fromarray(np.tile(np.array([0, top], np.uint16), (48, 32))).save(tmp_path / name)
    path = put(tmp_path / "a.csv", "a.png,1,1,9,9,cat\nb.png,1,1,9,9,cat\n")
    task = Detection(**Detection.infer({}, str(path), edition=2))
    found = task.read_data(str(path), "eval").annotations
    assert task.describe()["preprocessing"]["pixel_range"] == [0, 4000]
    assert [np.asarray(found.image(at)).max() for at in (0, 1)] == [64, 255]


def as_coco(root, truth, image, size):
    images = [{"id": at, "file_name": name, "width": size[0], "height": size[1]} for at, name in enumerate(truth)]
    names = sorted({box[0] for boxes in truth.values() for box in boxes})
    boxes = [
        {"image_id": at, "category_id": names.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for at, own in enumerate(truth.values())
        for name, x1, y1, x2, y2 in own
    ]
    document = {"images": images, "annotations": [{"id": at, **box} for at, box in enumerate(boxes)]}
    document["categories"] = [{"id": at, "name": name} for at, name in enumerate(names)]
    put(root / "_annotations.coco.json", json.dumps(document))
    for name in truth:
        put(root / name, image(name))


def as_voc(root, truth, image, size):
    for name, boxes in truth.items():
        put(put(root / name, image(name)).with_suffix(".xml"), box_files.xml(boxes, size))


def as_yolo(root, truth, image, size):
    names = ["Platelets", "RBC", "WBC"]
    put(
        root.parent / "data.yaml",
        "".join(f"{key}: ../{key}/images\n" for key in ("train", "val", "test")) + f"names: {names}",
    )
    for name, boxes in truth.items():
        put(root / "images" / name, image(name))
        sides = np.array([[(a + c) / 2, (b + d) / 2, c - a, d - b] for _, a, b, c, d in boxes]) / [*size, *size]
        lines = [" ".join(map(str, [names.index(box[0]), *row])) for box, row in zip(boxes, sides, strict=True)]
        put(root / "labels" / f"{Path(name).stem}.txt", "\n".join(lines))


def as_records(root, truth, image, size):
    box_files.write_records(root.with_suffix(".record"), truth, image, size, {"Platelets": 1, "RBC": 2, "WBC": 3})


def splits_of(root):
    return {name: boxes_of(path, **own) for name, (path, own) in DetectionSets().splits(str(root), {}).items()}


@pytest.mark.slow
@pytest.mark.skipif(not BCCD.is_dir(), reason="MILEPOST_DATA is not set")
@pytest.mark.parametrize("write", [as_coco, as_voc, as_yolo, as_records, *WRITERS, "one CVAT project"])
def test_bccd_reads_back_as_the_same_boxes_and_splits(tmp_path, write):
    def image(name):
        return (BCCD / "JPEGImages" / name).read_bytes()

    expected = splits_of(BCCD)
    assert [(len(part), sum(map(len, part.values()))) for part in expected.values()] == [
        (205, 2804),
        (87, 1137),
        (72, 945),
    ]
    if callable(write):
        for split, truth in expected.items():
            write(tmp_path / split, truth, image, (640, 480))
    else:
        subsets = {
            name: word
            for word, part in zip(("Train", "Validation", "Test"), expected.values(), strict=True)
            for name in part
        }
        whole = {name: boxes for part in expected.values() for name, boxes in part.items()}
        box_files.cvat(tmp_path, whole, image, (640, 480), subsets.get)
    assert splits_of(tmp_path) == expected
