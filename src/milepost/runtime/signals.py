"""Stop signals as a flag, which the work looks at where it can stop without loss."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from milepost.errors import Interrupted

_STOPS = (signal.SIGTERM, signal.SIGINT)
_UNLESS_TAKEN = (signal.SIGHUP, signal.SIGUSR1)
"""A dropped terminal, and a scheduler's notice. `nohup`, or a handler of the program's own, comes first."""
_ECHO_SECS = 0.5
"""A scheduler and a launcher may each pass on the same SIGTERM."""
_UNWIND_SECS = 5
_WORKER_GRACE_SECS = 30
_wakeup: list[int] = []


class StopSignals:
    """A second Ctrl-C or SIGTERM stops at once. Outside the main thread Python delivers none, and this does nothing."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._before: dict[int, Any] = {}
        self._pid, self._terminated = os.getpid(), float("inf")
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            free = (number for number in _UNLESS_TAKEN if _is_free(signal.getsignal(number)))
            self._before = {number: signal.signal(number, self._handle) for number in (*_STOPS, *free)}
            self._stack.enter_context(_ended_by_a_second_sigterm())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # A forked child inherits the handler, but has no loop that reads the flag.
            if number != signal.SIGINT:
                os._exit(128 + number)
            return
        if number == signal.SIGTERM:
            self._terminated = min(self._terminated, time.monotonic())
        again = number == signal.SIGTERM and time.monotonic() - self._terminated > _ECHO_SECS
        if again or (self.received is not None and number == signal.SIGINT):
            raise Interrupted(number)
        self.received = number
        # The workers of a user's own DataLoader die of the same signal, and torch would raise that in mid-step.
        self._before.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, lambda *_: None))

    def pending(self) -> bool:
        return self.received is not None

    def check(self) -> None:
        if self.received is not None:
            raise Interrupted(self.received)


def _is_free(handler: Any) -> bool:
    return handler == signal.SIG_DFL or isinstance(getattr(handler, "__self__", None), StopSignals)


@contextlib.contextmanager
def _ended_by_a_second_sigterm() -> Iterator[None]:
    """No handler runs while the main thread is stuck in native code, so a thread hears of signals through a pipe."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (other := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:  # An event loop's, or an outer one.
        signal.set_wakeup_fd(other)
    else:
        _not_in_forks()
        _wakeup.append(writing)
    over = threading.Event()

    def listen() -> None:
        first = float("inf")
        while (heard := os.read(reading, 1)) and not over.is_set():
            if heard[0] == signal.SIGTERM:
                first = min(first, time.monotonic())
                if time.monotonic() - first > _ECHO_SECS and not over.wait(_UNWIND_SECS):
                    os._exit(128 + signal.SIGTERM)

    (listener := threading.Thread(target=listen, name="milepost-signals", daemon=True)).start()
    try:
        yield
    finally:
        if other == -1:
            _stop_waking()
        over.set()
        os.write(writing, b"\0")
        listener.join()
        os.close(reading)
        os.close(writing)


def _stop_waking() -> None:
    if _wakeup:
        _wakeup.clear()
        signal.set_wakeup_fd(-1)


@functools.cache
def _not_in_forks() -> None:
    os.register_at_fork(after_in_child=_stop_waking)


def outlast_stop_signals() -> None:
    """For a loader's worker. Terminals and schedulers signal every process, and the trainer has a step to finish."""
    for number in (signal.SIGINT, *_UNLESS_TAKEN):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_WORKER_GRACE_SECS))
