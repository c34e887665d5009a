"""What `data` finds in a table, a set of images, a text or a file of arrays."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from milepost.errors import SettingError, did_you_mean

if TYPE_CHECKING:
    from milepost.datasets.tables import ColumnProfile

_COMMON_VALUES = 10


def table_facts(path: str, options: Mapping[str, Any]) -> dict[str, Any]:
    from milepost.datasets.tables import NoHeaderError, TableOptions, open_table, profile

    settings = TableOptions.from_mapping(options)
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


def _column_facts(column: "ColumnProfile") -> dict[str, Any]:
    facts: dict[str, Any] = {"type": column.kind, "width": column.width, "missing": column.missing}
    facts |= {"distinct": len(column.counts), "capped": column.capped}
    if math.isnan(column.low):
        return facts | {"common": dict(itertools.islice(column.counts.items(), _COMMON_VALUES))}
    return facts | {"low": column.low, "high": column.high, "mean": column.mean, "std": column.std}


def image_facts(path: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Images that have no labels can still be predicted on."""
    from milepost.datasets import images

    problems = []
    try:
        found = images.open_images(path, labelled=True, **options)
    except images.NoLabelsError as error:
        found, problems = images.open_images(path, labelled=False, **options), [str(error)]
    if found.labels:
        problems += images.doubts(Path(path), found, options.get("subset"))
    errors = images.damage_in(found.files)
    channels, side = (None, None) if errors else images.natural_shape(found)
    return {
        "images": len(found.files if found.pixels is None else found.pixels),
        "classes": {str(label): count for label, count in sorted(collections.Counter(found.labels).items())},
        "channels": channels,
        "longest_side": side,
        "errors": len(errors),
        "problems": errors + problems,
    }


def text_facts(path: str, options: Mapping[str, Any]) -> dict[str, Any]:
    from milepost.datasets.text import read_text

    _check_options(options, "encoding", "field", "split")
    text = read_text(path, **options)
    lines = text.count("\n") + (not text.endswith("\n"))
    return {"characters": len(text), "distinct_characters": len(set(text)), "lines": lines, "problems": []}


def array_facts(path: str, options: Mapping[str, Any]) -> dict[str, Any]:
    from milepost.datasets.arrays import read_arrays

    _check_options(options)
    arrays = [{"shape": list(array.shape), "type": str(array.dtype)} for array in read_arrays(path)]
    lengths = {array["shape"][0] if array["shape"] else 0 for array in arrays}
    problems = ["the arrays differ in length, and a set has a row in each for every example"] * (len(lengths) > 1)
    return {"examples": min(lengths, default=0), "arrays": arrays, "errors": len(problems), "problems": problems}


def _check_options(options: Mapping[str, Any], *known: str) -> None:
    for key in options.keys() - known:
        raise SettingError(key, "is not an option of this kind of set", did_you_mean(key, known))
