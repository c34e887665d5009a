"""`data`."""

import collections
import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

import typer

from milepost.cli import data_facts
from milepost.cli.common import JsonOption, OverridesOption, print_json, reader_options, show
from milepost.errors import ConfigError, some
from milepost.report.data import view

if TYPE_CHECKING:
    from milepost.datasets.detection import Annotations
    from milepost.datasets.kinds import Kind
    from milepost.spec.sets import Splits

_DRAWN = 16


def data(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A set that `train` reads, or a quoted glob.", show_default=False)
    ],
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
    draw_to: Annotated[
        Path | None, typer.Option("--draw", metavar="DIR", help="Save a few images with their boxes drawn.")
    ] = None,
) -> None:
    """Show what a set holds, its splits and its problems. -o sets an option of the reader."""
    found = facts(path, reader_options(overrides), draw_to)
    if as_json:
        print_json(found)
    else:
        show(view(found))
    if errors := found.get("errors"):
        raise ConfigError(f"{path} cannot be used as it is: it has {errors:,} error{'s' * (errors > 1)}")


def facts(path: str, options: Mapping[str, Any], draw_to: Path | None = None) -> dict[str, Any]:
    """With splits, each has its own under `splits`, and the counts of images are their sums."""
    from milepost.datasets.kinds import kind_of

    kind = "detection" if draw_to else kind_of(path, options)
    options = {key: value for key, value in options.items() if (key, value) != ("format", kind)}
    if not (splits := _splits(kind, path, options)):
        return {"kind": kind, **_facts(kind, path, options, draw_to)}
    parts: dict[str, dict[str, Any]] = {}
    for name, (place, own) in splits.items():
        try:
            parts[name] = {"path": place, **_facts(kind, place, own, draw_to if name == "train" else None)}
        except ConfigError as error:  # A test set often has no labels, and training does without it.
            parts[name] = {"path": place, "errors": int(name != "test"), "problems": [str(error)]}
    known = parts["train"].get("classes") if kind == "images" else None
    for name, part in parts.items():
        if known and (unknown := sorted(part.get("classes", {}).keys() - known.keys())):
            part["problems"].insert(part["errors"], f"{name} has the classes {some(unknown)}, which train lacks")
            part["errors"] += name != "test"
        elif known and name == "val" and part.get("classes") == {}:  # Its problem says that it has no labels.
            part["errors"] = len(part["problems"])
    return {"kind": kind, **_summed(list(parts.values())), "splits": parts}


def _splits(kind: "Kind", path: str, options: Mapping[str, Any]) -> "Splits":
    from milepost.datasets import kinds, splits
    from milepost.datasets.detection.layouts import DetectionSets

    if kind == "images":
        from milepost.datasets.images import ImageSets

        return ImageSets().splits(path, options)
    if kind == "detection":
        return DetectionSets().splits(path, options)
    return splits.file_splits(path, options, kinds.SUFFIXES[kind])


def _facts(kind: "Kind", path: str, options: Mapping[str, Any], draw_to: Path | None) -> dict[str, Any]:
    if kind == "detection":
        return detection_facts(path, options, draw_to)
    readers = {"table": data_facts.table_facts, "images": data_facts.image_facts, "text": data_facts.text_facts}
    return readers.get(kind, data_facts.array_facts)(path, options)


def _summed(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    counts = ("images", "boxes", "images_without_boxes", "crowd", "difficult", "rows", "characters", "examples")
    found: dict[str, Any] = {key: sum(part.get(key, 0) for part in parts) for key in counts if key in parts[0]}
    classes = collections.Counter[str]()
    for part in parts:
        classes.update(part.get("classes", {}))
    errors = [line for part in parts for line in part["problems"][: part.get("errors", 0)]]
    others = [line for part in parts for line in part["problems"][part.get("errors", 0) :]]
    found |= {"errors": len(errors), "problems": errors + others} | ({"classes": dict(classes)} if classes else {})
    return found | {key: parts[0][key] for key in ("class_ids", "drawn") if key in parts[0]}


def detection_facts(path: str, options: Mapping[str, Any], draw_to: Path | None) -> dict[str, Any]:
    import numpy as np

    from milepost.datasets.detection import BadDataError, DetectionOptions, open_detections

    settings = DetectionOptions.from_mapping(options)
    errors: Sequence[str] = []
    try:
        found = counted = open_detections(path, settings)
    except BadDataError as error:
        errors, found, counted = error.errors, error.rest, error.rest
        # An annotation file that came without its images still has boxes and classes to count.
        with contextlib.suppress(ConfigError):
            counted = open_detections(path, settings, images=False)
    counts = np.bincount(counted.labels, minlength=len(counted.classes)).tolist()
    return {
        "images": len(counted),
        "boxes": len(counted.boxes),
        "classes": dict(zip(counted.classes, counts, strict=True)),
        "class_ids": dict(zip(counted.classes, counted.class_ids, strict=True)),
        "images_without_boxes": int((np.diff(counted.offsets) == 0).sum()),
        "crowd": int(counted.crowd.sum()),
        "difficult": int(counted.difficult.sum()),
        "errors": len(errors),
        "problems": [*errors, *counted.problems_by_file()],
        "drawn": _draw_samples(found, draw_to) if draw_to else [],
    }


def _draw_samples(found: "Annotations", folder: Path) -> list[str]:
    """Spread over the whole set."""
    from milepost.cli.boxes import save_drawing
    from milepost.datasets.detection import draw

    count, files = min(len(found), _DRAWN), []
    for index in (sample * len(found) // count for sample in range(count)):
        rows = slice(*found.offsets[index : index + 2])
        image = draw(found.image(index), found.boxes[rows], [found.classes[label] for label in found.labels[rows]])
        name = re.sub(r"[^\w.-]", "_", PurePosixPath(found.file_name(index)).stem)[-60:]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            files.append(str(save_drawing(image, folder, f"{index}_{name}")))
        except OSError as error:
            raise ConfigError(f"{folder} cannot be written: {error.strerror or error}") from error
    return files
