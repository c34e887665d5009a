"""From a path to the reader of its format."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from milepost.datasets.detection import box_tables, coco, cvat, labelme, tfrecord, voc, yolo
from milepost.datasets.detection.annotations import Annotations
from milepost.datasets.detection.collecting import collect
from milepost.datasets.detection.entries import DetectionOptions, Entry, Findings, Listing
from milepost.datasets.detection.recognising import expand, likeliest_format
from milepost.datasets.detection.stored import stem
from milepost.datasets.pictures import files_under, is_image
from milepost.datasets.splits import in_split
from milepost.errors import ConfigError, some
from milepost.notices import warn

Paths = str | Path | Sequence[str | Path]

READERS = {
    "coco": coco.read,
    "voc": voc.read,
    "yolo": yolo.read,
    "tfrecord": tfrecord.read,
    "labelme": labelme.read,
    "cvat": cvat.read,
    "csv": box_tables.read,
}
_ANNOTATIONS = (".json", ".txt", ".xml", ".csv", ".yaml")


def open_detections(path: Paths, options: DetectionOptions | None = None, *, images: bool = True) -> Annotations:
    """With `images`, every image is checked. Without, only the sizes that the format leaves out are read."""
    return _open(path, options or DetectionOptions(), images, labelled=True)


def open_unlabelled(path: Paths, options: DetectionOptions | None = None) -> Annotations:
    """An image, a folder of images, or a labelled set, whose image ids are kept."""
    options = options or DetectionOptions()
    found = _open(path, options, True, labelled=False)
    if isinstance(path, str | Path) and os.path.isdir(path) and options.every == 1:
        others = sum(is_image(file.name) for file in files_under(Path(path))) - len(found)
        if others > 0:
            warn(f"{path} is read as a labelled set, which leaves out {others} images. Move those to a new folder.")
    return found


def _open(path: Paths, options: DetectionOptions, images: bool, labelled: bool) -> Annotations:
    given = [os.fspath(each) for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not given:
        raise ConfigError("the list of data paths is empty")
    if images and options.images and not os.path.isdir(options.images):
        raise ConfigError(f"images is {options.images}, which is not a folder")
    findings = Findings(options.encoding)

    def listings() -> Iterator[Listing]:
        for place in (place for each in given for place in expand(each)):
            kind = options.format or likeliest_format(place, options.encoding)
            # Images to predict on stay in, whether or not someone has labelled them.
            if kind and (labelled or options.format or kind != "labelme" or not place.is_dir()):
                yield READERS[kind](place, options, findings, images)
            elif not labelled and (place.is_dir() or is_image(place.name)):
                yield Listing(entries=_bare_images(place), classes={})
            else:
                raise ConfigError(
                    f"{place} is not recognised as COCO JSON, VOC XML, YOLO text, TFRecords, LabelMe, CVAT or a CSV "
                    "of boxes. If it is one of them, set format to coco, voc, yolo, tfrecord, labelme, cvat or csv."
                )

    found = collect(", ".join(given), listings(), findings, options, images=images)
    if options.split is None:
        return found
    owners = np.repeat(np.arange(len(found)), np.diff(found.offsets))
    if not len(kept := in_split(options.split, options.split_seed, np.zeros(len(found)), found.labels, owners)):
        raise ConfigError(f"{found.source} has no images in the split {list(options.split)}, of {len(found)} in all")
    return found.only(kept)


def _bare_images(path: Path) -> Iterator[Entry]:
    files = list(files_under(path)) if path.is_dir() else [path]
    if others := [file.name for file in files if not (is_image(file.name) or file.suffix in _ANNOTATIONS)]:
        warn(f"{len(others)} files in {path} are no images and are left out: {some(others, 3)}")
    for file in files:
        if is_image(file.name):
            name = file.relative_to(path if path.is_dir() else path.parent).as_posix()
            own = name.removesuffix(file.name) + stem(name)
            yield Entry(source=str(file), id=own, file_name=name, path=str(file))
