"""Each start of the trainer: when, from which step, where its time went and how it ended. No decision reads these."""

import contextlib
import dataclasses
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from milepost.errors import DamagedError, StoreError
from milepost.run import documents
from milepost.storage.files import Files, numbered

Outcome = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    started: float
    updated: float
    first_step: int
    """The checkpoint that it resumed from, or 0."""
    step: int
    host: str = ""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The loop's time in `data`, `step`, `save`, `evaluation` and `other`."""
    outcome: Outcome | None = None
    """None while it trains, and for good if it is killed. The rest is then as of `updated`."""
    detail: str = ""


def _file(number: int) -> str:
    return f"attempts/{number}.json"


def read_attempts(store: Files) -> list[Attempt]:
    """Oldest first."""
    found = []
    for number in numbered(store, "attempts", ".json"):
        with contextlib.suppress(DamagedError):  # They are not flushed, so a power cut can leave one empty.
            if document := documents.read(store, _file(number)):
                found.append(documents.build(Attempt, document, store.url(_file(number))))
    return found


class AttemptLog:
    """A trainer writes only its own file, so one that has lost its claim can harm no other's."""

    def __init__(self, store: Files, step: int) -> None:
        now = time.time()
        self._store = store
        self._attempt = Attempt(started=now, updated=now, first_step=step, step=step, host=socket.gethostname())
        self._number = max(numbered(store, "attempts", ".json"), default=0) + 1
        while not store.create(_file(self._number), self._dump(), durable=False):  # The listing was stale.
            self._number += 1

    def _dump(self) -> bytes:
        return documents.dump(dataclasses.asdict(self._attempt))

    def update(self, **facts: Any) -> None:
        self._attempt = dataclasses.replace(self._attempt, updated=time.time(), **facts)
        with contextlib.suppress(OSError, StoreError):  # It is not worth a run, nor hiding the error that ended one.
            self._store.replace(_file(self._number), self._dump(), durable=False)
