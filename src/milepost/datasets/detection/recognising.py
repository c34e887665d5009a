"""Which format a path holds, judged from names and first bytes."""

import glob
import os
import re
from pathlib import Path

from milepost.datasets.decoding import encoding_of
from milepost.datasets.detection import box_tables, coco, tfrecord, voc, yolo
from milepost.datasets.detection.entries import Format
from milepost.datasets.pictures import files_under, is_image
from milepost.errors import ConfigError

_HEAD_BYTES = 2**16
_BY_SUFFIX: dict[str, Format] = {".json": "coco", ".txt": "voc", ".xml": "voc", ".csv": "csv", ".tsv": "csv"}


def expand(path: str) -> list[Path]:
    """The files that a path, a glob or TensorFlow's `name@shards` stands for."""
    if os.path.exists(path := os.path.expanduser(path)):
        return [Path(os.path.abspath(path))]
    pattern = path
    if sharded := re.fullmatch(r"(.*)@(\d{1,9})(\.[\w.]+)?", path):
        pattern = f"{sharded[1]}-?????-of-{int(sharded[2]):05}{sharded[3] or ''}"
    if not (found := sorted(glob.glob(pattern))):
        raise ConfigError(f"no file matches {pattern}" if re.search(r"[*?\[]", pattern) else f"{path} does not exist")
    if (whole := re.search(r"\?{5}-of-(\d{5})", pattern)) and len(found) % max(1, int(whole[1])):
        raise ConfigError(f"{path} stands for {int(whole[1])} shards, but matches {len(found)}")
    return [Path(os.path.abspath(each)) for each in found]


def format_of(path: str | Path, encoding: str | None = None) -> Format | None:
    """None for what does not look like detection data, such as a table or a path with nothing at it."""
    try:
        return _recognised(expand(os.fspath(path))[0], encoding)
    except ConfigError:
        return None


def likeliest_format(path: Path, encoding: str | None) -> Format | None:
    """For a path that is meant to be detection data. If it is damaged, its reader can best say how."""
    if found := _recognised(path, encoding):
        return found
    if path.is_dir():
        if coco.files_in(path / "annotations"):
            return "coco"
        return "yolo" if any(map(yolo.holds_boxes, files_under(path))) else None
    return _BY_SUFFIX.get(path.suffix.lower()) or ("tfrecord" if tfrecord.is_named_so(path) else None)


def _head(path: Path) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe would use it up.
            return b""
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from error


def _recognised(path: Path, encoding: str | None) -> Format | None:
    if path.is_dir():
        return _of_folder(path) or _of_labelling_tool(path, encoding)
    is_table = path.suffix.lower() in box_tables.SUFFIXES and path.is_file()
    return _of_file(path) or ("csv" if is_table and box_tables.holds_boxes(path, encoding) else None)


def _of_labelling_tool(folder: Path, encoding: str | None) -> Format | None:
    """These come last, since a tool's own files often lie beside what they were converted to."""
    if _of_file(folder / "annotations.xml") == "cvat":
        return "cvat"
    if box_tables.files_in(folder, encoding):
        return "csv"
    documents = (file for file in files_under(folder) if file.suffix.lower() == ".json")
    return "labelme" if any(_of_file(file) == "labelme" for file in documents) else None


def _of_file(path: Path) -> Format | None:
    head, suffix = _head(path), path.suffix.lower()
    if tfrecord.starts_with_record(head) or re.search(r"\.(tf)?records?\b", path.name.lower()[-25:]):
        return "tfrecord" if tfrecord.starts_with_record(head) or suffix not in (".csv", ".tsv", ".jsonl") else None
    text = head.decode(encoding_of(head, None), "replace").removeprefix("\ufeff").strip()
    if path.name == "obj.data":
        return "yolo"
    if suffix == ".json":
        lists = re.search(r'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]', text)
        if not lists and re.search(r'"(shapes|imagePath|imageData)"\s*:', text):
            return "labelme"
        return "coco" if text.startswith("{") and lists and not re.search(r"}\s*\n{", text) else None
    if suffix == ".xml":
        if re.search(r"<annotations\b", text) and re.search(r"<(image|meta|track)\b", text) and "<object" not in text:
            return "cvat"
        return "voc" if re.search(r"<(annotation|object)\b", text, re.IGNORECASE) else None
    if suffix in (".yaml", ".yml"):
        keys = set(re.findall(r"(?:^|[\r\n])(\w+)\s*:", text))
        return "yolo" if "names" in keys or keys >= {"nc", "train"} else None
    if suffix != ".txt":
        return None
    line = next(iter(text.splitlines()), "").strip()[:1000]
    if voc.PADDLE_LINE.fullmatch(line) or "imagesets" in (part.lower() for part in path.parts[-3:-1]):
        return "voc"
    if line and os.path.isfile(voc.xml_folder(path.parent) / f"{line}.xml"):
        return "voc"
    return "yolo" if is_image(line) and ("/" in line or "\\" in line or os.path.isfile(path.parent / line)) else None


def _of_folder(folder: Path) -> Format | None:
    if any(_of_file(file) == "coco" for file in coco.files_in(folder) or coco.files_in(folder / "annotations")):
        return "coco"
    if any(_of_file(file) == "tfrecord" for file in tfrecord.files_in(folder)):
        return "tfrecord"
    for top in dict.fromkeys((voc.xml_folder(folder), folder, yolo.labels_for(folder))):
        for file in files_under(top):
            if file.suffix.lower() == ".xml" and _of_file(file) == "voc":
                return "voc"
            if yolo.holds_boxes(file) and _has_images(folder):
                return "yolo"
            if file.suffix.lower() == ".json" and file.name.startswith("_annotations"):
                return "coco"
    return None


def _has_images(folder: Path) -> bool:
    """A folder of tables may also hold lines of five numbers."""
    return "labels" in map(str.lower, folder.parts[-3:]) or any(is_image(file.name) for file in files_under(folder))
