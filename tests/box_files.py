"""One small detection dataset, written in each format."""

import io
import json
import struct
from pathlib import Path

from PIL import Image, ImageOps
from tensorboard.summary.writer.record_writer import RecordWriter

WIDTH, HEIGHT = 64, 48
IDS = {"cat": 7, "dog": 90}
TRUTH = {
    "a.jpg": [("dog", 4, 6, 20.5, 30), ("cat", 0, 0, 64, 48)],
    "b.JPG": [],
    "c.png": [("cat", 8, 12, 40, 24)],
    "turned.jpg": [("dog", 32, 3, 60, 45)],
}


def picture(name="a.jpg", orientation=None):
    """Red at the top left when upright, whichever way it is stored."""
    image = Image.new("RGB", (WIDTH, HEIGHT), "blue")
    image.paste("red", (0, 0, 16, 16))
    exif, file = Image.Exif(), io.BytesIO()
    if orientation := orientation or (6 if name.startswith("turned") else None):
        image.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
        image, exif[0x0112] = ImageOps.exif_transpose(image), orientation
    image.save(file, Image.registered_extensions()[Path(name).suffix.lower()], exif=exif)
    return file.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def coco(root, change=lambda document: None):
    document = {"images": [], "annotations": [], "categories": [{"id": IDS[n], "name": n} for n in ("dog", "cat")]}
    for index, (name, boxes) in enumerate(TRUTH.items()):
        put(root / "val2017" / name, picture(name))
        document["images"].append({"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for label, x1, y1, x2, y2 in boxes:
            box = {"image_id": index, "category_id": IDS[label], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            document["annotations"].append({"id": len(document["annotations"]), **box})
    change(document)
    return put(root / "annotations" / "instances_val2017.json", json.dumps(document))


def xml(boxes, size=(WIDTH, HEIGHT), difficult="<difficult/>"):
    objects = "".join(
        f"<object><name>{name}</name>{difficult}<part><name>head</name></part><bndbox><xmin>{x1}</xmin>"
        f"<ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, x1, y1, x2, y2 in boxes
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>before_renaming.jpg</filename>{sides}{objects}</annotation>"


def voc(root, images="JPEGImages", annotations="Annotations"):
    for name, boxes in TRUTH.items():
        put(root / images / name, picture(name))
        put(root / annotations / f"{Path(name).stem}.xml", xml(boxes))
    return put(root / "ImageSets/Main/val.txt", "\r\n".join(Path(name).stem for name in TRUTH))


def paddle(root):
    voc(root, "my images", "notes")
    put(root / "label_list.txt", "dog\ncat\n")
    return put(root / "valid.txt", "".join(f"./my images/{n} ./notes/{Path(n).stem}.xml\n" for n in TRUTH))


def yolo(root, images="images/val", labels="labels/val"):
    for name, boxes in TRUTH.items():
        put(root / images / name, picture(name))
        lines = [
            f"{list(IDS).index(n)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
            f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
            for n, x1, y1, x2, y2 in boxes
        ]
        put(root / labels / f"{Path(name).stem}.txt", "".join(lines))
    put(root / "data.yaml", "names:\n  1: dog\n  0: cat\n")
    put(root / "val.txt", "".join(f"./{images}/{name}\n" for name in TRUTH))
    return root


def labelme(root, truth=TRUTH, image=picture, size=(WIDTH, HEIGHT)):
    for name, boxes in truth.items():
        put(root / name, image(name))
        shapes = [
            {"label": n, "points": [[x2, y1], [x1, y2]], "shape_type": "rectangle"} for n, x1, y1, x2, y2 in boxes
        ]
        sides = dict(zip(("imageWidth", "imageHeight"), size, strict=True))
        document = {"version": "5.4.1", "shapes": shapes, "imagePath": f"..\\old\\{name}", "imageData": None, **sides}
        put(root / f"{Path(name).stem}.json", json.dumps(document, indent=2, ensure_ascii=False))
    return root


def cvat(root, truth=TRUTH, image=picture, size=(WIDTH, HEIGHT), subset_of=lambda name: "default"):
    lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotations>", "<version>1.1</version>"]
    for name, boxes in truth.items():
        put(root / "images" / subset_of(name) / name, image(name))
        lines.append(f'<image name="{name}" subset="{subset_of(name)}" width="{size[0]}" height="{size[1]}">')
        lines += [f'<box label="{n}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>' for n, x1, y1, x2, y2 in boxes]
        lines.append("</image>")
    return put(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def table(root, truth=TRUTH, image=picture, size=(WIDTH, HEIGHT)):
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for name, boxes in truth.items():
        put(root / name, image(name))
        lines += [",".join(map(str, [name, *size, *box])) for box in boxes or [[""] * 5]]
    return put(root / "_annotations.csv", "\n".join(lines) + "\n")


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(tag, content):
    return varint(tag << 3 | 2) + varint(len(content)) + content


def feature(values):
    if values and isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if values and isinstance(values[0], int):
        return field(3, field(1, b"".join(map(varint, values))))
    return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))


def records(root, without=()):
    """Two shards, encoded without the reader's own description of tf.Example."""
    put(
        root / "label_map.pbtxt",
        "item { id: 90 name: 'dog' frequency: RARE }\nitem: {\n name: \"cat\",\n id: 7 # seven\n}",
    )
    for index, names in enumerate([list(TRUTH)[:2], list(TRUTH)[2:]]):
        truth = {name: TRUTH[name] for name in names}
        write_records(root / f"val-{index:05}-of-00002", truth, picture, (WIDTH, HEIGHT), IDS, without, 2 * index)
    return root / "val-?????-of-00002"


def write_records(path, truth, image, size, ids, without=(), first=0):
    file, (width, height) = io.BytesIO(), size
    for index, (name, boxes) in enumerate(truth.items(), first):
        values = {"encoded": [image(name)], "filename": [name.encode()], "width": [width], "height": [height]}
        values |= {"source_id": [str(index).encode()], "object/class/text": [box[0].encode() for box in boxes]}
        values["object/class/label"] = [ids[box[0]] for box in boxes]
        for at, (key, side) in enumerate({"xmin": width, "ymin": height, "xmax": width, "ymax": height}.items(), 1):
            values[f"object/bbox/{key}"] = [box[at] / side for box in boxes]
        pairs = [field(1, f"image/{k}".encode()) + field(2, feature(v)) for k, v in values.items() if k not in without]
        RecordWriter(file).write(field(1, b"".join(field(1, pair) for pair in pairs)))
    put(path, file.getvalue())
