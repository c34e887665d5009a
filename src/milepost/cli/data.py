"""`data`."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

import typer

from milepost.cli.common import JsonOption, OverridesOption, print_json, reader_options, show
from milepost.errors import ConfigError
from milepost.report.data import detection_view, table_view

if TYPE_CHECKING:
    from milepost.datasets.detection import Annotations
    from milepost.datasets.tables import ColumnProfile

_COMMON_VALUES = 10
_DRAWN = 16
_FORMATS = ("coco", "voc", "yolo", "tfrecord")


def data(
    path: Annotated[
        str,
        typer.Argument(metavar="PATH", help="A table or a detection dataset, or a quoted glob.", show_default=False),
    ],
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
    draw_to: Annotated[
        Path | None, typer.Option("--draw", metavar="DIR", help="Save a few images with their boxes drawn.")
    ] = None,
) -> None:
    """Show a table's columns, or a detection dataset's classes, and its problems. -o sets an option of the reader."""
    from milepost.datasets.detection import format_of

    options = reader_options(overrides)
    boxes = draw_to or options.keys() & {"images", "label_map"} or options.get("format") in _FORMATS or format_of(path)
    found = detection_facts(path, options, draw_to) if boxes else table_facts(path, options)
    if as_json:
        print_json(found)
    else:
        show(detection_view(found) if boxes else table_view(found))
    if errors := found.get("errors"):
        raise ConfigError(f"{path} cannot be used as it is: it has {errors:,} error{'s' * (errors > 1)}")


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
    from milepost.datasets.detection import draw

    count, files = min(len(found), _DRAWN), []
    for index in (sample * len(found) // count for sample in range(count)):
        rows = slice(*found.offsets[index : index + 2])
        image = draw(found.image(index), found.boxes[rows], [found.classes[label] for label in found.labels[rows]])
        name = re.sub(r"[^\w.-]", "_", PurePosixPath(found.file_name(index)).stem)[-60:]
        file = folder / f"{index}_{name}.jpg"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            image.save(file, quality=90)
        except OSError as error:
            raise ConfigError(f"{file} cannot be written: {error.strerror or error}") from error
        files.append(str(file))
    return files


def table_facts(path: str, options: Mapping[str, Any]) -> dict[str, Any]:
    from milepost.datasets.tables import NoHeaderError, TableOptions, open_table, profile

    settings = TableOptions.from_mapping({key: _table_option(key, str(text)) for key, text in options.items()})
    problems = []
    try:
        table = open_table(path, settings)
    except NoHeaderError as error:
        problems.append(str(error))
        names = [f"column_{index + 1}" for index in range(error.width)]
        table = open_table(path, dataclasses.replace(settings, columns=names))
    found = profile(table)
    columns = {name: _column_facts(column) for name, column in found.columns.items()}
    return {"rows": found.rows, "columns": columns, "problems": problems + found.problems}


def _table_option(key: str, text: str) -> Any:
    """Not YAML, in which the likeliest values, such as `,` `|` `-` and `?`, all mean something else."""
    if key in ("columns", "missing", "split"):
        items = [item.strip().strip("'\"") for item in text.strip().removeprefix("[").removesuffix("]").split(",")]
        return [_number(item) for item in items] if key == "split" else items
    if key in ("separator", "decimal", "encoding"):
        return text.strip("'\"") or text
    return {"true": True, "false": False}.get(text.lower(), _number(text))


def _number(text: str) -> int | float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def _column_facts(column: "ColumnProfile") -> dict[str, Any]:
    facts: dict[str, Any] = {"type": column.kind, "width": column.width, "missing": column.missing}
    facts |= {"distinct": len(column.counts), "capped": column.capped}
    if math.isnan(column.low):
        return facts | {"common": dict(itertools.islice(column.counts.items(), _COMMON_VALUES))}
    return facts | {"low": column.low, "high": column.high, "mean": column.mean, "std": column.std}
