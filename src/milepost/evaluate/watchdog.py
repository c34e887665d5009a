"""Work that may hang: saying where it is, and stopping it."""

import contextlib
import faulthandler
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from milepost.errors import MilepostError, users_place
from milepost.notices import duration_text, warn

PATIENCE_SECS = 60.0
_NATIVE_SECS = 10
_NUDGE = signal.SIGVTALRM
"""One that programs hardly use."""


class TimeLimitError(MilepostError):
    pass


class _Overdue(BaseException):
    """The user's own `except Exception` must not catch it."""


@contextlib.contextmanager
def _whenever(secs: float, act: Callable[[float], None]) -> Iterator[None]:
    """After that long, and again at each doubling, until the block ends."""
    over = threading.Event()

    def wait() -> None:
        waited = 0.0
        while not over.wait(waited or secs):
            act(waited := waited * 2 or secs)

    _start(thread := threading.Thread(target=wait, name="milepost-watchdog", daemon=True))
    try:
        yield
    finally:
        over.set()
        thread.join()


def _start(thread: threading.Thread) -> None:
    """Outside any `memory_limit`: Python waits for ever on a thread that runs out of memory as it begins."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == hard:
        return thread.start()
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))
    try:
        return thread.start()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _place(thread: int) -> str:
    place = users_place(traceback.extract_stack(sys._current_frames()[thread]))
    return f", and is in {place}" if place else ""


def reported(what: str, usual_secs: float = 0.0, hint: str = "") -> contextlib.AbstractContextManager[None]:
    thread = threading.get_ident()
    secs = max(PATIENCE_SECS, 3 * usual_secs)
    return _whenever(
        secs, lambda waited: warn(f"{what} has taken {duration_text(waited)} so far{_place(thread)}.{hint}")
    )


@contextlib.contextmanager
def limited(secs: float | None) -> Iterator[None]:
    """Raises `TimeLimitError`. Only the main thread can be stopped, and only where it runs Python or waits."""
    if not secs or threading.current_thread() is not threading.main_thread():
        yield
        return
    thread, place, armed = threading.get_ident(), "", True

    def stop(*_: object) -> None:
        nonlocal place
        if armed:
            place = _place(thread).replace("and is", "and was stopped")
            raise _Overdue

    before = signal.signal(_NUDGE, stop)
    try:
        with _whenever(secs, lambda _: signal.pthread_kill(thread, _NUDGE)):
            try:
                yield
            finally:
                armed = False
    except _Overdue:
        raise TimeLimitError(f"it took over {secs:g} s (max_secs){place}.") from None
    finally:
        signal.signal(_NUDGE, before or signal.SIG_DFL)


@contextlib.contextmanager
def fatal_after(secs: float | None) -> Iterator[None]:
    """For a process that will be started again: native code that is past its limit ends it, with a traceback."""
    if secs:
        faulthandler.dump_traceback_later(secs + _NATIVE_SECS, exit=True, file=2)
    try:
        yield
    finally:
        if secs:
            faulthandler.cancel_dump_traceback_later()
