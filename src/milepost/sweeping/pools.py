"""Where a sweep's jobs run: in slots on this machine, or in slots on a Ray cluster."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import cloudpickle
import psutil

from milepost.errors import MilepostError, explain, require
from milepost.notices import muted
from milepost.sweeping.slots import Answer, Job, Slot

_CARDS = "CUDA_VISIBLE_DEVICES"
_BYTES_PER_TRIAL = 2**31
_MOST_BY_DEFAULT = 16


class Pool(Protocol):
    def run(self, job: Job, slot: int) -> Answer:
        """It blocks. No two calls at once have the same `slot`."""

    def share_out(self, threads: int, cards: int, on_cpu: bool) -> int:
        """Learn what a trial needs. Returns how many fit at once."""

    def close(self) -> None:
        """Kill what is running."""


class LocalPool:
    def __init__(self) -> None:
        self._slots: dict[int, Slot] = {}
        self._cards: list[str] = []
        self._threads, self._closed, self._lock = 1, False, threading.Lock()

    def run(self, job: Job, slot: int) -> Answer:
        environment = {name: str(self._threads) for name in ("OMP_NUM_THREADS", "POLARS_MAX_THREADS")}
        environment |= {_CARDS: self._cards[slot % len(self._cards)]} if self._cards else {}
        with self._lock:
            own = self._slots.setdefault(slot, Slot())
            if self._closed:
                own.close()
        return own.run(dataclasses.replace(job, environment=environment))

    def share_out(self, threads: int, cards: int, on_cpu: bool) -> int:
        self._threads = threads
        self._cards = os.environ[_CARDS].split(",")[:cards] if _CARDS in os.environ else list(map(str, range(cards)))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        fitting = min(cores // threads, psutil.virtual_memory().available // _BYTES_PER_TRIAL, _MOST_BY_DEFAULT)
        return max(fitting if on_cpu else cards, 1)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for slot in self._slots.values():
                slot.close()


class RayPool:
    """A job is a Ray task, whose worker keeps a slot. The client reads the config, and sends the code."""

    def __init__(self, ray: Any) -> None:
        self._ray, self._lock, self._closed = ray, threading.Lock(), False
        self._tasks: dict[int, Any] = {}

    def run(self, job: Job, slot: int) -> Answer:
        from milepost.launch import ray_actor, ray_client

        with self._lock:
            try:
                with muted(True):
                    experiment = job.load()
            except MilepostError as error:
                return Answer(error=explain(error))
            load = functools.partial(ray_actor.unpack_experiment, ray_actor.pack_experiment(experiment))
            task = self._ray.remote(**ray_client.resources_of(self._ray, experiment.config), max_retries=0, max_calls=0)
            if not self._closed:
                self._tasks[slot] = task(_in_a_worker).remote(cloudpickle.dumps(dataclasses.replace(job, load=load)))
        try:
            return self._ray.get(self._tasks[slot])  # type: ignore[no-any-return]
        except self._ray.exceptions.RayError as error:
            return Answer(error=f"its process on the cluster died: {error}", blame="machine")

    def share_out(self, threads: int, cards: int, on_cpu: bool) -> int:
        there = self._ray.cluster_resources()
        return max(int(there.get("CPU", 0) // threads if on_cpu else there.get("GPU", 0)), 1)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for task in self._tasks.values() if self._ray.is_initialized() else ():
                self._ray.cancel(task, force=True)


_workers_slot = functools.cache(Slot)


def _in_a_worker(payload: bytes) -> Answer:
    given = {name: os.environ[name] for name in (_CARDS, "OMP_NUM_THREADS") if name in os.environ}
    return _workers_slot().run(dataclasses.replace(cloudpickle.loads(payload), environment=given))


@contextlib.contextmanager
def open_pool(cluster: str | None) -> Iterator[Pool]:
    if cluster is None:
        with contextlib.closing(LocalPool()) as local:
            yield local
        return
    from milepost.launch.ray_client import connected
    from milepost.spec.specs import RunConfig

    config, ray = RunConfig(remote_cluster=cluster), require("ray", "ray")
    with connected(ray, config), contextlib.closing(RayPool(ray)) as remote:
        yield remote
