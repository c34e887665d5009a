"""CVAT's XML for images: one file for a task or a project."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from milepost.datasets.detection import label_maps, xml_files
from milepost.datasets.detection.entries import (
    Box,
    DetectionOptions,
    Entry,
    Findings,
    Id,
    Listing,
    around,
    number,
    stated_size,
)
from milepost.datasets.detection.stored import Finder, stem
from milepost.errors import ConfigError

MOST_BYTES = 2**28

_SIDES = {
    "box": ("xtl", "ytl", "xbr", "ybr"),
    "ellipse": ("cx", "cy", "rx", "ry"),
    "mask": ("left", "top", "width", "height"),
}


def read(path: Path, options: DetectionOptions, findings: Findings, images: bool) -> Listing:
    path = path / "annotations.xml" if path.is_dir() else path
    classes: dict[str, Id] = {}

    def entries() -> Iterator[Entry]:
        with findings.at(str(path)):
            root = xml_files.parse(path, findings.texts, MOST_BYTES)
            if root.find("track") is not None:
                raise ConfigError("holds the tracks of a video. Export it as `CVAT for images`.")
            labels = root.iterfind("meta/*/labels/label")
            names = [label.findtext("name") for label in labels if label.findtext("type") != "tag"]
            listed = {name.strip(): own for own, name in enumerate(filter(None, names), 1)}
            classes.update(label_maps.named(options, findings.texts) or listed)
            finder = Finder()
            for image in root.iterfind("image"):
                with findings.at(f"{path}, image {image.get('name')}"):
                    yield _entry(image, path, options, finder, findings)

    return Listing(entries=entries(), classes=classes)


def _entry(image: Element, path: Path, options: DetectionOptions, finder: Finder, findings: Findings) -> Entry:
    if not (name := image.get("name")):
        raise ConfigError("has no name")
    subset, top = image.get("subset", ""), Path(options.images or path.parent / "images")
    folders = [top / subset, top] if options.images else [top / subset, top, path.parent]
    boxes = []
    for shape in image:
        if shape.tag not in (*_SIDES, "polygon"):
            findings.note(f"shapes of the type {shape.tag:.20}, which have no box, left out", str(path))
            continue
        if not (label := shape.get("label", "").strip()):
            raise ConfigError(f"a {shape.tag} has no label")
        turn = number(shape.get("rotation", 0), "rotation")
        if not math.isfinite(turn):
            raise ConfigError(f"rotation must be an angle, not {turn}")
        if shape.tag != "box" or turn:
            findings.note("outlines replaced by the box around them", str(path))
        boxes.append(Box(label, _corners(shape, math.radians(turn))))
    return Entry(
        source=f"{path}, image {name}",
        id=stem(name),
        file_name=name,
        path=finder.find(folders, name),
        size=stated_size(image.get("width"), image.get("height")),
        boxes=boxes,
        subset=subset,
    )


def _corners(shape: Element, turn: float) -> tuple[float, float, float, float]:
    if shape.tag == "polygon":
        return around([number(value, "a point") for value in re.split("[;,]", shape.get("points", ""))])
    a, b, c, d = (number(shape.get(key), f"{key} of a {shape.tag}") for key in _SIDES[shape.tag])
    if shape.tag == "mask":
        return a, b, a + c, b + d
    cos, sin = abs(math.cos(turn)), abs(math.sin(turn))
    if shape.tag == "ellipse":
        across, down = math.hypot(c * cos, d * sin), math.hypot(c * sin, d * cos)
        return a - across, b - down, a + across, b + down
    if not turn:
        return a, b, c, d
    x, y, width, height = (a + c) / 2, (b + d) / 2, c - a, d - b
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - across, y - down, x + across, y + down
