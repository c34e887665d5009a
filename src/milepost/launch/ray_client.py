"""Running an experiment on a Ray cluster. This process only starts the roles there, and relays what they say."""

import contextlib
import dataclasses
import itertools
import logging
import math
import re
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from milepost.errors import ConfigError, Interrupted, LockstepError, PeerError, require
from milepost.evaluate.running import Outcome
from milepost.launch.ray_actor import Actor, pack_experiment, unpack_ending
from milepost.notices import logger, say, warn
from milepost.runtime.distributed import sockets
from milepost.runtime.distributed.placement import Address, Placement, rank_names
from milepost.runtime.signals import StopSignals
from milepost.spec.experiment import Experiment
from milepost.spec.specs import RunConfig

_MOST_RESTARTS = 3
_MOST_SIGN_INS = 8
_SERVER_DIED = "Starting Ray client server failed|Proxy failed to Connect to backend"
_RELAY_SECS = 0.2
_LEAST_PATIENCE_SECS = 10.0
_ECHO_SECS = 10.0
"""How long the other ranks get to end after one has failed. They never hear of an error from before they met."""


def run_remotely(experiment: Experiment, place: Placement) -> Outcome:
    if place.source:
        raise ConfigError(f"remote_cluster starts a job of its own, and this process is part of one ({place.source})")
    config, ray = experiment.config, require("ray", "ray")
    experiment = dataclasses.replace(experiment, config=dataclasses.replace(config, remote_cluster=None))
    pack_experiment(experiment)  # What cannot be sent fails before anything is started.
    evaluator, deaths, headers = bool(experiment.eval_specs), 0, []
    with connected(ray, config), StopSignals() as signals:
        while True:
            try:
                with _actors(ray, config, config.remote_trainers + evaluator, signals) as (actors, addresses):
                    _share_cards(ray, actors[: config.remote_trainers], addresses)
                    if experiment.overwrite:  # A restart must neither delete this job's work, nor resume the old run.
                        headers.append(ray.get(actors[0].header.remote(str(config.model_dir))))
                        experiment = dataclasses.replace(experiment, overwrite=headers[-1] == headers[0])
                    payload, places = pack_experiment(experiment), _places(config, addresses)
                    plays = [actor.play.remote(payload, own) for actor, own in zip(actors, places, strict=True)]
                    return _follow(ray, config, actors, plays, signals)
            except LockstepError:  # Only a trainer can tell what `build_scheduler` returns.
                if not evaluator:
                    raise
                evaluator = False
                say("a plateau scheduler needs each result before the next step, so the trainers evaluate")
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                if (deaths := deaths + 1) > _MOST_RESTARTS:
                    raise PeerError(f"a process on the cluster died {deaths} times: {error}") from None
                warn("a process on the cluster died, so the job starts again from its last checkpoint")


@contextlib.contextmanager
def connected(ray: Any, config: RunConfig) -> Iterator[None]:
    if ray.is_initialized():  # The program has connected by itself, perhaps with a runtime_env.
        yield
        return
    cluster = f"the Ray cluster at {config.remote_cluster}"
    with contextlib.ExitStack() as stack:
        with StopSignals() as signals:  # Its exit also removes the SIGTERM handler that Ray installs.
            # Ray's own attempts to connect know nothing of join_timeout_secs.
            deadline = sockets.Deadline(config.join_timeout_secs, "the client")
            sockets.connect(_address(str(config.remote_cluster)), cluster, deadline, signals.check).close()
            _sign_in(ray, config, signals)
            stack.callback(ray.shutdown)
            signals.check()
        try:
            yield
        except Exception:  # Ray has no one class for this, and cleaning up raises others on top.
            if ray.is_initialized():
                raise
            raise PeerError(f"the connection to {cluster} was lost. Run the same command again to resume.") from None


def _sign_in(ray: Any, config: RunConfig, signals: StopSignals) -> None:
    """For `ray://`, the head forks a server from a process with gRPC's threads, which now and then kills the child.

    That shows as one of several errors, by the moment at which it dies. A cluster's own address needs no such server.
    """
    for left in reversed(range(_MOST_SIGN_INS)):
        try:
            ray.init(config.remote_cluster, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            if not left or not re.search(_SERVER_DIED, str(error)):
                raise PeerError(
                    f"the Ray cluster at {config.remote_cluster} did not accept the client: {error}"
                ) from None
            warn("Ray could not start its server for this client, and is asked again")
            ray.shutdown()
            signals.check()
        else:
            return


def _address(url: str) -> Address:
    host, _, port = url.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ConfigError(f"remote_cluster must be like ray://HOST:10001 or HOST:6379, not {url!r:.80}")
    return Address(host.strip("[]"), int(port))


def resources_of(ray: Any, config: RunConfig) -> dict[str, Any]:
    """For one process, as arguments of `ray.remote`."""
    gpu = config.device.startswith("cuda") or (config.device == "auto" and ray.cluster_resources().get("GPU"))
    wanted = {"CPU": config.threads or 1, "GPU": int(bool(gpu)), **(config.remote_resources or {})}
    named = {"num_cpus": wanted.pop("CPU"), "num_gpus": wanted.pop("GPU"), "memory": wanted.pop("memory", None)}
    return {**named, "resources": wanted}


@contextlib.contextmanager
def _actors(ray: Any, config: RunConfig, count: int, signals: StopSignals) -> Iterator[tuple[list[Any], list[Address]]]:
    """All of them have started, and none outlives the block."""
    signals.check()
    wanted = resources_of(ray, config)
    if config.device == "auto" and not wanted["num_gpus"] and "GPU" not in (config.remote_resources or {}):
        say("the cluster has no GPU now, so CPUs train. With `device: cuda`, an autoscaler is asked for some")
    amounts = {"CPU": wanted["num_cpus"], "GPU": wanted["num_gpus"], **(config.remote_resources or {})}
    each = ", ".join(f"{amount:g} {name}" for name, amount in amounts.items() if amount) or "no resources"
    with contextlib.ExitStack() as stack:
        actors = []
        try:
            kind = ray.remote(**wanted, max_concurrency=2)(Actor)
            for _ in range(count):
                actors.append(kind.remote())
                stack.callback(_kill, ray, config, actors[-1])
            addresses = [actor.address.remote() for actor in actors]
        except (ImportError, ValueError) as error:
            raise ConfigError(f"Ray cannot start Milepost with {each} for each process: {error}") from None
        deadline = sockets.Deadline(config.join_timeout_secs, "the client")
        while True:
            with _in_time(ray, config):
                if not (missing := ray.wait(addresses, num_returns=count, timeout=_RELAY_SECS)[1]):
                    break
            signals.check()
            deadline.wait_for(f"Ray to start {len(missing)} of {count} processes with {each} each (remote_resources)")
        yield actors, ray.get(addresses)


def _share_cards(ray: Any, trainers: Sequence[Any], addresses: Sequence[Address]) -> None:
    """Ray shows an actor only its own cards, and NCCL must see its neighbours' to reach them directly."""
    cards = ray.get([actor.cards.remote() for actor in trainers])
    shown = visible_cards(cards, [address.host for address in addresses])
    ray.get([actor.show_cards.remote(own) for actor, own in zip(trainers, shown, strict=True) if own])


def visible_cards(cards: Sequence[str], hosts: Sequence[str]) -> list[str]:
    """For each trainer, its own cards first, so that `cuda:0` stays its own, and then the others on its host."""
    placed = list(zip(cards, hosts, strict=False))
    lists = ([own, *(card for card, where in placed if where == host and card)] for own, host in placed)
    return [",".join(dict.fromkeys(",".join(each).split(","))) if each[0] else "" for each in lists]


def _kill(ray: Any, config: RunConfig, actor: Any) -> None:
    if ray.is_initialized():  # Otherwise the call would start a local Ray. The cluster ends a lost client's actors.
        with _in_time(ray, config):
            ray.kill(actor)


@contextlib.contextmanager
def _in_time(ray: Any, config: RunConfig) -> Iterator[None]:
    """Ray's client retries a call to a dead server with no regard to its timeout. Disconnecting makes it raise."""
    timer = threading.Timer(max(config.peer_timeout_secs, _LEAST_PATIENCE_SECS), ray.shutdown)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _places(config: RunConfig, addresses: Sequence[Address]) -> list[Placement]:
    count = config.remote_trainers
    evaluator = len(addresses) > count
    say(f"running {count} trainer{'s' * (count > 1)}{' and an evaluator' * evaluator} on {config.remote_cluster}")
    job = Placement(
        source="Ray", trainers=rank_names(count), chief=addresses[0], evaluator="listed" if evaluator else "none"
    )
    trainers = [dataclasses.replace(job, index=rank, host=addresses[rank].host) for rank in range(count)]
    return trainers + [dataclasses.replace(job, role="evaluator")] * evaluator


def _follow(ray: Any, config: RunConfig, actors: Sequence[Any], plays: Sequence[Any], signals: StopSignals) -> Outcome:
    """Until all have ended, or one has failed and the trainers have had time to save or to record it."""
    waiting, errors = list(plays), list[BaseException]()
    outcome, stop, deadline = Outcome(), None, math.inf
    trainers = set(plays[: config.remote_trainers])
    while waiting and (not errors or trainers.intersection(waiting)) and time.monotonic() < deadline:
        with _in_time(ray, config):
            done, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=_RELAY_SECS)
            endings = [ray.get(play) for play in done]
            logs = ray.get([actor.relay.remote(signals.received or stop) for actor in actors])
        for level, line in itertools.chain(*logs):
            logger().log(level, line)
        for play, packed in zip(done, endings, strict=True):
            if isinstance(ending := unpack_ending(packed), Outcome):
                outcome = ending if play == plays[0] else outcome
                continue
            errors.append(ending)
            if play not in trainers:  # The trainers would not notice that the evaluator has gone.
                stop = int(signal.SIGTERM)
            elif not isinstance(ending, Interrupted):
                deadline = min(deadline, time.monotonic() + _ECHO_SECS)
    if errors:  # The cause, and not one of its echoes.
        raise min(errors, key=lambda error: (isinstance(error, Interrupted), isinstance(error, PeerError)))
    return outcome
