"""The evaluator: it works through a run's backlog, and gives every checkpoint one result for each evaluation.

Inline, in a sidecar, afterwards or on another machine, this is the one class that does it. It holds no state that
matters, so any number of them can run, die and start again.
"""

import contextlib
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Generic, TypeVar

from milepost.errors import ConfigError, FormatError, PeerError, explain
from milepost.evaluate import watchdog
from milepost.evaluate.contract import Caching, EvaluationLike
from milepost.notices import alarm, say, warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run, claim_name
from milepost.run.ledger import EvalStatus, Ledger, State
from milepost.run.records import Cause, Failure

_UNREADABLE = "unreadable"
"""The digest of an evaluation whose data cannot be read through. Its failures are recorded under that."""

E = TypeVar("E", bound=EvaluationLike)


class Evaluator(Generic[E]):
    def __init__(self, run: Run, evaluations: Sequence[E], interrupt: Callable[[], None]) -> None:
        self.run, self.evaluations, self._interrupt = run, evaluations, interrupt
        self._digests: dict[str, str] = {}
        self._not_before = {
            evaluation.name: time.monotonic() + evaluation.spec.start_delay_secs for evaluation in evaluations
        }
        self.retry: Collection[str] = ()
        """Files of failures that get one more attempt, and of skips that get their first."""
        self.only: int | None = None
        """The one step that was asked for."""
        self.aside: Collection[str] = ()
        """Evaluations whose results are recorded, but do not take the place of the run's own under that name."""
        self.takes: Callable[[EvalStatus], bool] = lambda _: True
        """Which checkpoints are this evaluator's to try."""
        self._longest: dict[str, float] = {}
        self._created: float | None = None
        self._config: bytes | None = None

    def digest(self, evaluation: E) -> str:
        if evaluation.name not in self._digests:
            try:
                with watchdog.reported(f"reading the data of {evaluation.name}"):
                    self._adopt(evaluation.name, evaluation.digest())
            except Exception:  # noqa: BLE001  # Each attempt will meet the error again, and record it.
                self._adopt(evaluation.name, _UNREADABLE)
            else:
                self._score_exports(evaluation)
        return self._digests[evaluation.name]

    def _score_exports(self, evaluation: E) -> None:
        """After a change of data or settings, an export whose checkpoint is gone competes again on its own files."""
        digest = self._digests[evaluation.name]
        for exporter in evaluation.exporters:
            for step, export in self.run.exports(exporter).all().items():
                if export.evaluation_digest != digest and self._status(evaluation, step)[1] is None:
                    if any(
                        old.fingerprint == export.fingerprint for old in self.run.records.abandoned(evaluation.name)
                    ):
                        continue
                    try:
                        evaluation.score(export)
                    except PeerError:
                        raise
                    except Exception as error:  # noqa: BLE001  # It then stays as it is, unranked.
                        warn(f"{evaluation.name} cannot score the earlier export {export.path}: {explain(error)}")

    def _adopt(self, name: str, digest: str) -> None:
        self._digests[name] = digest
        if name not in self.aside and (current := self.run.records.current(name)) != digest:
            if current and _UNREADABLE not in (current, digest):
                say(f"the data, code or settings of {name} have changed, so its earlier results are kept but not used")
            self.run.records.make_current(name, digest)

    @contextlib.contextmanager
    def look(self, evaluations: Sequence[E] | None = None) -> Iterator[Ledger]:
        evaluations = self.evaluations if evaluations is None else evaluations
        while True:
            with self.run.look(self._digests) as ledger:
                created = ledger.policy.header.get("created")
                ready = created == self._created and all(item.name in self._digests for item in evaluations)
                if ready or not ledger.checkpoints:  # A digest may cost a pass over the data, so it waits for one.
                    yield ledger
                    return
            if created != self._created:
                self._meet_run(created)
            for evaluation in evaluations:
                self.digest(evaluation)

    def _meet_run(self, created: float | None) -> None:
        """For the first time, or after it was overwritten."""
        config = re.sub(rb"(?m)^(run|train):\n( .*\n)*", b"", self.run.config() or b"")
        if self._created is not None:
            if config != self._config:
                raise ConfigError(f"{self.run} was overwritten, with another task or data. Start its evaluator again.")
            warn(f"{self.run} was overwritten. The new run is scored on the data that this evaluator started with.")
            self._digests.clear()
        self._created, self._config = created, config

    def due(self, evaluations: Sequence[E]) -> list[E]:
        """Those whose delay and throttle allow a round now."""
        return [evaluation for evaluation in evaluations if time.monotonic() >= self._not_before[evaluation.name]]

    def _wanted(self, evaluation: E, status: EvalStatus | None, deferred: bool) -> bool:
        if status is None or not self.takes(status):
            return False
        if status.state == "failed":
            return status.failures[-1].file() in self.retry
        if status.state == "skipped" and status.skip:
            return self.only is not None or (not self._skips(evaluation) and status.skip.file() in self.retry)
        return status.state == "waiting" or (deferred and status.state == "deferred")

    @staticmethod
    def _skips(evaluation: E) -> bool:
        return evaluation.spec.latest_only or evaluation.spec.on_backlog == "skip"

    def backlog(self, ledger: Ledger, evaluation: E, deferred: bool = False) -> list[int]:
        statuses = ledger.statuses.get(evaluation.name, {})
        if self.only is None:
            asked: dict[State, object] = {"waiting": True, "deferred": deferred, "failed": self.retry}
            asked["skipped"] = self.retry and not self._skips(evaluation)
            steps = ledger.steps(evaluation.name, *(state for state, wanted in asked.items() if wanted))
        else:
            steps = [self.only] if self.only in ledger.checkpoints else []
        return [step for step in steps if self._wanted(evaluation, statuses.get(step), deferred)]

    def round(self, evaluations: Sequence[E], *, deferred: bool = False) -> None:
        """Take the whole backlog, oldest first. With `deferred`, training is over and what waited for that is due."""
        work, behind, unexported = [], [], []
        with self.look(evaluations) as ledger:
            for index, evaluation in enumerate(evaluations):
                if steps := self.backlog(ledger, evaluation, deferred):
                    self._not_before[evaluation.name] = time.monotonic() + evaluation.spec.throttle_secs
                work += [(step, index, ledger.checkpoints[step]) for step in steps]
                if len(steps) > 1 and not evaluation.spec.latest_only:
                    behind.append(evaluation)
                if ledger.unexported(evaluation.name, evaluation.exporters):
                    unexported.append(evaluation)
        for evaluation in unexported:
            evaluation.export(self.digest(evaluation))
        self._cache_data(behind, True)
        for step, index, checkpoint in sorted(work):
            evaluation = evaluations[index]
            self._interrupt()
            if self._skip_if_stale(evaluation, checkpoint) or self._take(evaluation, step, deferred):
                evaluation.export(self.digest(evaluation))
                self.run.clean_up(keep=self._still_wanted)
        self._cache_data(behind, False)

    @staticmethod
    def _cache_data(evaluations: Sequence[E], wanted: bool) -> None:
        for evaluation in evaluations:
            if isinstance(evaluation, Caching):
                evaluation.cache_data(wanted)

    def _skip_if_stale(self, evaluation: E, checkpoint: Checkpoint) -> bool:
        if not evaluation.spec.latest_only or self.only is not None:
            return False
        with self.run.look(self._digests) as ledger:
            stale = checkpoint.step < ledger.newest()
        if skipped := stale and self.run.skip(evaluation.name, checkpoint, "latest_only", self._digests):
            say(f"{evaluation.name} skips checkpoint {checkpoint.step}: there is a newer one, and latest_only is set")
        return skipped

    def _still_wanted(self) -> set[int]:
        """Retention knows only of the evaluations that the trainer declared, and this evaluator may have others."""
        with self.run.look(self._digests) as ledger:
            undeclared = self._digests.keys() - (ledger.declared.keys() - {*self.aside})
            return {step for name in undeclared for step in ledger.steps(name, "waiting", "deferred")}

    def _status(self, evaluation: E, step: int) -> tuple[Checkpoint | None, EvalStatus | None]:
        """Asked for by name, so that no hint can have the work done twice."""
        with self.run.look(self._digests, at=(evaluation.name, step)) as ledger:
            if ledger.policy.header.get("created") != self._created:  # The next round will meet the new run.
                return None, None
            return ledger.checkpoints.get(step), ledger.statuses[evaluation.name].get(step)

    def _take(self, evaluation: E, step: int, deferred: bool) -> bool:
        """Evaluate one checkpoint, unless another evaluator has it or has done it."""
        if (lease := self.run.leases.acquire(claim_name(evaluation.name, step))) is None:
            return False
        with lease:
            deaths, tried = lease.generation - 1, False
            while True:
                checkpoint, status = self._status(evaluation, step)
                if not (checkpoint and status and self._wanted(evaluation, status, deferred and not tried)):
                    break
                if tried:
                    time.sleep(0.1 * len(status.failures))
                tried = True
                if deaths >= evaluation.spec.max_attempts:
                    message = f"{deaths} evaluators in a row died on it: they crashed, or something killed them."
                    self._fail(evaluation, checkpoint, status, "died", message, "give up" if deferred else "defer")
                elif self._attempt(evaluation, checkpoint, status, deferred):
                    break
        return tried

    def _attempt(self, evaluation: E, checkpoint: Checkpoint, status: EvalStatus, deferred: bool) -> bool:
        try:
            what, usual = f"{evaluation.name} at step {checkpoint.step}", self._longest.get(evaluation.name, 0.0)
            with watchdog.reported(what, usual, " If it hangs, give it a time limit."):
                result = evaluation.score(checkpoint)
        except (FormatError, PeerError):
            raise
        except Exception as error:  # noqa: BLE001  # One checkpoint's failure must not block the rest, or training.
            if self.run.checkpoints.get(checkpoint.step) != checkpoint:
                return False  # It was deleted or saved anew meanwhile, which is no fault of its own.
            cause, detail = evaluation.diagnose(error)
            if cause == "memory":
                then = "give up" if deferred else "defer"
            elif cause in ("damaged", "mismatch"):
                then = "give up"
            else:
                then = "retry" if len(status.failures) + 1 < evaluation.spec.max_attempts else "give up"
            self._fail(evaluation, checkpoint, status, cause, explain(error), then, detail)
            return False
        self._longest[evaluation.name] = max(usual, result.seconds)
        if result.digest != self._digests[evaluation.name]:
            self._adopt(evaluation.name, result.digest)
        return True

    def _fail(
        self,
        evaluation: E,
        checkpoint: Checkpoint,
        status: EvalStatus,
        cause: Cause,
        message: str,
        then: Any,
        trace: str = "",
    ) -> None:
        failure = Failure(
            name=evaluation.name,
            step=checkpoint.step,
            checkpoint=checkpoint.fingerprint,
            digest=self._digests[evaluation.name],
            attempt=max((failure.attempt for failure in status.failures), default=0) + 1,
            cause=cause,
            message=message,
            then=then,
            traceback=trace,
            # It must come after the skip that it overrules, whatever the clock of the host that wrote that.
            created=max(time.time(), status.skip.created + 1 if status.skip else 0),
        )
        self.run.records.add(failure)
        outlook = {"retry": " It is tried again.", "defer": " It waits until training has ended.", "give up": ""}[then]
        (alarm if then == "give up" else warn)(
            f"{evaluation.name} failed at step {checkpoint.step}: {message}{outlook}"
        )
