"""The evaluations of a training process, wherever each of them runs."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

from milepost.errors import EvaluationError, Interrupted, explain, some
from milepost.evaluate import running, test_set
from milepost.evaluate.evaluation import Evaluation
from milepost.evaluate.evaluator import Evaluator
from milepost.evaluate.follow import drain
from milepost.notices import say, size_text, warn
from milepost.runtime.distributed.group import ALONE, Group
from milepost.session.start import Start
from milepost.session.state import TrainingState
from milepost.spec.experiment import listed
from milepost.spec.specs import EvalSpec

_EVALUATOR_GRACE_SECS = 10.0


class TrainerEvaluations:
    """Every rank builds and tries them. The rest is for rank 0, inside `run_on_chief`.

    Results reach training only through the run directory.
    """

    def __init__(self, start: Start, state: TrainingState, stack: contextlib.ExitStack) -> None:
        self._experiment, self._state, self._stack, self.specs = (
            start.experiment,
            state,
            stack,
            start.experiment.eval_specs,
        )
        self._run, self._place, self._group, self._signals = start.run, start.place, start.group, start.signals
        self._sidecar = start.sidecar
        self._earlier: set[str] = set()
        self._sized = False
        self._own = self._open(self._those("inline", "after"), start.group)
        self._inline = [evaluation for evaluation in self._own.evaluations if evaluation.spec.when == "inline"]
        self._tests = self._open_test(start)
        self._test_error: Exception | None = None
        if self._sidecar:
            self._sidecar.await_trial(self._signals.check)

    def _those(self, *when: str) -> list[EvalSpec]:
        return [spec for spec in self.specs if spec.when in when]

    def _open(self, specs: Sequence[EvalSpec], group: Group) -> Evaluator[Evaluation]:
        task, config, live = self._experiment.task, self._experiment.config, self._state.model
        with self._state.shielded():
            evaluator = running.open_evaluator(
                self._run, task, config, specs, self._signals, guest=True, live=live, group=group
            )
        self._stack.callback(running.close, evaluator)
        return evaluator

    def _open_test(self, start: Start) -> list[Evaluation]:
        """A score function gets no trial, which would be a second call."""
        task, config, specs = self._experiment.task, self._experiment.config, listed(self._experiment.test_spec)
        if not any(spec.score for spec in specs):
            return list(self._open(specs, start.group).evaluations) if specs else []
        with self._state.shielded():
            live = self._state.model
            return running.open_evaluations(self._run, task, config, specs, start.group, guest=True, live=live)

    def begin_witness(self, recipe: Mapping[str, Any]) -> None:
        with self._state.shielded():
            for evaluation in self._own.evaluations:
                evaluation.begin_witness(recipe)

    def opened(self) -> None:
        self._earlier = self._run.records.setbacks()
        if self._sidecar:
            self._sidecar.go(self._earlier)
        if external := ", ".join(spec.label for spec in self._those("external")):
            whom = f"`milepost evaluate {self._run} --follow`" if self._experiment.train_spec else "`mp.evaluate_run`"
            say(f"{external} is left to {'the evaluator' if self._place.evaluator == 'listed' else whom}")

    def _relieved(self) -> bool:
        """A cluster's evaluator takes every evaluation, even one that the cluster's map does not list."""
        return self._place.evaluator != "none" and running.cluster_has_evaluator(self._run)

    def due(self) -> bool:
        """Whether an inline evaluation would score the save that is under way."""
        return not self._signals.pending() and bool(self._own.due(self._inline)) and not self._relieved()

    def catch_up(self, *, urgent: bool = False) -> None:
        due = self._inline if urgent else self._own.due(self._inline)
        if due and not self._signals.pending() and not self._relieved():
            try:
                with self._state.shielded():
                    self._own.round(due)
            except Interrupted:  # The loop sees the signal too, and saves before it stops.
                return

    def make_room(self, spec: EvalSpec) -> None:
        """Hold an evaluation's backlog under its limit, by waiting for the evaluator or by skipping the oldest."""
        run, paused = self._run, False
        while spec.max_backlog and not running.signalled(self._group, self._signals) and not self._put_off(spec):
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
                say(f"training pauses at step {self._state.step} until {spec.label} catches up (max_backlog)")
            self.catch_up(urgent=True)
            if spec.when != "inline":
                time.sleep(run.poll_secs)

    def project_size(self, size: int) -> None:
        """Say once how much disk the checkpoints will take that must wait for the end of training."""
        names = [spec.label for spec in self.specs if self._put_off(spec)]
        if self._sized or not names or not self._group.chief:
            return
        self._sized = True
        last, steps = self._state.last_step(), list(self._run.checkpoints.all())
        every = steps[-1] - (steps[-2] if len(steps) > 1 else 0) if steps else 0
        count = len(steps) - (-(last - steps[-1]) // every) if last and every else None
        total = f"about {count} of them, {size_text(count * size)}" if count else f"{size_text(size)} each"
        say(f"checkpoints are kept until {', '.join(names)} has scored them, after training: {total}")

    def _interrupt(self) -> None:
        running.check_signals(self._group, self._signals)

    def _put_off(self, spec: EvalSpec) -> bool:
        """Whether this evaluation will get no result before training has ended."""
        return spec.when == "after" or (spec.when == "sidecar" and self._sidecar is not None and self._sidecar.gave_up)

    def finish(self) -> None:
        """Training is over. Score all that is left, what had to wait for this, and what failed in an earlier call."""
        self._await_cluster_evaluator()
        self._finish(self._own)
        if self._sidecar:
            self._sidecar.finish(self._interrupt)
            ledger = self._run.ledger()
            statuses = ((spec, ledger.statuses[spec.label].values()) for spec in self._those("sidecar"))
            if left := [spec for spec, each in statuses if any(status.waits_for_memory for status in each)]:
                evaluator = self._open(left, ALONE)
                evaluator.takes = lambda status: status.waits_for_memory  # Whatever crashes there must not do so here.
                self._finish(evaluator)
        for evaluation in self._tests:
            try:
                with self._state.shielded():
                    evaluation.inherit_memory()
                    test_set.score(self._run, evaluation)
            except Exception as error:  # noqa: BLE001  # `conclude` raises it, once the exports are done.
                self._test_error = error

    def _await_cluster_evaluator(self) -> None:
        """So that the chief can return the results. One that is not there is waited for only briefly."""
        expected = time.monotonic() + _EVALUATOR_GRACE_SECS * (self._place.evaluator == "listed")
        while self.specs:
            if not self._relieved():
                with self._run.look() as ledger:
                    if not any(ledger.steps(spec.label, "waiting", "deferred") for spec in self._those("external")):
                        return
                if time.monotonic() >= expected:
                    if self._place.evaluator == "listed":
                        say("the cluster's evaluator is not running. Checkpoints are kept until it scores them.")
                    return
            self._interrupt()
            time.sleep(self._run.poll_secs)

    def _finish(self, evaluator: Evaluator[Evaluation]) -> None:
        evaluator.retry = self._earlier
        with self._state.shielded():
            drain(evaluator, self._interrupt, deferred=False)
            for evaluation in evaluator.evaluations:
                evaluation.inherit_memory()
            drain(evaluator, self._interrupt, deferred=True)

    def conclude(self) -> None:
        experiment, specs = self._experiment, self._those("inline", "after", "sidecar")
        running.conclude(self._run, experiment.task, experiment.config, specs, live=self._state.model)
        for spec in self._those("sidecar"):
            if steps := self._run.ledger().steps(spec.label, "waiting"):
                raise EvaluationError(f"the sidecar has ended, and `{spec.label}` has no result for step {some(steps)}")
        if error := self._test_error:
            raise EvaluationError(f"the test set has no result: {explain(error)}. Run it again to retry.") from error
