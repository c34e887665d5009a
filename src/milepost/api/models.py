"""Work on a run's finished models: their files, their scores as those files are served, and their averages."""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from milepost.data import nested
from milepost.data.opening import open_source
from milepost.errors import ConfigError
from milepost.evaluate.evaluation import Evaluation, summary
from milepost.export import average, formats
from milepost.export.formats import Request
from milepost.export.write import examples_for, scores_of
from milepost.notices import say
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run, claim_name
from milepost.run.exports import FORMATS
from milepost.run.records import Result
from milepost.runtime import devices
from milepost.settings import NonNegative, validate
from milepost.spec.exporters import checked_formats
from milepost.spec.specs import EvalSpec, RunConfig
from milepost.spec.task import Task, prepared
from milepost.state.proof import CheckpointLoader, Proof
from milepost.storage.files import LocalFiles

CALIBRATION_BATCHES = 32


class _FileEvaluation(Evaluation):
    file: Path | None
    stack: contextlib.ExitStack

    def _prove(self, checkpoint: Checkpoint, weights: str) -> Proof:
        proof = super()._prove(checkpoint, weights)
        if self.file:
            with formats.as_trained(self.loader, proof):
                batch = self.scorer.source.sample(2).batch
                self.stack.enter_context(formats.standing_in(self.loader.task, self.loader.model, batch, self.file))
        return proof


@dataclasses.dataclass(frozen=True)
class Workshop:
    """A run's task and data. Of each checkpoint it takes the weights that the checkpoint prefers."""

    task: Task
    config: RunConfig
    input_fn: Callable[[], Any] | None = None
    """Training data, of which `batches` calibrate an int8 file or refresh BatchNorm."""
    eval_spec: EvalSpec | None = None
    batches: int = CALIBRATION_BATCHES

    def __post_init__(self) -> None:
        if self.eval_spec and self.eval_spec.save_prediction_only:  # It has no labels to score by.
            object.__setattr__(self, "eval_spec", None)

    @functools.cached_property
    def run(self) -> Run:
        return Run(str(self.config.model_dir))

    @contextlib.contextmanager
    def holding(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Keep a live run's clean-up from taking one of its checkpoints meanwhile."""
        run, claim = self.run, None
        if run.owns(checkpoint) and run.leases.live():
            with contextlib.suppress(OSError):  # Whoever may only read a run may still export from it.
                claim = run.leases.acquire(claim_name(f"export-{uuid.uuid4().hex[:8]}", checkpoint.step))
        with claim or contextlib.nullcontext():
            yield

    def load(self, source: Checkpoint, device: str = "cpu") -> tuple[CheckpointLoader, Proof]:
        loader = CheckpointLoader(self.task, devices.choose_device(device), self.config.seed)
        proof = loader.load(source)
        proof.judge(self.config.on_mismatch)
        return loader, proof

    def training_batches(self, purpose: str) -> Iterator[Any]:
        if self.input_fn is None:
            raise ConfigError(f"{purpose} needs training data. Pass input_fn, or name the run's config with --config.")
        data = prepared(self.task, self.input_fn, "train")
        with contextlib.closing(open_source(data, seed=self.config.seed, role="the training data")) as source:
            # As training reads it, since the first examples of a sorted set are all of one class.
            for pieces in itertools.islice(iter(source.next, None), self.batches):
                yield from (piece.batch for piece in pieces)

    def examples(self, source: Checkpoint) -> Any:
        if self.eval_spec:
            return examples_for(self.run, source, self.task, self.eval_spec.input_fn, "eval")
        return examples_for(self.run, source, self.task, self.input_fn, "train")

    def write_formats(self, source: Checkpoint, request: Request, folder: Path) -> dict[str, Any]:
        """An int8 file is another model than the checkpoint's, and so gets scores of its own."""
        loader, proof = self.load(source)
        if not request.formats:
            return {}
        facts = formats.write_formats(loader, proof, self.examples(source), request, folder)
        for name, entry in facts["files"].items():
            if entry["precision"] == "int8" and self.eval_spec:
                entry |= scores_of(self.score(source, folder / name))
        return facts

    def score(self, source: Checkpoint, file: Path | None = None) -> Result:
        """Over the whole evaluation set, by the weights or else by `file`. Nothing is recorded."""
        assert self.eval_spec
        spec = self.eval_spec
        with contextlib.ExitStack() as stack:
            if file:
                spec = dataclasses.replace(spec, device="cpu", precision="fp32", compile=False)
            evaluation = _FileEvaluation(self.run, self.task, self.config, spec, guest=True)
            evaluation.file, evaluation.stack = file, stack
            stack.callback(evaluation.scorer.source.close)
            evaluation.loader.place()
            result = evaluation.evaluate(source, source.resolve(), record=False)
        say(f"{file.name if file else 'the weights'}, {summary(result)}")
        return result

    def score_file(self, export: Checkpoint, name: str) -> Result:
        if name not in export.files:
            raise ConfigError(f"{export.path} has no {name}")
        if name not in FORMATS.values():
            return self.score(export)
        with tempfile.TemporaryDirectory(prefix="milepost-export-") as scratch:
            return self.score(export, file=_copy_file(export, name, Path(scratch)))

    @contextlib.contextmanager
    def averaged(self, members: Sequence[Checkpoint]) -> Iterator[Checkpoint]:
        loader, proof = self.load(members[-1], self.config.device)
        for member in members[:-1]:
            loader.load(member).judge(self.config.on_mismatch)
        model: nn.Module = loader.trained.to(loader.device)
        if norms := average.stale_norms(model, average.load_average(model, members)):
            batches = self.training_batches("refreshing BatchNorm's statistics")
            with formats.as_trained(loader, proof):
                moved = (nested.to_device(batch, loader.device) for batch in batches)
                average.refresh(norms, functools.partial(self.task.loss, model), moved)
        with tempfile.TemporaryDirectory(prefix="milepost-average-") as scratch:
            yield average.commit_model(LocalFiles(scratch), model, members[-1])

    def request(self, wanted: Sequence[str] | str, tolerance: float | None = None, *, int8: bool = False) -> Request:
        chosen = checked_formats(wanted)
        if int8 and "onnx" not in chosen:
            raise ConfigError("int8 is for ONNX files, and the formats do not include onnx")
        calibration = functools.partial(self.training_batches, "calibrating an int8 file") if int8 else None
        return Request(
            formats=chosen, tolerance=validate("tolerance", NonNegative | None, tolerance), calibration=calibration
        )


def _copy_file(export: Checkpoint, name: str, folder: Path) -> Path:
    for part in (part for part in export.files if part.startswith(name)):  # Large ONNX weights lie beside the graph.
        LocalFiles(str(folder)).write(part, export.chunks(part))
    return folder / name
