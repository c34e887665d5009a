"""A smaller model beside those that it came from: each as an ONNX file, scored on one set and timed in turns."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from milepost.evaluate import served
from milepost.export import formats
from milepost.export.formats import Request
from milepost.export.latency import median_secs
from milepost.export.models import ModelExporter
from milepost.export.table import table
from milepost.export.write import StagedExport, scores_of
from milepost.notices import say
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.exports import FORMATS
from milepost.spec.task import Task

Others = Mapping[str, tuple[Task, Checkpoint]]
"""The models to compare with, by name."""
Row = dict[str, Any]

_ONNX = FORMATS["onnx"]


@contextlib.contextmanager
def scored(models: ModelExporter, source: Checkpoint, request: Request) -> Iterator[StagedExport]:
    """An int8 file is another model than the checkpoint's, and so gets scores of its own."""
    with models.staged(source, request) as staged:
        for name, entry in staged.facts.get("files", {}).items():
            if entry["precision"] == "int8" and models.scoring:
                entry |= scores_of(served.score(models, source, staged.folder / name))
        yield staged


def is_calibrated(staged: StagedExport) -> bool:
    """Whether its ONNX file was quantised after training, and so has a float twin to be compared with."""
    return bool(staged.facts.get("files", {}).get(_ONNX, {}).get("calibrated"))


def compared(
    models: ModelExporter, staged: StagedExport, request: Request, others: Others, own_label: str
) -> list[Row]:
    """The last row is the staged model's. Without ONNX, nothing is timed."""
    batch, plain = models.examples(staged.source), Request(formats=["onnx"] if "onnx" in request.formats else [])
    before = {**others, "float": (models.task, staged.source)} if is_calibrated(staged) else others
    measured = {}
    for label, (task, found) in before.items():
        with scored(theirs := dataclasses.replace(models, task=task), found, plain) as other:
            measured[label] = _measured(theirs, other, batch)
    measured["int8" if is_calibrated(staged) else own_label] = _measured(models, staged, batch)
    calls = [call for _, call in measured.values() if call]
    times = [1000 * secs for secs in median_secs(calls)] if calls else [None] * len(measured)
    rows = zip(measured.items(), times, strict=True)
    return [{"model": label, **row, "latency_ms": time} for (label, (row, _)), time in rows]


def _measured(models: ModelExporter, staged: StagedExport, batch: Any) -> tuple[Row, Callable[[], object] | None]:
    source, folder = staged.source, staged.folder
    entry = staged.facts.get("files", {}).get(_ONNX)
    file = folder / _ONNX if entry else None
    metrics = (entry or {}).get("metrics") or (served.score(models, source, file).metrics if models.scoring else {})
    loader, proof = models.load(source)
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
