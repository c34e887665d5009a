"""Waiting for something that may never come."""

import time
from collections.abc import Callable

from milepost.errors import MilepostError
from milepost.notices import say
from milepost.run.directory import Run


class WaitLimit:
    """Bounds the time spent waiting for something that may never come, and says what it is."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._since: float | None = None

    def reset(self) -> None:
        self._since = None

    def wait_for(self, what: str) -> None:
        if self._since is None:
            self._since = time.monotonic()
            say(f"waiting up to {self._timeout:g} s for {what}")
        if time.monotonic() - self._since >= self._timeout:
            raise MilepostError(f"gave up after {self._timeout:g} s of waiting for {what}")


def await_run(run: Run, timeout: float, interrupt: Callable[[], None] = lambda: None) -> None:
    patience = WaitLimit(timeout)
    while run.header() is None:
        patience.wait_for(f"a run to appear at {run}")
        interrupt()
        time.sleep(run.poll_secs)
