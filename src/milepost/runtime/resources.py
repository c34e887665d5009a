"""A role's share of the machine: its device, its threads and its memory."""

import contextlib
import gc
import resource
import sys
from collections.abc import Iterator

import psutil
import torch

from milepost.errors import ConfigError
from milepost.notices import size_text, warn
from milepost.runtime import devices

_MOST_FOR_A_CACHE = 2**30
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc", "alloc_failed")


@contextlib.contextmanager
def allotted(device: torch.device, threads: int | None, memory: int | None, *, guest: bool = False) -> Iterator[None]:
    """Work on `device` within these bounds, and restore the earlier ones afterwards.

    `memory` bounds the whole process. For a `guest`, such as an evaluation inside the trainer, it bounds what is
    taken on top of what the process holds already. Nothing is reserved up front.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.selected(device))
        if threads and threads != torch.get_num_threads():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if memory:
            has_allocator = hasattr(torch.get_device_module(device), "get_per_process_memory_fraction")
            limit = _allocator_limit if has_allocator else _host_limit
            stack.enter_context(limit(device, memory, guest))
        yield


def check_memory_limit(device: torch.device, memory: int | None) -> None:
    """Refuse a limit on a whole process that it has passed before any work."""
    if memory and _enforceable(device) and memory <= (held := psutil.Process().memory_info().data):
        raise ConfigError(
            f"memory_limit is {size_text(memory)}, and this process holds {size_text(held)} before any work, "
            "mostly for torch itself. Raise the limit."
        )


def spare_memory() -> int:
    """What a cache may take of the host's. Under a limit, nothing."""
    limited = resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
    return 0 if limited else min(int(psutil.virtual_memory().available) // 8, _MOST_FOR_A_CACHE)


def _enforceable(device: torch.device) -> bool:
    return device.type == "cpu" and sys.platform == "linux"


@contextlib.contextmanager
def _host_limit(device: torch.device, memory: int, guest: bool) -> Iterator[None]:
    if not _enforceable(device):
        warn(f"memory_limit is enforced on CUDA devices and on Linux CPUs, and does not apply to {device.type} here")
        yield
        return
    torch.ones(2**17).sum()  # OpenMP aborts if it cannot start its threads, so they are started first.
    before, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = memory + (psutil.Process().memory_info().data if guest else 0)
    resource.setrlimit(resource.RLIMIT_DATA, (limit if before == resource.RLIM_INFINITY else min(limit, before), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (before, hard))


@contextlib.contextmanager
def _allocator_limit(device: torch.device, memory: int, guest: bool) -> Iterator[None]:
    module = torch.get_device_module(device)
    before = module.get_per_process_memory_fraction(device)
    limit = memory + (module.memory_reserved(device) if guest else 0)
    total = module.get_device_properties(device).total_memory
    module.set_per_process_memory_fraction(min(before, limit / total), device)
    try:
        yield
    finally:
        module.set_per_process_memory_fraction(before, device)


def out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    text = str(error).lower()
    # oneDNN reports a failed allocation only as a primitive that it could not create or run.
    in_onednn = text in ("could not create a primitive", "could not execute a primitive")
    return isinstance(error, RuntimeError | OSError) and (in_onednn or any(sign in text for sign in _OUT_OF_MEMORY))


def release_memory(device: torch.device) -> None:
    """Hand cached device memory back, so that another process can have it."""
    if device.type != "cpu":
        gc.collect()
        getattr(torch.get_device_module(device), "empty_cache", lambda: None)()
