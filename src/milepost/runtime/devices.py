"""Finding a device, what it can do, and the stack that decides the last bits of a result.

Every kind of accelerator is reached through the module that it has registered with torch.
"""

import contextlib
import functools
import platform
import re
import socket
from collections.abc import Iterator
from typing import Any

import torch

from milepost.errors import ConfigError, SettingError

OLDEST_TORCH = "2.6"
_KINDS = ("cuda", "mps", "xpu", "tpu")
"""They may be named where they are absent, as by the client of a cluster."""


def _kinds() -> list[str]:
    """The accelerator that torch was built for or that a package has registered comes first."""
    own = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return list(dict.fromkeys([*([own.type] if own else []), *_KINDS]))


def count(kind: str) -> int:
    module = getattr(torch, kind, None)
    return int(module.device_count()) if module and module.is_available() else 0


def check_device_name(name: str) -> None:
    found = re.fullmatch(r"auto|cpu|(\w+)(:\d+)?", name)
    if not found or (found[1] and found[1] not in _KINDS and found[1] not in _kinds()):
        raise SettingError("device", f"must be auto, cpu, or {', '.join(_kinds())} with or without :N, not {name!r}")


def choose_device(name: str) -> torch.device:
    """The named device, if it is there. CUDA indices count the cards that `CUDA_VISIBLE_DEVICES` leaves."""
    kind, _, index = (next(filter(count, _kinds()), "cpu") if name == "auto" else name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= (there := count(kind)):
        raise ConfigError(
            f"device {name} is not available: torch {torch.__version__} sees {there} {kind.upper()} devices. Use "
            f"{'another index' if there else 'cpu or auto'}{', or check CUDA_VISIBLE_DEVICES' * (kind == 'cuda')}."
        )
    return torch.device(kind, int(index or 0))


def current_index() -> int | None:
    """Of the accelerator's device that the program has selected. None if it has not begun to use one."""
    modules = (getattr(torch, kind, None) for kind in _kinds())
    return next((own.current_device() for own in modules if own and getattr(own, "is_initialized", bool)()), None)


def select(device: torch.device) -> None:
    """Make it the one that its kind means without an index."""
    if device.type != "cpu" and hasattr(module := torch.get_device_module(device), "set_device"):
        module.set_device(device.index)


@contextlib.contextmanager
def selected(device: torch.device) -> Iterator[None]:
    """torch's own context would return to card 0 afterwards, and might take memory on it."""
    before = None if device.type == "cpu" else current_index()
    select(device)
    try:
        yield
    finally:
        if before is not None:
            select(torch.device(device.type, before))


def moved(model: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """With its ties. For a device such as XLA's, torch makes a shared parameter anew for each layer that has it."""
    firsts, before = dict[int, str](), dict(model.named_parameters(remove_duplicate=False))
    after = dict(model.to(device).named_parameters(remove_duplicate=False))
    for name, parameter in before.items():
        if after[name] is not (shared := after[firsts.setdefault(id(parameter), name)]):
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, shared)
    return model


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """MPS, and some XPUs, have no double precision."""
    if device.type in ("cpu", "cuda"):  # Trying would take memory on a card that this process may never use.
        return torch.float64
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def backend(device: torch.device) -> str | None:
    """For a process group of ranks on such devices. None if they have no collectives."""
    own = None if device.type == "mps" else torch.distributed.Backend.default_device_backend_map.get(device.type)
    return own if own in (None, "gloo") else f"cpu:gloo,{device.type}:{own}"


def _properties(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    return module.get_device_properties(device) if hasattr(module, "get_device_properties") else None


def identity(device: torch.device) -> str:
    """Equal in two processes that use the same card, whatever index each of them knows it by."""
    return f"{getattr(_properties(device), 'uuid', device)} on {socket.gethostname()}"


def check_versions() -> None:
    if torch.__version__ < OLDEST_TORCH:
        raise ConfigError(f"torch {torch.__version__} is too old: Milepost needs {OLDEST_TORCH}")


def stack(device: torch.device) -> dict[str, Any]:
    """What must be equal for two computations to agree bit for bit."""
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, cuDNN {torch.backends.cudnn.version()}"
    elif name := getattr(_properties(device), "name", None):
        hardware = name
    else:
        hardware = f"{_processor()}, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "torch": str(torch.__version__),
        "device": device.type,
        "hardware": hardware,
        "threads": torch.get_num_threads(),
    }


@functools.cache
def _processor() -> str:
    """BLAS libraries choose their kernels by vendor and model, which torch's capability string leaves out."""
    facts = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        facts = re.findall(r"^(?:cpu family|model|model name|CPU part)\s*: (.*)$", file.read(2048), re.MULTILINE)
    return " ".join([platform.machine(), *facts[:3]])
