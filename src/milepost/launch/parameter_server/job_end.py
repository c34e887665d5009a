"""How servers and workers learn that the job is over, which is what lets every role exit by itself."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from milepost.errors import Interrupted, PeerError
from milepost.launch.parameter_server.link import Link, LostError
from milepost.runtime.distributed import sockets
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.spec.specs import RunConfig

_ended: set[str] = set()
"""The chief's calls that this process has seen end. In a program that trains again, it may still be in the last one."""


def reach_chief(place: Placement, config: RunConfig, check: Callable[[], None]) -> Link:
    assert place.chief
    deadline = sockets.Deadline(config.join_timeout_secs, place.name)
    while True:
        connection = sockets.connect(place.chief, place.trainers[0], deadline, check)
        link = Link(connection, place.trainers[0], config.peer_timeout_secs)
        with contextlib.suppress(LostError):
            if link.ask("call") not in _ended:
                return link
        link.close()
        check()
        deadline.wait_for(f"{place.trainers[0]} to start training")


class JobEnd:
    """Keeps a question open with the chief, who answers it about once a second. Silence means that it is lost."""

    def __init__(
        self, place: Placement, link: Link, signals: StopSignals, leave: Callable[[], None] = lambda: None
    ) -> None:
        """`leave` is done before the chief can go on to its next call."""
        self._place, self._link, self._signals, self._leave = place, link, signals, leave
        self._outcome: dict[str, Any] = {}
        self.over = threading.Event()
        threading.Thread(target=self._listen, name="milepost-news", daemon=True).start()

    def _listen(self) -> None:
        # The job cannot go on without a server, so a server's signal is passed on for the chief to save and stop.
        server = self._place.index if self._place.role == "ps" else None
        try:
            while not self._outcome:
                self._outcome = self._link.ask("news", server, None if server is None else self._signals.received)
            _ended.add(self._outcome["call"])
        except PeerError as error:
            self._outcome = {"error": str(error)}
        self._leave()
        self._link.close()
        self.over.set()

    def conclude(self) -> None:
        """Raises unless training has finished."""
        if signal := self._outcome.get("signal"):
            raise Interrupted(signal)
        if error := self._outcome.get("error"):
            raise PeerError(f"{self._place.name} stops, because {error}. Start the job again to resume.")
