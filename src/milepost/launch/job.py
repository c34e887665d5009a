"""Taking one's place in a job: this process's device and threads, and the ranks that share its run directory."""

import contextlib
import dataclasses
import os
import time
import uuid
from collections.abc import Iterator, Sequence

import torch

from milepost.errors import ConfigError, some
from milepost.run.directory import Run
from milepost.runtime import devices
from milepost.runtime.distributed import joining
from milepost.runtime.distributed.group import Group
from milepost.runtime.distributed.placement import Placement
from milepost.spec.specs import EvalSpec, RunConfig

_VISIBLE_SECS = 10.0
"""A network file system may take a while to show another host's new file."""


def localized(config: RunConfig, specs: Sequence[EvalSpec], place: Placement) -> tuple[RunConfig, Sequence[EvalSpec]]:
    """Trainers that share a host each get a card of their own, and their part of the cores."""
    if len(place.trainers) == 1 and not place.servers:
        return config, specs
    threads = config.threads
    if threads is None and place.local_count > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads = max(torch.get_num_threads() // place.local_count, 1)
    specs = [
        dataclasses.replace(spec, device=_own_device(spec.device, place)) if spec.device in ("auto", "cuda") else spec
        for spec in specs
    ]
    return dataclasses.replace(config, device=_own_device(config.device, place), threads=threads), specs


def _own_device(name: str, place: Placement) -> str:
    if place.role == "ps":
        return "cpu"
    device = devices.choose_device(name)
    if device.type == "mps" and place.ranks > 1:
        if name != "auto":
            raise ConfigError("device mps has no collectives, so it cannot be one of several ranks. Use cpu.")
        return "cpu"
    if device.type != "cuda" or ":" in name:
        return name
    # A scheduler may show each process only its own card.
    return f"cuda:{place.local_index % torch.cuda.device_count()}"


@contextlib.contextmanager
def ranks_of(run: Run, config: RunConfig, place: Placement) -> Iterator[Group]:
    device = devices.choose_device(config.device)
    with joining.joined(place, device, config.join_timeout_secs, config.peer_timeout_secs) as group:
        if group.size > 1:
            _check_shared(run, group)
        yield group


def _check_shared(run: Run, group: Group) -> None:
    name = group.broadcast(f"leases/roll-call-{uuid.uuid4().hex}")
    with group.agreeing():
        if group.chief:
            run.check_place()
            run.store.replace(name, b"here", durable=False)
    try:
        deadline = time.monotonic() + _VISIBLE_SECS
        while not (seen := run.store.exists(name)) and time.monotonic() < deadline:
            time.sleep(run.poll_secs)
        reports = group.gather((seen, str(run)))
    finally:
        if group.chief:
            run.store.remove(name)
    if apart := [f"{path} on {group.names[rank]}" for rank, (seen, path) in enumerate(reports) if not seen]:
        raise ConfigError(
            f"the ranks do not share model_dir: {some(apart, 3)} is not the chief's {reports[0][1]}. "
            "Set it to a shared file system or an object store."
        )
