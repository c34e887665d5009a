"""COCO JSON."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from milepost.datasets.detection.entries import (
    Box,
    DetectionOptions,
    Entry,
    Findings,
    Id,
    Listing,
    flag,
    number,
    stated_size,
    text_of,
)
from milepost.datasets.detection.stored import Finder
from milepost.errors import ConfigError, some


def read(path: Path, options: DetectionOptions, findings: Findings, images: bool) -> Listing:
    path = _only_file(path) if path.is_dir() else path
    document = _document(path, text_of(path, findings.texts))
    names = _categories(path, document["categories"], findings)
    boxes, used = _boxes(path, document.pop("annotations"), names, findings)
    classes: dict[str, Id] = {}
    # Roboflow adds an unused parent category, which may have the name of a real one.
    for own in sorted(names, key=lambda own: (own not in used, str(own))):
        if classes.setdefault(names[own], own) != own and own in used:
            findings.errors.append(f"{path}: categories {classes[names[own]]} and {own} are both named {names[own]}")
    folders = [Path(options.images)] if options.images else _folders_near(path)
    return Listing(
        entries=_entries(path, document["images"], boxes, folders if images else [], findings),
        classes=classes,
        tidy=images,
    )


def files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*.[jJ][sS][oO][nN]"))


def _only_file(folder: Path) -> Path:
    files = files_in(folder) or files_in(folder / "annotations") or sorted(folder.glob("*/_annotations*.json"))
    if len(files) != 1:
        raise ConfigError(f"{folder} holds {len(files)} JSON files. Give the path of one. {some(files)}".rstrip())
    return files[0]


def _without_outlines(item: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a COCO file, so they go as soon as each is parsed."""
    item.pop("segmentation", None)
    item.pop("keypoints", None)
    return item


def _document(path: Path, text: str) -> dict[str, Any]:
    try:
        document = json.loads(text, object_hook=_without_outlines)
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply to be a COCO file") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict) or "images" not in document:
        hint = " A list is what a file of results holds." if isinstance(document, list) else ""
        raise ConfigError(f"{path} is not a COCO annotation file: it has no `images`.{hint}")
    for key in ("images", "annotations", "categories"):
        items = document[key] = document.get(key) or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ConfigError(f"{path}: `{key}` must be a list of objects")
    return document


def _id(item: dict[str, Any], key: str) -> Id:
    value = item.get(key)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ConfigError(f"{key} is missing" if value is None else f"{key} must be a whole number or a string")
    return value


def _categories(path: Path, categories: list[dict[str, Any]], findings: Findings) -> dict[Id, str]:
    names: dict[Id, str] = {}
    for index, category in enumerate(categories):
        with findings.at(f"{path}, categories[{index}]"):
            own = _id(category, "id")
            name = str(own if category.get("name") in (None, "") else category["name"]).strip()
            if names.setdefault(own, name) != name:
                raise ConfigError(f"the id {own} is a duplicate: it is given to {names[own]} and to {name}")
    return names


def _boxes(
    path: Path, annotations: list[dict[str, Any]], names: dict[Id, str], findings: Findings
) -> tuple[dict[str, list[Box]], set[Id]]:
    """By image id as text, since some tools write 7 in one list and "7" in another. Then the categories in use."""
    boxes, used, seen = defaultdict[str, list[Box]](list), set[Id](), set[Id]()
    categories = {str(own): own for own in names}
    annotations.reverse()
    for index in range(len(annotations)):
        item, own = annotations.pop(), None
        try:
            if item.get("id") is not None:
                if (own := _id(item, "id")) in seen:
                    raise ConfigError("the id is a duplicate")
                seen.add(own)
            if (category := categories.get(str(_id(item, "category_id")))) is None:
                raise ConfigError(f"category {item['category_id']!r:.40} is not among the file's categories")
            boxes[str(_id(item, "image_id"))].append(_box(item, names[category], own))
            used.add(category)
        except ConfigError as error:
            findings.errors.append(
                f"{path}, {f'annotations[{index}]' if own is None else f'annotation {own}'}: {error}"
            )
    return boxes, used


def _box(item: dict[str, Any], name: str, own: Id | None) -> Box:
    if not isinstance(bbox := item.get("bbox"), list) or len(bbox) != 4:
        raise ConfigError(f"bbox must be [x, y, width, height], not {bbox!r:.60}")
    x, y, width, height = (number(value, "a value of bbox") for value in bbox)
    area = None if item.get("area") in (None, "") else number(item["area"], "area")
    crowd, difficult = flag(item.get("iscrowd"), "iscrowd"), flag(item.get("difficult"), "difficult")
    return Box(name, (x, y, x + width, y + height), crowd, difficult, area, own)


def _folders_near(path: Path) -> list[Path]:
    """As COCO itself, Roboflow, CVAT, FiftyOne and Paddle lay a dataset out. A split's own folder comes first."""
    here, splits = path.absolute().parent, (path.stem.partition("_")[2], path.stem)
    names = [
        *(f"{under}{split}" for split in splits if split for under in ("", "images/")),
        "",
        "images",
        "JPEGImages",
        "data",
    ]
    folders = [root / name for root in (here, here.parent) for name in names]
    return [folder for folder in folders if folder.is_dir()]


def _entries(
    path: Path, images: list[dict[str, Any]], boxes: dict[str, list[Box]], folders: list[Path], findings: Findings
) -> Iterator[Entry]:
    finder, seen = Finder(), set[str]()
    for index, image in enumerate(images):
        with findings.at(f"{path}, image {image['id']}" if "id" in image else f"{path}, images[{index}]"):
            if str(own := _id(image, "id")) in seen:
                raise ConfigError("the id is a duplicate")
            seen.add(str(own))
            name = str(image.get("file_name") or own)
            yield Entry(
                source=str(path),
                id=own,
                file_name=name,
                path=finder.find(folders, name) if folders else "",
                size=stated_size(image.get("width"), image.get("height")),
                boxes=boxes.pop(str(own), ()),
            )
    for unknown in sorted(boxes.keys() - seen):
        which = some(box.id for box in boxes[unknown])
        findings.errors.append(f"{path}, annotation {which}: image {unknown} is not among the file's images")
