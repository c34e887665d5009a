"""Taking one's place in a job: this process's device and threads."""

import dataclasses
import os
from collections.abc import Sequence

import torch

from milepost.errors import ConfigError
from milepost.runtime import devices
from milepost.runtime.distributed.placement import Placement
from milepost.spec.specs import EvalSpec, RunConfig


def localized(config: RunConfig, specs: Sequence[EvalSpec], place: Placement) -> tuple[RunConfig, Sequence[EvalSpec]]:
    """Trainers that share a host each get a card of their own, and their part of the cores."""
    if len(place.trainers) == 1 and not place.servers:
        return config, specs
    threads = config.threads
    if threads is None and place.local_count > 1 and "OMP_NUM_THREADS" not in os.environ:
        # Where the scheduler binds each task to its cores, torch has counted only those.
        threads = min(place.cores or max(torch.get_num_threads() // place.local_count, 1), torch.get_num_threads())
    specs = [
        dataclasses.replace(spec, device=_own_device(spec.device, place))
        if spec.device and ":" not in spec.device
        else spec
        for spec in specs
    ]
    return dataclasses.replace(config, device=_own_device(config.device, place), threads=threads), specs


def _own_device(name: str, place: Placement) -> str:
    if place.role == "ps":
        return "cpu"
    device = devices.choose_device(name)
    if place.ranks > 1 and not devices.backend(device):
        if name != "auto":
            raise ConfigError(f"device {name} has no collectives, so it cannot be one of several ranks. Use cpu.")
        return "cpu"
    if device.type == "cpu" or ":" in name:
        return name
    # A scheduler may show each process only its own card. Ranks that would share one are refused when they meet.
    return f"{device.type}:{place.local_index % devices.count(device.type)}"
