"""Expiring claims. They keep two processes from doing the same work; create-once files keep the run correct.

A claim is the file `leases/<name>.<generation>.json`, and the highest generation holds. Taking a claim over means
creating the next generation, which only one process can do, and which the old holder can see. A listing may be stale,
so it only suggests generations: each is asked for by name, with the first and the next.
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
from typing import Any, Self

import psutil

from milepost.errors import DamagedError, StoreError
from milepost.store import documents
from milepost.store.files import Files

LIFETIME_SECS = 60.0
RENEW_SECS = 5.0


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
    note: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def alive(self, now: float) -> bool:
        if now >= self.expires:
            return False
        if (self.host, self.namespace) != _here():
            return True
        started = _started(self.pid)
        return started is not None and abs(started - self.started) < 2


def _here() -> tuple[str, str]:
    try:
        return socket.gethostname(), os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname(), ""


def _started(pid: int) -> float | None:
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.NoSuchProcess:
        return None


class Leases:
    def __init__(self, store: Files, clock: Callable[[], float] = time.time) -> None:
        self.store, self.clock = store, clock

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

    def _living(self, name: str, generations: list[int]) -> Holder | None:
        holder = self.read(name, max(generations)) if generations else None
        return holder if holder and holder.alive(self.clock()) else None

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
        return {name: holder for name, holder in holders.items() if holder}

    def acquire(self, name: str, **note: Any) -> "Lease | None":
        """The claim, or None if a living process holds it. Use it in a `with` block, which keeps it renewed."""
        older = self.present(name)
        if self._living(name, older):
            return None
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
    def __init__(self, leases: Leases, name: str, generation: int, note: dict[str, Any]) -> None:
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
        holder = dataclasses.replace(self._holder, expires=self._leases.clock() + LIFETIME_SECS, note=dict(self.note))
        return documents.dump(dataclasses.asdict(holder))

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
        # It expires by itself, and an error here would hide the one that matters.
        with contextlib.suppress(OSError, StoreError):
            if self.held():
                self._leases.store.fenced(self.fence).remove(self.file)

    def __enter__(self) -> Self:
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._renewer.join()
        self.release()
