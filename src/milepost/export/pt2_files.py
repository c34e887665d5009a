"""`torch.export`'s own format."""

import contextlib
import importlib
from collections.abc import Sequence
from pathlib import Path

import torch

from milepost.export.tracing import explained
from milepost.spec.serving import Feed, Runtime


def write(program: torch.export.ExportedProgram, path: Path) -> None:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds paths and source code.
    with explained("the traced model cannot be saved"):
        torch.export.save(program, path)


def runtime(path: Path) -> Runtime:
    with contextlib.suppress(ImportError):
        importlib.import_module("torchvision")  # It defines the operations that detectors use.
    with explained(f"{path.name} cannot be loaded"):
        module = torch.export.load(path).module()

    @torch.no_grad()
    def run(feed: Feed) -> Sequence[torch.Tensor]:
        return tuple(module(*feed.values()))

    return run
