"""Starting and supervising the process that evaluates beside training."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import Connection

import torch

from milepost.errors import ConfigError, explain
from milepost.evaluate import watchdog
from milepost.notices import alarm, logger, warn
from milepost.run.directory import Run
from milepost.runtime import lifeline, pickling
from milepost.spec.specs import EvalSpec, RunConfig
from milepost.spec.task import Task

_MOST_FRUITLESS_STARTS = 8
_GRACE_SECS = 5
_USUAL_WAIT_SECS = 100


class Sidecar:
    """A fresh interpreter that gets the specs over a pipe. It never imports `__main__`, so scripts need no guard."""

    def __init__(self, task: Task, config: RunConfig, specs: Sequence[EvalSpec]) -> None:
        self._run, self._names = Run(str(config.model_dir)), [spec.label for spec in specs]
        # The same threads and global switches as here, so that its results are the ones that inline would give.
        config = dataclasses.replace(config, threads=torch.get_num_threads())
        try:
            self._payload = pickling.packed((task, config, specs, pickling.process_settings(), logger().level))
        except Exception as error:  # Pickling runs the objects' own code, and may raise anything.
            raise ConfigError(
                f"the task or the evaluations {self._names} cannot be sent to a sidecar: {explain(error)}. "
                'Open files, locks and connections belong inside input_fn. Or use when="inline".'
            ) from error
        self._lock, self._closing = threading.Lock(), False
        self._opened, self._answered = threading.Event(), threading.Event()
        self._problem: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._retry, self._exhausted = b"", False
        self._start()

    def await_trial(self, interrupt: Callable[[], None]) -> None:
        """Wait until the sidecar has unpacked the specs and tried each evaluation."""
        while not self._answered.wait(0.1):
            interrupt()
        if self._problem:
            raise ConfigError(self._problem)

    def go(self, retry: Collection[str]) -> None:
        """The run is open. Before this, the sidecar might see the ending of a run that is about to be extended.

        `retry` are the files of the failures that get one more attempt, once training has ended.
        """
        self._retry = json.dumps(sorted(retry)).encode()
        self._opened.set()

    def _supervise(self) -> None:
        fruitless, records = 0, -1
        try:
            while (code := self._serve()) != 0 and self._answered.is_set() and not self._problem and not self._closing:
                before, records = records, sum(len(self._run.records.of(name)) for name in self._names)
                fruitless = fruitless + 1 if records == before else 1
                if fruitless >= _MOST_FRUITLESS_STARTS:
                    alarm(f"the sidecar ended {fruitless} times with no result. Its work waits for training to end.")
                    self._exhausted = True
                    break
                warn(f"the sidecar {_how_ended(code)}, and is started again")
            if not self._answered.is_set():
                self._problem = f"the sidecar {_how_ended(code)} before its trial evaluation was done"
        finally:
            self.gave_up = True
            self._answered.set()

    def _serve(self) -> int:
        ours, theirs = multiprocessing.Pipe()
        # Two OpenMP pools that spin while they wait would starve each other.
        environment = {
            "OMP_WAIT_POLICY": "PASSIVE",
            **os.environ,
            "PYTHONPATH": lifeline.python_path(),
        }
        command = [sys.executable, "-P", "-m", "milepost.evaluate.sidecar_main", str(theirs.fileno())]
        output = 2 if sys.__stderr__ else subprocess.DEVNULL  # If it was closed, 2 is now some file's.
        with self._lock, theirs:
            if self._closing:
                return 0
            # In its own session, Ctrl-C reaches only the trainer. Its prints go to standard error, clear of `--json`.
            self._process = process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        with lifeline.tied(-process.pid):
            self._converse(ours)
            code = process.wait()
            with contextlib.suppress(OSError):  # Whatever it has started.
                os.killpg(process.pid, signal.SIGKILL)
        return code

    def _converse(self, ours: Connection) -> None:
        with ours, contextlib.suppress(EOFError, OSError):
            ours.send_bytes(self._payload)
            problem = ours.recv_bytes().decode()
            if not self._answered.is_set():
                self._problem = problem or None
                self._answered.set()
            elif problem:
                warn(problem)
            if not problem:
                self._opened.wait()
                ours.send_bytes(b"" if self._closing else self._retry)

    def _start(self) -> None:
        self.gave_up = False
        self._supervisor = threading.Thread(target=self._supervise, name="milepost-sidecar", daemon=True)
        self._supervisor.start()

    def finish(self, interrupt: Callable[[], None]) -> None:
        """Wait for it to score what is left. The run has ended, so it then exits by itself."""
        with watchdog.reported("the wait for the sidecar", _USUAL_WAIT_SECS):
            for last in (False, True):
                while self._supervisor.is_alive():
                    self._supervisor.join(0.1)
                    interrupt()
                if self._exhausted and not last:  # There is more memory now.
                    self._start()

    def close(self) -> None:
        with self._lock:
            self._closing = True
        self._opened.set()
        if self._process and self._process.poll() is None:
            self._process.terminate()
            self._supervisor.join(_GRACE_SECS)
            self._process.kill()
        self._supervisor.join()


def _how_ended(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
