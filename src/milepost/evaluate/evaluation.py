"""One evaluation, ready to run: its network, its data and its share of the machine."""

import contextlib
import functools
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from milepost.errors import ConfigError, DamagedError, MilepostError, MismatchError, explain
from milepost.evaluate import watchdog
from milepost.evaluate.batch_scorer import BatchScorer
from milepost.evaluate.distributed_scorer import DistributedScorer
from milepost.evaluate.function_scorer import FunctionScorer
from milepost.evaluate.predictions import PredictionFile
from milepost.evaluate.reuse import Reuse
from milepost.evaluate.scorer import EvaluationContext, Score, Scorer
from milepost.evaluate.witness import Witness
from milepost.export.models import ModelExporter
from milepost.export.pretrained import check_model
from milepost.export.publish import publish
from milepost.notices import alarm, metrics_text, say, warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run, events_folder
from milepost.run.logs import visualdl
from milepost.run.logs.events import EventLog, open_events
from milepost.run.records import Cause, Result
from milepost.run.statistics import values
from milepost.runtime import devices, randomness, resources, switches
from milepost.runtime.distributed.group import ALONE, Group
from milepost.spec.specs import EvalSpec, RunConfig
from milepost.spec.task import Task, overrides
from milepost.state import frozen, task_device
from milepost.state.proof import CheckpointLoader, Proof
from milepost.state.tensor_files import Tensors


def open_scorer(
    task: Task, spec: EvalSpec, device: torch.device, seed: int, interrupt: Callable[[], None], group: Group = ALONE
) -> Scorer:
    if spec.score:
        return FunctionScorer(task, spec, device, seed)
    return (DistributedScorer if group.size > 1 else BatchScorer)(task, spec, device, seed, interrupt, group)


class Evaluation:
    def __init__(
        self,
        run: Run,
        task: Task,
        config: RunConfig,
        spec: EvalSpec,
        *,
        guest: bool,
        live: nn.Module | None = None,
        interrupt: Callable[[], None] = lambda: None,
        group: Group = ALONE,
    ) -> None:
        """A `guest` shares its process with other work, such as the training of `live`."""
        self._run, self._config, self.spec, self.name, self._guest = run, config, spec, spec.label, guest
        if config.vdl_log_dir:
            visualdl.record_class()
        self._records = task.prediction_records if overrides(task, "prediction_records") else None
        self.device = devices.choose_device(spec.device or config.device)
        self._memory = spec.memory_bytes
        if not guest:
            resources.check_memory_limit(self.device, self._memory)
        self._group = group
        self._sharded = group.size > 1 and (config.eval_distribute or config.train_distribute) == "fsdp"
        self.scorer = open_scorer(task, spec, self.device, config.seed, interrupt, group)
        self.loader = CheckpointLoader(task, self.device, config.seed, live, group if self._sharded else ALONE)
        self._witness = (
            Witness(self.loader, self._spared) if live is not None and group.chief and not self._sharded else None
        )
        self.reuse = Reuse(run, task, self.scorer, self._load_alone, functools.partial(self._measure, file=None))
        self.expendable = False
        """Whether its process is started again if it ends."""
        self._events: EventLog | None = None
        self.exporters = [exporter.name for exporter in spec.all_exporters]
        self._models = ModelExporter(task, config, eval_spec=spec, live=live, probed=True)

    @functools.cached_property
    def _weights(self) -> str:
        if self.spec.weights != "auto":
            return self.spec.weights
        return "ema" if self._run.require().get("ema") else "raw"

    def digest(self) -> str:
        """Worked out anew, since the run may be another than it was."""
        self.reuse.definition.cache_clear()
        vars(self).pop("_weights", None)
        return self.reuse.definition(self._weights).digest

    def is_on_other_data(self) -> bool:
        return self.reuse.is_on_other_data(self._weights)

    def score(self, checkpoint: Checkpoint) -> Result:
        return self.evaluate(checkpoint, self._weights)

    def export(self, digest: str) -> None:
        publish(self._run, self.name, digest, self.spec.all_exporters, self._models)

    def diagnose(self, error: Exception) -> tuple[Cause, str]:
        trace = "".join(traceback.format_exception(error))
        if resources.out_of_memory(error):
            return "memory", trace
        if isinstance(error, DamagedError | watchdog.TimeLimitError):
            return "damaged" if isinstance(error, DamagedError) else "timeout", trace
        return "mismatch" if isinstance(error, MismatchError) else "error", trace

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        threads = self.spec.threads or self._config.threads
        try:
            with (
                resources.allotted(self.device, threads, self._memory, guest=self._guest),
                switches.deterministic(self._config.deterministic),
                self.loader.bound(),
            ):
                yield
        finally:
            if self.device.type != "cpu":
                self.loader.park()
                resources.release_memory(self.device)

    def inherit_memory(self) -> None:
        """Training has ended, so its memory is this evaluation's too."""
        theirs = self._config.memory_bytes
        self._memory = self._memory + theirs if self._memory and theirs else None
        self.scorer.whole_batches()

    def cache_data(self, wanted: bool) -> None:
        limited = self.device.type == "cpu" and bool(self.spec.memory_bytes or self._config.memory_bytes)
        self.scorer.cache(self.spec.cache_bytes(limited=limited) if wanted else 0)

    def trial(self) -> list[str]:
        self.loader.check_names()
        check_model(self.loader.model, [form for exporter in self.spec.all_exporters for form in exporter.formats])
        try:
            with watchdog.reported(f"the trial of {self.name}"), self.working(), self._in_time():
                model = self.loader.place()
                return self.scorer.trial(model, self._earlier_results, self._spared(model))
        except Exception as error:
            if isinstance(error, MilepostError) and not isinstance(error, watchdog.TimeLimitError):
                raise
            if not resources.out_of_memory(error):
                needs = "require grad" in str(error) and not self.spec.gradients
                hint = (
                    ". Evaluation runs without gradients: if it needs them, set gradients=True." * needs
                    or task_device.hint(error)
                )
                raise ConfigError(f"the evaluation `{self.name}` failed in a trial: {explain(error)}{hint}") from error
            warn(f"{self.name} ran out of memory in a trial, even on one example. It may wait for training to end.")
            return []

    def _spared(self, model: nn.Module) -> Tensors:
        return frozen.uncopied(model) if self._config.save_frozen_once else {}

    def begin_witness(self, recipe: Mapping[str, Any]) -> None:
        if self._witness:
            with self.working():
                self._witness.begin(recipe)

    def _earlier_results(self) -> list[Result]:
        return [record for record in self._run.records.of(self.name) if isinstance(record, Result)]

    def evaluate(self, checkpoint: Checkpoint, weights: str, *, record: bool = True) -> Result:
        """Load, prove and score one checkpoint. `weights` is the set that the evaluation's digest names."""
        spec, began = self.spec, time.monotonic()
        created = self._run.created() if record else None
        own = self.reuse.definition(weights) if record else self.reuse.unrecorded(weights)
        digest = own.digest
        saves = record and (spec.save_predictions or spec.save_prediction_only)
        file = PredictionFile(self._run.store, self.name, checkpoint.step, digest, self._records) if saves else None
        with contextlib.ExitStack() as on_failure:
            if file:
                on_failure.callback(file.discard)
            # A checkpoint from before averaging was switched on has only raw weights to offer.
            wanted = "auto" if spec.weights == "auto" and weights == "ema" else weights
            proof, ctx, score = self._measure(checkpoint, wanted, file)
            if file:
                file.flush()
            kept = self._keep(checkpoint.step, score) if record else None
            on_failure.pop_all()
        result = Result(
            name=self.name,
            step=checkpoint.step,
            checkpoint=checkpoint.fingerprint,
            digest=digest,
            metrics=score.metrics,
            examples=score.examples,
            intervals=score.evidence.intervals,
            details=score.evidence.details,
            partial=score.partial,
            fingerprint=proof.fingerprint,
            weights=proof.weights,
            checks=tuple(proof.checks),
            mismatch=proof.mismatch,
            notes=(*proof.notes, *score.evidence.notes),
            settings=own.settings,
            basis=own.basis,
            predictions=file.name if file else None,
            per_example=kept,
            scheduled=checkpoint.scheduled,
            device=str(self.device),
            seconds=time.monotonic() - began,
        )
        if record:
            self._record(result, ctx, file, created)
        return result

    def _keep(self, step: int, score: Score) -> str | None:
        """Before the record that names it."""
        if (data := score.evidence.file()) is None:
            return None
        self._run.store.replace(name := values.file_name(self.name, step, data), data)
        return name

    def _measure(
        self, checkpoint: Checkpoint, weights: str, file: PredictionFile | None
    ) -> tuple[Proof, EvaluationContext, Score]:
        with self.working():
            proof = self._prove(checkpoint, weights)
            ctx = EvaluationContext(
                self.name, checkpoint.step, self.loader.model, str(self._run), checkpoint.preferring(proof.weights)
            )
            with self.scorer.isolated(ctx.model, proof.tensors, proof.task_state), self._in_time():
                return proof, ctx, self.scorer.score(ctx, file)

    @contextlib.contextmanager
    def _in_time(self) -> Iterator[None]:
        try:
            with (
                watchdog.fatal_after(self.spec.max_secs if self.expendable else None),
                watchdog.limited(self.spec.max_secs),
            ):
                yield
        except watchdog.TimeLimitError:
            self.scorer.close()  # Its loader's workers may be what hangs.
            raise

    def _prove(self, checkpoint: Checkpoint, weights: str) -> Proof:
        proof = self._load(checkpoint, weights)
        proof.judge(self._config.on_mismatch)
        return proof

    def _load(self, checkpoint: Checkpoint, weights: str) -> Proof:
        if self._witness:
            self._witness.ask_again()
        proof = self.loader.load(checkpoint, weights)
        if self._witness:
            self._witness.hear(proof)
        self.reuse.excuse(checkpoint, proof)
        return proof

    def _load_alone(self, checkpoint: Checkpoint, weights: str) -> Proof | None:
        with self.working():
            return None if self._sharded else self._load(checkpoint, weights)

    def _record(
        self, result: Result, ctx: EvaluationContext, file: PredictionFile | None, created: float | None
    ) -> None:
        added = self._run.records.add(result)
        if overwritten := self._run.created() != created:
            self._run.records.remove(result)
        if overwritten or not added:
            if file:
                file.discard()
            return
        if file:
            file.discard_rivals()
        say(summary(result))
        for hook in self.spec.hooks or ():
            try:
                with randomness.borrowed(device=self.device):
                    hook.on_result(ctx, result)
            except Exception as error:  # noqa: BLE001  # The result stands, and a tracker that is down stops nothing.
                alarm(f"{type(hook).__name__}.on_result failed at step {result.step}: {explain(error)}")
        self._events = self._events or open_events(self._run, events_folder(self.name), self._config.vdl_log_dir)
        self._events.scalars(result.step, {**ctx.logged, **result.metrics})
        for name, picture in ctx.images.items():
            self._events.image(result.step, name, picture)
        self._events.flush()


def summary(result: Result) -> str:
    facts = [f"{result.examples} examples"] * bool(result.examples)
    facts += ["partial"] * result.partial + ["EMA weights"] * (result.weights == "ema")
    facts.append(result.verdict)
    scores = metrics_text(result.metrics) or "predictions saved"
    return f"{result.name} at step {result.step}: {scores}  ({', '.join(facts)})"
