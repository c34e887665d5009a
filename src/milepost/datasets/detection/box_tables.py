"""A table with a row for each box, as Roboflow, RetinaNet and TF Object Detection's tutorials write it."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from milepost.datasets.decoding import check_size
from milepost.datasets.detection import label_maps
from milepost.datasets.detection.entries import Box, DetectionOptions, Entry, Findings, Listing, stated_size
from milepost.datasets.detection.stored import Finder, stem
from milepost.datasets.pictures import is_image
from milepost.datasets.splits import children
from milepost.datasets.tables import Table, TableOptions, open_table
from milepost.errors import ConfigError, some
from milepost.notices import muted

MOST_BYTES = 2**28
SUFFIXES = (".csv", ".tsv", ".xlsx")

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_NEEDED = {
    "filename": ("filename", "image", "image_name", "image_path", "image_id", "file", "path", "img", "frame"),
    "class": ("class", "label", "class_name", "label_name", "category", "name", "class_id"),
    **{side: (side, short) for side, short in zip(_CORNERS, ("x1", "y1", "x2", "y2"), strict=True)},
}
_OPTIONAL = {"width": ("width", "image_width"), "height": ("height", "image_height"), "subset": ("split", "subset")}
_HEADLESS = ("filename", *_CORNERS, "class")


def _opened(path: Path, encoding: str | None) -> Table:
    check_size(path, MOST_BYTES)
    return open_table(path, TableOptions(encoding=encoding), expect=list(_NEEDED), layout=[_HEADLESS])


def _columns(table: Table) -> dict[str, str]:
    found = {key: next(filter(None, map(table.find, names)), "") for key, names in (_NEEDED | _OPTIONAL).items()}
    return {key: name for key, name in found.items() if name}


def holds_boxes(path: Path, encoding: str | None) -> bool:
    """By its header. A table without one is read as boxes only if it is named as detection data, or as Roboflow's."""
    layout = [_HEADLESS] * path.name.startswith("_annotations")
    try:
        with muted(True):
            table = open_table(path, TableOptions(encoding=encoding), expect=list(_NEEDED), layout=layout)
        return _columns(table).keys() >= _NEEDED.keys()
    except ConfigError:
        return False


def files_in(folder: Path, encoding: str | None) -> list[Path]:
    return [file for file in children(folder) if file.suffix.lower() in SUFFIXES and holds_boxes(file, encoding)]


def read(path: Path, options: DetectionOptions, findings: Findings, images: bool) -> Listing:
    if path.is_dir():
        if len(files := files_in(path, options.encoding)) != 1:
            raise ConfigError(
                f"{path} holds {len(files)} tables of boxes. Give the path of one. {some(files)}".rstrip()
            )
        path = files[0]
    columns = _columns(table := _opened(path, options.encoding))
    if lacking := [key for key in _NEEDED if key not in columns]:
        raise ConfigError(
            f"{path} has no column for {some(lacking, 6)}. A table of boxes has {some(_NEEDED, 6)}, "
            f"and this one has {some(table.columns, 20)}."
        )
    split, here = path.stem.removesuffix("_labels"), path.parent
    near = [here / split, here / "images" / split, here, here / "images", here / "JPEGImages", here.parent / "images"]
    folders = [Path(options.images)] if options.images else [folder for folder in near if folder.is_dir()]

    def entries() -> Iterator[Entry]:
        finder, used = Finder(), set[str]()
        for (name, subset), (size, boxes) in _images(table, columns, findings).items():
            own = [*(folder / subset for folder in folders if subset), *folders]
            used.add(os.path.abspath(image := finder.find(own, name)))
            yield Entry(
                source=f"{path}, image {name}",
                id=stem(name),
                file_name=name,
                path=image,
                size=size,
                boxes=boxes,
                subset=subset,
            )
        if images and files_in(here, options.encoding) in ([], [path]):  # Or the others may have them.
            for folder in sorted({os.path.dirname(image) for image in used}):
                for file in children(Path(folder)):
                    if is_image(file.name) and str(file) not in used:
                        findings.note(f"images with no row in {path.name}, left out", str(file))

    return Listing(entries=entries(), classes=label_maps.named(options, findings.texts))


def _images(
    table: Table, columns: dict[str, str], findings: Findings
) -> dict[tuple[str, str], tuple[tuple[int, int] | None, list[Box]]]:
    """By name and subset. A row with neither a class nor corners stands for an image with no boxes."""
    words = [columns[key] for key in ("filename", "class", "subset") if key in columns]
    numbers = [columns[key] for key in (*_CORNERS, "width", "height") if key in columns]
    found: dict[tuple[str, str], tuple[tuple[int, int] | None, list[Box]]] = {}
    largest = 0.0
    for chunk in table.read(numbers, words, verbatim=words):
        values = np.hstack([chunk.numbers[name] for name in numbers])
        largest = float(np.nanmax(values[:, :4], initial=largest))
        rows = zip(values.tolist(), *(chunk.texts[name].strings() for name in words), strict=True)
        for row, (sides, name, label, *subset) in enumerate(rows):
            corners, stated = sides[:4], [side for side in sides[4:] if side == side]
            with findings.at(chunk.place(row)):
                if not name:
                    raise ConfigError("names no image")
                # Some tables give the box's own width and height under those names.
                is_boxes = len(stated) < 2 or np.allclose(stated, np.subtract(corners[2:], corners[:2]), atol=1)
                _, boxes = found.setdefault((name, "".join(subset)), (None if is_boxes else stated_size(*stated), []))
                if not label and any(side == side for side in corners):
                    raise ConfigError("has a box with no class")
                if label:
                    boxes.append(Box(label, corners))
    if 0 < largest <= 1:
        raise ConfigError(f"no corner in {table.name} is above 1. They must be pixels, and not fractions of the image.")
    return found
