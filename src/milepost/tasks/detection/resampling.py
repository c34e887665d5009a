"""How far mAP depends on which images were drawn: a bootstrap over images, of matches that are made once."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.tasks.resampling import resamples

Array = NDArray[Any]
_COCO_RECALLS = np.linspace(0, 1, 101)
"""As COCO rounds them: a recall of 35/100 falls short of its 0.35."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matches:
    """One class's detections, best score first. `hits` and `ignored` have a row for each IoU threshold."""

    images: Array
    hits: Array
    ignored: Array
    objects: Array
    """The image of each object that is to be found."""


def resampled(classes: Sequence[Matches], images: int, points: int | None) -> Array:
    """The mean AP of the classes, by threshold and resample. `points` counts the recalls, or is None for the area."""
    whole = [averages(matches, np.ones((1, images), np.int32), points) for matches in classes]
    blocks = []
    for counts in resamples(images, max(images, *(len(matches.images) for matches in classes))):
        found = [averages(matches, counts, points) for matches in classes]
        # A rare class that a resample lacks keeps its AP, or the mean would swing with the choice of classes.
        blocks.append(np.mean([np.where(np.isnan(now), full, now) for now, full in zip(found, whole, strict=True)], 0))
    return np.concatenate(blocks, 1)


def averages(matches: Matches, counts: Array, points: int | None) -> Array:
    """One class's AP, by threshold and by row of `counts`, which says how many times each image is taken."""
    weights, wanted = counts[:, matches.images], counts[:, matches.objects].sum(1, keepdims=True)
    ranked, divisor = weights.cumsum(1, dtype=np.int32), np.maximum(wanted, 1)
    found = np.zeros((len(matches.hits), len(counts)))
    for row, (hits, ignored) in enumerate(zip(matches.hits, matches.ignored, strict=True)):
        places = np.flatnonzero(hits | ignored)  # Precision can peak only at a hit.
        if not len(places):
            continue
        gains = weights[:, places] * hits[places]
        right, seen = gains.cumsum(1), ranked[:, places]
        if ignored.any():
            seen = seen - (weights[:, places] - gains).cumsum(1)
        best = np.maximum.accumulate((right / np.maximum(seen, 1))[:, ::-1], 1)[:, ::-1]
        if points is None:
            found[row] = (best * gains).sum(1) / divisor[:, 0]
        else:
            last = right * (points - 1) // divisor
            if points == len(_COCO_RECALLS):
                last -= _COCO_RECALLS[last] > right / divisor
            found[row] = (best * np.diff(last, axis=1, prepend=-1)).sum(1) / points
    return np.where(wanted.T > 0, found, np.nan)


def flawless(classes: Sequence[Matches], images: int) -> Array:
    """Whether all of an image's objects are found, at the first threshold, before any false box of their class."""
    right = np.ones(images, np.bool_)
    for matches in classes:
        hits, false = matches.hits[0], ~(matches.hits[0] | matches.ignored[0])
        first_false = np.full(images, len(hits))
        np.minimum.at(first_false, matches.images[false], np.flatnonzero(false))
        early = hits & (np.arange(len(hits)) < first_false[matches.images])
        right &= np.bincount(matches.images[early], minlength=images) == np.bincount(matches.objects, minlength=images)
    return right
