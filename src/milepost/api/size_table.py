"""A smaller model beside those that it came from: each as an ONNX file, scored on one set and timed in turns."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from milepost.api.models import Workshop
from milepost.export import formats
from milepost.export.formats import Request
from milepost.export.latency import median_secs
from milepost.export.table import table
from milepost.notices import say
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.exports import FORMATS
from milepost.spec.task import Task

Others = Mapping[str, tuple[Task, Checkpoint]]
"""The models to compare with, by name."""
Row = dict[str, Any]

_ONNX = FORMATS["onnx"]


def compared(
    shop: Workshop, source: Checkpoint, request: Request, others: Others, folder: Path, made: Mapping[str, Any]
) -> list[Row]:
    """`folder` holds the files of `source`, and `made` describes them. Without ONNX, nothing is timed."""
    batch, plain = shop.examples(source), Request(formats=["onnx"] if "onnx" in request.formats else [])
    before = {**others, "float": (shop.task, source)} if request.calibration else others
    measured = {}
    with tempfile.TemporaryDirectory(prefix="milepost-table-") as scratch:
        for label, (task, found) in before.items():
            theirs, place = dataclasses.replace(shop, task=task), Path(scratch, label)
            place.mkdir()
            measured[label] = _measured(theirs, found, batch, place, theirs.write_formats(found, plain, place))
    measured["int8" if request.calibration else "slimmed"] = _measured(shop, source, batch, folder, made)
    calls = [call for _, call in measured.values() if call]
    times = [1000 * secs for secs in median_secs(calls)] if calls else [None] * len(measured)
    rows = zip(measured.items(), times, strict=True)
    return [{"model": label, **row, "latency_ms": time} for (label, (row, _)), time in rows]


def _measured(
    shop: Workshop, source: Checkpoint, batch: Any, folder: Path, made: Mapping[str, Any]
) -> tuple[Row, Callable[[], object] | None]:
    entry = made.get("files", {}).get(_ONNX)
    file = folder / _ONNX if entry else None
    metrics = (entry or {}).get("metrics") or (shop.score(source, file).metrics if shop.eval_spec else {})
    loader, proof = shop.load(source)
    parameters = list(loader.model.parameters())
    stored = sum(tensor.nbytes for tensor in proof.tensors.values())
    row = {
        "metrics": metrics,
        "parameters": sum(parameter.numel() for parameter in parameters),
        "nonzero": sum(int(parameter.count_nonzero()) for parameter in parameters),
        "bytes": sum(part.stat().st_size for part in folder.glob(f"{_ONNX}*")) if file else stored,
    }
    return row, formats.one_call(loader, proof, batch, file) if file else None


def show(run: Run, rows: Sequence[Mapping[str, Any]]) -> None:
    goals = (declaration.best.metric for declaration in run.ledger().declared.values() if declaration.best)
    say(table(rows, next(goals, None)))
