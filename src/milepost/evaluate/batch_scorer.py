"""Scoring by a pass over the batches of `input_fn`, with the task's loss and metrics."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from milepost.data import nested
from milepost.data.base import MicroBatch
from milepost.data.opening import open_source
from milepost.evaluate import traces
from milepost.evaluate.evidence import Evidence
from milepost.evaluate.metrics import Tally
from milepost.evaluate.predictions import PredictionFile
from milepost.evaluate.scorer import EvaluationContext, Score, Scorer
from milepost.notices import warn
from milepost.run.records import Result
from milepost.runtime import randomness
from milepost.runtime.distributed import sharding
from milepost.runtime.distributed.group import ALONE, Group
from milepost.runtime.resources import out_of_memory, release_memory
from milepost.spec.hooks import Hook
from milepost.spec.specs import EvalSpec
from milepost.spec.task import EvalOutput, Task, description_of, evaluate_batch, overrides, prepared

_TRIAL_STEPS = 2


class BatchScorer(Scorer):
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
        super().__init__(task, spec, device, seed, group)
        assert spec.input_fn
        self._interrupt, role = interrupt, f"the data of the evaluation `{spec.label}`"
        input_fn = prepared(task, spec.input_fn, "predict" if spec.save_prediction_only else "eval")
        self.source = open_source(input_fn, seed=seed, role=role, pin=device.type == "cuda", group=group)
        with randomness.borrowed(seed, device):
            self._tally = Tally(task, device, with_metrics=not spec.save_prediction_only, limit=spec.per_example_limit)
        self._metrics = traces.of_metrics(list(self._tally.metrics.values()))
        self.unseen = self._metrics.unseen
        self._most: int | None = None
        """The largest batch that has not run out of memory, once one has."""
        self._drawn = 0

    @functools.cached_property
    def _data_identity(self) -> dict[str, Any]:
        return self.source.identity(self.spec.steps)

    def _identity(self) -> dict[str, Any]:
        saved = "only" if self.spec.save_prediction_only else self.spec.save_predictions
        data = {key: item for key, item in self._data_identity.items() if key != "exact"}
        return {"data": data, "metrics": self._tally.identity, "predictions": saved}

    def basis(self) -> dict[str, str]:
        return {"data": self._data_identity.get("exact", ""), "metrics": self._metrics.digest}

    def _try(self, model: nn.Module, earlier: Callable[[], Sequence[Result]]) -> Mapping[str, Any]:
        ctx = EvaluationContext(self.spec.label, 0, model, "")
        partial = self._pass(ctx, min(self.spec.steps or _TRIAL_STEPS, _TRIAL_STEPS), (), None)
        try:
            metrics = self._compute()
        except (ValueError, ZeroDivisionError, IndexError):
            if not partial:
                raise
            self._pass(ctx, self.spec.steps, (), None)  # Two batches may hold one class only, which AUC refuses.
            metrics = self._compute()
        self._tally.reset()
        return metrics

    def _measure(self, ctx: EvaluationContext, predictions: PredictionFile | None) -> Score:
        try:
            partial = self._pass(ctx, self.spec.steps, self.spec.hooks or (), predictions)
            return Score(self._compute(), self._tally.examples, partial, self._evidence())
        finally:
            self._tally.reset()  # Some metrics hold every prediction.
            ctx.batch = None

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
        with self._autocast():
            output: EvalOutput = sharding.call(model, lambda: self._ask_task(self._runner(model), batch, watched))
        return nested.map_leaves(_detached, output) if self.spec.gradients else output

    def _ask_task(self, model: nn.Module, batch: Any, watched: bool) -> EvalOutput:
        if self.spec.save_prediction_only:
            return EvalOutput(None, self._task.predict(model, batch))
        pair = watched and isinstance(batch, list | tuple) and len(batch) == 2
        targets = bool(self._tally.metrics) or pair
        predictions = self.spec.save_predictions or (self.spec.pictures > 0 and overrides(self._task, "pictures"))
        return evaluate_batch(self._task, model, batch, predictions=predictions, targets=targets)

    def cache(self, budget: int) -> None:
        self.source.cache(budget)

    def whole_batches(self) -> None:
        self._most = None

    def close(self) -> None:
        self.source.close()


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf
