"""Background work with tensors that leaves no thread behind.

A thread that has run one of torch's parallel kernels keeps an OpenMP team for as long as it lives. While the teams
together outnumber the cores, GNU OpenMP puts its workers to sleep between kernels, and small steps take twice as long.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class ThreadPerJob(Executor):
    """One job at a time."""

    def __init__(self, name: str) -> None:
        self._name, self._last = name, ThreadPoolExecutor(1)

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        self.shutdown()
        self._last = ThreadPoolExecutor(1, self._name)
        future = self._last.submit(job, *args, **kwargs)
        self.shutdown(wait=False)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._last.shutdown(wait, cancel_futures=cancel_futures)
