"""YOLO text: for each image a file with one `class x_centre y_centre width height` a line, in fractions of its size."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from milepost.datasets.decoding import LabelTexts
from milepost.datasets.detection import label_maps
from milepost.datasets.detection.entries import (
    Box,
    DetectionOptions,
    Entry,
    Findings,
    Id,
    Listing,
    around,
    check_fractions,
    lines_of,
    number,
)
from milepost.datasets.detection.stored import Finder, stem
from milepost.datasets.pictures import files_under, is_image
from milepost.datasets.splits import split_named
from milepost.errors import ConfigError

MOST_BYTES = 2**24


def read(path: Path, options: DetectionOptions, findings: Findings, images: bool) -> Listing:
    texts, sources = findings.texts, [path.parent if path.name == "obj.data" else path]
    label_map: Path | None
    if _is_yaml(path):
        label_map, sources = Path(options.label_map or path), _sources(path, options, findings)
    else:
        near = [folder for each in (path, *path.parents[:2]) for folder in (each, labels_for(each))]
        later = ["_darknet.labels"] * (options.edition > 1)
        label_map = label_maps.find(options, near, (*label_maps.YAMLS, *label_maps.LISTS, *later))
    names = {own: name for name, own in label_maps.read(label_map, texts, first=0).items()} if label_map else {}
    described = path if _is_yaml(path) else label_map
    keypoints = _keypoint_values(described, texts) if described and options.edition > 1 else 0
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
        for image, labels in dict.fromkeys(pair for source in sources for pair in _pairs(source, options, findings)):
            boxes = []
            if not (labelled := os.path.isfile(labels)):
                findings.note("images with no label file, kept as having no boxes", str(image))
            with findings.at(str(labels)):
                for line, text in lines_of(labels, texts, MOST_BYTES) if labelled else ():
                    with findings.at(f"{labels}, line {line}"):
                        if fields := text.partition("#")[0].split():
                            own, corners = _parse(fields, keypoints, options.edition)
                            boxes.append(Box(name_of(own), corners))
                        if len(fields) > 5 and not keypoints:
                            findings.note("outlines replaced by the box around them", str(labels))
            source, name = str(labels if labelled else image), image.name
            yield Entry(source=source, id=stem(name), file_name=name, path=str(image), boxes=boxes, relative=True)

    return Listing(entries=entries(), classes=classes)


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


def data_file(path: Path) -> Path | None:
    """The data.yaml that a path is, or that a folder holds."""
    return next(filter(_is_yaml, [path, *(path / name for name in label_maps.YAMLS)]), None)


def named_splits(file: Path, texts: LabelTexts) -> dict[str, list[str]]:
    """As a data.yaml writes them. CVAT spells the keys as its subsets, such as `Validation`."""
    found: dict[str, list[str]] = {}
    for key, value in label_maps.yaml_document(file, texts).items():
        if (split := split_named(str(key))) and str(key).isalpha() and value not in ("", "null", "~", "None", []):
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(item, str) and item for item in items):
                raise ConfigError(f"`{key}` in {file} must be a path or a list of paths")
            found.setdefault(split, []).extend(item.replace("\\", "/") for item in items)
    return found


def _sources(file: Path, options: DetectionOptions, findings: Findings) -> list[Path]:
    """The folders and lists that a data.yaml names. One that names none stands for its folder."""
    texts = findings.texts
    named = named_splits(file, texts) if options.edition > 1 else {}
    if options.subset and options.subset not in named:
        raise ConfigError(f"{file} names no `{options.subset}`")
    top = Path(os.path.expanduser(str(label_maps.yaml_document(file, texts).get("path") or "").replace("\\", "/")))
    # `path` is often another machine's, or starts from a folder of datasets that only its author's settings know.
    roots = [file.parent / top, file.parent / "datasets" / top, file.parent.parent / top, top, file.parent]
    root = next(filter(os.path.isdir, roots if top.parts else [file.parent]))
    found = []
    for split, items in named.items():
        for item in items if options.subset in (None, split) else ():
            # Roboflow writes `../train/images` for a folder beside the file.
            places = [root / item, root / item.removeprefix("../")]
            if (place := next(filter(os.path.exists, [*places, *_tails(file.parent, item)]), None)) is None:
                raise ConfigError(f"{file} has {item} as `{split}`, and {os.path.normpath(places[-1])} does not exist")
            if place not in places:
                findings.note(
                    "paths that do not exist, and whose ends were found beside the file", f"{item} as {place}"
                )
            found.append(Path(os.path.abspath(place)))
    return found or [file.parent]


def _tails(folder: Path, written: str) -> list[Path]:
    """Where another machine's path may be here. An end such as `images` alone could be that of any split."""
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    tails = [parts[skip:] for skip in range(len(parts))]
    return [folder.joinpath(*tail) for tail in tails if len(tail) > 1 or split_named(Path(tail[0]).stem)]


def _keypoint_values(file: Path, texts: LabelTexts) -> int:
    """How many numbers follow the box in a pose label."""
    shape: Any = label_maps.yaml_document(file, texts).get("kpt_shape") if _is_yaml(file) else None
    if shape and not (isinstance(shape, list) and re.fullmatch(r"[0-9]{1,6} [23]", " ".join(map(str, shape)))):
        raise ConfigError(f"kpt_shape in {file} must be a count of keypoints and 2 or 3, such as [17, 3]")
    return int(shape[0]) * int(shape[1]) if shape else 0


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
        lines = lines_of(file, LabelTexts(), MOST_BYTES)[:1] if file.suffix.lower() == ".txt" else []
        return any(_parse(line.split()[:5]) for _, line in lines)
    except ConfigError:
        return False


def _pairs(path: Path, options: DetectionOptions, findings: Findings) -> Iterator[tuple[Path, Path]]:
    """Each image, and its label file."""
    return _in_folder(path, options, findings) if path.is_dir() else _in_list(path, options, findings.texts)


def _in_folder(path: Path, options: DetectionOptions, findings: Findings) -> Iterator[tuple[Path, Path]]:
    top = Path(os.path.abspath(options.images)) if options.images else _images_for(path)
    label_top = path if top != path else labels_for(path)
    if options.images and (path / "labels").is_dir():
        label_top = path / "labels"
    unused = {str(file.with_suffix("")): file for file in files_under(label_top) if file.suffix.lower() == ".txt"}
    folders: dict[Path, Path] = {}
    for image in files_under(top):
        if is_image(image.name, options.edition):
            if image.parent not in folders:
                folders[image.parent] = labels_for(label_top / image.parent.relative_to(top))
            twin, beside = os.path.join(folders[image.parent], image.stem), str(image.with_suffix(""))
            labels = unused.pop(twin if twin in unused else beside, None)
            yield image, labels or Path(f"{twin}.txt")
    findings.errors += [f"{file}: its image is not in {top}" for file in unused.values() if holds_boxes(file)]


def _in_list(path: Path, options: DetectionOptions, texts: LabelTexts) -> Iterator[tuple[Path, Path]]:
    starts, finder = [Path(options.images)] if options.images else [path.parent, path.parent.parent], Finder()
    for _, line in lines_of(path, texts):
        image = Path(os.path.abspath(finder.find(starts, line)))
        if not os.path.isfile(
            image
        ):  # CVAT puts `data/` before each name, and Darknet's lists hold other machines' paths.
            parts = line.replace("\\", "/").split("/")
            tails = (start.joinpath(*parts[skip:]) for skip in range(1, len(parts)) for start in starts)
            image = Path(os.path.abspath(next(filter(os.path.isfile, tails), image)))
        twin = labels_for(image.parent) / f"{image.stem}.txt"
        yield image, twin if os.path.isfile(twin) else image.with_suffix(".txt")


def _parse(fields: list[str], keypoints: int = 0, edition: int = 1) -> tuple[int, tuple[float, float, float, float]]:
    if keypoints and len(fields) not in (5, 5 + keypoints):
        raise ConfigError(f"has {len(fields)} values, where a box and the keypoints of kpt_shape have {5 + keypoints}")
    # Every third number of a pose is whether the point is visible. An outline's points never reach 2.
    flags = fields[7::3] if edition > 1 and len(fields) % 3 == 2 else []
    is_pose = re.fullmatch(r"([012](\.0*)? )+", "".join(f"{flag} " for flag in flags)) and max(map(float, flags)) == 2
    fields = fields[:5] if keypoints or is_pose else fields
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise ConfigError(f"has {len(fields)} values, where a box has 5: class, x centre, y centre, width and height")
    own, *values = (number(field, "each value") for field in fields)
    if own < 0 or not own.is_integer():
        raise ConfigError(f"the class must be a whole number from 0, not {fields[0]:.40}")
    check_fractions(values)
    if len(values) > 4:
        return int(own), around(values)
    x, y, width, height = values
    return int(own), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
