"""The per-example values that are kept with a result, and the paired difference of two sets of them.

They are a safetensors file, named for its checksum. Reading needs no NumPy, so that `status` starts at once.
"""

import itertools
import json
import math
import operator
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

import xxhash

from milepost.errors import DamagedError, FormatError
from milepost.run import documents
from milepost.run.statistics import intervals
from milepost.run.statistics.intervals import Interval
from milepost.storage.files import Files

_CODES: dict[str, Any] = {"U8": "B", "I16": "h", "F32": "f"}


def file_name(evaluation: str, step: int, data: bytes) -> str:
    """Evaluators that race either write the same file, or files that do not disturb each other."""
    return f"results/{evaluation}/examples/{step}.{xxhash.xxh3_64_hexdigest(data)}.safetensors"


class Values:
    def __init__(self, data: bytes) -> None:
        (length,) = struct.unpack_from("<Q", data)
        self._header, self._body = json.loads(data[8 : 8 + length]), memoryview(data)[8 + length :]
        self.index: dict[str, Any] = json.loads(self._header["__metadata__"]["milepost"])
        self.metrics: dict[str, dict[str, Any]] = self.index["metrics"]
        self._columns: dict[str, tuple[float, ...]] = {}

    @classmethod
    def read(cls, store: Files, name: str) -> "Values":
        try:
            data = store.read(name)
        except FileNotFoundError:
            raise DamagedError(f"{store.url(name)} is missing") from None
        if not name.endswith(f".{xxhash.xxh3_64_hexdigest(data)}.safetensors"):
            raise DamagedError(f"{store.url(name)} is damaged: it does not match the checksum in its name")
        values = cls(data)
        if values.index["format"] > documents.FORMAT:
            raise FormatError(f"a newer Milepost wrote {store.url(name)}. Upgrade Milepost to open it.")
        return values

    def column(self, name: str | None) -> tuple[float, ...]:
        """Empty for no name."""
        if name is not None and name not in self._columns:
            entry = self._header[name]
            self._columns[name] = tuple(self._body[slice(*entry["data_offsets"])].cast(_CODES[entry["dtype"]]))
        return () if name is None else self._columns[name]

    def confusion(self, most_classes: int) -> dict[str, Any] | None:
        """A classifier's matrix, as in the `details` of a result with few classes."""
        truth, predicted = (self.column(self.index.get(name)) for name in ("truth", "predicted"))
        if not predicted:
            return None
        labels = self.index["labels"]
        classes = len(labels) if labels else int(max(*truth, *predicted)) + 1
        if classes > most_classes:
            return None
        share = next((entry for entry in self.metrics.values() if entry["method"] == "share"), {})
        counted = self.column(share.get("weights")) or itertools.repeat(1)
        cells = Counter(itertools.compress(zip(truth, predicted, strict=True), counted))
        counts = [[cells[row, column] for column in range(classes)] for row in range(classes)]
        return {"labels": labels or [str(label) for label in range(classes)], "counts": counts}


def paired(first: Values, second: Values, metric: str, difference: float) -> Interval | None:
    """The interval of `difference`, which is the second score less the first. Both must be of the same examples."""
    if metric not in first.metrics or metric not in second.metrics:
        return None
    one, other = first.metrics[metric], second.metrics[metric]
    before, after = first.column(one["values"]), second.column(other["values"])
    methods, size = {one["method"], other["method"]}, min(one["size"], other["size"])
    if len(before) != len(after) or ("draws" in methods and len(methods) > 1):
        return None
    if methods == {"draws"}:
        return intervals.of_draws_difference(difference, list(map(operator.sub, after, before)), size)
    if "weights" in one or "weights" in other:
        variance = math.dist(_terms(first, one, before), _terms(second, other, after)) ** 2
    else:
        squares = max(math.dist(before, after) ** 2 - len(before) * (other["mean"] - one["mean"]) ** 2, 0)
        variance = squares / len(before) ** 2
    if methods == {"share"}:
        return intervals.of_share_difference(difference, variance, size)
    return intervals.of_difference(difference, variance, size)


def _terms(source: Values, entry: dict[str, Any], values: Sequence[float]) -> list[float]:
    """What each example adds to the error of a weighted mean."""
    weights, mean = source.column(entry.get("weights")) or [1.0] * len(values), entry["mean"]
    scale = 1 / sum(weights)
    return [scale * weight * (value - mean) for weight, value in zip(weights, values, strict=True)]
