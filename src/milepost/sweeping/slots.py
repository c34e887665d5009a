"""A slot runs one job after another, each in a process of its own.

Its server is a fresh interpreter that imports torch once and then forks for each job, so that a job starts at once.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import cloudpickle

from milepost.errors import ConfigError, explain
from milepost.runtime import lifeline


@dataclass(frozen=True, kw_only=True)
class Job:
    function: str
    """In `jobs`."""
    load: Callable[[], Any]
    """Gives the experiment."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    log: str | None = None
    """The file that gets its output."""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Answer:
    value: Any = None
    error: str | None = None
    blame: Literal["trial", "machine", "store"] = "trial"
    """A process that died or ran out of memory may do better alone. A store that fails says nothing of the trial."""
    warnings: tuple[str, ...] = ()


class Slot:
    def __init__(self) -> None:
        self._stack, self._lock = contextlib.ExitStack(), threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        environment = {
            **os.environ,
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Otherwise asking for a card would leave no fork able to use it.
            "PYTHONPATH": lifeline.python_path(),
        }
        command = [sys.executable, "-P", "-m", "milepost.sweeping.slot_server", str(theirs.fileno())]
        quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        with theirs:
            self._process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True, **quiet
            )
        self._stack.enter_context(lifeline.tied(-self._process.pid))

    def run(self, job: Job) -> Answer:
        try:
            payload = cloudpickle.dumps(job)
        except Exception as error:  # Pickling runs the objects' own code, and may raise anything.
            raise ConfigError(f"the experiment cannot be sent to a trial's process: {explain(error)}") from error
        with self._lock:
            if self._process is None and not self._closed:
                self._start()
        try:
            self._pipe.send_bytes(payload)
            answer, goes_on = self._pipe.recv()
        except (EOFError, OSError, AttributeError):
            answer, goes_on = Answer(error="its process died", blame="machine"), False
        if not goes_on:
            self._stop()
        return answer  # type: ignore[no-any-return]

    def _stop(self) -> None:
        with self._lock:
            if process := self._process:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                self._stack.close()
                process.wait()
                self._process = None

    def close(self) -> None:
        """From any thread. A job that is under way is killed."""
        self._closed = True
        self._stop()
