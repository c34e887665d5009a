"""Mixed precision, and which of it suits a device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from milepost.errors import ConfigError
from milepost.notices import warn

Precision = Literal["auto", "fp32", "bf16", "fp16"]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_INSTRUCTIONS = {"bf16": ("avx512_bf16", "amx_bf16", "bf16"), "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith")}


def _in_onednn(precision: str) -> bool:
    supported = f"_is_mkldnn_{precision}_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, supported)())


def is_native(device: torch.device, precision: str) -> bool:
    """Whether the hardware computes in this half precision itself. Emulating it is slower than fp32."""
    module = torch.get_device_module(device)
    if device.type == "cuda":
        return precision == "fp16" or bool(torch.version.hip) or module.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return precision == "fp16" or bool(getattr(module, "is_bf16_supported", lambda: False)())
    if not _in_onednn(precision):
        return False
    if hasattr(module, "get_capabilities"):  # oneDNN also says yes where it only emulates bf16 with AVX-512.
        return any(map(module.get_capabilities().get, _INSTRUCTIONS[precision]))
    return precision == "fp16" or bool(module._is_avx512_bf16_supported())


def resolved(device: torch.device, precision: Precision) -> Precision:
    """`auto` is bf16 where that is native, and otherwise fp32. It is never fp16, in which a model may overflow."""
    return precision if precision != "auto" else "bf16" if is_native(device, "bf16") else "fp32"


def check(device: torch.device, precision: Precision) -> None:
    """Before any work, refuse or warn of a precision that does not suit the device."""
    if precision not in DTYPES or is_native(device, precision):
        return
    if device.type == "cuda":
        raise ConfigError(f"precision bf16 is not supported by {torch.cuda.get_device_name(device)}. Use fp16 or auto.")
    if device.type == "cpu":
        warn(
            f"this processor has no {precision} instructions, so precision {precision} is slower than fp32, "
            "perhaps many times. `precision: auto` takes what suits the machine."
        )


def autocast(device: torch.device, precision: Precision) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    if (dtype := DTYPES.get(precision := resolved(device, precision))) is None:
        return contextlib.nullcontext
    if device.type == "cpu" and not _in_onednn(precision):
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
