"""Keeping a process's index of a run in step with the run's files, at a cost that does not grow with the run."""

import re
import threading
from collections.abc import Iterable, Mapping

from milepost.run.cache.index import Index
from milepost.run.checkpoints import StepFolders
from milepost.run.journal import Journal
from milepost.run.ledger import Ledger, RunPolicy, ledger_of
from milepost.run.records import Record, Records

NAMES_PER_LOOK = 64
"""Each look pays for this many names of the next listing. So a short run is listed every time, a long one rarely."""


class Refresher:
    """The journal tells it of changes at once. Listings find the rest, such as what a person did by hand."""

    def __init__(self, folders: StepFolders, records: Records, journal: Journal) -> None:
        self._folders, self._records, self._journal = folders, records, journal
        self.index, self.lock = Index(), threading.RLock()
        self.listings = 0
        self._looks: int | None = None
        """Since the last listing. None while one is due."""
        self._policy: RunPolicy | None = None
        self._awaited: dict[str, int] = {}
        """Paths to ask for, each with the listing until which it may yet come."""

    def distrust(self) -> None:
        """Have the next look list the run."""
        with self.lock:
            self._looks = None

    def look(self, policy: RunPolicy) -> None:
        """The caller holds the lock, and has just read `policy`."""
        looks, self._looks = self._looks, None  # A look that fails must not be built upon.
        size, before = len(self.index), self._policy
        # A trainer has begun or ended. Once an ending is seen, so must every checkpoint be.
        turned = before is None or (before.ending, before.header) != (policy.ending, policy.header)
        due = looks is None or turned or (looks + 1) * NAMES_PER_LOOK >= size
        long = size > NAMES_PER_LOOK and bool(policy.header)  # A run that was removed must not get a journal.
        news, whole = self._journal.changes(rejoin=due and long)
        if not whole and not due:
            more, _ = self._journal.changes(rejoin=long)
            news, due = news | more, True
        self._awaited |= {path: self.listings + 2 if coming else 0 for path, coming in news.items()}
        if due:
            self._list(policy)
        for path, until in list(self._awaited.items()):
            if self._ask_for(path, policy) or self.listings >= until:
                del self._awaited[path]
        self._policy, self._looks = policy, 0 if due or looks is None else looks + 1

    def _ask_for(self, path: str, policy: RunPolicy) -> bool:
        """Whether there is nothing more to wait for."""
        if match := re.fullmatch(r"checkpoints/([0-9]{1,18})", path):
            self.ask(step := int(match[1]), policy, ())
            return step in self.index.checkpoints
        if match := re.fullmatch(r"results/(\w[\w.-]*)/([0-9][\w.-]*\.json)", path):
            self.index.put_record(match[1], match[2], record := self._records.get(match[1], match[2]))
            return record is not None
        return True

    def ask(self, step: int, policy: RunPolicy, names: Iterable[str]) -> None:
        """Read a checkpoint by name, and what these evaluations have recorded of it."""
        index, checkpoint = self.index, self._folders.get(step)
        known = checkpoint or index.checkpoints.get(step)
        if known and not checkpoint:  # Once a deletion is seen, so must the result be that allowed it.
            names = {*names, *(name for name in policy.declared if not self._scored(name, step))}
        if known:
            for name in names:
                digests = [policy.scopes[name].digest]
                self._put(name, self._records.about(name, known, digests, index.files_at(name, step)))
        index.put_checkpoint(step, checkpoint)

    def evidence(self, policy: RunPolicy, steps: list[int]) -> Ledger:
        """A ledger of just what the deletion of `steps` rests on, with each file read anew.

        The records are listed too. The journal may have missed one, and not every name can be guessed.
        """
        with self.lock:
            saved, scored = self.index.grounds(policy, steps)
            files = {(name, step): self.index.files_at(name, step) for name in policy.scopes for step in scored}
            digests = {name: {scope.digest, *self.index.digests[name]} for name, scope in policy.scopes.items()}
        # A listing would take fewer requests, but cannot tell that a manifest was damaged since it was read.
        on_disk = {step: checkpoint for step in sorted(saved) if (checkpoint := self._folders.get(step))}
        records: dict[str, list[Record]] = {name: [] for name in policy.scopes}
        listed = {name: self._records.listed(name, scored) for name in policy.scopes}
        for (name, step), indexed in files.items():
            known = sorted({*indexed, *listed[name][step]})
            if step in on_disk:
                read = self._records.about(name, on_disk[step], digests[name], known).values()
            else:
                read = {file: self._records.get(name, file) for file in known}.values()
            records[name] += sorted(filter(None, read), key=lambda record: record.created)
        return ledger_of(policy, on_disk, records)

    def _scored(self, name: str, step: int) -> bool:
        return any(file.endswith(".result.json") for file in self.index.files_at(name, step))

    def _put(self, name: str, found: Mapping[str, Record | None]) -> None:
        for file, record in found.items():
            self.index.put_record(name, file, record)

    def _list(self, policy: RunPolicy) -> None:
        """A listing may be stale, so what it lacks is asked for by name."""
        index = self.index
        on_disk = self._folders.all([policy.ending.step] if policy.ending else [])
        for step in [step for step in index.checkpoints if step not in on_disk]:
            self.ask(step, policy, ())
        for step, checkpoint in on_disk.items():
            if checkpoint is not index.checkpoints.get(step):
                index.put_checkpoint(step, checkpoint)
        for name in {*policy.scopes, *index.records}:
            listed, known = self._records.files(name), index.records[name]
            if listed != known:
                self._put(name, {file: self._records.get(name, file) for file in known.keys() - listed.keys()})
                self._put(name, {file: record for file, record in listed.items() if record is not known.get(file)})
        self.listings += 1
