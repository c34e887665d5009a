"""COCO's results format: a JSON array with an object for each detected box."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milepost.errors import ConfigError, some
from milepost.notices import warn
from milepost.tasks.detection.scores import Found

_KEYS = ("image_id", "category_id", "bbox", "score")


def records(prediction: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """One image's. The name goes along, since two sets of the same classes often number them differently."""
    columns = (prediction[key] for key in ("boxes", "scores", "category_ids", "classes"))
    for (x1, y1, x2, y2), score, category, name in zip(*columns, strict=True):
        yield {
            "image_id": prediction["image_id"],
            "category_id": category,
            "category_name": name,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }


def read_results(path: Path, image_ids: Sequence[Any], class_ids: Sequence[Any], classes: Sequence[str]) -> Found:
    """The detections, with images and classes numbered by their places in the truth."""
    entries = _entries(path)
    for index, entry in enumerate(entries):
        if problem := _problem(entry):
            raise ConfigError(f"{path}: detection {index} {problem}")
    images = _places(image_ids, [entry["image_id"] for entry in entries], f"{path} has image ids")
    if all(isinstance(entry.get("category_name"), str) for entry in entries):
        labels = _by_name(classes, [entry["category_name"] for entry in entries], path)
    else:
        labels = _places(class_ids, [entry["category_id"] for entry in entries], f"{path} has category ids")
    boxes = np.array([entry["bbox"] for entry in entries], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    scores, known = np.array([entry["score"] for entry in entries], np.float64), labels >= 0
    return Found(images=images[known], labels=labels[known], boxes=boxes[known], scores=scores[known])


def _entries(path: Path) -> list[Any]:
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read the detections {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {error}") from error
    if not isinstance(entries, list):
        raise ConfigError(f"{path} is not COCO results, an array of objects with {some(_KEYS)}. The truth comes first.")
    return entries


def _finite(value: Any) -> bool:
    return math.isfinite(value) if type(value) is float else type(value) is int and abs(value) < 2**63


def _problem(entry: Any) -> str | None:
    if not isinstance(entry, dict):
        return f"is not an object with {some(_KEYS)}"
    if missing := [key for key in _KEYS if key not in entry]:
        return f"has no {some(missing)}"
    box = entry["bbox"]
    if not (isinstance(box, list) and len(box) == 4 and all(map(_finite, box))):
        return f"has the bbox {box!r:.80}, which must be four finite numbers"
    if box[2] < 0 or box[3] < 0:
        return f"has the bbox {box}, with a negative size. A bbox is x, y, width, height."
    if not _finite(entry["score"]):
        return f"has the score {entry['score']!r:.40}, which must be a finite number"
    for key in ("image_id", "category_id"):
        if type(entry[key]) not in (int, float, str):
            return f"has the {key} {entry[key]!r:.40}, which must be a number or text"
    return None


def _places(known: Sequence[Any], given: Sequence[Any], what: str) -> Any:
    """An id may be 7 in one file and "7" in the other."""
    places: dict[Any, int] = {str(each): place for place, each in enumerate(known)}
    places |= {each: place for place, each in enumerate(known)}
    found = [places.get(each, places.get(str(each))) for each in given]
    if unknown := dict.fromkeys(each for each, place in zip(given, found, strict=True) if place is None):
        raise ConfigError(f"{what} that the truth lacks: {some(unknown)}. The truth has {some(known) or 'none'}.")
    return np.array(found, np.int64)


def _by_name(classes: Sequence[str], given: Sequence[str], path: Path) -> Any:
    """A set of VOC files names only the classes that occur in it, and a class with no object has no AP."""
    places = {name: place for place, name in enumerate(classes)}
    if unknown := sorted(set(given) - set(places)):
        problem = f"{path} has classes that the truth lacks: {some(unknown)}. The truth has {some(classes, 12)}."
        if places.keys().isdisjoint(given):
            raise ConfigError(problem)
        warn(f"{problem} Their detections are left out.")
    return np.array([places.get(name, -1) for name in given], np.int64)
