"""No child outlives this process, even if this one is killed outright."""

import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Iterator

_GUARD = 'read -r _ || kill -s KILL -- "$1"'
_held: set[int] = set()


def _drop() -> None:
    """A forked loader worker would keep each line open."""
    while _held:
        os.close(_held.pop())


@contextlib.contextmanager
def tied(target: int) -> Iterator[None]:
    """For the block, a shell waits on a pipe from here. If that breaks, it kills a process, or for -id its group."""
    theirs, ours = os.pipe()
    _once()
    _held.add(ours)
    try:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "sh", str(target)], stdin=theirs, start_new_session=True, **quiet
        )  # type: ignore[call-overload]
        try:
            yield
        finally:
            os.write(ours, b"\n")
            guard.wait()
    finally:
        _held.discard(ours)
        os.close(ours)
        os.close(theirs)


@functools.cache
def _once() -> None:
    os.register_at_fork(after_in_child=_drop)


def python_path() -> str:
    """For a new interpreter that is to import what this one can."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


def end_with_parent() -> None:
    """For a child of `multiprocessing`, which may be stuck in the user's code when its parent dies."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, name="milepost-lifeline", daemon=True).start()
