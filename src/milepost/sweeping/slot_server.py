"""A slot's server. Its argument is the descriptor of a pipe from the sweep."""

import contextlib
import errno
import faulthandler
import gc
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection

import cloudpickle
import psutil
import torch

from milepost.errors import MilepostError, RequestError, RunBusyError, explain
from milepost.notices import libraries_muted, logger
from milepost.run.references import is_users_own
from milepost.runtime import devices, lifeline, resources
from milepost.sweeping import jobs
from milepost.sweeping.slots import Answer, Job

_FORKS = sys.platform == "linux"
"""Elsewhere torch does not outlast a fork, and each job takes a new server."""


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.heard: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.heard.append(record.getMessage())


def _work(payload: bytes) -> Answer:
    logger().addHandler(warnings := _Warnings())
    try:
        job: Job = cloudpickle.loads(payload)
        os.environ.update(job.environment)
        if job.log:
            os.makedirs(os.path.dirname(job.log), exist_ok=True)
        output = os.open(job.log or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for stream in (1, 2):
            os.dup2(output, stream)
        value = getattr(jobs, job.function)(job.load(), **job.arguments)
        return Answer(value=value, warnings=tuple(warnings.heard))
    except (Exception, SystemExit) as error:  # noqa: BLE001  # The sweep records it.
        print(f"error: {error}" if isinstance(error, MilepostError) else traceback.format_exc(), file=sys.stderr)
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
        if full or isinstance(error, RequestError | RunBusyError):
            return Answer(error=explain(error), blame="store")
        return Answer(error=explain(error), blame="machine" if resources.out_of_memory(error) else "trial")


def _in_a_fork(payload: bytes, pipe: Connection) -> tuple[Answer, list[str]]:
    """And the libraries that the job has imported."""
    ours, theirs = multiprocessing.Pipe()
    if (pid := os.fork()) == 0:
        try:
            pipe.close()
            before, answer = set(sys.modules), _work(payload)
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            # On an accelerator, a library may take the device as it is imported, and then no fork could.
            names = [] if devices.current_index() is not None else [name for name in sys.modules if name not in before]
            theirs.send((answer, [name for name in names if not is_users_own(name)]))
        finally:
            os._exit(0)
    with ours, theirs, lifeline.tied(-pid):
        os.setpgid(pid, pid)
        child = psutil.Process(pid)
        # The pipe would not tell of a death: the job's loader workers hold it open.
        while not (answered := ours.poll(0.05)) and child.status() != psutil.STATUS_ZOMBIE:
            pass
        found = ours.recv() if answered or ours.poll() else None
        with contextlib.suppress(OSError):  # Whatever it has started and left.
            os.killpg(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return found or (Answer(error=f"its process {how}", blame="machine"), [])


def _preload(names: list[str]) -> None:
    gc.disable()
    with libraries_muted():
        for name in names:
            with contextlib.suppress(Exception):  # The job that needs it will say why.
                importlib.import_module(name)
    gc.freeze()  # Or a fork's first collection would copy every page.
    gc.enable()


def main(descriptor: int) -> None:
    faulthandler.enable()
    pipe = Connection(descriptor)
    torch.set_num_threads(1)  # No fork outlasts a team of OpenMP threads. Each trial sets its own.
    _preload(["torch._dynamo", "milepost.config.load"])
    with contextlib.suppress(EOFError):
        while True:
            payload = pipe.recv_bytes()
            answer, imported = _in_a_fork(payload, pipe) if _FORKS else (_work(payload), [])
            pipe.send((answer, _FORKS))
            _preload(imported)


if __name__ == "__main__":
    main(int(sys.argv[1]))
