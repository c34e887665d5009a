"""`epochs` and `batches`: the places in a user's loop where the session gets control, and how it resumes there.

A checkpoint is taken only before a batch or between two epochs, and only if the last batch ended an update. On
resuming, the program runs from its top. Loops that were over give nothing, and at the saved place all state is loaded
once more, which undoes whatever the code on the way has done a second time.
"""

import contextlib
import math
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from milepost.data.base import MicroBatch
from milepost.data.batching import Batching
from milepost.data.passes import Passes, open_passes
from milepost.errors import ConfigError
from milepost.notices import warn
from milepost.runtime import randomness
from milepost.session import premises
from milepost.session.facts import Facts, changes, with_data
from milepost.session.own_loop.state import LoopState
from milepost.session.start import Start
from milepost.session.training import WATCHED_STEPS, TrainingSession

_MOST_IDLE_BATCHES = 2000
_QUIET_SECS = 0.05
_OVERLAP = (
    "a loop over session.batches or session.epochs went on after another had begun. Give several loaders to one call, "
    "as in session.batches(zip(a, b)), and iterate over validation data directly."
)


class Loops:
    def __init__(self, start: Start, state: LoopState, session: TrainingSession, saved_facts: Facts | None) -> None:
        self._start, self._state, self._session, self._at, self._ctx = start, state, session, state.at, state.ctx
        self._saved_facts = saved_facts
        self._resuming = start.origin.checkpoint is not None
        """The program has yet to come to the saved place."""
        self._outer = self._inner = 0
        """The loops that this process has begun."""
        self._current: object = None
        """Stands for the inner loop that began last."""
        self.in_epoch = self._halted = self._probed = False
        self._futile = self._warned = False
        self._ended = self._resuming and session.has_ended()
        self._postponed = self._ended or session.replaces_a_run()
        """The run stays as it is until an update is made: a finished one may only repeat the batches after its last."""
        self._reason = "end_of_loop", "the loop has ended"
        self._handed: dict[int, Any] = {}
        self._recorded, self._idle, self._updates = state.step, 0, 0
        self._batch_began: float | None = None
        self._logged: list[Mapping[str, Any]] = []
        self._quiet = 0, 0.0
        """Before this step and time the session need not be told of a step, which would show beside a small model's."""

    def epochs(self, count: int, max_steps: int | None) -> Iterator[int]:
        return self._epochs(count, {"max_epochs": count, "max_steps": max_steps})

    def batches(self, data: Any, max_steps: int | None) -> Iterator[Any]:
        if self.in_epoch:
            self._state.bounds["max_steps"] = max_steps or self._state.bounds["max_steps"]
            yield from self._pass(data, looks_ahead=True)
            self._state.rewind_to(self._inner) if self._resuming else self._state.note_waypoint(self._inner)
            return
        if self._ended and self._outer + 1 == self._at.outer:  # If it gives no batch, it must be the data that it was.
            with contextlib.closing(open_passes(data, self._start.experiment.config.seed, self._start.group)) as passes:
                if (described := passes.describe()) == passes.describe():  # Or it has randomness of its own.
                    self._state.facts = with_data(self._state.facts, described)
        for _ in self._epochs(None if max_steps else 1, {"max_epochs": None, "max_steps": max_steps}):
            yield from self._pass(data, looks_ahead=False)
            if not self._at.index and not self._halted:
                self._halted, self._reason = True, ("end_of_data", "the training data ran out")

    def _epochs(self, count: int | None, bounds: dict[str, int | None]) -> Iterator[int]:
        state, at = self._state, self._at
        self._outer = own = self._outer + 1
        self._current, state.updates.in_a_loop = None, True
        if self._resuming and own < at.outer:
            return
        if own > at.outer or not at.inner:
            self._restore()
        self._settle()
        if own > at.outer:
            at.outer, at.epoch, at.inner, at.index = own, 0, 0, 0
        state.bounds, self._halted, self._reason = bounds, False, ("break", "the loop was left")
        self.in_epoch = True
        try:
            while (count is None or at.epoch < count) and (self._owes_an_epochs_end() or not self._over()):
                state.rewind_to(0) if self._resuming else state.note_waypoint(0)
                self._inner, self._current, before = 0, None, state.step
                yield at.epoch
                if self._outer != own:
                    raise ConfigError(_OVERLAP)
                self._resuming, self._futile = self._resuming or self._futile, False
                self._restore()
                self._settle()
                if self._halted:
                    break
                if state.step == before and not at.index and bounds["max_epochs"] and not self._warned:
                    self._warned = True
                    warn(f"epoch {at.epoch} had no batch. One pass uses an iterator up: make it anew for each.")
                if state.step > before + 1 and not self._inner and not self._warned:
                    self._warned = True
                    warn("this loop does not use session.batches, so it can save and stop only between epochs")
                at.epoch, at.epochs, at.inner, at.index, at.waypoints = at.epoch + 1, at.epochs + 1, 0, 0, {}
                if self._session.is_open and not at.mid_update:
                    self._session.agree()
                    self._pause()
        finally:
            self.in_epoch = self.in_epoch and self._outer != own
        self._restore()
        if self._reason[0] == "break":
            limit = "max_steps" if self._at_max_steps() else "max_epochs"
            self._reason = (
                (limit, f"{limit} is {bounds[limit]}") if bounds[limit] else ("end_of_loop", "the loop has ended")
            )
        if self._session.is_open:
            self._pause(saves=True)

    def _pass(self, data: Any, *, looks_ahead: bool) -> Generator[Any, None, None]:
        """With `looks_ahead`, a save that falls on the last batch waits until the code after this loop has run."""
        state, at, session, meter = self._state, self._at, self._session, self._state.meter
        self._inner += 1
        self._current = own = object()
        if self._halted or (self._resuming and self._inner < at.inner):
            return
        self._settle()
        if not self._resuming and not at.inner and self._at_max_steps():
            # The run was at its end, which only this call could tell. So the epoch's other code is undone.
            self._halted, self._futile = True, not session.is_open
            return
        if not self._resuming:
            at.inner, at.index, at.passes = self._inner, 0, at.passes + 1
        passes = self._passes(data)
        try:
            pieces = passes.read(at.passes - 1, at.index, state.marks.pop(at.inner, None))
            self._restore()
            state.entries.note_arrays("pass")
            if not session.is_open and self._over():
                self._halted = True
                return
            look, most = True, state.bounds["max_steps"] or math.inf
            while True:
                piece = None
                if look and self._is_pause_due():
                    state.hold()
                    if looks_ahead and not (piece := self._next(pieces)):
                        return
                    self._pause()
                    state.held = {}
                    if self._over():
                        self._halted = True
                        return
                if not (session.is_open or self._postponed):
                    self._open()
                began = time.perf_counter()
                if not (piece := piece or self._next(pieces)):
                    return
                meter.data_secs += time.perf_counter() - began
                meter.examples += piece.examples * self._ctx.ranks
                at.index, at.mid_update, self._batch_began = at.index + 1, True, began
                yield piece.batch
                if self._current is not own:
                    raise ConfigError(_OVERLAP)
                look = self._settle() or self._ctx.step >= most
        finally:
            state.held = {}
            kept = isinstance(data, Batching) or getattr(data, "persistent_workers", False)
            if looks_ahead and not kept and self._current is own:
                passes.close()  # So that the next epoch's workers see what was done to the dataset meanwhile.

    def _next(self, pieces: Iterator[MicroBatch]) -> MicroBatch | None:
        try:
            return next(pieces, None)
        except Exception:
            if self._ctx.ranks == 1 and self._session.signalled():  # It has killed the stream's workers too.
                if not self._at.mid_update:
                    self._pause()
                self._start.signals.check()
            raise

    def _passes(self, data: Any) -> Passes:
        state, inner, same = self._state, self._inner, self._handed.get(self._inner) is data
        if same and (
            isinstance(data, Batching) or not state.bounds["max_epochs"] or getattr(data, "persistent_workers", False)
        ):
            return state.data[inner]
        if inner in state.data:
            state.data[inner].close()
        self._handed[inner] = data
        state.data[inner] = passes = open_passes(data, self._start.experiment.config.seed, self._start.group)
        if inner == 1 and not same:
            state.facts = with_data(state.facts, described := passes.describe())
            premises.check_last_batch(state.model, described)
            then, self._saved_facts = self._saved_facts, None
            for change in changes(then, with_data(then, described)) if then else ():
                warn(f"since step {state.step}, {change}")
        return passes

    def _restore(self) -> None:
        if self._resuming and (checkpoint := self._start.origin.checkpoint):
            self._state.restore(checkpoint, self._start.experiment.config.seed, self._start.group, first=False)
            self._resuming = False

    def _open(self) -> None:
        self._start.signals.check()
        if self._session.open():
            self._session.listen()

    def _settle(self) -> bool:
        """Account for what the loop has done since the session last had control. True if a save or stop may be due."""
        state, session, ctx = self._state, self._session, self._ctx
        state.updates.next_batch()
        randomness.drop_hidden_state(state.device)
        now = time.perf_counter()
        if self._batch_began is not None:
            state.meter.step_secs += now - self._batch_began
            self._batch_began, self._idle = None, self._idle + 1
            ctx.step += not ctx.optimizers  # A loop that updates by hand takes a step with each batch.
            if self._idle == _MOST_IDLE_BATCHES:
                warn(f"no optimizer in state has stepped for {self._idle} batches, and nothing is saved until one does")
        if ctx.step == self._recorded or self._resuming:
            return False
        self._recorded, self._idle, self._at.mid_update = ctx.step, 0, False
        if self._updates <= WATCHED_STEPS:
            self._updates += 1
            self._quiet = 0, 0.0
            if self._updates > WATCHED_STEPS:
                state.calls.stop()
        if (
            ctx.step < self._quiet[0]
            and now < self._quiet[1]
            and not (self._start.signals.received or ctx.save_request)
        ):
            return False
        if not self._probed:
            self._after_first_update()
        if not session.is_open:
            self._open()
        if not (due := self._report()):
            self._quiet = session.next_event(), now + _QUIET_SECS
        return due

    def _report(self) -> bool:
        logged, self._logged = self._logged, []
        return self._session.after_step(logged)

    def _after_first_update(self) -> None:
        saver, experiment, self._probed = self._session.saver, self._start.experiment, True
        self._state.entries.check_schedulers()
        self._session.choose_probe()
        premises.check_modes(self._state)
        if self._ctx.is_chief and any(item.formats for spec in experiment.eval_specs for item in spec.all_exporters):
            if saver.recipe is None:
                raise ConfigError("an ONNX or .pt2 export is traced on the probe, and this run has none")
            experiment.task.serving(self._state.model, saver.recipe["batch"])

    def _at_max_steps(self) -> bool:
        most = self._state.bounds["max_steps"]
        return most is not None and self._ctx.step >= most

    def _owes_an_epochs_end(self) -> bool:
        """`max_steps` cut an epoch short, and the code after its inner loop may matter to a loop that follows."""
        return self._resuming and not self._ended and self._at_max_steps()

    def _over(self) -> bool:
        session = self._session
        return self._at_max_steps() or (session.ending() is not None if session.is_open else session.finished())

    def _is_pause_due(self) -> bool:
        session = self._session
        return (
            session.is_open and not self._at.mid_update and (session.save_due() or session.signalled() or self._over())
        )

    def _pause(self, *, saves: bool = False) -> None:
        """At a place that the loop can resume from."""
        session = self._session
        if not session.is_open:
            self._start.signals.check()
            return
        if saves or session.save_due() or self._over():
            session.save()
        if session.signalled() and not session.ending():
            session.end()

    def log(self, values: Mapping[str, Any]) -> None:
        """A batch's values are averaged over the steps of a log line. Any other is written as it is."""
        if self._batch_began is not None:
            self._logged.append(values)
        elif not self._resuming:
            for name, value in values.items():
                self._ctx.log(name, value)

    def finish(self) -> None:
        """The block has ended, other than by an error."""
        self._restore()
        self._settle()
        self._state.reason = self._reason
        if self._session.is_open or self._session.open():
            self._report()
            self._session.end()
        self.close()
        last = self._start.run.checkpoints.get(self._state.step) if self._ctx.is_chief else None
        if last and self._state.has_unsaved_parameters(last):
            warn(f"the model has changed since checkpoint {last.step} without a step, and that change is not saved")
        self._session.conclude()
        self._start.signals.check()

    def close(self) -> None:
        for passes in self._state.data.values():
            passes.close()
