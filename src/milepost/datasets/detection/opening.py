"""From a path to the reader of its format."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from milepost.datasets.detection import coco, voc
from milepost.datasets.detection.annotations import Annotations
from milepost.datasets.detection.collecting import collect
from milepost.datasets.detection.entries import DetectionOptions, Entry, Findings, Format, Listing
from milepost.datasets.detection.stored import is_image, stem
from milepost.datasets.pictures import files_under
from milepost.errors import ConfigError

Paths = str | Path | Sequence[str | Path]

_READERS = {"coco": coco.read, "voc": voc.read}


def open_detections(path: Paths, options: DetectionOptions | None = None, *, images: bool = True) -> Annotations:
    """With `images`, every image is checked. Without, only the sizes that the format leaves out are read."""
    return _open(path, options or DetectionOptions(), images, labelled=True)


def open_unlabelled(path: Paths, options: DetectionOptions | None = None) -> Annotations:
    """An image, a folder of images, or a labelled set, whose image ids are kept."""
    return _open(path, options or DetectionOptions(), True, labelled=False)


def _open(path: Paths, options: DetectionOptions, images: bool, labelled: bool) -> Annotations:
    given = [os.fspath(each) for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not given:
        raise ConfigError("the list of data paths is empty")
    if images and options.images and not os.path.isdir(options.images):
        raise ConfigError(f"images is {options.images}, which is not a folder")
    findings = Findings()

    def listings() -> Iterator[Listing]:
        for place in (place for each in given for place in _expand(each)):
            if kind := options.format or _format_at(place):
                yield _READERS[kind](place, options, findings, images)
            elif not labelled and (place.is_dir() or is_image(place.name)):
                yield Listing(entries=_bare_images(place), classes={})
            else:
                raise ConfigError(
                    f"{place} is not recognised as COCO JSON, VOC XML, YOLO text or TFRecords. "
                    "If it is one of them, set format to coco, voc, yolo or tfrecord."
                )

    return collect(", ".join(given), listings(), findings, images=images, every=options.every)


def _expand(path: str) -> list[Path]:
    if os.path.exists(path := os.path.expanduser(path)):
        return [Path(os.path.abspath(path))]
    pattern = path
    if sharded := re.fullmatch(r"(.*)@(\d+)(\.[\w.]+)?", path):
        pattern = f"{glob.escape(sharded[1])}-?????-of-{int(sharded[2]):05}{sharded[3] or ''}"
    if not (found := sorted(glob.glob(pattern))):
        raise ConfigError(f"no file matches {pattern}" if re.search(r"[*?\[]", pattern) else f"{path} does not exist")
    if sharded and len(found) != int(sharded[2]):
        raise ConfigError(f"{path} stands for {int(sharded[2])} shards, and {len(found)} are there")
    return [Path(os.path.abspath(each)) for each in found]


def format_of(path: str) -> Format | None:
    """None if the path is not recognised as detection data."""
    return _format_at(_expand(path)[0])


def _format_at(path: Path) -> Format | None:
    if path.suffix.lower() == ".json":
        return "coco"
    if path.suffix.lower() in (".txt", ".xml") or (
        path.is_dir() and any(f.suffix.lower() == ".xml" for f in files_under(path))
    ):
        return "voc"
    return "coco" if path.is_dir() and coco.files_in(path) else None


def _bare_images(path: Path) -> Iterator[Entry]:
    for file in files_under(path) if path.is_dir() else [path]:
        if is_image(file.name):
            name = file.relative_to(path if path.is_dir() else path.parent).as_posix()
            own = name.removesuffix(file.name) + stem(name)
            yield Entry(source=str(file), id=own, file_name=name, path=str(file))
