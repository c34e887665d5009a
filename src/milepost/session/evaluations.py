"""The evaluations of a training process, wherever each of them runs."""

import time
from collections.abc import Sequence

from milepost.errors import Interrupted
from milepost.evaluate import running
from milepost.evaluate.evaluation import Evaluation
from milepost.evaluate.evaluator import Evaluator
from milepost.evaluate.follow import drain
from milepost.notices import say
from milepost.run.directory import Run
from milepost.runtime import devices
from milepost.runtime.distributed.group import ALONE, Group
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.spec.specs import EvalSpec, RunConfig
from milepost.spec.task import Task
from milepost.state.proof import CheckpointLoader
from milepost.train.learner import Learner

_EVALUATOR_GRACE_SECS = 10.0


class Evaluations:
    """Every rank builds and tries them. The rest is for the chief, while it leads."""

    def __init__(
        self,
        run: Run,
        task: Task,
        config: RunConfig,
        specs: Sequence[EvalSpec],
        signals: StopSignals,
        place: Placement,
        group: Group,
    ) -> None:
        self._run, self._task, self._config, self.specs, self._signals = run, task, config, specs, signals
        self._place, self._group = place, group
        self._earlier: set[str] = set()
        self._evaluators: list[Evaluator[Evaluation]] = []
        self._sidecar = None
        if group.chief and (beside := self._those("sidecar")):
            from milepost.evaluate.sidecar import Sidecar

            self._sidecar = Sidecar(task, config, beside)  # It starts up while the trainer does.

    def _those(self, *when: str) -> list[EvalSpec]:
        return [spec for spec in self.specs if spec.when in when]

    def _open(self, specs: Sequence[EvalSpec], learner: Learner, group: Group) -> Evaluator[Evaluation]:
        evaluator = running.open_evaluator(
            self._run, self._task, self._config, specs, self._signals, guest=True, live=learner.model, group=group
        )
        self._evaluators.append(evaluator)
        return evaluator

    def try_out(self, learner: Learner) -> None:
        self._own = self._open(self._those("inline", "after"), learner, self._group)
        self._inline = [evaluation for evaluation in self._own.evaluations if evaluation.spec.when == "inline"]
        if self._sidecar:
            self._sidecar.await_trial(self._signals.check)

    def opened(self) -> None:
        self._earlier = self._run.records.setbacks()
        if self._sidecar:
            self._sidecar.go()
        if external := ", ".join(spec.label for spec in self._those("external")):
            listed = self._place.evaluator == "listed"
            say(f"{external} is left to {'the evaluator' if listed else f'`milepost evaluate {self._run} --follow`'}")

    def _relieved(self) -> bool:
        """A cluster's evaluator takes every evaluation, even one that the cluster's map does not list."""
        return self._place.evaluator != "none" and running.cluster_has_evaluator(self._run)

    def due(self) -> bool:
        return not self._signals.pending() and bool(self._own.due(self._inline)) and not self._relieved()

    def catch_up(self, *, urgent: bool = False) -> None:
        due = self._inline if urgent else self._own.due(self._inline)
        if due and not self._signals.pending() and not self._relieved():
            try:
                self._own.round(due)
            except Interrupted:  # The loop sees the signal too, and saves before it stops.
                return

    def signalled(self) -> bool:
        return running.signalled(self._group, self._signals)

    def _interrupt(self) -> None:
        running.check_signals(self._group, self._signals)

    def put_off(self, spec: EvalSpec) -> bool:
        return spec.when == "after" or (spec.when == "sidecar" and self._sidecar is not None and self._sidecar.gave_up)

    def finish(self, learner: Learner) -> None:
        """Training is over. Score all that is left, what had to wait for this, and what failed in an earlier call."""
        self._await_cluster_evaluator()
        self._finish(self._own)
        if self._sidecar:
            self._sidecar.finish(self._interrupt)
            ledger = self._run.ledger()
            left = [
                spec for spec in self._those("sidecar") if ledger.steps(spec.label, "waiting", "deferred", "failed")
            ]
            if left:
                self._finish(self._open(left, learner, ALONE))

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
        drain(evaluator, self._interrupt, deferred=False)
        for evaluation in evaluator.evaluations:
            evaluation.inherit_memory()
        drain(evaluator, self._interrupt, deferred=True)

    def conclude(self, learner: Learner) -> None:
        def loader(spec: EvalSpec) -> CheckpointLoader:
            device = devices.choose_device(spec.device or self._config.device)
            return CheckpointLoader(self._task, device, self._config.seed, learner.model)

        running.conclude(self._run, self._those("inline", "after", "sidecar"), loader)

    def close(self) -> None:
        for evaluator in self._evaluators:
            running.close(evaluator)
        if self._sidecar:
            self._sidecar.close()
