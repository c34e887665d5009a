"""Pins: another trainer's checkpoints, committed as the run's own, where that trainer's clean-up cannot reach them.

    watched/seen/<step>.json    the files of the version that counts. It outlives the pin.
    watched/overwritten/        one mark for each time that a step's pin was replaced
    watched/staging/<step>/     a pin on its way

Steps come in any order, and retention clears unfinished folders below the newest checkpoint. So a pin is committed in
the staging folder and then moved, which is one reason why a watched run is on a file system.
"""

import contextlib
import dataclasses
import os
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from milepost.errors import DamagedError
from milepost.notices import say, warn
from milepost.run import checkpoints, documents
from milepost.run.checkpoints import Checkpoint, Draft
from milepost.run.directory import CLEAN_UP, OVERWRITTEN, Run, claim_name
from milepost.run.leases import Lease
from milepost.run.records import MISSED, Skip
from milepost.storage.files import numbered
from milepost.watching.layouts import Sighting
from milepost.watching.open_handles import Changed, Hold

_SEEN, _STAGING = "watched/seen", "watched/staging"
_PINNING = "+pin"
"""No evaluation can have this name. A claim under it keeps retention away from the step, as an evaluator's does."""


@dataclass(frozen=True, kw_only=True)
class Seen:
    layout: str
    entry: str
    version: int
    files: Mapping[str, Sequence[int]]
    fingerprint: str

    def covers(self, layout: str, sighting: Sighting) -> bool:
        """Whether the sighting is nothing new: the same files, what a deletion has left of them, or a second name."""
        if layout != self.layout:
            return False
        if sighting.entry != self.entry:
            return sighting.version <= self.version
        return all(tuple(self.files.get(name, ())) == stamp for name, stamp in sighting.core.items())


class Pins:
    """It works for one evaluation, and beside any number of other watchers."""

    def __init__(self, location: str, name: str, digest: str, *, copy: bool) -> None:
        self._run, self._name, self._digests, self._copy = Run(location), name, {name: digest}, copy
        self.stopping = threading.Event()
        self._told_of_copies = False
        store = self._run.store
        self._at_start = {step: seen for step in numbered(store, _SEEN, ".json") if (seen := self._seen(step))}
        ledger = self._run.ledger(self._digests)
        self._served = {*ledger.checkpoints, *(result.step for result in ledger.results(name))}
        self.steps = {*self._at_start, *ledger.statuses[name]}
        """Those that were pinned or missed before this watcher began."""
        self.layout = self._at_start[max(self._at_start)].layout if self._at_start else None
        for left in numbered(store, _STAGING):
            if lease := self._run.leases.acquire(claim_name(_PINNING, left)):
                with lease:
                    store.remove_folder(f"{_STAGING}/{left}")

    def _seen(self, step: int) -> Seen | None:
        with contextlib.suppress(DamagedError):  # The files are then read again, and known by their fingerprint.
            document = documents.read(self._run.store, file := f"{_SEEN}/{step}.json")
            return documents.build(Seen, document, file) if document else None
        return None

    def had(self, layout: str, step: int, sighting: Sighting) -> bool:
        """Whether an earlier watcher has done all that this sighting calls for."""
        return step in self._served and step in self._at_start and self._at_start[step].covers(layout, sighting)

    def miss(self, step: int, why: str) -> None:
        skip = Skip(name=self._name, step=step, checkpoint=MISSED, reason=MISSED)
        if self._seen(step) is None and self._run.records.add(skip):
            warn(f"checkpoint {step} was missed: {why}")

    def pin(self, layout: str, step: int, hold: Hold) -> None:
        """Raises `Changed` if the files do not stay as they were seen, or if the watch ends first."""
        with self._turn(claim_name(_PINNING, step)) as lease:
            seen, old = self._seen(step), self._run.checkpoints.get(step)
            if seen and seen.covers(layout, hold.sighting) and (old or self._scored(step)):
                return
            try:
                new = self._stage(step, hold, Draft(self._run.store, f"{_STAGING}/{step}", lease.fence))
                with self._turn(CLEAN_UP):  # Or one that has chosen to remove this step's folder would take the new.
                    old = self._run.checkpoints.get(step)
                    self._publish(new, old, old.fingerprint if old else seen.fingerprint if seen else None, hold)
            finally:
                self._run.store.remove_folder(f"{_STAGING}/{step}")
            found = hold.sighting
            seen = Seen(
                layout=layout, entry=found.entry, version=found.version, files=found.core, fingerprint=new.fingerprint
            )
            self._run.store.replace(f"{_SEEN}/{step}.json", documents.dump(dataclasses.asdict(seen)), durable=False)

    def _turn(self, claim: str) -> Lease:
        while (lease := self._run.leases.acquire(claim)) is None:
            if self.stopping.wait(0.05):
                raise Changed(claim)
        return lease

    def _scored(self, step: int) -> bool:
        with self._run.look(self._digests, at=(self._name, step)) as ledger:
            status = ledger.statuses[self._name].get(step)
            return bool(status and status.result)

    def _stage(self, step: int, hold: Hold, draft: Draft) -> Checkpoint:
        found, store = hold.sighting, self._run.store
        draft.open(found.files)
        # A link shares its bytes with the trainer's file, so a trainer that is known to overwrite gets copies.
        links = not (self._copy or found.reused or store.list(OVERWRITTEN))
        linked = {name for name in found.files if links and self._link(hold, name, f"{_STAGING}/{step}/{name}")}
        files: dict[str, checkpoints.Entry] = {}
        for name in found.files:
            chunks = self._chunks(hold, name)
            files |= {name: checkpoints.entry_for(chunks)} if name in linked else draft.write({name: chunks})
        fingerprint = documents.digest([files[name]["xxh3_128"] for name in sorted(found.core)])
        return draft.seal(files, step=step, fingerprints={"raw": fingerprint}, entry=found.entry)

    def _link(self, hold: Hold, name: str, place: str) -> bool:
        target = self._run.store.url(place)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            os.link(os.path.realpath(hold.folder / name), target)
        except FileNotFoundError:
            return False
        except OSError as error:
            if not self._told_of_copies:
                say(f"checkpoints are copied into {self._run}, since they cannot be linked there: {error.strerror}")
            self._told_of_copies = True
            return False
        try:
            hold.check(name, os.stat(target))
        except Changed:  # The name has gone to another file. Writing through this link would change the trainer's.
            os.unlink(target)
            return False
        return True

    def _chunks(self, hold: Hold, name: str) -> Iterator[bytes]:
        with hold.reading(name) as file:
            while chunk := file.read(2**22):
                if self.stopping.is_set():
                    raise Changed(name)
                yield chunk

    def _publish(self, new: Checkpoint, old: Checkpoint | None, before: str | None, hold: Hold) -> None:
        store, place = self._run.store, self._run.checkpoints.folder_of(new.step)
        if old and before == new.fingerprint:
            with contextlib.suppress(DamagedError):
                old.verify()
                return
        if old:
            checkpoints.delete(old)
        if old or before not in (None, new.fingerprint):
            store.create(f"{OVERWRITTEN}/{new.step}.{uuid.uuid4().hex[:8]}.json", documents.dump({"before": before}))
            warn(f"checkpoint {new.step} was overwritten. What counts is {hold.sighting.entry} as it is now.")
            self._run.journal.removed(place)
        checkpoints.clear(store, place)
        if os.path.lexists(store.url(place)):
            os.rename(store.url(place), aside := store.url(f"{place}-kept-{uuid.uuid4().hex[:8]}"))
            warn(f"the folder of checkpoint {new.step} held files that were not the pin's. They are in {aside}.")
        os.makedirs(os.path.dirname(store.url(place)), exist_ok=True)
        with self._run.journal.adding(place):
            os.rename(new.path, store.url(place))
