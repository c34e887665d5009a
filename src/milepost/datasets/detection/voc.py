"""Pascal VOC XML: a split under ImageSets, a Paddle list file, or a folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from milepost.datasets.decoding import LabelTexts
from milepost.datasets.detection import label_maps, xml_files
from milepost.datasets.detection.entries import (
    Box,
    DetectionOptions,
    Entry,
    Findings,
    Listing,
    flag,
    lines_of,
    number,
    stated_size,
)
from milepost.datasets.detection.stored import Finder, base_name, stem
from milepost.datasets.pictures import files_under
from milepost.errors import ConfigError, some

MOST_BYTES = 2**24

_XML_FOLDERS = ("Annotations", "annotations")
_IMAGE_FOLDERS = ("JPEGImages", "images", "Images", "imgs", "img")
PADDLE_LINE = re.compile(r"(.+?\.\w{3,4})\s+(.+\.xml)", re.IGNORECASE)


class _Item(NamedTuple):
    xml: Path
    folders: list[Path]
    image: str = ""
    """Set where a list names the image."""


def read(path: Path, options: DetectionOptions, findings: Findings, images: bool) -> Listing:
    path = Path(os.path.abspath(path))
    here = path if path.is_dir() else path.parent
    root = next((folder.parent for folder in (here, here.parent) if folder.name.lower() == "imagesets"), here)
    near = [root, root.parent] if root.name.lower() == "annotations" else [root]
    label_map = label_maps.find(options, near, ("label_list.txt", "classes.txt", *label_maps.PBTXT))
    classes = label_maps.read(label_map, findings.texts) if label_map else {}
    if path.is_dir() or path.suffix.lower() == ".xml":
        items = _in_folder(path, options)
    else:
        items = _in_list(path, root, options, findings.texts)

    def entries() -> Iterator[Entry]:
        finder = Finder() if images else None
        for item in items:
            with findings.at(str(item.xml)):
                entry = _entry(item, finder, findings.texts)
                if classes and (unknown := sorted({box.name for box in entry.boxes} - classes.keys())):
                    raise ConfigError(f"{some(unknown)} is not in {label_map}, which has {some(classes, 20)}")
                yield entry

    return Listing(entries=entries(), classes=classes)


def xml_folder(root: Path) -> Path:
    return next((root / name for name in _XML_FOLDERS if (root / name).is_dir()), root)


def _image_folders(folder: Path, top: Path, options: DetectionOptions) -> list[Path]:
    """Where the images of the XML files in `folder`, which is `top` or lies under it, may be."""
    below = folder.relative_to(top)
    if options.images:
        return [Path(options.images) / below, Path(options.images)]
    places = [top.parent / name / below for name in _IMAGE_FOLDERS]
    places += [root / name for root in (folder, folder.parent) for name in _IMAGE_FOLDERS]
    places += [folder.parent.parent / name / folder.name for name in _IMAGE_FOLDERS]
    near = [place for place in dict.fromkeys(places) if place.is_dir()]
    return [*near, folder, folder.parent] if folder.name in _XML_FOLDERS else [folder, *near, folder.parent]


def _in_folder(path: Path, options: DetectionOptions) -> Iterator[_Item]:
    top = xml_folder(path) if path.is_dir() else path.parent
    folders: dict[Path, list[Path]] = {}
    for file in files_under(top) if path.is_dir() else [path]:
        if file.suffix.lower() == ".xml":
            if file.parent not in folders:
                folders[file.parent] = _image_folders(file.parent, top, options)
            yield _Item(file, folders[file.parent])


def _in_list(path: Path, root: Path, options: DetectionOptions, texts: LabelTexts) -> Iterator[_Item]:
    top = xml_folder(root)
    folders = _image_folders(top, top, options)
    starts = [*([Path(options.images)] if options.images else []), path.parent, path.parent.parent]
    for _, line in lines_of(path, texts):
        if pair := PADDLE_LINE.fullmatch(line.replace("\\", "/")):
            start = next((start for start in starts if os.path.isfile(start / pair[2])), starts[0])
            yield _Item(start / pair[2], [start], pair[1])
            continue
        name = re.sub(r"\s+(-1|0|1)$", "", line)  # A class's own list says after each name whether the class is there.
        choices = [top / f"{each}{suffix}" for each in (line, name, stem(name)) for suffix in (".xml", ".XML")]
        yield _Item(next(filter(os.path.isfile, choices), choices[2]), folders)


def _parse(path: Path, texts: LabelTexts) -> Element:
    root = xml_files.parse(path, texts, MOST_BYTES)
    if root.tag.lower() != "annotation" and root.find("object") is None:
        raise ConfigError(f"is not a VOC annotation: its root is <{root.tag:.40}>")
    return root


def _text(element: Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None


def _entry(item: _Item, finder: Finder | None, texts: LabelTexts) -> Entry:
    root = _parse(item.xml, texts)
    written = base_name(_text(root, "filename") or "")
    # Files are often renamed in pairs after labelling, so the XML's own name counts for more than the one inside it.
    names = [item.image] if item.image else [written] if stem(written) == item.xml.stem else [item.xml.stem, written]
    path = finder.find(item.folders, *names) if finder else ""
    return Entry(
        source=str(item.xml),
        id=item.xml.stem,
        file_name=base_name(path or item.image) or written or item.xml.stem,
        path=path,
        size=stated_size(_text(root, "size/width"), _text(root, "size/height")),
        boxes=[_box(element, f"object {index}") for index, element in enumerate(root.findall("object"), 1)],
    )


def _box(element: Element, which: str) -> Box:
    if not (name := _text(element, "name")):
        raise ConfigError(f"{which} has no name")
    corners = [number(_text(element, f"bndbox/{key}"), f"{key} of {which}") for key in ("xmin", "ymin", "xmax", "ymax")]
    return Box(name, corners, difficult=flag(_text(element, "difficult"), f"difficult of {which}"))
