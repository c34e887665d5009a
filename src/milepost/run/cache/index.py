"""The ledger of a long run, kept up one change at a time. It touches no file.

The rules are those of `ledger.py`, applied to the step that changed. What is kept here is only order, and how far each
rule has got, so that a question costs in proportion to its answer.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from milepost.run.checkpoints import Checkpoint
from milepost.run.ledger import EvalStatus, Ledger, RunPolicy, Scope, State, ledger_of, statuses_of, superseded_in
from milepost.run.records import Record, Result
from milepost.run.rules import KeepBest

T = TypeVar("T")


class ByStep(Mapping[int, T]):
    """Oldest first, in whatever order it was filled."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self._items: dict[int, T] = {}

    def __getitem__(self, step: int) -> T:
        return self._items[step]

    def __iter__(self) -> Iterator[int]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def put(self, step: int, item: T | None) -> None:
        if item is not None:
            if step not in self._items:
                bisect.insort(self.steps, step)
            self._items[step] = item
        elif self._items.pop(step, None) is not None:
            del self.steps[bisect.bisect_left(self.steps, step)]

    def between(self, low: float, high: float) -> list[T]:
        """Both ends are left out."""
        steps = self.steps[bisect.bisect_right(self.steps, low) : bisect.bisect_left(self.steps, high)]
        return [self._items[step] for step in steps]

    def before(self, step: int) -> list[int]:
        """The nearest earlier step, if there is one."""
        place = bisect.bisect_left(self.steps, step)
        return self.steps[max(place - 1, 0) : place]


class _Column:
    """One evaluation, in one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.statuses: ByStep[EvalStatus] = ByStep()
        self.results: ByStep[Result] = ByStep()
        self.superseded: list[Result] = []
        self._superseded: dict[int, list[Result]] = {}
        self._groups: dict[tuple[State, frozenset[str]], ByStep[EvalStatus]] = defaultdict(ByStep)
        """The checkpoints on disk, by their state and the exporters that have seen them."""
        self._folds: dict[Hashable, tuple[int, Any]] = {}
        self._best: dict[KeepBest, list[Result]] = {}

    def update(self, step: int, checkpoint: Checkpoint | None, records: list[Record]) -> None:
        digest, until = self.scope
        old, old_results = self.statuses.get(step), self._ranked_at(step)
        new = statuses_of(records, digest, {step: checkpoint} if checkpoint else {}, until).get(step)
        self.statuses.put(step, new)
        if old:
            self._groups[old.state, frozenset(old.exported)].put(step, None)
        if new and checkpoint:
            self._groups[new.state, frozenset(new.exported)].put(step, new)
        if (result := new.result if new else None) != self.results.get(step):
            self.results.put(step, result)
            self._folds = {key: fold for key, fold in self._folds.items() if fold[0] < step}
        before, after = self._superseded.get(step, []), superseded_in(records, digest)
        if before != after:
            for gone in (item for item in before if item not in after):
                self.superseded.remove(gone)
            self.superseded += [item for item in after if item not in before]
            self._superseded[step] = after
        results = self._ranked_at(step)
        if any(item not in results for item in old_results):
            self._best = {}
        elif added := [item for item in results if item not in old_results]:
            self._best = {rule: rule.kept([*best, *added]) for rule, best in self._best.items()}

    def _ranked_at(self, step: int) -> list[Result]:
        return [item for item in (self.results.get(step), *self._superseded.get(step, ())) if item]

    def groups(self, *states: State) -> list[tuple[frozenset[str], list[int]]]:
        return [(seen, group.steps) for (state, seen), group in self._groups.items() if group and state in states]

    def gap(self) -> float:
        return min((steps[0] for _, steps in self.groups("waiting", "deferred")), default=math.inf)

    def fold(self, key: Hashable, advance: Callable[[T, list[Result]], T], start: T) -> T:
        gap, (reached, value) = self.gap(), self._folds.get(key, (-1, start))
        if gap <= reached:
            reached, value = -1, start
        if results := self.results.between(reached, gap):
            value = advance(value, results)
            self._folds[key] = results[-1].step, value
        return value  # type: ignore[no-any-return]

    def best(self, rule: KeepBest) -> list[Result]:
        if rule not in self._best:
            self._best[rule] = rule.kept([*self.results.values(), *self.superseded])
        return self._best[rule]


class Index:
    def __init__(self) -> None:
        self.checkpoints: ByStep[Checkpoint] = ByStep()
        self.records: dict[str, dict[str, Record]] = defaultdict(dict)
        """By evaluation and file."""
        self.digests: dict[str, set[str]] = defaultdict(set)
        """By evaluation, those that have had a result."""
        self._at: dict[tuple[str, int], dict[str, Record]] = defaultdict(dict)
        self._sound: ByStep[Checkpoint] = ByStep()
        self._columns: dict[str, dict[Scope, _Column]] = defaultdict(dict)
        self._doubtful: ByStep[Checkpoint] = ByStep()
        """Checkpoints that are not known to be owed or periodic. One that is stays so until something changes."""
        self._judged_by: RunPolicy | None = None

    def __len__(self) -> int:
        return len(self.checkpoints) + sum(map(len, self.records.values()))

    def put_checkpoint(self, step: int, checkpoint: Checkpoint | None) -> None:
        if checkpoint == self.checkpoints.get(step):
            return
        if checkpoint and self.checkpoints and step < self.checkpoints.steps[-1]:
            self._judged_by = None  # It may take the place of another as the first of its period.
        self.checkpoints.put(step, checkpoint)
        self._sound.put(step, None if checkpoint and checkpoint.damage else checkpoint)
        self._changed(step, self._columns)

    def put_record(self, name: str, file: str, record: Record | None) -> None:
        if record == self.records[name].get(file):
            return
        if old := self.records[name].pop(file, None):
            del self._at[name, old.step][file]
            self._changed(old.step, [name])
        if record:
            self.records[name][file] = self._at[name, record.step][file] = record
            if isinstance(record, Result):
                self.digests[name].add(record.digest)
            self._changed(record.step, [name])

    def files_at(self, name: str, step: int) -> list[str]:
        return list(self._at.get((name, step), ()))

    def _records_at(self, name: str, step: int) -> list[Record]:
        return sorted(self._at.get((name, step), {}).values(), key=lambda record: record.created)

    def _changed(self, step: int, names: Iterable[str]) -> None:
        self._doubtful.put(step, self._sound.get(step))
        for name in names:
            for column in self._columns[name].values():
                column.update(step, self.checkpoints.get(step), self._records_at(name, step))

    def _column(self, name: str, scope: Scope) -> _Column:
        if scope not in self._columns[name]:
            column = _Column(scope)
            for step in sorted({*self.checkpoints, *(record.step for record in self.records[name].values())}):
                column.update(step, self.checkpoints.get(step), self._records_at(name, step))
            self._columns[name][scope] = column
        return self._columns[name][scope]

    def view(self, policy: RunPolicy) -> "View":
        """It holds until the next change."""
        columns = {name: self._column(name, scope) for name, scope in policy.scopes.items()}
        return View(
            checkpoints=self.checkpoints,
            statuses={name: column.statuses for name, column in columns.items()},
            declared=policy.declared,
            retention=policy.retention,
            ending=policy.ending,
            superseded={name: column.superseded for name, column in columns.items()},
            index=self,
            policy=policy,
            columns=columns,
        )

    def _best(self, policy: RunPolicy) -> set[int]:
        view = self.view(policy)
        rules = ((column, rule) for name, column in view.columns.items() for rule in view.keep_rules(name))
        return {best.step for column, rule in rules for best in column.best(rule)}

    def grounds(self, policy: RunPolicy, steps: list[int]) -> tuple[set[int], set[int]]:
        """All that the deletion of `steps` rests on: the steps whose checkpoints matter, and those whose records do.

        A ledger of no more than these lets go of nothing that the whole one keeps, as each rule keeps the first few of
        something, and so keeps more for knowing of fewer rivals.
        """
        retention, scored = policy.retention, {*steps, *self._best(policy)}
        saved = {*scored, *self._sound.steps[-(retention.newest or 1) :]}
        if retention.every_steps or retention.every_hours:
            saved.update(*(self.checkpoints.before(step) + self._sound.before(step) for step in steps))
        return saved, scored

    def deletable(self, policy: RunPolicy) -> list[int]:
        newest = policy.retention.newest
        if not newest or len(self._sound) <= newest:
            return []
        if policy != self._judged_by:
            self._judged_by = policy
            for step, checkpoint in self._sound.items():
                self._doubtful.put(step, checkpoint)
        best = self._best(policy)
        steps = [old.step for old in self._doubtful.between(-1, self._sound.steps[-newest]) if old.step not in best]
        if not steps:
            return []
        saved, scored = self.grounds(policy, steps)
        checkpoints = {step: self.checkpoints[step] for step in sorted(saved) if step in self.checkpoints}
        records = {name: [item for step in scored for item in self._records_at(name, step)] for name in policy.scopes}
        free = set(ledger_of(policy, checkpoints, records).deletable())
        for step in steps:
            if step not in free:
                self._doubtful.put(step, None)
        return [step for step in steps if step in free]


@dataclass(frozen=True, kw_only=True)
class View(Ledger):
    """A ledger that gives the same answers without going through the whole run."""

    checkpoints: ByStep[Checkpoint]
    index: Index
    policy: RunPolicy
    columns: Mapping[str, _Column]

    def _of(self, name: str) -> _Column:
        return self.columns.get(name) or _Column(Scope(None))

    def newest(self) -> int:
        return max(self.checkpoints.steps[-1:], default=0)

    def steps(self, name: str, *states: State) -> list[int]:
        return sorted(step for _, steps in self._of(name).groups(*states) for step in steps)

    def first_result(self, name: str) -> Result | None:
        return next(iter(self._of(name).results.values()), None)

    def settled(self, name: str, after: int = -1) -> list[Result]:
        column = self._of(name)
        return column.results.between(after, column.gap())

    def fold(self, name: str, key: Hashable, advance: Callable[[T, list[Result]], T], start: T) -> T:
        return self._of(name).fold(key, advance, start)

    def unexported(self, name: str, exporters: Iterable[str]) -> list[int]:
        wanted = set(exporters)
        return sorted(step for seen, steps in self._of(name).groups("scored") if not wanted <= seen for step in steps)

    def deletable(self) -> list[int]:
        return self.index.deletable(self.policy)
