"""`torch.export`'s own format."""

import contextlib
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from milepost.export.tracing import explained
from milepost.spec.serving import Feed, Runtime


def write(program: torch.export.ExportedProgram, path: Path) -> None:
    with explained("the traced model cannot be saved"):
        program = _in_plain_torch(program)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds paths and source code.
        torch.export.save(program, path)


def _in_plain_torch(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """`import torch` alone does not define the pair of operations that round an activation to 8 bits."""
    used = {node.target for node in program.graph.nodes}
    table: Any = {target: _ROUNDING[str(target)] for target in used if str(target) in _ROUNDING}
    return program.run_decompositions(table) if table else program


def _quantize(values: torch.Tensor, scale: float, zero: int, low: int, high: int, dtype: torch.dtype) -> torch.Tensor:
    return ((values * (1 / scale)).round() + zero).clamp(low, high).to(dtype)


def _dequantize(values: torch.Tensor, scale: float, zero: int, *_: Any) -> torch.Tensor:
    return (values.float() - zero) * scale


_ROUNDING = {
    "quantized_decomposed.quantize_per_tensor.default": _quantize,
    "quantized_decomposed.dequantize_per_tensor.default": _dequantize,
}


def runtime(path: Path) -> Runtime:
    with contextlib.suppress(ImportError):
        importlib.import_module("torchvision")  # It defines the operations that detectors use.
    with explained(f"{path.name} cannot be loaded"):
        module = torch.export.load(path).module()

    @torch.no_grad()
    def run(feed: Feed) -> Sequence[torch.Tensor]:
        return tuple(module(*feed.values()))

    return run
