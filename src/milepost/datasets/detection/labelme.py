"""LabelMe's JSON: a file for each image."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from milepost.datasets.detection import label_maps
from milepost.datasets.detection.entries import (
    Box,
    DetectionOptions,
    Entry,
    Findings,
    Listing,
    around,
    number,
    stated_size,
    text_of,
)
from milepost.datasets.detection.stored import Finder, base_name, stem
from milepost.datasets.pictures import files_under, is_image
from milepost.errors import ConfigError, some

MOST_BYTES = 2**26
"""A file may hold a copy of its image."""

_WITH_AREA = ("rectangle", "circle", "polygon", "quadrilateral", "rotation", "oriented_rectangle", "mask")
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def read(path: Path, options: DetectionOptions, findings: Findings, images: bool) -> Listing:
    files = list(files_under(path)) if path.is_dir() else [path]
    files += filter(lambda file: is_image(file.name), files_under(_twin(path)) if path.parent.name == "labels" else ())

    def entries() -> Iterator[Entry]:
        finder, used = Finder(), set[str]()
        for file in files:
            if file.suffix.lower() == ".json" or file == path:
                with findings.at(str(file)):
                    entry = _entry(file, options, finder, findings)
                    used.add(os.path.abspath(entry.path))
                    yield entry
        for file in files:
            if is_image(file.name) and os.path.abspath(file) not in used:
                findings.note("images with no LabelMe file, left out", str(file))

    return Listing(entries=entries(), classes=label_maps.named(options, findings.texts))


def _twin(folder: Path) -> Path:
    """`images/train` for `labels/train`."""
    return folder.parent.parent / "images" / folder.name


def _entry(file: Path, options: DetectionOptions, finder: Finder, findings: Findings) -> Entry:
    text = text_of(file, findings.texts, MOST_BYTES)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"is not valid JSON: {error}") from error
    if not isinstance(document, dict) or not isinstance(shapes := document.get("shapes"), list):
        raise ConfigError("is not a LabelMe file: it has no list of `shapes`")
    written = str(document.get("imagePath") or "")
    near = [file.parent, file.parent.parent / "images", file.parent / "images", _twin(file.parent)]
    # As with VOC, files that were renamed in pairs still hold their old names.
    names = [written] if stem(written) == file.stem else [file.stem, written]
    image = finder.find([Path(options.images)] if options.images else near, *names)
    boxes = [_box(shape, f"shape {index}", str(file), findings) for index, shape in enumerate(shapes, 1)]
    return Entry(
        source=str(file),
        id=file.stem,
        file_name=base_name(image),
        path=image,
        size=stated_size(document.get("imageWidth"), document.get("imageHeight")),
        boxes=[box for box in boxes if box],
    )


def _box(shape: Any, which: str, place: str, findings: Findings) -> Box | None:
    if not isinstance(shape, dict) or not (name := str(shape.get("label", "")).strip()) or shape["label"] is None:
        raise ConfigError(f"{which} has no label")
    kind, points = str(shape.get("shape_type") or "polygon").strip().lower(), shape.get("points")
    if kind in _WITHOUT_AREA:
        findings.note(f"shapes of the type {kind}, which have no box, left out", place)
        return None
    if kind not in _WITH_AREA:
        raise ConfigError(f"{which} has the shape_type {kind!r:.40}, which is none of {some(_WITH_AREA, 10)}")
    if not isinstance(points, list) or len(points) < 2 or not all(isinstance(p, list) and len(p) == 2 for p in points):
        raise ConfigError(f"{which} must have two or more `points`, each an x and a y")
    values = [number(value, f"a point of {which}") for point in points for value in point]
    if kind == "circle":
        (x, y), radius = values[:2], math.dist(values[:2], values[2:4])
        values = [x - radius, y - radius, x + radius, y + radius]
    if kind != "rectangle":
        findings.note("outlines replaced by the box around them", place)
    return Box(name, around(values), difficult=shape.get("difficult") is True)
