"""One run directory, and the operations that trainers, evaluators and readers share."""

import contextlib
import dataclasses
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NotRequired, TypedDict

from milepost.errors import ConfigError, DamagedError, RunBusyError, SettingError, some
from milepost.notices import say
from milepost.run import checkpoints, documents, journal, layout
from milepost.run.cache.index import View
from milepost.run.cache.refresh import Refresher
from milepost.run.checkpoints import Checkpoint, StepFolders
from milepost.run.layout import CONFIG, ENDED, FAILED, HEADER
from milepost.run.leases import LIFETIME_SECS, Clock, Lease, Leases
from milepost.run.ledger import Ending, Ledger, RunPolicy, Scope, ledger_of
from milepost.run.records import Failure, Records, Result, Skip
from milepost.run.rules import Declaration, Retention
from milepost.run.sweeps.record import runs_of_trial
from milepost.storage import ownership
from milepost.storage.files import Files
from milepost.storage.opening import open_files

TRAINER = "trainer"
WATCHER = "watcher."
CLEAN_UP = "clean-up"
OVERWRITTEN = "watched/overwritten"


class _Settings(TypedDict, total=False):
    run: dict[str, Any]
    task: dict[str, Any]
    train: dict[str, Any]
    eval: dict[str, dict[str, Any]]


class _Watched(TypedDict):
    directory: str
    pattern: NotRequired[str | None]


class _Change(TypedDict):
    step: int
    text: str


class _Header(TypedDict, total=False):
    changes: list[_Change]
    created: float
    evaluations: dict[str, dict[str, Any]]
    retention: dict[str, Any]
    settings: _Settings
    resumed_from: dict[str, Any]
    watched: _Watched


class _Failed(TypedDict):
    step: int
    message: str


def claim_name(evaluation: str, step: int) -> str:
    return f"score.{evaluation}.{step}"


def events_folder(evaluation: str) -> str:
    return "eval" if evaluation == "eval" else f"eval_{evaluation}"


class Run:
    """Opening a run reads and writes nothing."""

    def __init__(self, location: str | os.PathLike[str] | Files, clock: Clock | None = None) -> None:
        self.store = location if isinstance(location, Files) else open_files(location)
        self.owned = self.store
        """For the files that only the trainer writes. It refuses a trainer that has lost its claim."""
        self.checkpoints = StepFolders(self.store, "checkpoints")
        self.journal = journal.Journal(self.store)
        self.records = Records(self.store, self.journal)
        self.leases = Leases(self.store, clock)
        self.poll_secs = 0.25 if self.store.local_path() else 2.0
        self._refresher = Refresher(self.checkpoints, self.records, self.journal)
        self._cleaning, self._swept_at = threading.Lock(), 0
        self._overwrites: dict[str, int] = {}
        self._created: float | None = None

    def __str__(self) -> str:
        return self.store.url()

    def header(self) -> dict[str, Any] | None:
        return documents.read(self.store, HEADER, shape=_Header)

    def created(self) -> float | None:
        """It changes when the run is overwritten."""
        return (documents.read(self.store, HEADER) or {}).get("created")

    def require(self) -> dict[str, Any]:
        if (header := self.header()) is None:
            if layout.is_sweep(self.store):
                raise ConfigError(f"{self} holds a sweep. Name one of its trials, which `milepost status` lists.")
            if runs := runs_of_trial(self.store):
                raise ConfigError(f"{self} holds a run for each fold and seed. Name one, such as {runs[0]}.")
            raise ConfigError(f"{self} is not a Milepost run: it has no {HEADER}")
        return header

    def config(self) -> bytes | None:
        """The resolved config, if the run has one. Any other file of that name is the user's."""
        with contextlib.suppress(FileNotFoundError):
            if layout.is_resolved_config(data := self.store.read(CONFIG)):
                return data
        return None

    def owns(self, checkpoint: Checkpoint) -> bool:
        """Whether it is one of this run's checkpoints, and not an export or another run's."""
        return ownership.same(checkpoint.path, self.store.url(self.checkpoints.folder_of(checkpoint.step)))

    def refuse_watched(self) -> None:
        """For whatever would train or load a model."""
        if watched := (self.header() or {}).get("watched"):
            raise ConfigError(
                f"{self} was made by `milepost watch`, for another trainer's checkpoints in {watched['directory']}. "
                "Milepost cannot load or train those: `milepost watch` scores them, and `milepost status` shows them."
            )

    def write_header(self, *, declared: Mapping[str, Declaration], retention: Retention, **facts: Any) -> None:
        evaluations = {name: declaration.plain() for name, declaration in declared.items()}
        header = {"created": time.time(), **(self.header() or {}), **facts}
        header |= {"evaluations": evaluations, "retention": retention.plain()}
        self.owned.replace(HEADER, documents.dump(header))

    def exports(self, exporter: str) -> StepFolders:
        return StepFolders(self.store, f"export/{exporter}")

    def ending(self) -> Ending | None:
        document = documents.read(self.store, ENDED)
        return documents.build(Ending, document, self.store.url(ENDED)) if document else None

    def end(self, ending: Ending) -> None:
        self.owned.replace(ENDED, documents.dump(dataclasses.asdict(ending)))

    def failure(self) -> dict[str, Any] | None:
        return documents.read(self.store, FAILED, shape=_Failed)

    def fail(self, step: int, message: str) -> None:
        self.owned.replace(FAILED, documents.dump({"step": step, "message": message}))

    def reopen(self) -> None:
        self.owned.remove(ENDED)
        self.owned.remove(FAILED)

    def overwrites(self) -> dict[str, int]:
        """For a watched run: the step of each pin that was replaced, by its mark."""
        stems = {mark: mark.partition(".")[0] for mark in self.store.list(OVERWRITTEN)}
        return {mark: int(stem) for mark, stem in stems.items() if stem.isdecimal()}

    def _forget_overwritten(self) -> None:
        """Unlike our own trainer, another may save a step again, so a manifest that was read can go out of date."""
        found = self.overwrites()
        for mark in found.keys() - self._overwrites.keys():
            self.checkpoints.forget(found[mark])
        self._overwrites = found

    def _policy(self, digests: Mapping[str, str] | None) -> RunPolicy:
        ending, header, digests = self.ending(), self.header() or {}, digests or {}
        if header.get("created") != self._created:  # It has been overwritten.
            self._created = header.get("created")
            self.checkpoints.forget_all()
        if "watched" in header:
            self._forget_overwritten()
        try:
            declared = {name: Declaration.from_mapping(item) for name, item in header.get("evaluations", {}).items()}
            retention = Retention.from_mapping(header.get("retention", {}))
        except SettingError as error:
            raise DamagedError(f"{self.store.url(HEADER)} is damaged: {error}") from error
        scopes = {
            name: Scope(digests[name])
            if name in digests
            else Scope(self.records.current(name), declared[name].until if name in declared else None)
            for name in dict.fromkeys([*declared, *digests, *self.records.names()])
        }
        return RunPolicy(declared=declared, retention=retention, scopes=scopes, ending=ending, header=header)

    def ledger(self, digests: Mapping[str, str] | None = None) -> Ledger:
        """From listings of the whole run. `digests` gives an evaluator its own view, whichever digests are current."""
        # The order matters. Once an ending is seen, so is every checkpoint; once a deletion is, so is its result.
        policy = self._policy(digests)
        on_disk = self.checkpoints.all([policy.ending.step] if policy.ending else [])
        return ledger_of(policy, on_disk, {name: self.records.of(name) for name in policy.scopes})

    @contextlib.contextmanager
    def look(
        self, digests: Mapping[str, str] | None = None, *, at: tuple[str, int] | None = None, thorough: bool = False
    ) -> Iterator[View]:
        """The ledger, for a process that asks again and again. It holds within the block.

        In a long run it may be late to show what was changed by hand, unless it is `thorough`. It is never late about
        the evaluation and step that it is `at`.
        """
        with self._refresher.lock:
            policy = self._policy(digests)
            if thorough:
                self._refresher.distrust()
            self._refresher.look(policy)
            if at:
                self._refresher.ask(at[1], policy, {at[0]} & policy.scopes.keys())
            yield self._refresher.index.view(policy)

    def check_place(self) -> None:
        path = self.store.local_path()
        if path and any(place.is_file() for place in (path, *path.parents)):
            raise ConfigError(f"model_dir {self} is a file, or lies under one")

    def outwait_trainer(self) -> None:
        """A cluster restarts its chief on another host, where the dead one's claim must first expire."""
        first = self.leases.holder(TRAINER)
        if first:
            say(f"{first} has a claim on {self}. If that trainer is dead, it ends within {LIFETIME_SECS:.0f} s.")
        while first and (holder := self.leases.holder(TRAINER)) and holder.expires == first.expires:
            time.sleep(self.poll_secs)

    def check_usable(self) -> None:
        """Refuse a place where training would collide with something else. Writes nothing."""
        self.check_place()
        self.refuse_watched()
        if layout.is_sweep(self.store):
            raise ConfigError(f"{self} holds a sweep, and not one run. Choose another model_dir.")
        if holder := self.leases.holder(TRAINER):
            raise RunBusyError(
                f"{self} is being trained by {holder}. Stop that trainer, or choose another model_dir. "
                f"A dead trainer's claim ends at once on its own host, and within {LIFETIME_SECS:.0f} s elsewhere."
            )
        if self.header() is None and (taken := {*layout.FOLDERS, ENDED, FAILED}.intersection(self.store.list())):
            raise ConfigError(
                f"{self} is not a Milepost run, but already holds {some(sorted(taken))}. Choose another model_dir."
            )

        self.refuse_shared(*layout.FOLDERS)

    def shared(self, *folders: str) -> tuple[str, str] | None:
        """The first of these folders, or of the run's own in them, that is a link into another run, with that run."""
        for folder in folders if self.store.local_path() else ():
            inner = self.store.list(folder) if folder in ("export", "results", "predictions") else ()
            for name in (folder, *(f"{folder}/{name}" for name in inner)):
                if (other := self.leads_to(name)) and (name == folder or self._writes_in(name)):
                    return name, other
        return None

    def leads_to(self, name: str) -> str | None:
        """The other run, if this is a link into one."""
        return layout.shared_with(self.store, name) if ownership.is_link(self.store, name) else None

    def _writes_in(self, folder: str) -> bool:
        """Any other link is the user's, such as one to another run's best model."""
        kind, _, name = folder.partition("/")
        declared = (self.header() or {}).get("evaluations", {})
        if kind != "export":
            return name in declared or name in self.records.names()
        return name in ("manual", "int8", "average") or any(
            name in (item.get("exporters") or ()) for item in declared.values()
        )

    def exporter_folders(self) -> list[StepFolders]:
        return [self.exports(name) for name in self.store.list("export") if not self.leads_to(f"export/{name}")]

    def refuse_shared(self, *folders: str) -> None:
        if found := self.shared(*folders):
            raise ConfigError(
                f"{self.store.url(found[0])} is a link to files of the run {found[1]}, which this would change. "
                "Put a copy in the link's place, or choose another model_dir."
            )

    def claim_training(self) -> Lease:
        self.check_usable()
        if (lease := self.leases.acquire(TRAINER)) is None:
            raise RunBusyError(f"{self} was just claimed by another trainer")
        self.owned = self.store.fenced(lease.fence)
        return lease

    def turn(self, name: str) -> Lease:
        """The claim, once it is free."""
        while (lease := self.leases.acquire(name)) is None:
            time.sleep(self.poll_secs)
        return lease

    def committed(self) -> list[Checkpoint]:
        """Its exports, and then its checkpoints, oldest first."""
        places = [*self.exporter_folders(), self.checkpoints]
        return [found for place in places for found in place.all().values()]

    def sweep_frozen(self, in_use: Collection[str]) -> None:
        """For the trainer: remove the shared files that nothing names any more, and what a killed writer left."""
        if not (spare := set(self.store.entries(layout.FROZEN)).difference(in_use)):
            return
        # Checkpoints first: an export that is being made appears before its checkpoint goes.
        for holder in (*self.checkpoints.all().values(), *self.committed()):
            spare -= set(spare if holder.damage else holder.frozen)
        own = (name for name in spare if re.fullmatch(layout.SHARED_FILE, name))
        ownership.remove(self.owned, layout.FROZEN, ownership.named(own))

    def forget(self) -> None:
        """Have the next look read everything anew."""
        self.checkpoints.forget_all()
        self._refresher.distrust()

    def abandon(self, step: int) -> None:
        """Training goes on from `step`, so any records beyond it are of checkpoints that were lost or deleted."""
        names = self.records.names()
        if lost := [record for name in names for record in self.records.of(name) if record.step > step]:
            if steps := sorted({record.step for record in lost if isinstance(record, Result)}):
                say(f"the run has gone back to step {step}, so the results at {some(steps)} are kept but not used")
            for record in lost:
                self.records.abandon(record)
            self._refresher.distrust()

    def withdraw(self, checkpoint: Checkpoint) -> None:
        """Take out a damaged checkpoint, with the failures that it caused, so that its step can be saved again."""
        for name in self.records.names():
            for record in self.records.of(name):
                if isinstance(record, Failure) and record.step == checkpoint.step:
                    self.records.remove(record)
        checkpoints.withdraw(checkpoint)
        self.checkpoints.forget(checkpoint.step)
        self.journal.removed(checkpoint.folder)

    def skip(self, name: str, checkpoint: Checkpoint, reason: str, digests: Mapping[str, str] | None = None) -> bool:
        """Record that a checkpoint will not be evaluated, unless an evaluator is at it already."""
        if (lease := self.leases.acquire(claim_name(name, checkpoint.step))) is None:
            return False
        try:
            with self.look(digests, at=(name, checkpoint.step)) as ledger:
                status = ledger.statuses.get(name, {}).get(checkpoint.step)
                if checkpoint.step not in ledger.checkpoints or not status or status.state != "waiting":
                    return False
            return self.records.add(
                Skip(name=name, step=checkpoint.step, checkpoint=checkpoint.fingerprint, reason=reason)
            )
        finally:
            lease.release()

    def clean_up(self, *, keep: Callable[[], set[int]] = set) -> bool:
        """Delete the checkpoints that no rule wants and nobody is reading. False if another process is doing so."""
        with self._cleaning:
            with self.look() as ledger:
                if not ledger.deletable() or self.shared("checkpoints"):
                    return True
            if (lease := self.leases.acquire(CLEAN_UP)) is None:
                return False
            with lease:
                claims = [name for name in self.leases.live() if name.startswith("score.")]
                unwanted = self._unwanted({int(name.rpartition(".")[2]) for name in claims}, keep)
                for checkpoint in unwanted:
                    if not lease.held():  # The store or this process stalled, and another has taken over.
                        return False
                    checkpoints.delete(checkpoint)
                    self.checkpoints.forget(checkpoint.step)
                    self.journal.removed(checkpoint.folder)
                if self._swept_at != self._refresher.listings:  # It takes a listing too, and so comes no more often.
                    self._swept_at = self._refresher.listings
                    self.checkpoints.sweep()
            return True

    def _unwanted(self, in_use: set[int], keep: Callable[[], set[int]]) -> list[Checkpoint]:
        """The index only proposes. The plain rules decide, on files that have just been read."""
        with self.look() as view:
            proposed = view.deletable()
        in_use = in_use | keep()  # After the look, so that it knows of every checkpoint in it.
        if not (steps := [step for step in proposed if step not in in_use]):
            return []
        ledger = self._refresher.evidence(view.policy, steps)
        unwanted = sorted(set(steps).intersection(ledger.deletable()))
        if unwanted != steps:
            self._refresher.distrust()
        return [ledger.checkpoints[step] for step in unwanted]

    def tidy(self) -> None:
        """A last clean-up, which waits for its turn and also clears what dead processes left."""
        self._refresher.distrust()
        while not self.clean_up():
            time.sleep(self.poll_secs)
        ledger = Run(self.store).ledger()
        # The claim on work that is still to do counts the evaluators who died of it.
        counting = {claim_name(name, step) for name in ledger.statuses for step in ledger.steps(name, "waiting")}
        self.leases.sweep(keep=lambda name: name == TRAINER or name in counting)
        if (folders := StepFolders(self.store, "checkpoints")).leftovers() and not self.shared("checkpoints"):
            with self.turn(CLEAN_UP):  # A watcher may be about to put a pin in the place of one.
                folders.sweep()
