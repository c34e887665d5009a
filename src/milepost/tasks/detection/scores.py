"""COCO's and VOC's scores of detected boxes. A score that the truth leaves undefined is NaN."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from milepost.errors import ConfigError, NonFiniteError
from milepost.spec.per_example import Resampled
from milepost.tasks.detection import resampling
from milepost.tasks.detection.resampling import Matches

Array = NDArray[Any]
METRICS, MAP_TYPES = ("coco", "voc"), ("11point", "integral")
_SIZES = {"s": 1, "m": 2, "l": 3}  # Places on the area axis of COCO's tables, where 0 is every size.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Truth:
    """A row for each labelled box. `images` and `labels` count from 0, and `boxes` are x1, y1, x2, y2."""

    images: Array
    labels: Array
    boxes: Array
    crowd: Array
    difficult: Array
    area: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Found:
    """A row for each detected box, numbered as in `Truth`."""

    images: Array
    labels: Array
    boxes: Array
    scores: Array


_Rows = TypeVar("_Rows", Truth, Found)


class DetectionScores:
    """A metric whose `update` takes a dictionary for each image. Images are told apart by their order of arrival."""

    def __init__(
        self,
        classes: Sequence[str],
        metric: str = "coco",
        map_type: str = "11point",
        iou_threshold: float = 0.5,
        classwise: bool = False,
        max_detections: int = 100,
    ) -> None:
        if metric not in METRICS:
            raise ConfigError(f"metric must be coco or voc, not {metric!r}")
        if map_type not in MAP_TYPES:
            raise ConfigError(f"map_type must be 11point or integral, not {map_type!r}")
        if not 0 < iou_threshold <= 1:
            raise ConfigError(f"iou_threshold must be above 0 and at most 1, not {iou_threshold}")
        if max_detections < 1:
            raise ConfigError(f"max_detections must be at least 1, not {max_detections}")
        self.classes, self.metric, self.map_type = list(classes), metric, map_type
        self.iou_threshold, self.classwise, self.max_detections = iou_threshold, classwise, max_detections
        self.reset()

    def reset(self) -> None:
        self._truth: list[Truth] = []
        self._found: list[Found] = []
        self._ids: list[Any] = []
        self._each: list[float] = []

    def update(self, predictions: Sequence[Mapping[str, Any]], targets: Sequence[Mapping[str, Any]]) -> None:
        for prediction, target in zip(predictions, targets, strict=True):
            place = len(self._truth)
            labels, guessed = _array(target["labels"], np.int64), _array(prediction["class_ids"], np.int64)
            truth = Truth(
                images=np.full(len(labels), place),
                labels=labels,
                boxes=_array(target["truth"], np.float64).reshape(-1, 4),
                crowd=_array(target["crowd"], np.bool_),
                difficult=_array(target["difficult"], np.bool_),
                area=_array(target["area"], np.float64),
            )
            found = Found(
                images=np.full(len(guessed), place),
                labels=guessed,
                boxes=_array(prediction["boxes"], np.float64).reshape(-1, 4),
                scores=_array(prediction["scores"], np.float64),
            )
            image_id = prediction.get("image_id", place)
            _check(found, len(self.classes), f"image {image_id}")
            self._ids.append(image_id.item() if hasattr(image_id, "item") else image_id)
            self._truth.append(truth)
            self._found.append(found)

    def compute(self) -> dict[str, float]:
        return self.score(_joined(Truth, self._truth), _joined(Found, self._found), self._ids)

    def score(self, truth: Truth, found: Found, image_ids: Sequence[int | str]) -> dict[str, float]:
        """The scores of whole columns, whatever `update` was given."""
        _check(found, len(self.classes), "the detections")
        truth, found, _ = _by_id(truth, found, image_ids)
        if self.metric == "coco":
            totals, each = _coco(truth, found, len(self.classes), self.max_detections)
        else:
            each = [self._voc(truth, found, label) for label in range(len(self.classes))]
            totals = {"mAP": _mean(np.array(each))}
        self._each = each
        if self.classwise:
            totals |= {f"AP/{name}": value for name, value in zip(self.classes, each, strict=True)}
        return totals

    def _voc(self, truth: Truth, found: Found, label: int) -> float:
        matches = self._matches(truth, found, label)
        return _voc_average(matches.hits[0], len(matches.objects), self.map_type) if matches else math.nan

    def _matches(self, truth: Truth, found: Found, label: int) -> Matches | None:
        """None for a class that has nothing to be found."""
        truth, found = _take(truth, truth.labels == label), _take(found, found.labels == label)
        objects = truth.images[~(truth.crowd | (truth.difficult & (self.metric == "voc")))]
        if not len(objects):
            return None
        found = _take(found, np.lexsort((found.images, -found.scores)))
        if self.metric == "coco":
            return _coco_matches(truth, found, objects, self.max_detections)
        return _voc_matches(truth, found, objects, self.iou_threshold, self.max_detections)

    def result_details(self) -> dict[str, Any]:
        """After `compute`."""
        each = zip(self.classes, self._each, strict=False)
        return {"classes": {name: None if math.isnan(value) else value for name, value in each}}

    def resampled(self) -> Resampled | None:
        return self.resample(_joined(Truth, self._truth), _joined(Found, self._found), self._ids) if self._ids else None

    def resample(self, truth: Truth, found: Found, image_ids: Sequence[int | str]) -> Resampled | None:
        """Of whole columns. None where there is nothing to be found."""
        truth, found, ranks = _by_id(truth, found, image_ids)
        classes = [matches for label in range(len(self.classes)) if (matches := self._matches(truth, found, label))]
        if not classes:
            return None
        points = 101 if self.metric == "coco" else 11 if self.map_type == "11point" else None
        rows = resampling.resampled(classes, len(ranks), points)
        return Resampled(
            draws={"AP": rows.mean(0), "AP50": rows[0], "AP75": rows[5]} if self.metric == "coco" else {"mAP": rows[0]},
            right=resampling.flawless(classes, len(ranks))[ranks],
            truth=np.bincount(truth.images, minlength=len(ranks))[ranks],
            ids=image_ids,
            at_most={"AP": "AP50", "AP75": "AP50"},
        )


def _by_id(truth: Truth, found: Found, image_ids: Sequence[int | str]) -> tuple[Truth, Found, Array]:
    """Numbered anew, with each image's new number.

    Equal scores rank by image id, as in pycocotools, so that the order of the data changes nothing.
    """
    order = sorted(range(len(image_ids)), key=lambda place: (isinstance(image_ids[place], str), image_ids[place]))
    ranks = np.argsort(order)
    truth = dataclasses.replace(truth, images=ranks[truth.images])
    return truth, dataclasses.replace(found, images=ranks[found.images]), ranks


def _array(values: Any, dtype: type) -> Array:
    """A copy, since a view of a loader's tensor would keep its shared memory open until the evaluation ends."""
    return np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=dtype)


def _joined(kind: type[_Rows], parts: Sequence[_Rows]) -> _Rows:
    names = [field.name for field in dataclasses.fields(kind)]
    if not parts:
        return kind(**{name: np.zeros((0, 4) if name == "boxes" else 0, np.bool_) for name in names})
    return kind(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})


def _take(rows: _Rows, chosen: Array) -> _Rows:
    return type(rows)(**{name: column[chosen] for name, column in vars(rows).items()})


def _check(found: Found, classes: int, where: str) -> None:
    """hotcoco would score all of these without a word."""
    if not len(found.boxes) == len(found.scores) == len(found.labels):
        counts = f"{len(found.boxes)} boxes, {len(found.scores)} scores and {len(found.labels)} classes"
        raise ConfigError(f"{where}: the detector gave {counts}, which must be as many")
    if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
        raise NonFiniteError(f"{where}: a detected box or its score is NaN or infinite")
    if len(unknown := found.labels[(found.labels < 0) | (found.labels >= classes)]):
        raise ConfigError(f"{where}: the detector gave class {unknown[0]}, but the classes are 0 to {classes - 1}")


def _mean(values: Array) -> float:
    """Of those that are defined: COCO's tables mark the others with -1."""
    defined = values[values >= 0]
    return float(defined.mean()) if defined.size else math.nan


def _sized(boxes: Array, extra: float = 0.0) -> Array:
    """As x, y, width, height."""
    corners = boxes.astype(np.float64)
    return np.hstack([corners[:, :2], np.maximum(corners[:, 2:] - corners[:, :2] + extra, 0)])


def _coco(truth: Truth, found: Found, classes: int, cap: int) -> tuple[dict[str, float], list[float]]:
    """Read from COCO's tables, since the usual summary looks for a cap of 100 whatever was asked for."""
    caps = sorted({min(most, cap) for most in (1, 10, 100, cap)})
    precision, recall = _coco_tables(truth, found, classes, caps)
    totals = {"AP": _mean(precision[..., 0]), "AP50": _mean(precision[0, ..., 0]), "AP75": _mean(precision[5, ..., 0])}
    totals |= {f"AP{size}": _mean(precision[..., place]) for size, place in _SIZES.items()}
    totals |= {f"AR{most}": _mean(recall[..., 0, caps.index(min(most, cap))]) for most in (1, 10, 100, cap)}
    totals |= {f"AR{size}": _mean(recall[..., place, -1]) for size, place in _SIZES.items()}
    return totals, [_mean(precision[:, :, label, 0]) for label in range(classes)]


def _coco_tables(truth: Truth, found: Found, classes: int, caps: list[int]) -> tuple[Array, Array]:
    """Precision at the largest cap, by IoU, recall, class and size. Recall by IoU, class, size and cap."""
    if not len(truth.labels):
        return np.full((10, 1, classes, 4), -1.0), np.full((10, classes, 4, len(caps)), -1.0)
    evaluation = _coco_evaluation(truth, found, range(classes), caps)
    evaluation.evaluate()
    evaluation.accumulate()
    tables = evaluation.eval
    return np.asarray(tables["precision"])[..., -1], np.asarray(tables["recall"])


def _coco_matches(truth: Truth, found: Found, objects: Array, cap: int) -> Matches:
    """Of one class, whose detections come best score first. Only images that have the class need matching."""
    found = _take(found, _places_in_image(found.images) < cap)
    hits, ignored = np.zeros((2, 10, len(found.images)), np.bool_)
    if len(near := np.flatnonzero(np.isin(found.images, truth.images))):
        evaluation = _coco_evaluation(truth, _take(found, near), truth.labels[:1].tolist(), [cap])
        evaluation.params.area_rng, evaluation.params.area_rng_lbl = evaluation.params.area_rng[:1], ["all"]
        evaluation.evaluate()
        for image in evaluation.eval_imgs:
            if image and image["dtIds"]:
                rows = near[np.array(image["dtIds"]) - 1]
                hits[:, rows], ignored[:, rows] = image["dtMatched"], image["dtIgnore"]
    return Matches(images=found.images, hits=hits & ~ignored, ignored=ignored, objects=objects)


def _places_in_image(images: Array) -> Array:
    order = np.argsort(images, kind="stable")
    places = np.empty(len(images), np.int64)
    places[order] = np.arange(len(images)) - np.searchsorted(images[order], images[order])
    return places


def _coco_evaluation(truth: Truth, found: Found, labels: Sequence[int], caps: list[int]) -> Any:
    import hotcoco

    # Everything is numbered from 1, since COCO's matching takes an id of 0 for "no match".
    images = [{"id": place + 1, "width": 0, "height": 0} for place in np.union1d(truth.images, found.images).tolist()]
    categories = [{"id": label + 1, "name": str(label)} for label in labels]
    labelled = hotcoco.COCO.from_arrays(
        images,
        categories,
        truth.images.astype(np.int64) + 1,
        truth.labels.astype(np.int64) + 1,
        _sized(truth.boxes),
        ids=np.arange(1, len(truth.labels) + 1),
        area=truth.area.astype(np.float64),
        iscrowd=truth.crowd.astype(np.bool_),
    )
    rows = np.column_stack([found.images + 1, _sized(found.boxes), found.scores, found.labels + 1])
    evaluation = hotcoco.COCOeval(labelled, labelled.load_res(rows if len(rows) else []), "bbox")
    evaluation.params.max_dets = caps
    return evaluation


def _by_image(images: Array) -> Iterator[tuple[int, Array]]:
    """Each image's rows, in their order."""
    order = np.argsort(images, kind="stable")
    present, starts = np.unique(images[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts)[1:], strict=True)


def _voc_matches(truth: Truth, found: Found, wanted: Array, threshold: float, cap: int) -> Matches:
    """Of one class, whose detections come best score first. Those of difficult objects are left out.

    Unlike in COCO, a detection has only the box that it overlaps most, and is wrong if that one is taken.
    """
    from hotcoco.primitives import bbox_iou

    hits, counted = np.zeros(len(found.scores), np.bool_), np.zeros(len(found.scores), np.bool_)
    labelled, excused = dict(_by_image(truth.images)), truth.difficult | truth.crowd
    guesses, answers = _sized(found.boxes, 1), _sized(truth.boxes, 1)  # VOC's widths count both end pixels.
    for image, every in _by_image(found.images):
        rows = every[:cap]
        counted[rows] = True
        if (objects := labelled.get(image)) is None:
            continue
        overlaps = bbox_iou(guesses[rows], answers[objects], np.zeros(len(objects), np.bool_))
        near = overlaps.max(axis=1) >= threshold
        rows, nearest = rows[near], objects[overlaps.argmax(axis=1)[near]]
        hits[rows[np.unique(nearest, return_index=True)[1]]] = True
        counted[rows[excused[nearest]]] = False
    hits = hits[None, counted]
    return Matches(images=found.images[counted], hits=hits, ignored=np.zeros_like(hits), objects=wanted)


def _voc_average(hits: Array, wanted: int, map_type: str) -> float:
    """The best precision at each recall or beyond, averaged over 11 recalls or over every object."""
    right = np.cumsum(hits)
    best = np.maximum.accumulate((right / np.arange(1, len(hits) + 1))[::-1])[::-1]
    if map_type == "integral":
        return float(best[hits].sum() / wanted)
    # In whole numbers, since a recall of 3/10 falls short of 3 * 0.1.
    return float(np.append(best, 0)[np.searchsorted(right * 10, np.arange(11) * wanted)].mean())
