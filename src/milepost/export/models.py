"""The one way from a checkpoint to an export: load it, prove it, write and check its files, and stage them."""

import contextlib
import functools
import itertools
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from milepost.data import nested
from milepost.data.opening import open_source
from milepost.errors import ConfigError, DamagedError
from milepost.export import average, formats
from milepost.export.formats import Request
from milepost.export.write import StagedExport
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run, claim_name
from milepost.runtime import devices
from milepost.settings import NonNegative, validate
from milepost.spec.exporters import checked_formats
from milepost.spec.specs import EvalSpec, RunConfig
from milepost.spec.task import Role, Task, prepared
from milepost.state import probe
from milepost.state.proof import CheckpointLoader, Proof
from milepost.state.tensor_files import read_state
from milepost.storage.files import LocalFiles

CALIBRATION_BATCHES = 32


@dataclass(frozen=True)
class ModelExporter:
    """A run's task and data. Of each checkpoint it takes the weights that the checkpoint prefers."""

    task: Task
    config: RunConfig
    input_fn: Callable[[], Any] | None = None
    """Training data, of which `batches` calibrate an int8 file or refresh BatchNorm."""
    eval_spec: EvalSpec | None = None
    batches: int = CALIBRATION_BATCHES
    _: KW_ONLY
    live: nn.Module | None = None
    """The model in training, if this is its process."""
    probed: bool = False
    """Whether an evaluation has replayed the probe of whatever is exported."""

    @functools.cached_property
    def run(self) -> Run:
        return Run(str(self.config.model_dir))

    @property
    def device(self) -> str:
        return (self.eval_spec and self.eval_spec.device) or self.config.device

    @property
    def scoring(self) -> EvalSpec | None:
        """The evaluation, unless it has no labels to score by."""
        return self.eval_spec if self.eval_spec and not self.eval_spec.save_prediction_only else None

    @contextlib.contextmanager
    def staged(self, source: Checkpoint, request: Request) -> Iterator[StagedExport]:
        """The caller may add files and facts, and then commits. If it fails, nothing is written."""
        with tempfile.TemporaryDirectory(prefix="milepost-export-") as scratch:
            facts, folder = {}, Path(scratch)
            if request.formats:
                facts = formats.write_formats(
                    *self.load(source), self.examples(source), request, folder, self._others(source)
                )
            elif not self.probed:
                self.load(source)
            yield StagedExport(source, folder, facts)

    def load(self, source: Checkpoint, device: str = "cpu") -> tuple[CheckpointLoader, Proof]:
        """A new model each time, since exporting may alter it."""
        loader = CheckpointLoader(self.task, devices.choose_device(device), self.config.seed, self.live)
        proof = loader.load(source, with_probe=not self.probed)
        proof.judge("fail" if self.probed else self.config.on_mismatch)
        return loader, proof

    def examples(self, source: Checkpoint) -> Any:
        """The batch that checks an export: that of the run's probe, or else some data."""
        for holder in (source, *reversed(self.run.checkpoints.all().values())):
            if f"{probe.PART}.json" in holder.files and probe.suits(
                self.task, recipe := read_state(holder, probe.PART)
            ):
                return recipe["batch"]
        held_out = self.eval_spec and self.eval_spec.input_fn
        role: Role = "train" if not held_out else "eval" if self.scoring else "predict"
        if (input_fn := held_out or self.input_fn) is None:
            raise ConfigError(
                f"{source.path} has no probe to check an export with. Pass input_fn, or name a config with --config."
            )
        with contextlib.closing(open_source(prepared(self.task, input_fn, role), seed=0, role="the data")) as data:
            return data.sample(4).batch

    def _others(self, source: Checkpoint) -> Sequence[Any]:
        """Batches of other shapes. Later checkpoints have seen more of them."""
        holders = (*reversed(self.run.checkpoints.all().values()), source)
        recipes = (read_state(item, probe.PART) for item in holders if f"{probe.PART}.json" in item.files)
        with contextlib.suppress(DamagedError):  # It may just have been deleted.
            return next((item.get(probe.OTHERS, ()) for item in recipes if probe.suits(self.task, item)), ())
        return ()

    @contextlib.contextmanager
    def holding(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Keep a live run's clean-up from taking one of its checkpoints meanwhile."""
        run, claim = self.run, None
        if run.owns(checkpoint) and run.leases.live():
            with contextlib.suppress(OSError):  # Whoever may only read a run may still export from it.
                claim = run.leases.acquire(claim_name(f"export-{uuid.uuid4().hex[:8]}", checkpoint.step))
        with claim or contextlib.nullcontext():
            yield

    def training_batches(self, purpose: str) -> Iterator[Any]:
        if self.input_fn is None:
            raise ConfigError(f"{purpose} needs training data. Pass input_fn, or name the run's config with --config.")
        data = prepared(self.task, self.input_fn, "train")
        with contextlib.closing(open_source(data, seed=self.config.seed, role="the training data")) as source:
            # As training reads it, since the first examples of a sorted set are all of one class.
            for pieces in itertools.islice(iter(source.next, None), self.batches):
                yield from (piece.batch for piece in pieces)

    @contextlib.contextmanager
    def averaged(self, members: Sequence[Checkpoint]) -> Iterator[Checkpoint]:
        loader, proof = self.load(members[-1], self.config.device)
        for member in members[:-1]:
            loader.load(member).judge(self.config.on_mismatch)
        model = devices.moved(loader.trained, loader.device)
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
