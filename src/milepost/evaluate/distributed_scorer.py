"""One evaluation on several ranks. They take its batches in turn, so each example counts once and none is added."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch

from milepost.data import nested
from milepost.data.base import MicroBatch
from milepost.errors import Interrupted, PeerError, explain
from milepost.evaluate.batch_scorer import BatchScorer
from milepost.evaluate.evidence import Evidence
from milepost.evaluate.predictions import PredictionFile
from milepost.evaluate.scorer import EvaluationContext
from milepost.notices import warn
from milepost.runtime import wire
from milepost.runtime.distributed import sharding
from milepost.runtime.distributed.group import Group
from milepost.runtime.resources import out_of_memory, release_memory
from milepost.spec.hooks import Hook
from milepost.spec.specs import EvalSpec
from milepost.spec.task import Task


class DistributedScorer(BatchScorer):
    """The ranks meet before each round of batches. That is where an error or a signal on one reaches them all."""

    def __init__(
        self, task: Task, spec: EvalSpec, device: torch.device, seed: int, interrupt: Callable[[], None], group: Group
    ) -> None:
        super().__init__(task, spec, device, seed, interrupt, group)
        self._tally.share()
        if not self.source.seeks:
            _ = self._data_identity  # It takes every rank, and later only the chief asks for it.

    def _compute(self) -> dict[str, Any]:
        states = self.group.collect(self._tally.state())
        metrics: dict[str, Any] = {}
        with self.group.agreeing():
            if self.group.chief:
                self._tally.merge(states)
                metrics = self._tally.compute()
        return self.group.broadcast(metrics)

    def _evidence(self) -> Evidence:
        """The chief's alone, since it writes the result."""
        states, found = self.group.collect(self._tally.columns.state()), Evidence()
        with self.group.agreeing():
            if self.group.chief:
                own_streams = not self.source.seeks and "ranks" in self._data_identity
                found = self._tally.evidence(states, self._labels, in_turn=not own_streams)
        return found

    def _pass(
        self, ctx: EvaluationContext, steps: int | None, hooks: Sequence[Hook], file: PredictionFile | None
    ) -> bool:
        while True:
            self._tally.reset()
            self._size = 0
            try:
                return self._rounds(ctx, self.source.once(steps, 0, self._most), hooks, file)
            except Exception as error:
                size = self._size or self._most or self.source.batch_size or 0
                if isinstance(error, PeerError) or not out_of_memory(error) or size <= 1:
                    raise
            ctx.batch, ctx.outputs, self._most = None, {}, -(-size // 2)
            release_memory(self.device)
            warn(f"{self.spec.label} ran out of memory on a batch of {size}, and starts again with {self._most}")
            if file:
                file.discard()

    def _rounds(
        self,
        ctx: EvaluationContext,
        pieces: Generator[MicroBatch, None, bool],
        hooks: Sequence[Hook],
        file: PredictionFile | None,
    ) -> bool:
        group, sharded = self.group, sharding.group_of(ctx.model).size > 1
        for_chief = bool(self._tally.unmerged) or group.broadcast(file is not None)
        error: Exception | None = None
        filler, partial = None, False
        while True:
            piece, signal = None, 0
            try:
                self._interrupt()
                piece = None if error else next(pieces)
            except StopIteration as end:
                partial = partial or bool(end.value)
            except Interrupted as stop:
                signal = int(stop.signal)
            except Exception as failure:  # noqa: BLE001  # Every rank raises it at the meeting.
                error = failure
            own = (piece.examples if piece else 0, signal, ctx.stopped, partial, piece is None and filler is None)
            size, signal, stopped, anyones_partial, lacking = map(max, zip(*group.agree(error, own), strict=True))
            if signal:
                raise group.agreed(Interrupted(signal))
            if stopped or not size:
                return bool(stopped or anyones_partial)
            self._size = size
            filler = piece.batch if piece else filler
            if sharded and lacking:
                filler = next(batch for batch in group.gather(filler) if batch is not None)
            outputs, error = self._round(ctx, piece, filler if sharded else None, hooks, for_chief)
            for data in group.collect(outputs) if for_chief else ():
                try:
                    self._take_in(data, file)
                except Exception as failure:  # noqa: BLE001  # As above.
                    error = error or failure

    def _round(
        self, ctx: EvaluationContext, piece: MicroBatch | None, filler: Any, hooks: Sequence[Hook], for_chief: bool
    ) -> tuple[torch.Tensor | None, Exception | None]:
        """A sharded model must run on every rank, so one without a piece runs `filler` and drops the outcome."""
        try:
            if piece:
                output = self._step(ctx, piece, hooks, None)
                if for_chief:
                    packed = wire.pack((output.predictions, output.targets, piece.examples), "a prediction or target")
                    return torch.frombuffer(bytearray().join(packed), dtype=torch.uint8), None
            elif filler is not None:
                self.forward(ctx.model, nested.to_device(filler, self.device), bool(hooks))
        except Exception as error:
            if filler is None:
                return None, error
            # The others are waiting inside the model, so there will be no next meeting.
            raise PeerError(f"the evaluation `{self.spec.label}` failed under fsdp: {explain(error)}") from error
        return None, None

    def _take_in(self, data: torch.Tensor | None, file: PredictionFile | None) -> None:
        """In the order of one process's batches, so that a metric with no rule for merging sees no difference."""
        if data is not None:
            predictions, targets, examples = nested.to_device(wire.unpack(data.numpy().data), self.device)
            self._tally.update(self._tally.unmerged, predictions, targets)
            if file:
                file.add(predictions, examples)
