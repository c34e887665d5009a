"""Running a plan on a Ray cluster. This process only starts the roles there, and relays what they say."""

import contextlib
import dataclasses
import logging
import queue
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle

from milepost.errors import ConfigError, Interrupted, MilepostError, PeerError, explain, require
from milepost.estimator import roles
from milepost.estimator.evaluating import Outcome
from milepost.estimator.training import Plan
from milepost.notices import logger, say, warn
from milepost.world import sockets
from milepost.world.placement import Address, Placement, rank_names
from milepost.world.signals import StopSignals

_MOST_RESTARTS = 3
_RELAY_SECS = 0.2


class _Role(logging.Handler):
    """An actor. It plays on one thread and answers the client on another."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        self._signals = StopSignals()
        logger().handlers[:] = [self]

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.put((record.levelno, record.getMessage()))

    def address(self) -> Address:
        host = require("ray.util", "ray").get_node_ip_address()
        return Address(host, sockets.free_port(host))

    def play(self, payload: bytes, place: Placement) -> Outcome | BaseException:
        try:
            return roles.play(cloudpickle.loads(payload), place, self._signals)
        except MilepostError as error:
            return error
        except Interrupted as stop:
            return _Stopped(int(stop.signal))

    def relay(self, signal: int | None) -> list[tuple[int, str]]:
        self._signals.received = self._signals.received or signal
        return [self._lines.get() for _ in range(self._lines.qsize())]


class _Stopped(Exception):
    """Ray would take `Interrupted`, which is a `SystemExit`, for the actor's own exit."""


def run_remotely(plan: Plan, place: Placement) -> Outcome:
    if place.source:
        raise ConfigError(f"remote_cluster starts a job of its own, and this process is part of one ({place.source})")
    ray = require("ray", "ray")
    with _connected(ray, str(plan.config.remote_cluster)), StopSignals() as signals:
        for restart in range(_MOST_RESTARTS + 1):
            try:
                return _attempt(ray, plan, signals)
            except ray.exceptions.RayActorError as error:
                if restart == _MOST_RESTARTS:
                    raise PeerError(f"a process on the cluster died {restart + 1} times: {error}") from None
                warn("a process on the cluster died, so the job starts again from its last checkpoint")
                plan = dataclasses.replace(plan, overwrite=False)
    raise AssertionError


@contextlib.contextmanager
def _connected(ray: Any, address: str) -> Iterator[None]:
    if ray.is_initialized():  # The program has connected by itself, perhaps with a runtime_env.
        yield
        return
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise PeerError(f"the Ray cluster at {address} cannot be reached: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _attempt(ray: Any, plan: Plan, signals: StopSignals) -> Outcome:
    config, count = plan.config, plan.config.remote_trainers
    try:
        payload = cloudpickle.dumps(dataclasses.replace(plan, config=dataclasses.replace(config, remote_cluster=None)))
    except Exception as error:  # Pickling runs the objects' own code, and may raise anything.
        raise ConfigError(f"the task or the specs cannot be sent to the cluster: {explain(error)}") from error
    # A plateau scheduler needs each result before the next step, so the trainers then evaluate.
    evaluator = bool(plan.eval_specs) and not _has_plateau(plan)
    gpu = config.device.startswith("cuda") or (config.device == "auto" and ray.cluster_resources().get("GPU"))
    wanted = {"CPU": config.threads or 1, "GPU": int(bool(gpu)), **(config.remote_resources or {})}
    options = {"num_cpus": wanted.pop("CPU"), "num_gpus": wanted.pop("GPU"), "resources": wanted, "max_concurrency": 2}
    actors = [ray.remote(**options)(_Role).remote() for _ in range(count + evaluator)]
    try:
        addresses = [actor.address.remote() for actor in actors]
        deadline = sockets.Deadline(config.join_timeout_secs, "the client")
        while missing := ray.wait(addresses, num_returns=len(actors), timeout=_RELAY_SECS)[1]:
            signals.check()
            deadline.wait_for(f"Ray to find room for {len(missing)} of {len(actors)} processes (see remote_resources)")
        found = ray.get(addresses)
        job = Placement(
            source="Ray", trainers=rank_names(count), chief=found[0], evaluator="listed" if evaluator else "none"
        )
        places = [dataclasses.replace(job, index=rank, host=found[rank].host) for rank in range(count)]
        places += [dataclasses.replace(job, role="evaluator")] * evaluator
        say(f"running {count} trainer{'s' * (count > 1)}{' and an evaluator' * evaluator} on {config.remote_cluster}")
        plays = [actor.play.remote(payload, place) for actor, place in zip(actors, places, strict=True)]
        return _follow(ray, actors, plays, signals)
    finally:
        for actor in actors:
            ray.kill(actor)


def _has_plateau(plan: Plan) -> bool:
    by_name = plan.spec.schedule is not None and plan.spec.schedule.name == "plateau"
    return by_name or any(spec.plateau_metric for spec in plan.eval_specs)


def _follow(ray: Any, actors: Sequence[Any], plays: Sequence[Any], signals: StopSignals) -> Outcome:
    ended: dict[int, Any] = {}
    while True:
        waiting = [play for index, play in enumerate(plays) if index not in ended]
        for play in ray.wait(waiting, num_returns=len(waiting), timeout=_RELAY_SECS)[0]:
            try:
                ended[plays.index(play)] = ray.get(play)
            except ray.exceptions.RayTaskError as error:
                ended[plays.index(play)] = error
        for lines in ray.get([actor.relay.remote(signals.received) for actor in actors]):
            for level, line in lines:
                logger().log(level, line)
        errors = [value for value in ended.values() if isinstance(value, BaseException)]
        if 0 in ended and (errors or len(ended) == len(plays)):
            break
    if errors:
        cause = min(errors, key=lambda each: isinstance(each, PeerError))  # Not one of its echoes.
        raise Interrupted(cause.args[0]) if isinstance(cause, _Stopped) else cause
    return ended[0]  # type: ignore[no-any-return]
