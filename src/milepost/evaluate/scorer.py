"""One evaluation's pass over its data. The data and the metrics are built once, and serve every checkpoint."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from milepost.data import nested
from milepost.data.base import MicroBatch
from milepost.data.opening import open_source
from milepost.errors import ConfigError, near_miss
from milepost.evaluate.evidence import Evidence
from milepost.evaluate.metrics import Tally
from milepost.evaluate.predictions import PredictionFile
from milepost.notices import warn
from milepost.run import documents
from milepost.run.logs.events import Picture
from milepost.run.records import Result
from milepost.runtime import devices, randomness
from milepost.runtime.distributed import sharding
from milepost.runtime.distributed.group import ALONE, Group
from milepost.runtime.resources import out_of_memory, release_memory
from milepost.spec import pictures
from milepost.spec.exporters import BestExporter
from milepost.spec.hooks import Context, Hook
from milepost.spec.specs import EvalSpec
from milepost.spec.task import EvalOutput, Task, evaluate_batch, overrides, prepared
from milepost.state import preserve
from milepost.state.proof import description_of
from milepost.state.tensor_files import Tensors

_TRIAL_STEPS = 2


class EvaluationContext(Context):
    mode = "eval"

    def __init__(self, name: str, step: int, model: nn.Module, model_dir: str) -> None:
        self.name, self.step, self.model, self.model_dir = name, step, model, model_dir
        self.logged: dict[str, float] = {}
        self.images: dict[str, Picture] = {}
        self.stopped = False

    def log(self, name: str, value: float | torch.Tensor) -> None:
        self.logged[name] = float(value)

    def log_image(self, name: str, image: Any) -> None:
        self.images[name] = pictures.encode(image)

    def request_stop(self, reason: str = "") -> None:
        self.stopped = True


@dataclass(frozen=True)
class Score:
    metrics: dict[str, Any]
    examples: int
    partial: bool
    evidence: Evidence


class Scorer:
    def __init__(
        self,
        task: Task,
        spec: EvalSpec,
        device: torch.device,
        seed: int,
        interrupt: Callable[[], None],
        group: Group = ALONE,
    ) -> None:
        """`interrupt` is called between batches, and raises to abandon the pass."""
        self._task, self.spec, self.device, self._seed, self._interrupt = task, spec, device, seed, interrupt
        self._autocast = devices.autocast(device, spec.precision)
        role = f"the data of the evaluation `{spec.label}`"
        input_fn = prepared(task, spec.input_fn, "predict" if spec.save_prediction_only else "eval")
        self.source = open_source(input_fn, seed=seed, role=role, pin=device.type == "cuda", group=group)
        self.group = group
        with randomness.borrowed(seed, device):
            self._tally = Tally(task, device, with_metrics=not spec.save_prediction_only, limit=spec.per_example_limit)
        self._most: int | None = None
        """The largest batch that has not run out of memory, once one has."""
        self._drawn = 0
        self._compiled: dict[nn.Module, Any] = {}

    @functools.cached_property
    def _data_identity(self) -> dict[str, Any]:
        return self.source.identity(self.spec.steps)

    def settings(self, weights: str) -> dict[str, Any]:
        """All that decides a score besides the checkpoint. A new field must be left out while at its default."""
        spec = self.spec
        return {
            "data": self._data_identity,
            "weights": weights,
            "precision": spec.precision,
            "metrics": self._tally.identity,
            "preprocessing": description_of(self._task).get("preprocessing"),
            "predictions": "only" if spec.save_prediction_only else spec.save_predictions,
        }

    def digest(self, weights: str) -> str:
        return documents.digest(self.settings(weights))

    @contextlib.contextmanager
    def isolated(self, model: nn.Module, saved: Tensors | None = None, task_state: Any = None) -> Iterator[None]:
        """Test mode, no gradients and its own random state. The model and the task come out as they went in."""
        with (
            torch.no_grad(),
            randomness.borrowed(randomness.derive(self._seed, "evaluation"), self.device),
            preserve.task_state(self._task, task_state),
            preserve.preserved(model, saved, watch=False),
        ):
            model.eval()
            yield

    def trial(self, model: nn.Module) -> None:
        """A few batches on the untrained model, without hooks, to find a broken evaluation before training."""
        ctx = EvaluationContext(self.spec.label, 0, model, "")
        with self.isolated(model):
            partial = self._pass(ctx, min(self.spec.steps or _TRIAL_STEPS, _TRIAL_STEPS), (), None)
            try:
                metrics = self._compute()
            except (ValueError, ZeroDivisionError, IndexError):
                if not partial:
                    raise
                self._pass(ctx, self.spec.steps, (), None)  # Two batches may hold one class only, which AUC refuses.
                metrics = self._compute()
        self._tally.reset()
        untrained = Result(name="", step=0, checkpoint="", digest="", metrics=metrics, examples=0, fingerprint="")
        for exporter in self.spec.all_exporters:
            if isinstance(exporter, BestExporter):
                exporter.select([untrained], None)
        for metric in self.spec.metrics_in_use():
            if not isinstance(metrics.get(metric, []), int | float | None):
                numbers = [name for name, value in metrics.items() if not isinstance(value, list | dict | str)]
                raise ConfigError(
                    f"the evaluation `{self.spec.label}` has no metric {metric!r}. It has: {', '.join(numbers)}. "
                    f"{near_miss(metric, numbers)}".rstrip()
                )

    def score(self, ctx: EvaluationContext, predictions: PredictionFile | None = None) -> Score:
        """Call it inside `isolated`."""
        group, hooks = self.group, self.spec.hooks or ()
        ctx.rank, ctx.ranks = group.rank, group.size
        with group.agreeing():
            for hook in self._own(hooks):
                hook.start(ctx)
        try:
            partial = self._pass(ctx, self.spec.steps, hooks, predictions)
            score = Score(self._compute(), self._tally.examples, partial, self._evidence())
        finally:
            self._tally.reset()  # Some metrics hold every prediction.
            ctx.batch = None
        ctx.outputs = score.metrics
        with group.agreeing():
            for hook in self._own(hooks):
                hook.end(ctx)
        return score

    def _own(self, hooks: Sequence[Hook]) -> list[Hook]:
        return [hook for hook in hooks if self.group.chief or not hook.chief_only]

    def _compute(self) -> dict[str, Any]:
        return self._tally.compute()

    @functools.cached_property
    def _labels(self) -> Any:
        return description_of(self._task).get("labels")

    def _evidence(self) -> Evidence:
        return self._tally.evidence([self._tally.columns.state()], self._labels)

    def _pass(
        self, ctx: EvaluationContext, steps: int | None, hooks: Sequence[Hook], file: PredictionFile | None
    ) -> bool:
        """Fill the tally, halving the batch whenever memory runs out. Returns whether data was left over."""
        self._tally.reset()
        while True:
            self._size, self._counting = 0, False
            try:
                return self._batches(ctx, steps, hooks, file)
            except Exception as error:
                size = self._size or self._most or self.source.batch_size or 0
                if not out_of_memory(error) or size <= 1:
                    raise
            # Out here, the traceback no longer holds the tensors that filled the memory.
            ctx.batch, ctx.outputs, self._most = None, {}, -(-size // 2)
            release_memory(self.device)
            warn(f"{self.spec.label} ran out of memory on a batch of {size}, and goes on with {self._most}")
            if self._counting:  # Some metrics may have taken the batch and others not, so only a new start is right.
                self._tally.reset()
                if file:
                    file.discard()

    def _batches(
        self, ctx: EvaluationContext, steps: int | None, hooks: Sequence[Hook], file: PredictionFile | None
    ) -> bool:
        pieces = self.source.once(steps, self._tally.examples, self._most)
        while not ctx.stopped:
            self._interrupt()
            try:
                piece = next(pieces)
            except StopIteration as end:
                return bool(end.value)
            self._size = piece.examples
            self._step(ctx, piece, hooks, file)
            self._size, self._counting = 0, False
            del piece  # Or two batches would be alive at once.
        return True

    def _step(
        self, ctx: EvaluationContext, piece: MicroBatch, hooks: Sequence[Hook], file: PredictionFile | None
    ) -> EvalOutput:
        ctx.batch = piece.batch if self.device.type == "cpu" else nested.to_device(piece.batch, self.device)
        for hook in self._own(hooks):
            hook.before_step(ctx)
        output = self.forward(ctx.model, ctx.batch, bool(hooks))
        self._counting = True
        first = not self._tally.examples
        self._tally.add(output, piece.examples)
        self._draw(ctx, output.predictions, first)
        if file:
            file.add(output.predictions, piece.examples)
        ctx.outputs = output._asdict()
        for hook in self._own(hooks):
            hook.after_step(ctx)
        ctx.batch, ctx.outputs = None, {}
        return output

    def _draw(self, ctx: EvaluationContext, predictions: Any, first: bool) -> None:
        self._drawn = 0 if first else self._drawn
        if predictions is not None and self.group.chief and (wanted := self.spec.pictures - self._drawn):
            for image in itertools.islice(self._task.pictures(ctx.batch, predictions), wanted):
                ctx.log_image(f"examples/{self._drawn}", image)
                self._drawn += 1

    def forward(self, model: nn.Module, batch: Any, watched: bool) -> EvalOutput:
        runner = self._compile(model) if self.spec.compile else model
        with self._autocast():
            return sharding.call(model, lambda: self._ask_task(runner, batch, watched))

    def _ask_task(self, model: nn.Module, batch: Any, watched: bool) -> EvalOutput:
        if self.spec.save_prediction_only:
            return EvalOutput(None, self._task.predict(model, batch))
        pair = watched and isinstance(batch, list | tuple) and len(batch) == 2
        targets = bool(self._tally.metrics) or pair
        predictions = self.spec.save_predictions or (self.spec.pictures > 0 and overrides(self._task, "pictures"))
        return evaluate_batch(self._task, model, batch, predictions=predictions, targets=targets)

    def _compile(self, model: nn.Module) -> Any:
        if model not in self._compiled:
            self._compiled[model] = torch.compile(model)
        return self._compiled[model]

    def whole_batches(self) -> None:
        """There is more memory now, so forget how far batches had to be split."""
        self._most = None
