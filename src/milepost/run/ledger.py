"""A run at one moment, as a value. The backlog, the best model and what may be deleted are pure functions of it."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from milepost.run.checkpoints import Checkpoint
from milepost.run.records import Exported, Failure, Record, Result, Skip
from milepost.run.rules import Declaration, Goal, KeepBest, PatienceState, Retention, usual_goal

T = TypeVar("T")
State = Literal["waiting", "deferred", "scored", "skipped", "failed"]
PAUSED = "paused"
"""The ending of a trial that a sweep has stopped. Any later call goes on from it."""


@dataclass(frozen=True, kw_only=True)
class Ending:
    step: int
    reason: str
    """`max_steps`, `max_epochs`, `max_secs`, `hook`, `early_stopping`, `end_of_data`, `paused` or `drained`.

    For a user's loop also `end_of_loop` or `break`.
    """
    detail: str = ""
    limits: Mapping[str, Any] = field(default_factory=dict)
    """The limits at the time. Raising one of them extends the run."""

    def is_raised_by(self, limits: Mapping[str, Any]) -> bool:
        given = {name: then for name in limits if (then := self.limits.get(name))}
        return any((limits[name] or math.inf) > then for name, then in given.items()) if given else any(limits.values())


class Scope(NamedTuple):
    """Which records of an evaluation count, and the last step that is owed one."""

    digest: str | None
    until: int | None = None


@dataclass(frozen=True, kw_only=True)
class RunPolicy:
    """All that a ledger holds beside checkpoints and records. It does not grow with the run."""

    declared: Mapping[str, Declaration]
    retention: Retention
    scopes: Mapping[str, Scope]
    ending: Ending | None = None
    header: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class EvalStatus:
    """Where one checkpoint stands with one evaluation."""

    result: Result | None = None
    skip: Skip | None = None
    failures: list[Failure] = field(default_factory=list)
    exported: set[str] = field(default_factory=set)

    @property
    def state(self) -> State:
        if self.result:
            return "scored"
        if self.skip and not (self.failures and self.failures[-1].created > self.skip.created):
            return "skipped"
        if not self.failures or self.failures[-1].then == "retry":
            return "waiting"
        return "deferred" if self.failures[-1].then == "defer" else "failed"

    @property
    def waits_for_memory(self) -> bool:
        return self.state == "deferred" and self.failures[-1].cause == "memory"


def statuses_of(
    records: Iterable[Record], digest: str | None, checkpoints: Mapping[int, Checkpoint], until: int | None = None
) -> dict[int, EvalStatus]:
    """By step, for every checkpoint that is on disk or has a record. `records` come oldest first."""
    relevant = [record for record in records if record.digest == digest or isinstance(record, Skip)]
    # A step can be trained twice, after damage. The weights that count are those on disk, or else the later ones.
    weights = {record.step: record.checkpoint for record in relevant}
    for step, checkpoint in checkpoints.items():
        if (until is None or step <= until) and not (checkpoint.damage and step in weights):
            weights[step] = checkpoint.fingerprint
    found = {step: EvalStatus() for step in sorted(weights)}
    for record in relevant:
        if record.checkpoint != weights[record.step]:
            continue
        status = found[record.step]
        if isinstance(record, Result):
            status.result = record
        elif isinstance(record, Skip):
            status.skip = record
        elif isinstance(record, Failure):
            status.failures = sorted([*status.failures, record], key=lambda failure: failure.attempt)
        elif isinstance(record, Exported):
            status.exported.update(record.exporters)
    return found


def superseded_in(records: Iterable[Record], digest: str | None) -> list[Result]:
    return [record for record in records if isinstance(record, Result) and record.digest != digest]


@dataclass(frozen=True, kw_only=True)
class Ledger:
    checkpoints: Mapping[int, Checkpoint]
    statuses: Mapping[str, Mapping[int, EvalStatus]]
    declared: Mapping[str, Declaration] = field(default_factory=dict)
    retention: Retention = field(default_factory=Retention)
    ending: Ending | None = None
    superseded: Mapping[str, Sequence[Result]] = field(default_factory=dict)
    """By evaluation, the results from before its data or settings changed."""

    def newest(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return max(self.checkpoints, default=0)

    def steps(self, name: str, *states: State) -> list[int]:
        """The checkpoints on disk that are in one of these states with an evaluation, oldest first."""
        found = self.statuses.get(name, {}).items()
        return [step for step, status in found if step in self.checkpoints and status.state in states]

    def results(self, name: str) -> list[Result]:
        return [status.result for status in self.statuses.get(name, {}).values() if status.result]

    def settled(self, name: str, after: int = -1) -> list[Result]:
        """Results in step order, up to the first checkpoint that still awaits one.

        Every reader sees a prefix of the same list, in whatever order the results came, and so reaches one verdict.
        """
        gap = min(self.steps(name, "waiting", "deferred"), default=math.inf)
        return [result for result in self.results(name) if after < result.step < gap]

    def fold(self, name: str, key: Hashable, advance: Callable[[T, list[Result]], T], start: T) -> T:
        """`start`, advanced over the settled results. They may come in parts, and `key` names the work so far."""
        return advance(start, settled) if (settled := self.settled(name)) else start

    def last_settled(self, name: str) -> Result | None:
        start: Result | None = None
        return self.fold(name, "last", lambda _, results: results[-1], start)

    def goal(self, name: str) -> Goal | None:
        """The declared one, or else the lowest loss, or else the first metric whose better direction is well known.

        There is none where a comparison function decides.
        """
        if (declaration := self.declared.get(name)) and (declaration.best or declaration.best_exporter):
            return declaration.best
        return usual_goal(tuple(first.metrics)) if (first := self.first_result(name)) else None

    def first_result(self, name: str) -> Result | None:
        return next(iter(self.results(name)), None)

    def keep_rules(self, name: str) -> list[KeepBest]:
        """`keep_best`, and one for the step that `status` marks, unless a best exporter has that in its care."""
        declaration, goal = self.declared.get(name, Declaration()), self.goal(name)
        marked = _keep_one(goal) if goal and not declaration.best_exporter else None
        return [rule for rule in (declaration.keep_best, marked) if rule]

    def unexported(self, name: str, exporters: Iterable[str]) -> list[int]:
        """Scored checkpoints that these exporters have not all seen yet."""
        wanted = set(exporters)
        return [step for step in self.steps(name, "scored") if not wanted <= self.statuses[name][step].exported]

    def stop_verdict(self, step: int) -> str | None:
        """Why a run that has come to `step` should stop, if it should."""
        verdicts = [
            (verdict[0], f"{name}: {verdict[1]}")
            for name, declaration in self.declared.items()
            if (rule := declaration.early_stopping)
            and (verdict := self.fold(name, rule, rule.advance, PatienceState()).verdict)
        ]
        return min(verdicts)[1] if verdicts and min(verdicts)[0] <= step else None

    def deletable(self) -> list[int]:
        """Checkpoints that no rule wants, oldest first."""
        wanted = set().union(*(rule(self) for rule in _KEEP_RULES))
        return [step for step in self.checkpoints if step not in wanted]


def ledger_of(
    policy: RunPolicy, checkpoints: Mapping[int, Checkpoint], records: Mapping[str, Sequence[Record]]
) -> Ledger:
    """`checkpoints` come oldest first, and so do the records of each step."""
    scopes = {name: policy.scopes[name] for name in records}
    return Ledger(
        checkpoints=checkpoints,
        statuses={
            name: statuses_of(records[name], digest, checkpoints, until) for name, (digest, until) in scopes.items()
        },
        declared=policy.declared,
        retention=policy.retention,
        ending=policy.ending,
        superseded={name: superseded_in(records[name], scope.digest) for name, scope in scopes.items()},
    )


def _newest(ledger: Ledger) -> set[int]:
    """At least one, so that a run can always resume. A damaged one takes no place, and is left for a person to see."""
    sound = [step for step, checkpoint in ledger.checkpoints.items() if not checkpoint.damage]
    return set(ledger.checkpoints) - set(sound[: -ledger.retention.newest] if ledger.retention.newest else ())


def _periodic(ledger: Ledger) -> set[int]:
    """The first checkpoint at or after each multiple. It stays the first, so the choice never changes."""
    firsts: dict[tuple[str, float], int] = {}
    steps, hours = ledger.retention.every_steps, ledger.retention.every_hours
    for step, checkpoint in ledger.checkpoints.items():
        if steps and step >= steps:
            firsts.setdefault(("steps", step // steps), step)
        if hours and checkpoint.elapsed >= hours * 3600:
            firsts.setdefault(("hours", checkpoint.elapsed // (hours * 3600)), step)
    return set(firsts.values())


@functools.cache
def _keep_one(goal: Goal) -> KeepBest:
    return KeepBest(goal.metric, goal.mode)


def _best(ledger: Ledger) -> set[int]:
    return {
        best.step
        for name in ledger.statuses
        for rule in ledger.keep_rules(name)
        for best in rule.kept([*ledger.results(name), *ledger.superseded.get(name, ())])
    }


def _owed(ledger: Ledger) -> set[int]:
    """Whatever awaits a result or an export. A failed evaluation does too, or it could not be retried."""
    return {
        step
        for name, declaration in ledger.declared.items()
        for step in ledger.steps(name, "waiting", "deferred", "failed")
        + ledger.unexported(name, declaration.exporters or ())
    }


_KEEP_RULES: tuple[Callable[[Ledger], set[int]], ...] = (_newest, _periodic, _best, _owed)
