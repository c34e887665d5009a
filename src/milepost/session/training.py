"""`TrainingSession`: a run's guarantees, for any loop. It claims, saves, evaluates and ends the run."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

from milepost.errors import MilepostError, RunBusyError, explain
from milepost.notices import say, warn
from milepost.run.leases import Lease
from milepost.run.ledger import Ending, Ledger
from milepost.run.logs.events import open_events
from milepost.run.records import Result
from milepost.run.wiping import wipe
from milepost.runtime import resources
from milepost.session import header, premises, rerun
from milepost.session.evaluations import TrainerEvaluations
from milepost.session.progress import Progress
from milepost.session.rank_sync import RankSync
from milepost.session.resume import differences
from milepost.session.saver import Saver
from milepost.session.start import Start
from milepost.session.state import TrainingState
from milepost.spec.specs import DEFAULT_SAVE_SECS, EvalSpec
from milepost.tracking.hooks import trackers_of

WATCHED_STEPS = 32
"""The first steps of each call, in which the batches' shapes are compared."""


def undelivered(state: TrainingState, specs: Sequence[EvalSpec], ledger: Ledger) -> list[Result]:
    """For each evaluation, in step order."""
    new = (ledger.settled(spec.label, after=state.delivered.get(spec.label, 0)) for spec in specs)
    return [result for results in new for result in results if result.step <= state.step]


def deliver(state: TrainingState, results: Sequence[Result]) -> None:
    for result in results:
        state.delivered[result.name] = result.step
        state.on_result(result)


class TrainingSession:
    """Within its block, a loop calls `open`, then `after_step` and `save` until `stopping`, then `end` and `conclude`.

    Every rank makes the same calls and takes the same decisions. Only rank 0 touches the run's records.
    """

    def __init__(self, start: Start, state: TrainingState) -> None:
        """Tries the evaluations, and checks that the state can be saved. It writes nothing."""
        self._start, self._state, self._run, self._group = start, state, start.run, start.group
        self._config, origin = start.experiment.config, start.origin
        with contextlib.ExitStack() as stack:
            self._trackers, self._tracked = stack.enter_context(contextlib.ExitStack()), False
            self._differences = differences(state, origin.checkpoint) if origin.checkpoint else None
            self._evaluations = TrainerEvaluations(start, state, stack)
            self.saver = stack.enter_context(contextlib.closing(Saver(self._run, state, self._config, self._group)))
            self._stack = stack.pop_all()
        self._saved_stop = None if origin.foreign else state.resumed.get("stop")
        self._saved_events = {} if origin.foreign else state.resumed.get("events", {})
        state.resumed.clear()  # It holds a copy of the optimizer's tensors.
        self._saved_step = 0 if origin.foreign else state.step
        self._counted = state.step, state.epochs_done()
        """Where the interval to the next save began."""
        self._elapsed_before = origin.checkpoint.elapsed if origin.checkpoint else 0.0
        self._sync = RankSync(
            self._group, start.signals, state.ctx, each_step=bool(self._group.all_max(len(state.hook_names()))[0])
        )
        self._now = self._began = self._saved_at = self._next_poll = self._sync.now()
        self._lease: Lease | None = None
        self._steps_seen, self._rates, self._stops_in_vain = 0, premises.RateWatch(state), False
        self._stop: Ending | None = None
        self._progress: Progress | None = None
        """There is none unless this call trains."""
        self.is_open = False
        """From `open` to `end`, in a call that trains."""

    def __enter__(self) -> Self:
        self._stack.enter_context(self._start.signals)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._stack:
            if self.is_open:
                self.saver.close()  # A write that is under way is of a whole step, and is seen through.
                self.progress.close()
            if self.is_open and isinstance(error, Exception):
                cause = self._group.cause_of(error)
                message = explain(cause if isinstance(cause, Exception) else error)
                self.progress.note_attempt("failed", message)
                with contextlib.suppress(OSError, MilepostError):  # The disk may be the very thing that failed.
                    if self._lease:
                        self._lease.fence()
                        self._run.fail(self._state.step, message)
                    self.progress.flush()

    @property
    def progress(self) -> Progress:
        assert self._progress
        return self._progress

    def replaces_a_run(self) -> bool:
        return self._start.experiment.overwrite and self._group.run_on_chief(lambda: self._run.header() is not None)

    def has_ended(self) -> bool:
        """Whether an earlier call has ended the run, at the step that this one goes on from."""
        return self._group.run_on_chief(lambda: getattr(self._run.ending(), "step", None) == self._saved_step)

    def finished(self) -> bool:
        """Before `open`: whether an earlier call's reason to stop still holds under the state's limits."""

        def ask() -> dict[str, Any] | None:
            stop = None if self._start.experiment.overwrite else self._earlier_stop() or self._earlier_verdict()
            return dataclasses.asdict(stop) if stop else None

        fields = self._group.run_on_chief(ask)
        self._stop = Ending(**fields) if fields else None
        return self._stop is not None

    def _earlier_stop(self) -> Ending | None:
        """It holds until a limit is raised or the hooks change."""
        state, saved = self._state, self._saved_stop
        ending = None if self._start.origin.foreign else self._run.ending() or (Ending(**saved) if saved else None)
        if ending is None or ending.step != self._saved_step or ending.reason not in state.LASTING:
            return None
        other_hooks = ending.reason == "hook" and ending.limits["hooks"] != state.hook_names()
        return None if other_hooks or ending.is_raised_by(state.limits()) else ending

    def _earlier_verdict(self) -> Ending | None:
        step = self._state.step
        verdict = dataclasses.replace(self._run.ledger(), declared=header.declarations(self._start, step)).stop_verdict(
            step
        )
        return self._ending("early_stopping", verdict) if verdict else None

    def choose_probe(self) -> None:
        self.saver.choose_probe(self._start.origin.checkpoint)
        if self.saver.recipe:
            self._evaluations.begin_witness(self.saver.recipe)

    def open(self) -> bool:
        """Make the run this trainer's. False if it has finished, and these settings do not extend it."""
        state, run, group = self._state, self._run, self._group
        group.run_on_chief(self._claim)
        self._now = self._began = self._saved_at = self._next_poll = self._sync.now()
        self.finished()
        self._compare()
        if not group.run_on_chief(self._declare):
            self._start_trackers()
            return False
        ranks = f", on {group.size} ranks ({state.facts['stack']['distribute']})," if group.size > 1 else ""
        say(f"training {state.name} on {state.device}{ranks} in {run}")
        if not self._saved_step:
            premises.announce(self._start.experiment, state)
        self._check_stopping()
        self.saver.store_frozen(None if self._start.origin.foreign else self._start.origin.checkpoint, self._fence)
        events = open_events(run, "train", self._config.vdl_log_dir)
        if group.chief:
            events.rewind(self._saved_events, self._counted[0])
        self._progress, self.is_open = Progress(state, self._config, events, run.store, self._counted[0]), True
        self._start_trackers()
        return True

    def _start_trackers(self) -> None:
        """They end after all else has been recorded: late results, the test set's, or a failure."""
        if self._group.chief and not self._tracked:
            self._tracked = True
            for tracker in trackers_of(self._start.experiment):
                self._trackers.enter_context(tracker.following(str(self._run)))

    def _fence(self) -> None:
        if self._lease:
            self._lease.fence()

    def _check_stopping(self) -> None:
        for problem in () if self._stops_in_vain else premises.idle_stopping(self._start.experiment, self._state):
            self._stops_in_vain = True
            warn(problem)

    def _compare(self) -> None:
        if (found := self._differences) is None:
            return
        if self._state.step == self._saved_step and self.ending():
            with self._group.agreeing():
                if self._group.chief:
                    rerun.refuse_new_work(self._run, self._state, found.facts, found.probed)
        for warning in found.warnings:
            warn(warning)

    def _claim(self) -> None:
        start, run = self._start, self._run
        self._lease = self._stack.enter_context(run.claim_training())
        if start.experiment.overwrite:
            wipe(run)
        if list(run.checkpoints.all())[-1:] != start.newest:
            raise RunBusyError(f"another trainer wrote to {run} while this one was starting")
        for checkpoint in start.origin.passed_over:
            run.withdraw(checkpoint)

    def _declare(self) -> bool:
        run, ending, declared = self._run, self._run.ending(), header.declarations(self._start, self._state.step)
        if trains := not (ending and ending.step == self._state.step and self.ending()):
            run.reopen()
            run.abandon(self._saved_step)
        elif ending:
            say(f"the run finished at step {ending.step} ({ending.detail}), so there is nothing to train")
            rerun.say_what_is_unseen(self._state, ending)
        facts = (
            header.record_training(self._start, self._state) if trains else {}
        )  # Or it keeps the record that it has.
        run.write_header(declared=declared, retention=self._config.retention(), **facts)
        self._evaluations.opened()
        return trains

    def signalled(self) -> bool:
        return self._sync.signalled()

    def stopping(self) -> bool:
        return self.ending() is not None or self._sync.signalled()

    def ending(self) -> Ending | None:
        """Why the run is over, if it is."""
        if self._stop:
            return self._stop
        reached = self._state.limit_reached(self._elapsed_before + self._now - self._began)
        return self._ending(*reached) if reached else None

    def _ending(self, reason: str, detail: str) -> Ending:
        limits = {**self._state.limits(), "hooks": self._state.hook_names()}
        return Ending(step=self._state.step, reason=reason, detail=detail, limits=limits)

    def after_step(self, outputs: Sequence[Mapping[str, Any]]) -> bool:
        """Log, and every so often act on new results. Returns whether a save or a stop may be due.

        Saving is left to the loop, which knows where it can.
        """
        assert self._progress
        self._now = now = self._sync.beat()
        self._progress.record(outputs, now)
        if self._steps_seen < WATCHED_STEPS:
            self._steps_seen += 1
            self.saver.note_shapes()
            self._rates.look()
            if self._steps_seen == 1:  # Only now does a user's loop show its length.
                self._check_stopping()
        if self.save_due():
            return True
        if now >= self._next_poll:
            self.listen()
        return self._stop is not None or self._sync.signalled()

    def next_event(self) -> int:
        """The next step at which a log line, a summary or a save falls due. Ranks must beat at every step."""
        config, step = self._config, self._state.step
        periods = filter(None, (config.save_checkpoints_steps, config.save_summary_steps, config.log_step_count_steps))
        return min((step - step % each + each for each in periods), default=sys.maxsize) * (self._group.size == 1)

    def agree(self) -> None:
        """Have the ranks compare notes now, and not at their next beat."""
        self._now = self._sync.now()

    def save_due(self) -> bool:
        config, (step, epochs) = self._config, self._counted
        if self._sync.save_asked():
            return True
        if every := config.save_checkpoints_steps:
            return self._state.ctx.step // every > step // every
        if every := config.save_checkpoints_epochs:
            return self._state.epochs_done() // every > epochs // every
        return self._now - self._saved_at >= (config.save_checkpoints_secs or DEFAULT_SAVE_SECS)

    def save(self) -> None:
        """Checkpoint this step, unless that is done, and let inline evaluations score it."""
        self._save(scheduled=self.save_due())
        self.listen()

    def _save(self, *, scheduled: bool) -> None:
        state, progress = self._state, self.progress
        self._counted, state.ctx.save_request = (state.step, state.epochs_done()), False
        if state.step == self._saved_step:
            return
        self._written()
        for spec in self._evaluations.specs:
            if spec.max_backlog:
                with progress.waiting_for("evaluation"):
                    self._group.run_on_chief(functools.partial(self._evaluations.make_room, spec))
        self._now = self._sync.now()
        stop, elapsed = self.ending(), self._elapsed_before + self._now - self._began
        extra: Mapping[str, Any] = {"events": progress.flush(), "stop": stop and dataclasses.asdict(stop)}
        with progress.waiting_for("save"):
            self.saver.save(self._fence, extra, scheduled=scheduled, elapsed=elapsed)
        self._saved_step, self._saved_at = state.step, self._sync.now()

    def _written(self, wait: bool = True) -> None:
        with self.progress.waiting_for("save"):
            checkpoint = self.saver.collect(wait=wait)
        if checkpoint:
            self._evaluations.project_size(checkpoint.size)
            self._state.on_checkpoint(checkpoint)

    def listen(self) -> None:
        """Let inline evaluations run, and act on whatever results there now are."""
        self._written(wait=self._group.run_on_chief(self._evaluations.due))
        with self.progress.waiting_for("evaluation"):
            self._group.run_on_chief(self._evaluations.catch_up)
        self._rates.look()
        began = self._sync.now()
        if self._lease:
            self._lease.note["step"] = self._state.step
        self.progress.flush(wait=False)
        if (verdict := self._hear_results()) and not self._stop:
            self._stop = self._ending("early_stopping", verdict)
        self._now = now = self._sync.now()
        self._next_poll = now + max(self._run.poll_secs, min(200 * (now - began), 60))  # It costs 0.5% at most.

    def _hear_results(self) -> str | None:
        """Deliver the new results on every rank. Returns why the run should stop, if it should."""
        state, specs = self._state, self._evaluations.specs

        def read() -> tuple[list[dict[str, Any]], str | None]:
            with self._run.look() as ledger:
                return list(map(vars, undelivered(state, specs, ledger))), ledger.stop_verdict(state.step)

        results, verdict = self._group.run_on_chief(read) if specs else ([], None)
        deliver(state, [Result(**fields) for fields in results])
        return verdict

    def end(self) -> None:
        """Save, and record why training is over. If only a signal has stopped it, this raises `Interrupted`."""
        state, progress = self._state, self.progress
        ending = self._stop = self.ending()
        if ending:
            progress.finish()
        self._save(scheduled=False)
        self._written()
        if ending:
            self.listen()
        state.on_end()
        progress.flush()
        self.saver.close()
        progress.close()
        self.is_open = False
        if ending is None:
            progress.note_attempt("interrupted", "stopped by a signal")
            say(f"stopped by a signal at step {state.step}. Run the same command again to resume.")
            self._start.signals.check()
        elif self._lease:
            self._lease.fence()
            progress.note_attempt("finished", ending.detail)
            self._run.end(dataclasses.replace(ending, step=state.step))
            (warn if ending.reason == "end_of_data" else say)(f"finished at step {state.step}: {ending.detail}")

    def conclude(self) -> None:
        """See the evaluations and exports through, with the memory that training had. Raises if any has failed."""
        self._start.training_memory.close()
        resources.release_memory(self._state.device)
        self._group.run_on_chief(self._evaluations.finish)
        if self._progress:
            self._hear_results()
            self._progress.flush()
        if self._group.chief:
            self._evaluations.conclude()
            self._start.experiment.task.finish_run(self._start.experiment)
