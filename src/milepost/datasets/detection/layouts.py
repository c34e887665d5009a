"""Where each format's tools put the splits, and what a config asks about detection data."""

import os
from pathlib import Path
from typing import Any

from milepost.datasets.decoding import LabelTexts
from milepost.datasets.detection import box_tables, coco, tfrecord, yolo
from milepost.datasets.detection.entries import DetectionOptions, Findings
from milepost.datasets.detection.opening import READERS, open_detections
from milepost.datasets.detection.recognising import format_of, likeliest_format
from milepost.datasets.pictures import is_image
from milepost.datasets.splits import LEAST_TO_HOLD_OUT, by_split, children, say_unused, split_named
from milepost.errors import ConfigError, some
from milepost.spec.sets import Options, Sets, Splits

_PARTS_OF_A_SET = ("annotations", "images", "jpegimages", "labels")
_MOST_WRAPPERS = 3


class DetectionSets(Sets):
    noun = "images"

    def splits(self, path: Any, options: Options) -> Splits:
        if not isinstance(path, str) or "subset" in options or not os.path.exists(path):
            return {}
        return self._at_or_under(Path(path), options, _MOST_WRAPPERS)

    def _at_or_under(self, root: Path, options: Options, depth: int) -> Splits:
        """An archive unpacks into a folder above its set, and reading that whole would pool the splits."""
        if (found := self._at(str(root), options)) or not depth:
            return found
        inside = children(root)
        folders = [folder for folder in inside if folder.is_dir()]
        if not folders or any(folder.name.lower() in _PARTS_OF_A_SET for folder in folders):
            return {}
        if any(is_image(file.name) or format_of(file, options.get("encoding")) for file in inside if file.is_file()):
            return {}
        sets = {folder: self._at_or_under(folder, options, depth - 1) for folder in folders}
        if len(folders) == 1:
            return sets[folders[0]]
        if len(split := [folder for folder, own in sets.items() if len(own) > 1]) > 1:
            raise ConfigError(f"{some(split)} each have their own splits. Name one, or list their training sets.")
        if split:
            say_unused(root, split)
        return sets[split[0]] if split else {}

    def _at(self, path: str, options: Options) -> Splits:
        settings, root = DetectionOptions.from_mapping(options), Path(path)
        root = root.parent if root.name == "obj.data" else root
        if (file := yolo.data_file(root)) and (named := yolo.named_splits(file, LabelTexts(settings.encoding))):
            return {split: (str(file), {**options, "subset": split}) for split in named if "train" in named}
        # One file for all the images says by itself which split each is in, whatever their folders are called.
        whole = format_of(root / "annotations.xml") == "cvat" or box_tables.files_in(root, settings.encoding)
        if found := _listed_in(root, settings) or ({} if whole else _in_folders(root)):
            return {split: (str(place), {**options, **_images_of(place, settings)}) for split, place in found.items()}
        if (kind := settings.format or likeliest_format(root, settings.encoding)) not in ("cvat", "csv"):
            return {}
        entries = READERS[kind](root, settings, Findings(settings.encoding), False).entries
        names = by_split(map(Path, dict.fromkeys(entry.subset for entry in entries)))
        return {split: (path, {**options, "subset": split}) for split in names}

    def is_enough(self, path: Any, options: Options) -> bool:
        return len(open_detections(path, DetectionOptions.from_mapping(options), images=False)) >= LEAST_TO_HOLD_OUT

    def has_labels(self, path: Any, options: Options) -> bool:
        return bool(len(open_detections(path, DetectionOptions.from_mapping(options), images=False).boxes))

    def identities(self, path: Any, options: Options) -> list[int]:
        return open_detections(path, DetectionOptions.from_mapping(options)).identities()


def _images_of(split: Path, options: DetectionOptions) -> Options:
    """The option `images` may name a folder that is split too."""
    own = Path(options.images or "") / split.name
    return {"images": str(own)} if options.images and own.is_dir() else {}


def _listed_in(root: Path, options: DetectionOptions) -> dict[str, Path]:
    """Files that list a split go before folders, which in COCO's own layout hold only images."""
    inside = children(root)
    folders = {folder.name.lower(): folder for folder in inside if folder.is_dir()}
    notes = children(folders["annotations"]) if "annotations" in folders else []
    named = [file for file in (*inside, *notes) if file.is_file() and split_named(file.stem)]
    documents = [file for file in named if file in coco.files_in(file.parent)]
    tables = [file for file in named if file.suffix.lower() in box_tables.SUFFIXES]
    for files in (
        [file for file in children(root / "ImageSets" / "Main") if file.stem.isalpha()],
        [file for file in documents if file.name.startswith("instances")] or documents,
        [file for file in named if file.suffix.lower() in (".txt", ".xml") and format_of(file, options.encoding)],
        [file for file in tables if box_tables.holds_boxes(file, options.encoding)],
        [file for file in named if tfrecord.is_named_so(file)],
    ):
        if found := by_split(files, lambda file: file.stem):
            return found
    return {}


def _in_folders(root: Path) -> dict[str, Path]:
    folders = {folder.name.lower(): folder for folder in children(root) if folder.is_dir()}
    if found := by_split(folders.values()):
        say_unused(root, found.values())
        return found
    # The files of VOC and LabelMe are found from their own folder, and YOLO's from that of images.
    is_labelme = "labels" in folders and format_of(folders["labels"]) == "labelme"
    for name in ("annotations", *["labels"] * is_labelme, "images"):
        if name in folders and (found := by_split(filter(Path.is_dir, children(folders[name])))):
            say_unused(folders[name], found.values())
            break
    return found
