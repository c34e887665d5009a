"""Scoring a model as it is served: by its weights, or by an exported file in its own runtime."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path

from milepost.errors import ConfigError
from milepost.evaluate import kept
from milepost.evaluate.evaluation import Evaluation, summary
from milepost.export import formats
from milepost.export.models import ModelExporter
from milepost.notices import say
from milepost.run.checkpoints import MODEL, Checkpoint
from milepost.run.exports import FORMATS
from milepost.run.records import Result
from milepost.spec.specs import EvalSpec
from milepost.state.proof import Proof
from milepost.storage.files import LocalFiles


class _Served(Evaluation):
    def __init__(self, models: ModelExporter, spec: EvalSpec, file: Path | None, stack: contextlib.ExitStack) -> None:
        super().__init__(models.run, models.task, models.config, spec, guest=True)
        self._file, self._stack = file, stack

    def _prove(self, checkpoint: Checkpoint, weights: str) -> Proof:
        proof = super()._prove(checkpoint, weights)
        if self._file:
            batch, loader = self._models.examples(checkpoint), self.loader
            with formats.as_trained(loader, proof):
                self._stack.enter_context(formats.standing_in(loader.task, loader.model, batch, self._file))
        return proof


def score(models: ModelExporter, source: Checkpoint, file: Path | None = None) -> Result:
    """Over the whole evaluation set, by the weights or else by `file`."""
    if (spec := models.scoring) is None:
        raise ConfigError(f"there are no labels to score {source.path} by")
    if file:
        spec = dataclasses.replace(spec, device="cpu", precision="fp32", compile=False)
    with contextlib.ExitStack() as stack:
        evaluation = _Served(models, spec, file, stack)
        stack.callback(evaluation.scorer.close)
        evaluation.loader.place()
        result = evaluation.evaluate(source, source.resolve(), record=False)
    say(f"{file.name if file else 'the weights'}, {summary(result)}")
    return result


def score_file(models: ModelExporter, export: Checkpoint, name: str, *, record: bool = False) -> Result:
    """With `record`, the result goes into the export's run, under the evaluation's name."""
    if name != MODEL and name not in export.files:
        raise ConfigError(f"{export.path} has no {name}")
    if name not in FORMATS.values() and record and models.scoring:
        evaluation = Evaluation(models.run, models.task, models.config, models.scoring, guest=True)
        with contextlib.closing(evaluation.scorer):
            evaluation.loader.place()
            return kept.score(models.run, evaluation, export)
    if name not in FORMATS.values():
        return score(models, export)
    with tempfile.TemporaryDirectory(prefix="milepost-export-") as scratch:
        for part in (part for part in export.files if part.startswith(name)):  # Large ONNX weights lie beside it.
            LocalFiles(scratch).write(part, export.chunks(part))
        result = score(models, export, Path(scratch, name))
    return kept.record_derived(models.run, export, result, name) if record else result
