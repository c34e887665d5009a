"""Telling a slow rank from a lost one, and one rank's error to all the others.

Collectives wait for as long as every rank is alive, so a long evaluation on the chief times nothing out.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from milepost.errors import Interrupted, PeerError, explain, some
from milepost.notices import alarm

_TROUBLE, _HEARD = "trouble", "heard"
_BEAT_SECS = 0.25
_GRACE_SECS = 10.0
"""How long a rank that knows of trouble may take to raise it, before it counts as stuck in a collective."""
_SUSPECT_SECS = 2.0


class Heartbeat:
    """The chief watches every rank, and each of the others watches the chief. `store` is for this object alone."""

    def __init__(self, store: Any, rank: int, names: Sequence[str], timeout: float) -> None:
        self._store, self._rank, self._names, self._timeout = store, rank, names, timeout
        self._watched = list(range(1, len(names))) if rank == 0 else [0]
        self._seen = dict.fromkeys(self._watched, (b"", time.monotonic()))
        self._trouble: dict[str, Any] | None = None
        self._own: dict[str, Any] | None = None
        self._heard = 0
        self._done = threading.Event()
        for key in (_TROUBLE, *(f"beat/{other}" for other in self._watched)):
            store.compare_set(key, "", "0")  # Reading a key that is not there would wait for it.
        self._beater = threading.Thread(target=self._beat, name="milepost-heartbeat", daemon=True)
        self._beater.start()
        threading.Thread(target=self._guard, name="milepost-guard", daemon=True).start()

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):  # The store has gone with its host, which the silence then shows.
            while not self._done.is_set():
                self._exchange()
                self._done.wait(_BEAT_SECS)

    def _exchange(self) -> None:
        store = self._store
        store.add(f"beat/{self._rank}", 1)
        if self._own:
            store.compare_set(_TROUBLE, "0", json.dumps(self._own))  # The first trouble is the cause of the rest.
        trouble, *beats = store.multi_get([_TROUBLE, *(f"beat/{rank}" for rank in self._watched)])
        for rank, beat in zip(self._watched, beats, strict=True):
            if beat != self._seen[rank][0]:
                self._seen[rank] = beat, time.monotonic()
        if trouble != b"0":
            self._heard = store.add(_HEARD, int(not self._heard))
            self._trouble = json.loads(trouble)

    def _silent(self, secs: float) -> list[str]:
        return [self._names[rank] for rank, (_, at) in self._seen.items() if time.monotonic() - at > secs]

    def _guard(self) -> None:
        """A thread of its own, since a call to the store can hang on a dead link too."""
        while not self._trouble and not self._own:
            if self._done.wait(_BEAT_SECS):
                return
            if silent := self._silent(self._timeout):
                lost = f"has not heard from {some(silent)} for {self._timeout:g} s (peer_timeout_secs)"
                self._own = {"message": f"{self._names[self._rank]} {lost}"}
        if not self._done.wait(_GRACE_SECS):
            alarm(f"{self._names[self._rank]} stops, because {(self._trouble or self._own or {})['message']}")
            os._exit(1)

    def report(self, error: BaseException) -> None:
        """Tell the others of this rank's own error."""
        signal = int(error.signal) if isinstance(error, Interrupted) else None
        how = "was stopped by a signal" if signal else f"failed: {explain(error)}"
        self._own = {"message": f"{self._names[self._rank]} {how}", "signal": signal}
        self._await(lambda: bool(self._trouble), _SUSPECT_SECS)

    def diagnose(self) -> BaseException | None:
        """Why a collective has failed, if that was another rank's doing."""
        self._await(lambda: bool(self._trouble), _SUSPECT_SECS * (1 if self._rank == 0 else 1.5))
        if not self._trouble and (silent := self._silent(_SUSPECT_SECS - 2 * _BEAT_SECS)):
            self._own = {"message": f"{some(silent)} died, or cannot be reached"}
        if not (trouble := self._trouble or self._own):
            return None
        if trouble.get("signal"):
            return Interrupted(trouble["signal"])
        return PeerError(f"{self._names[self._rank]} stops, because {trouble['message']}")

    def _await(self, condition: Any, secs: float) -> None:
        deadline = time.monotonic() + secs
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)

    def stop(self) -> None:
        """After trouble, the chief keeps the store up for a moment, until the others have read the cause."""
        if self._rank == 0 and (self._own or self._trouble):
            self._await(lambda: self._heard >= len(self._names) - len(self._silent(_SUSPECT_SECS)), _SUSPECT_SECS)
        self._done.set()
        self._beater.join(_SUSPECT_SECS)
