"""YOLO text: for each image a file with one `class x_centre y_centre width height` a line, in fractions of its size."""

import os
from collections.abc import Iterator
from pathlib import Path

from milepost.datasets.detection import label_maps
from milepost.datasets.detection.entries import Box, DetectionOptions, Entry, Findings, Id, Listing, lines_of, number
from milepost.datasets.detection.stored import Finder, is_image, stem
from milepost.datasets.pictures import files_under
from milepost.errors import ConfigError

MOST_BYTES = 2**24

_LARGEST_FRACTION = 2
"""A box may stick out of its image, but a number above this is in pixels."""


def read(path: Path, options: DetectionOptions, findings: Findings, images: bool) -> Listing:
    label_map: Path | None
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        label_map, path = Path(options.label_map or path), path.parent
    else:
        near = [folder for each in (path, *path.parents[:2]) for folder in (each, labels_for(each))]
        label_map = label_maps.find(options, near, (*label_maps.YAML, *label_maps.LISTS))
    names = {own: name for name, own in label_maps.read(label_map, first=0).items()} if label_map else {}
    classes: dict[str, Id] = {name: own for own, name in names.items()}

    def name_of(own: int) -> str:
        if not label_map:
            classes[names.setdefault(own, str(own))] = own
        elif own not in names:
            raise ConfigError(f"class {own} is not in {label_map}, whose ids run from {min(names)} to {max(names)}")
        return names[own]

    def entries() -> Iterator[Entry]:
        if not label_map:
            findings.note("sets with no data.yaml or classes.txt, whose classes are named by number", str(path))
        for image, labels in _in_folder(path, options, findings) if path.is_dir() else _in_list(path, options):
            boxes = []
            if not (labelled := os.path.isfile(labels)):
                findings.note("images with no label file, kept as having no boxes", str(image))
            with findings.at(str(labels)):
                for line, text in lines_of(labels, MOST_BYTES) if labelled else ():
                    with findings.at(f"{labels}, line {line}"):
                        if fields := text.partition("#")[0].split():
                            own, corners = _parse(fields)
                            boxes.append(Box(name_of(own), corners))
                        if len(fields) > 5:
                            findings.note("outlines replaced by the box around them", str(labels))
            source, name = str(labels if labelled else image), image.name
            yield Entry(source=source, id=stem(name), file_name=name, path=str(image), boxes=boxes, relative=True)

    return Listing(entries=entries(), classes=classes)


def _swapped(folder: Path, old: tuple[str, ...], new: str) -> Path:
    """The twin of a folder, if it exists: `labels/train` for `images/train`."""
    parts = folder.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in old:
            for spelling in (new, new.title()):
                if os.path.isdir(twin := Path(*parts[:index], spelling, *parts[index + 1 :])):
                    return twin
    return folder


def labels_for(folder: Path) -> Path:
    return _swapped(folder, ("images", "jpegimages"), "labels")


def _images_for(folder: Path) -> Path:
    twin = _swapped(folder, ("labels",), "images")
    return twin if twin != folder else _swapped(folder, ("labels",), "JPEGImages")


def holds_boxes(file: Path) -> bool:
    """Tells a label file from a README or a list."""
    try:
        return file.suffix.lower() == ".txt" and any(_parse(line.split()) for _, line in lines_of(file, MOST_BYTES)[:1])
    except ConfigError:
        return False


def _in_folder(path: Path, options: DetectionOptions, findings: Findings) -> Iterator[tuple[Path, Path]]:
    top = Path(os.path.abspath(options.images)) if options.images else _images_for(path)
    label_top = path if top != path else labels_for(path)
    if options.images and (path / "labels").is_dir():
        label_top = path / "labels"
    unused = {str(file.with_suffix("")): file for file in files_under(label_top) if file.suffix.lower() == ".txt"}
    folders: dict[Path, Path] = {}
    for image in files_under(top):
        if is_image(image.name):
            if image.parent not in folders:
                folders[image.parent] = labels_for(label_top / image.parent.relative_to(top))
            twin, beside = os.path.join(folders[image.parent], image.stem), str(image.with_suffix(""))
            yield image, unused.pop(twin, None) or unused.pop(beside, None) or Path(f"{twin}.txt")
    findings.errors += [f"{file}: its image is not in {top}" for file in unused.values() if holds_boxes(file)]


def _in_list(path: Path, options: DetectionOptions) -> Iterator[tuple[Path, Path]]:
    starts, finder = [Path(options.images)] if options.images else [path.parent, path.parent.parent], Finder()
    for _, line in lines_of(path):
        image = Path(os.path.abspath(finder.find(starts, line)))
        twin = labels_for(image.parent) / f"{image.stem}.txt"
        yield image, twin if os.path.isfile(twin) else image.with_suffix(".txt")


def _parse(fields: list[str]) -> tuple[int, tuple[float, float, float, float]]:
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise ConfigError(f"has {len(fields)} values, where a box has 5: class, x centre, y centre, width and height")
    own, *values = (number(field, "each value") for field in fields)
    if own < 0 or not own.is_integer():
        raise ConfigError(f"the class must be a whole number from 0, not {fields[0]:.40}")
    if max(values) > _LARGEST_FRACTION:
        raise ConfigError(f"{max(values):g} is not a fraction of the image's size. Divide pixels by width and height.")
    if len(values) > 4:
        return int(own), (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    x, y, width, height = values
    return int(own), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
