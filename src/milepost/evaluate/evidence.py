"""From whole columns of per-example values to a result's intervals, its details, and the file that is kept with it.

Each score is brought to one form: values whose weighted mean is the score, and whose spread is the score's. For a
mean those are the values themselves. For AUC they are DeLong's placements, and else the first-order terms.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from milepost.run import documents
from milepost.run.statistics import intervals
from milepost.run.statistics.intervals import Interval
from milepost.spec.per_example import Choice, Mean, Overlap, Part, Ranking, Resampled

Array = NDArray[Any]
_MOST_CLASSES = 32
"""For a matrix in every record, which all readers keep in memory. At this size it costs what the list below does."""
_MOST_CONFUSIONS = 50


@dataclass(frozen=True)
class _Linear:
    values: Array
    weights: Array | None = None
    bounded: bool = False
    size: float | None = None
    """How many examples the score rests on, where that is the rarest class and not all of them."""
    of_hits: bool = False
    """It is a share of some of the examples, which differ from model to model."""


@dataclass
class Evidence:
    intervals: dict[str, Interval] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _tensors: dict[str, Array] = field(default_factory=dict)
    _index: dict[str, Any] = field(default_factory=lambda: {"metrics": {}})

    def add(self, name: str, score: float, part: Part, labels: Sequence[Any] | None = None) -> None:
        if part.truth is not None and part.truth.size == len(part.truth) and "truth" not in self._index:
            self._index["truth"] = self._keep("truth", part.truth)
        if isinstance(part, Choice) and "predicted" not in self._index:
            self._index["predicted"] = self._keep("predicted", part.predicted)
            self._index["truth"] = self._keep("classes", part.truth)
            named = [str(label) for label in labels] if labels and len(labels) == part.classes else None
            self._index["labels"] = named
            self.details |= _confusion(part, named)
        with np.errstate(all="ignore"):
            linear = _linear(part)
            if linear is None or not math.isfinite(score):
                return
            values = linear.values.astype(np.float64)
            weights = np.ones(len(values)) if linear.weights is None else linear.weights.astype(np.float64)
            shares = weights / weights.sum()
            mean = float(shares @ values)
        if not math.isclose(mean, score, rel_tol=1e-3, abs_tol=1e-5):
            self.notes.append(f"{name} has no interval: it is {score:.6g}, and its per-example values give {mean:.6g}")
            return
        size = linear.size or 1 / float(shares @ shares)  # Kish's effective size.
        binary = name != "loss" and bool(((values == 0) | (values == 1)).all()) and not linear.size
        squares = np.square(shares * (values - mean))
        interval: Interval | None
        if binary:
            interval = intervals.of_share(mean, float(squares.sum()), size)
        else:
            scale: intervals.Scale = "logit" if linear.bounded else "log" if _is_positive(part) else "linear"
            interval = intervals.of_mean(mean, float(squares.sum()), float(squares @ squares), len(values), size, scale)
        entry = {"method": "share" if binary and not linear.of_hits else "mean", "size": size, "mean": mean}
        entry["values"] = self._keep(f"values/{name}", linear.values)
        if weights.min() != weights.max():
            entry["weights"] = self._keep(f"weights/{name}", weights)
        self._enter(name, score, interval, entry)

    def add_resampled(self, scores: Mapping[str, tuple[str, float]], given: Resampled) -> None:
        """`scores` has the name in the result and the value, by the key of the draws."""
        self._index |= {"right": self._keep("right", given.right), "truth": self._keep("truth", given.truth)}
        self._index["ids"] = list(given.ids)
        for key, (name, score) in scores.items():
            draws, size = given.draws[key], len(given.right)
            if math.isfinite(score):
                entry = {"method": "draws", "size": size, "values": self._keep(f"draws/{name}", draws)}
                self._enter(name, score, intervals.of_draws(score, draws.tolist(), size), entry)
        for pair in given.at_most.items():
            lower, upper = (scores[key][0] if key in scores else "" for key in pair)
            if lower in self.intervals and upper in self.intervals:
                (low, high), (least, most) = self.intervals[lower], self.intervals[upper]
                self.intervals[lower] = (min(low, least), min(high, most))

    def _enter(self, name: str, score: float, interval: Interval | None, entry: dict[str, Any]) -> None:
        if interval and all(map(math.isfinite, interval)):
            self.intervals[name] = (min(interval[0], score), max(interval[1], score))
            self._index["metrics"][name] = entry

    def _keep(self, name: str, column: Array) -> str:
        """In the narrowest type that holds it, and once. Returns the name under which it stands."""
        column = column.astype(np.float32)
        with np.errstate(invalid="ignore"):
            narrow = (column.astype(kind) for kind in (np.uint8, np.int16))
            column = next((item for item in narrow if np.array_equal(item, column)), column)
        name = next((known for known, item in self._tensors.items() if np.array_equal(item, column)), name)
        self._tensors.setdefault(name, column)
        return name

    def file(self) -> bytes | None:
        if not self.intervals:
            return None
        index = json.dumps({"format": documents.FORMAT, **self._index}, separators=(",", ":"))
        return safetensors.numpy.save(self._tensors, {"milepost": index})


def _is_positive(part: Part) -> bool:
    return isinstance(part, Mean) and bool(part.values.min() >= 0)


def _linear(part: Part) -> _Linear | None:
    if part.weights is not None and not (part.weights.min() >= 0 and part.weights.any()):
        return None
    if isinstance(part, Ranking):
        return _areas(part)
    if isinstance(part, Overlap):
        return _overlap(part)
    if isinstance(part, Choice):
        right = part.predicted == part.truth if part.right is None else part.right
        return _by_class(part, right) if part.macro else _Linear(right, part.weights)
    if part.then is None:
        return _Linear(part.values, part.weights, part.bounded)
    values = part.values.astype(np.float64)
    mean = np.average(values, weights=part.weights)
    score = np.exp(mean) if part.then == "exp" else np.sqrt(mean)
    slope = score if part.then == "exp" else 0.5 / score if score else 0.0
    return _Linear(score + slope * (values - mean), part.weights)


def _weights(part: Choice | Ranking | Overlap) -> Array:
    return np.ones(len(part.truth)) if part.weights is None else part.weights.astype(np.float64)


def _by_class(part: Choice, right: Array) -> _Linear:
    """The mean of the classes' recalls. As in torchmetrics, a class that is only ever predicted counts as 0."""
    weights = _weights(part)
    counted = weights > 0
    classes = len(np.union1d(part.truth[counted], np.where(right, part.truth, part.predicted)[counted]))
    places = np.unique(part.truth, return_inverse=True)[1]
    sizes = np.bincount(places, weights)
    recalls = np.nan_to_num(np.bincount(places, weights * right) / sizes)
    terms = np.where(counted, weights * (right - recalls[places]) / sizes[places], 0) / classes
    size = classes**2 / float((1 / sizes[sizes > 0]).sum())
    return _Linear(recalls.sum() / classes + len(terms) * terms, bounded=True, size=size)


def _overlap(part: Overlap) -> _Linear | None:
    """A class's score is a ratio of sums. An example adds its hit, less the score times its part of the blend."""
    weights, count = _weights(part), len(part.truth)
    if part.truth.ndim == 1:
        classes = np.unique(np.r_[part.truth, part.predicted], return_inverse=True)[1]
        rows, true = np.tile(np.arange(count), 2), np.repeat([1.0, 0.0], count)
        predicted, hits = 1 - true, true * (part.truth == part.predicted)[rows]
    else:
        rows, classes = np.nonzero(part.truth + part.predicted)
        true, predicted = part.truth[rows, classes], part.predicted[rows, classes]
        hits = true * predicted
    hits, blend, true, any_ = (
        weights[rows] * item for item in (hits, part.recall * true + (1 - part.recall) * predicted, true, 1)
    )
    if not blend.any() or (part.average == "weighted" and not true.any()):
        return None
    if part.average == "micro":
        hits, blend = (np.bincount(rows, item, count) for item in (hits, blend))
        return _Linear(np.nan_to_num(hits / blend), blend, bounded=True, of_hits=True)
    sizes, support = np.bincount(classes, blend), np.bincount(classes, true)
    scores, counted = np.nan_to_num(np.bincount(classes, hits) / sizes), np.bincount(classes, any_) > 0
    # As in torchmetrics: a label that never occurs counts as 0, and a class that never does is left out.
    shares = counted / (counted.sum() if part.truth.ndim == 1 else part.truth.shape[1])
    shares = support / support.sum() if part.average == "weighted" else shares
    terms = np.nan_to_num(shares[classes] * (hits - scores[classes] * blend) / sizes[classes])
    if part.average == "weighted":
        terms += true * (scores[classes] - shares @ scores) / support.sum()
    size = shares[sizes > 0].sum() ** 2 / float((np.square(shares) / sizes)[sizes > 0].sum())
    return _Linear(shares @ scores + count * np.bincount(rows, terms, count), bounded=True, size=float(size))


def _areas(part: Ranking) -> _Linear | None:
    weights, scores = _weights(part), part.scores.reshape(len(part.truth), -1)
    total, size = np.zeros(len(weights)), math.inf
    for column in range(scores.shape[1]):
        positive = part.truth == (column if scores.shape[1] > 1 else 1)
        if not weights[positive].any() or not weights[~positive].any():
            return None
        good, bad = (weights * side / weights[side].sum() for side in (positive, ~positive))
        places = np.unique(scores[:, column], return_inverse=True)[1]
        # The share of each side that ranks under an example, with ties as halves.
        good_under, bad_under = ((at.cumsum() - at / 2)[places] for at in (np.bincount(places, w) for w in (good, bad)))
        area = good @ bad_under
        total += area + len(weights) * (good * (bad_under - area) + bad * (1 - good_under - area))
        size = min(size, 1 / float(good @ good), 1 / float(bad @ bad))
    return _Linear(total / scores.shape[1], bounded=True, size=size * scores.shape[1])


def _confusion(part: Choice, labels: list[str] | None) -> dict[str, Any]:
    """Counts of examples, whatever they weigh."""
    pairs = np.stack([part.truth, part.predicted]).astype(np.int64)[:, _weights(part) > 0]
    classes = part.classes or int(pairs.max(initial=0)) + 1
    pairs = pairs[:, ((pairs >= 0) & (pairs < classes)).all(0)]
    cells = pairs[0] * classes + pairs[1]
    name = labels.__getitem__ if labels else str
    if classes <= _MOST_CLASSES:
        matrix = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
        return {"confusion": {"labels": [name(label) for label in range(classes)], "counts": matrix.tolist()}}
    wrong, counts = np.unique(cells[pairs[0] != pairs[1]], return_counts=True)
    worst = np.argsort(-counts, kind="stable")[:_MOST_CONFUSIONS]
    return {"confusions": [[*map(name, divmod(int(wrong[at]), classes)), int(counts[at])] for at in worst]}
