"""Choosing a device, and describing the stack that decides the last bits of a result."""

import contextlib
import functools
import platform
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from milepost.errors import ConfigError, SettingError

Precision = Literal["fp32", "bf16", "fp16"]

OLDEST_TORCH = "2.6"


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise SettingError("device", f"must be auto, cpu, mps, cuda or cuda:N, not {name!r}")


def choose_device(name: str) -> torch.device:
    """The named device, if it is there. CUDA indices count the cards that `CUDA_VISIBLE_DEVICES` leaves."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("device mps is not available here. Use cpu or auto.")
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise ConfigError(
            f"device {name} is not available: torch {torch.__version__} sees {count} CUDA devices. Use "
            f"{'another index' if count else 'cpu or auto'}, or check CUDA_VISIBLE_DEVICES."
        )
    return torch.device("cuda", device.index or 0)


def check_versions() -> None:
    if torch.__version__ < OLDEST_TORCH:
        raise ConfigError(f"torch {torch.__version__} is too old: Milepost needs {OLDEST_TORCH}")


def stack(device: torch.device) -> dict[str, Any]:
    """What must be equal for two computations to agree bit for bit."""
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, cuDNN {torch.backends.cudnn.version()}"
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


def autocast(device: torch.device, precision: Precision) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    if precision == "fp32":
        return contextlib.nullcontext
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise ConfigError(f"precision bf16 is not supported by {torch.cuda.get_device_name(device)}. Use fp16.")
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        native = getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")()
        if not native:
            return functools.partial(_autocast_without_onednn, dtype)
    return lambda: torch.autocast(device.type, dtype)


@contextlib.contextmanager
def _autocast_without_onednn(dtype: torch.dtype) -> Iterator[None]:
    """Autocast sends an LSTM to oneDNN even on a processor for which that has no kernel of this type."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with torch.autocast("cpu", dtype):
            yield
    finally:
        torch._C._set_mkldnn_enabled(before)
