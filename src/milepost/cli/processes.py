"""`--processes N`: this process becomes rank 0, and starts the others on this machine.

torchrun would do it from a process of its own, but turns every exit code into 1, and listens on every interface.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from milepost.errors import ConfigError
from milepost.runtime import lifeline
from milepost.runtime.distributed.environment import find_placement

ProcessesOption = Annotated[
    int | None, typer.Option(min=1, max=1024, metavar="N", help="Share the work among this many ranks.")
]

_STARTED_BY = "MILEPOST_STARTED_BY"
_EXIT_SECS = 15


@contextlib.contextmanager
def as_ranks(count: int | None, arguments: Sequence[str]) -> Iterator[None]:
    """The other ranks run the same command line. None outlives this one."""
    if not count or count == 1 or _STARTED_BY in os.environ:
        yield
        return
    if source := find_placement().source:
        raise ConfigError(f"--processes starts a job of its own, and this process is already part of one ({source})")

    from milepost.runtime.distributed.sockets import free_port

    job = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "RANK": "0"}
    command, shared = (
        [sys.executable, "-m", "milepost", *arguments],
        {**os.environ, **job, _STARTED_BY: str(os.getpid())},
    )
    others = [
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, env=shared | {"RANK": str(rank)})
        for rank in range(1, count)
    ]
    before = {name: os.environ.pop(name) for name in job if name in os.environ}
    os.environ.update(job)
    patience, ties = 1, contextlib.ExitStack()
    try:
        for process in others:
            ties.enter_context(lifeline.tied(process.pid))
        yield
        patience = _EXIT_SECS
    finally:
        for name in job:
            del os.environ[name]
        os.environ.update(before)
        for process in others:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            process.kill()
            process.wait()
        ties.close()
