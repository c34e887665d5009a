"""torch's global switches that decide the last bits of a result: reading them, setting them, and putting them back."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Switch = tuple[Callable[[], Any], Callable[[Any], None]]

_FP32 = [
    "generic.all",
    *(f"{backend}.{op}" for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]
"""The newer TF32 switches. One that was never set follows those before it, and reads as they do."""


def _attribute(owner: Any, name: str) -> Switch:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _algorithms() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_algorithms(value: tuple[bool, bool]) -> None:
    torch._C._set_deterministic_algorithms(value[0], warn_only=value[1])  # The public setter imports the compiler.


@functools.cache
def _switches() -> dict[str, Switch]:
    """In the order in which they must be set: the older TF32 switches also write the newer ones."""
    cudnn, cublas = torch.backends.cudnn, torch.backends.cuda.matmul
    reductions = [f"allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]
    found: dict[str, Switch] = {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "algorithms": (_algorithms, _set_algorithms),
        "fill": _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "mkldnn.enabled": _attribute(torch.backends.mkldnn, "enabled"),
        **{
            f"cudnn.{name}": _attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
        },
        **{f"cublas.{name}": _attribute(cublas, name) for name in reductions},
    }
    found["mkldnn.deterministic"] = _attribute(torch.backends.mkldnn, "deterministic")
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        cuda = vars(torch.backends.cuda)
        found[f"attention.{kind}"] = cuda[f"{kind}_sdp_enabled"], cuda[f"enable_{kind}_sdp"]
    for name in _FP32 if hasattr(torch.backends, "fp32_precision") else ():
        calls: Any = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
        found[name] = functools.partial(calls[0], *name.split(".")), functools.partial(calls[1], *name.split("."))
    return found


def _read(switch: Switch) -> Any:
    """None for an older TF32 switch that the newer ones contradict, which torch then refuses to read."""
    try:
        return switch[0]()
    except RuntimeError:
        return None


def current() -> dict[str, Any]:
    """With these applied, another interpreter computes what this one would."""
    return {name: value for name, switch in _switches().items() if (value := _read(switch)) is not None}


def apply(values: Mapping[str, Any]) -> None:
    """Only what differs is set, so a switch that follows another goes on doing so."""
    for name, switch in _switches().items():
        if name in values and _read(switch) != values[name]:
            switch[1](values[name])


_REPEATABLE = {"cudnn.benchmark": False, "cudnn.deterministic": True}


@contextlib.contextmanager
def exact(device: torch.device) -> Iterator[None]:
    """Full single precision, and deterministic kernels wherever torch has them."""
    before = current()
    reduced = [name for name in _FP32 if before.get(name, "none") != "none"]
    values = {"algorithms": (True, True), "fill": False, "matmul": "highest"}
    if device.type == "cuda":
        values |= {**_REPEATABLE, "cudnn.allow_tf32": False}
    values |= {name: "ieee" for name in reduced if device.type == "cuda" or not name.startswith("cuda.")}
    try:
        apply({name: value for name, value in values.items() if name in before})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(a deterministic implementation|Deterministic behavior was enabled)")
            yield
    finally:
        apply({name: before[name] for name in _FP32[:1] if name in before})  # Those that follow it are then right.
        apply(before)


@contextlib.contextmanager
def deterministic(wanted: bool) -> Iterator[None]:
    """For `run.deterministic`. torch raises at an operation that has no deterministic kernel."""
    with contextlib.ExitStack() as stack:
        if wanted:
            before, (enabled, warn_only) = current(), _algorithms()
            stack.callback(apply, {name: before[name] for name in _REPEATABLE})
            stack.callback(torch.use_deterministic_algorithms, enabled, warn_only=warn_only)
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Older torch refuses cuBLAS without it.
            torch.use_deterministic_algorithms(True)
            apply(_REPEATABLE)
        yield
