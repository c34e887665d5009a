"""Expiring claims. They keep two processes from doing the same work; create-once files keep the run correct.

A claim is the file `leases/<name>.<generation>.json`, and the highest generation holds. Taking a claim over means
creating the next generation, which only one process can do, and which the old holder can see. A listing may be stale,
so it only suggests generations: each is asked for by name, with the first and the next.

The hosts' clocks need not agree. A claim has expired once the process that wants it has seen no renewal for a lifetime,
by its own stopwatch. The time that is written in a claim can only shorten that watch, for one that looks long dead.
"""

import contextlib
import dataclasses
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self, TypedDict, Unpack

import psutil

from milepost.errors import DamagedError, StoreError
from milepost.notices import say
from milepost.run import documents
from milepost.storage.files import Files

LIFETIME_SECS = 60.0
RENEW_SECS = 5.0
WATCH_SECS = 3 * RENEW_SECS

_abandoned: set[str] = set()
"""Tokens of the claims that this process could not remove. They must not keep it from trying the work again."""


class Clock:
    def date(self) -> float:
        """Another host's may differ, and it may be set at any moment."""
        return time.time()

    def stopwatch(self) -> float:
        return time.monotonic()

    def sleep(self, secs: float) -> None:
        time.sleep(secs)


class Note(TypedDict, total=False):
    step: int
    digests: dict[str, str]
    """A watcher's, by evaluation."""


@dataclass(frozen=True, kw_only=True)
class Holder:
    host: str
    namespace: str
    """Process ids mean nothing outside their namespace, and containers can share a host name."""
    pid: int
    started: float
    """Seconds from boot to the start of the process, which tells a reused id from the holder."""
    token: str
    expires: float
    """By the holder's clock. Every renewal changes it."""
    note: Note = field(default_factory=Note)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def gone(self) -> bool:
        """Only its own host can tell."""
        if (self.host, self.namespace) != _here():
            return False
        started = _started(self.pid)
        return started is None or self.token in _abandoned or abs(started - self.started) >= 2


@dataclass(frozen=True)
class _Sighting:
    holder: Holder
    since: float
    """When this process first saw the claim as it is now."""
    renewed: bool


def _here() -> tuple[str, str]:
    try:
        return socket.gethostname(), os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname(), ""


def _started(pid: int) -> float | None:
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except (psutil.NoSuchProcess, ValueError):
        return None


class Leases:
    def __init__(self, store: Files, clock: Clock | None = None) -> None:
        self.store, self.clock = store, clock or Clock()
        self._seen: dict[str, _Sighting] = {}

    def generations(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for file in self.store.list("leases"):
            if match := re.fullmatch(r"(.+)\.(\d+)\.json", file):
                found.setdefault(match[1], []).append(int(match[2]))
        return found

    def read(self, name: str, generation: int) -> Holder | None:
        file = _file(name, generation)
        try:
            document = documents.read(self.store, file)
            return documents.build(Holder, document, file) if document else None
        except DamagedError:  # Claims are not flushed, so a power cut can tear one. Its holder is gone too.
            return None

    def _sight(self, name: str, generations: list[int]) -> _Sighting | None:
        holder, last = self.read(name, max(generations)) if generations else None, self._seen.get(name)
        if holder is None or holder.gone():
            return None
        same = last is not None and last.holder.token == holder.token
        if not (last and same and last.holder.expires == holder.expires):
            last = self._seen[name] = _Sighting(holder, self.clock.stopwatch(), renewed=same)
        return last

    def _living(self, name: str, generations: list[int]) -> Holder | None:
        """It waits, for `WATCH_SECS` at most, where either the holder is dead or one of the two clocks is wrong."""
        told = False
        while True:
            asked = self.clock.stopwatch()  # Before the read, or a stall of this process would count as silence.
            if (seen := self._sight(name, generations)) is None:
                return None
            silence = max(asked - seen.since, 0)
            if seen.renewed or 0 < seen.holder.expires - self.clock.date() < 2 * LIFETIME_SECS:
                return seen.holder if silence < LIFETIME_SECS else None
            if silence >= WATCH_SECS:
                return None
            if not told:
                told = True
                say(f"the claim `{name}` of {seen.holder} seems to have expired. It has {WATCH_SECS:.0f} s to renew.")
                self.glance()  # One watch then serves for all that a dead host has left.
            self.clock.sleep(RENEW_SECS / 10)

    def present(self, name: str, above: int = 0) -> list[int]:
        """The generations of a claim that are really there."""
        listed = {generation for generation in self.generations().get(name, []) if generation > above}
        found, asked = [], {above + 1, *listed, *(generation + 1 for generation in listed)}
        while asked:
            asked.remove(generation := min(asked))
            if self.store.exists(_file(name, generation)):
                found.append(generation)
                asked.add(generation + 1)
        return found

    def holder(self, name: str) -> Holder | None:
        return self._living(name, self.generations().get(name, [])) or self._living(name, self.present(name))

    def live(self) -> dict[str, Holder]:
        holders = {name: self._living(name, found) for name, found in self.generations().items()}
        self._seen = {name: seen for name, seen in self._seen.copy().items() if name in holders}
        return {name: holder for name, holder in holders.items() if holder}

    def glance(self) -> dict[str, Holder]:
        """The claims that look live by this host's clock. It never waits, and is only for showing."""
        found = {name: self._sight(name, generations) for name, generations in self.generations().items()}
        return {name: seen.holder for name, seen in found.items() if seen and self.clock.date() < seen.holder.expires}

    def acquire(self, name: str, **note: Unpack[Note]) -> "Lease | None":
        """The claim, or None if a living process holds it. Use it in a `with` block, which keeps it renewed."""
        older = self.present(name)
        if self._living(name, older):
            return None
        self._seen.pop(name, None)
        lease = Lease(self, name, max(older, default=0) + 1, note)
        if not self.store.create(lease.file, lease.document(), durable=False):
            return None
        if not lease.held():  # This process stalled, and the generation had been used and cleared meanwhile.
            self.store.remove(lease.file)
            return None
        for generation in older:
            self.store.remove(_file(name, generation))
        return lease

    def sweep(self, keep: Callable[[str], bool]) -> None:
        """Remove the claims of dead processes, except those whose names `keep` wants."""
        for name in self.generations():
            if not keep(name) and (lease := self.acquire(name)):
                lease.release()


def _file(name: str, generation: int) -> str:
    return f"leases/{name}.{generation}.json"


class Lease:
    def __init__(self, leases: Leases, name: str, generation: int, note: Note) -> None:
        self._leases, self.name, self.file = leases, name, _file(name, generation)
        self.generation = generation
        """One more than the number of holders in a row who died with this claim."""
        self.note = note
        """What the holder is doing, for `status`. It is published at each renewal."""
        host, namespace = _here()
        self._holder = Holder(
            host=host,
            namespace=namespace,
            pid=os.getpid(),
            started=_started(os.getpid()) or 0.0,
            token=uuid.uuid4().hex,
            expires=0.0,
        )
        self._done = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewed, name=f"milepost-lease-{name}", daemon=True)

    def document(self) -> bytes:
        expires = self._leases.clock.date() + LIFETIME_SECS
        return documents.dump(
            dataclasses.asdict(dataclasses.replace(self._holder, expires=expires, note=self.note.copy()))
        )

    def held(self) -> bool:
        """Expiry alone loses nothing: after an outage of any length, the claim holds unless another has taken it."""
        if self._leases.present(self.name, above=self.generation):
            return False
        holder = self._leases.read(self.name, self.generation)
        return holder is not None and holder.token == self._holder.token

    def fence(self) -> None:
        if not self.held():
            raise StoreError(
                f"this process lost its claim `{self.name}` on {self._leases.store.url()}: it stalled for over "
                f"{LIFETIME_SECS:.0f} s and another process took over, or the directory was removed"
            )

    def renew(self) -> None:
        if self.held():
            self._leases.store.fenced(self.fence).replace(self.file, self.document(), durable=False)

    def _keep_renewed(self) -> None:
        while not self._done.wait(RENEW_SECS):
            # The next renewal may work, and `fence` has the last word.
            with contextlib.suppress(OSError, StoreError, MemoryError):
                self.renew()

    def release(self) -> None:
        try:
            if self.held():
                self._leases.store.fenced(self.fence).remove(self.file)
        except (OSError, StoreError):  # It expires by itself, and an error here would hide the one that matters.
            _abandoned.add(self._holder.token)

    def __enter__(self) -> Self:
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._renewer.join()
        self.release()
