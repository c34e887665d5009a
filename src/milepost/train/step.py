"""One step of Milepost's loop: a batch, the hooks, and the update."""

import math
import time
from collections.abc import Callable, Sequence

from milepost.data import nested
from milepost.data.base import MicroBatch
from milepost.errors import ConfigError
from milepost.runtime import randomness
from milepost.train.state import TaskState


class Stepper:
    def __init__(self, state: TaskState) -> None:
        """Training starts, or resumes, here."""
        self.state = state
        last, frozen = state.last_step(), state.spec.freeze_last_steps
        self._frozen_from = last - frozen if frozen and last else math.inf
        state.start()

    def advance(self, stopping: Callable[[], bool] = lambda: False) -> bool:
        """Take one step. False if the data gave the end of an epoch instead."""
        state = self.state
        epoch = state.ctx.epoch = state.source.epoch
        stepped = self._step(stopping)
        if state.source.epoch > epoch:
            for hook in state.hooks:
                hook.after_epoch(state.ctx)
        return stepped

    def _step(self, stopping: Callable[[], bool]) -> bool:
        state, ctx, began = self.state, self.state.ctx, time.perf_counter()
        try:
            pieces = state.source.next()
        except Exception:
            if state.strategy.group.size > 1 or not stopping():  # No rank may leave a step alone.
                raise
            return False  # The signal has killed the stream's workers too. What has been trained is still saved.
        if pieces is None:
            return False
        if state.device.type != "cpu":
            pieces = [MicroBatch(nested.to_device(batch, state.device), examples) for batch, examples in pieces]
            randomness.drop_hidden_state(state.device)
        fetched = time.perf_counter()
        self._before_update()
        ctx.batch = pieces[-1].batch
        for call in state.hooks.before_step:
            call(ctx)
        if ctx.batch is not pieces[-1].batch:
            if len(pieces) > 1:
                raise ConfigError("a hook cannot replace ctx.batch where there are micro-batches. Use collate_fn.")
            pieces = [MicroBatch(ctx.batch, pieces[0].examples)]
        self._update(pieces)
        for call in state.hooks.after_step:
            call(ctx)
        meter = state.meter
        for piece in pieces:
            meter.examples += piece.examples * state.strategy.group.size
        meter.data_secs += fetched - began
        meter.step_secs += time.perf_counter() - began
        return True

    def _before_update(self) -> None:
        self.state.optimizers.advance(self.state.ctx.step, self.state.ctx.epoch)

    def _update(self, pieces: Sequence[MicroBatch]) -> None:
        state, ctx = self.state, self.state.ctx
        if ctx.step >= self._frozen_from:
            ctx.outputs = state.dry_runs.frozen_step(pieces, ctx.step + 1)
        else:
            if state.average:
                state.average.take_thawed()
            ctx.outputs = state.updater.step(pieces, ctx.step + 1, ctx.epoch)
            if state.average and not state.updater.skipped_in_a_row:
                state.average.update()
        ctx.step += 1
