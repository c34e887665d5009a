"""SIGTERM and Ctrl-C as a flag, which the work looks at where it can stop without loss."""

import os
import signal
import threading
from typing import Any, Self

from milepost.errors import Interrupted

_STOPS = (signal.SIGTERM, signal.SIGINT)
_WORKER_GRACE_SECS = 30


class StopSignals:
    """A second Ctrl-C stops at once. Outside the main thread Python delivers no signals, and this does nothing."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._before: dict[int, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in _STOPS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # A forked child inherits the handler, but has no loop that reads the flag.
            if number == signal.SIGTERM:
                os._exit(128 + number)
        elif self.received is not None and number == signal.SIGINT:
            raise Interrupted(number)
        else:
            self.received = number
            # The workers of a user's own DataLoader die of the same signal, and torch would raise that in mid-step.
            self._before.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, lambda *_: None))

    def pending(self) -> bool:
        return self.received is not None

    def check(self) -> None:
        if self.received is not None:
            raise Interrupted(self.received)


def outlast_stop_signals() -> None:
    """For a loader's worker. Terminals and schedulers signal every process, and the trainer has a step to finish."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_WORKER_GRACE_SECS))
