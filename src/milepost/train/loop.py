"""The training loop."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from milepost.errors import MilepostError, RunBusyError, explain
from milepost.notices import say, size_text, warn
from milepost.run.directory import Run
from milepost.run.leases import Lease
from milepost.run.ledger import Ending
from milepost.run.logs import visualdl
from milepost.run.logs.events import open_events
from milepost.run.records import Result
from milepost.run.rules import Declaration
from milepost.runtime.signals import StopSignals
from milepost.session.progress import Progress
from milepost.session.rank_sync import RankSync
from milepost.session.resume import find_origin, resume
from milepost.session.saver import Saver
from milepost.spec.specs import DEFAULT_SAVE_SECS, EvalSpec
from milepost.train.learner import Learner


class Evaluations(Protocol):
    """What the loop needs of evaluation. Results reach it only through the run directory.

    The chief alone asks, while it leads.
    """

    specs: Sequence[EvalSpec]

    def due(self) -> bool:
        """Whether an inline evaluation would score the save that is under way."""

    def catch_up(self, *, urgent: bool = False) -> None:
        """Run the inline evaluations that are due."""

    def signalled(self) -> bool:
        """Whether any rank has had a stop signal."""

    def put_off(self, spec: EvalSpec) -> bool:
        """Whether this evaluation will get no result before training has ended."""


class Trainer:
    """Every rank runs the loop and takes the same decisions. Only the chief touches the run's records."""

    def __init__(
        self, run: Run, learner: Learner, evaluations: Evaluations, signals: StopSignals, afresh: bool
    ) -> None:
        """Builds or restores all state, and writes nothing."""
        self._run, self.learner, self._evaluations, self._signals = run, learner, evaluations, signals
        self._group = group = learner.group
        if learner.config.vdl_log_dir:
            visualdl.record_class()
        self._seen = [] if afresh or not group.chief else list(run.checkpoints.all())[-1:]
        self.origin = origin = find_origin(run, learner.spec.resume, group, afresh=afresh)
        state: Mapping[str, Any] = {}
        if origin.checkpoint:
            state = resume(learner, origin.checkpoint)
        else:
            learner.begin()
        # Only these are kept: the rest holds a copy of the optimizer's tensors.
        self._saved_stop, self._saved_events = state.get("stop"), {} if origin.foreign else state.get("events", {})
        self._saver = Saver(run, learner)
        if afresh and group.run_on_chief(
            lambda: run.header() is not None
        ):  # A run is not deleted for a program that cannot take a step.
            learner.try_loss()
        self._saved_step = 0 if origin.foreign else learner.step
        self._saved_epoch = learner.source.epoch
        self._elapsed_before = origin.checkpoint.elapsed if origin.checkpoint else 0.0
        self._pulse = RankSync(group, signals, learner.ctx, each_step=bool(learner.spec.hooks))
        self._began = self._saved_at = self._next_poll = time.monotonic()
        self._lease: Lease | None = None
        self._limits = {**learner.spec.limits(), "hooks": [type(hook).__name__ for hook in learner.hooks]}
        self._stop: Ending | None = None
        self._sized = False

    def take_over(self, lease: Lease, declared: Mapping[str, Declaration]) -> bool:
        """For the chief: make the run this trainer's. False if it has finished, and these settings do not extend it."""
        run, learner, self._lease = self._run, self.learner, lease
        if list(run.checkpoints.all())[-1:] != self._seen:
            raise RunBusyError(f"another trainer wrote to {run} while this one was starting")
        for checkpoint in self.origin.passed_over:
            run.withdraw(checkpoint)
        self._began = time.monotonic()
        self._stop = self._earlier_stop()
        self._note_verdict(dataclasses.replace(run.ledger(), declared=declared).stop_verdict(learner.step))
        if (ending := run.ending()) and ending.step == learner.step and self._stop_reason(self._began):
            say(f"the run finished at step {ending.step} ({ending.detail}), so there is nothing to train")
            return False
        run.reopen()
        return True

    def train(self) -> None:
        run, learner, lease, group = self._run, self.learner, self._lease, self._group
        ranks = f", on {group.size} ranks ({learner.config.train_distribute})," if group.size > 1 else ""
        say(f"training {type(learner.task).__name__} on {learner.device}{ranks} in {run}")
        if stop := group.broadcast(self._stop and dataclasses.asdict(self._stop)):
            self._stop = Ending(**stop)
        self._began = self._saved_at = self._next_poll = self._pulse.now()
        events = open_events(run, "train", learner.config.vdl_log_dir)
        if lease:
            events.rewind(self._saved_events, learner.step)
        self._progress = Progress(learner, events, run.store)
        try:
            with contextlib.closing(self._progress), contextlib.closing(self._saver):
                ending = self._loop()
        except Exception as error:
            self._progress.note_attempt("failed", explain(error))
            with contextlib.suppress(OSError, MilepostError):  # The disk may be the very thing that failed.
                if lease:
                    lease.fence()
                    run.fail(learner.step, explain(error))
                self._progress.flush()
            raise
        finally:
            learner.source.close()
        if ending is None:
            self._progress.note_attempt("interrupted", "stopped by a signal")
            say(f"stopped by a signal at step {learner.step}. Run the same command again to resume.")
            self._signals.check()
        elif lease:
            lease.fence()
            self._progress.note_attempt("finished", ending.detail)
            run.end(ending)
            (warn if ending.reason == "end_of_data" else say)(f"finished at step {ending.step}: {ending.detail}")

    def deliver_late_results(self) -> None:
        self._hear_results()
        self._progress.flush()

    def _loop(self) -> Ending | None:
        learner, progress, pulse = self.learner, self._progress, self._pulse
        learner.start()
        now = self._listen()
        while (ending := self._stop_reason(now)) is None and not pulse.signalled():
            stepped = learner.advance(pulse.signalled)
            now = pulse.beat()
            if stepped:
                progress.record(now)
            if self._save_due(now):
                self._save(scheduled=True)
                self._listen()
            elif now >= self._next_poll:
                self._listen()
        self._stop = ending
        if ending:
            progress.finish()
        self._save(scheduled=False)
        self._written()
        if ending:
            self._listen()
        for hook in learner.hooks:
            hook.end(learner.ctx)
        progress.flush()
        return ending

    def _ending(self, reason: str, detail: str) -> Ending:
        return Ending(step=self.learner.step, reason=reason, detail=detail, limits=self._limits)

    def _stop_reason(self, now: float) -> Ending | None:
        learner, spec = self.learner, self.learner.spec
        if self._stop:
            return self._stop
        if (request := learner.ctx.stop_request) is not None:
            return self._ending("hook", request or "a hook asked to stop")
        if spec.max_steps and learner.step >= spec.max_steps:
            return self._ending("max_steps", f"max_steps is {spec.max_steps}")
        if spec.max_epochs and learner.source.epoch >= spec.max_epochs:
            return self._ending("max_epochs", f"max_epochs is {spec.max_epochs}")
        if spec.max_secs and self._elapsed_before + now - self._began >= spec.max_secs:
            return self._ending("max_secs", f"max_secs is {spec.max_secs:g}")
        if learner.source.exhausted:
            return self._ending("end_of_data", "the training data ran out, and input_fn gave no more")
        return None

    def _earlier_stop(self) -> Ending | None:
        """A stop that the state alone would not repeat. It holds until a limit is raised or the hooks change."""
        saved = self._saved_stop
        ending = None if self.origin.foreign else self._run.ending() or (Ending(**saved) if saved else None)
        if (
            ending is None
            or ending.step != self.learner.step
            or ending.reason not in ("hook", "max_secs", "max_epochs", "end_of_data")
        ):
            return None
        other_hooks = ending.reason == "hook" and ending.limits["hooks"] != self._limits["hooks"]
        return None if other_hooks or ending.is_raised_by(self.learner.spec.limits()) else ending

    def _note_verdict(self, verdict: str | None) -> None:
        if verdict and not self._stop:
            self._stop = self._ending("early_stopping", verdict)

    def _save_due(self, now: float) -> bool:
        config = self.learner.config
        if steps := config.save_checkpoints_steps:
            return self.learner.step % steps == 0
        if epochs := config.save_checkpoints_epochs:
            return self.learner.source.epoch // epochs > self._saved_epoch // epochs
        return now - self._saved_at >= (config.save_checkpoints_secs or DEFAULT_SAVE_SECS)

    def _save(self, *, scheduled: bool) -> None:
        learner = self.learner
        self._saved_epoch = learner.source.epoch
        if learner.step == self._saved_step:
            return
        self._written()
        for spec in self._evaluations.specs:
            if spec.max_backlog:
                with self._progress.waiting_for("evaluation"):
                    self._group.run_on_chief(functools.partial(self._make_room, spec))
        now = self._pulse.now()
        stop = self._stop_reason(now)
        extra = {"events": self._progress.flush(), "stop": dataclasses.asdict(stop) if stop else None}
        fence = self._lease.fence if self._lease else lambda: None
        with self._progress.waiting_for("save"):
            self._saver.save(fence, extra, scheduled=scheduled, elapsed=self._elapsed_before + now - self._began)
        self._saved_step, self._saved_at = learner.step, self._pulse.now()

    def _written(self, wait: bool = True) -> None:
        with self._progress.waiting_for("save"):
            checkpoint = self._saver.collect(wait=wait)
        if checkpoint:
            self._project_size(checkpoint.size)
            for hook in self.learner.hooks:
                hook.on_checkpoint(self.learner.ctx, checkpoint)

    def _listen(self) -> float:
        """Let inline evaluations run, and act on whatever results there now are. Returns the time."""
        self._written(wait=self._group.run_on_chief(self._evaluations.due))
        with self._progress.waiting_for("evaluation"):
            self._group.run_on_chief(self._evaluations.catch_up)
        began = self._pulse.now()
        if self._lease:
            self._lease.note["step"] = self.learner.step
        self._progress.flush(wait=False)
        self._note_verdict(self._hear_results())
        now = self._pulse.now()
        self._next_poll = now + max(self._run.poll_secs, min(200 * (now - began), 60))  # It costs 0.5% at most.
        return now

    def _hear_results(self) -> str | None:
        """Deliver the new results on every rank. Returns why the run should stop, if it should."""

        def read() -> tuple[list[dict[str, Any]], str | None]:
            with self._run.look() as ledger:
                new = self.learner.feedback.undelivered(ledger)
                return list(map(vars, new)), ledger.stop_verdict(self.learner.step)

        results, verdict = self._group.run_on_chief(read) if self._evaluations.specs else ([], None)
        self.learner.feedback.deliver([Result(**fields) for fields in results])
        return verdict

    def _make_room(self, spec: EvalSpec) -> None:
        """Hold an evaluation's backlog under its limit, by waiting for the evaluator or by skipping the oldest."""
        run, paused = self._run, False
        while spec.max_backlog and not self._evaluations.signalled() and not self._evaluations.put_off(spec):
            with run.look() as ledger:
                waiting = [ledger.checkpoints[step] for step in ledger.steps(spec.label, "waiting")]
            if (excess := len(waiting) + 1 - spec.max_backlog) <= 0:
                return
            if spec.on_backlog == "skip":
                for checkpoint in waiting:
                    if excess and run.skip(spec.label, checkpoint, f"max_backlog is {spec.max_backlog}"):
                        warn(f"{spec.label} skips checkpoint {checkpoint.step}: its backlog is at max_backlog")
                        excess -= 1
                return
            if not paused:
                paused = True
                say(f"training pauses at step {self.learner.step} until {spec.label} catches up (max_backlog)")
            self._evaluations.catch_up(urgent=True)
            if spec.when != "inline":
                time.sleep(run.poll_secs)

    def _project_size(self, size: int) -> None:
        """Say once how much disk the checkpoints will take that must wait for the end of training."""
        names = [spec.label for spec in self._evaluations.specs if self._evaluations.put_off(spec)]
        if self._sized or not names or not self._group.chief:
            return
        self._sized = True
        last, steps = self.learner.last_step(), list(self._run.checkpoints.all())
        every = steps[-1] - (steps[-2] if len(steps) > 1 else 0) if steps else 0
        count = len(steps) - (-(last - steps[-1]) // every) if last and every else None
        total = f"about {count} of them, {size_text(count * size)}" if count else f"{size_text(size)} each"
        say(f"checkpoints are kept until {', '.join(names)} has scored them, after training: {total}")
