"""Packing a program's task and specs for another interpreter."""

import importlib
import io
import sys
import types
from typing import Any

import cloudpickle
import torch


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A function that uses `torch` and has an attribute `classes` is taken to need `torch.classes`, which is a
        # module of a class of its own that cloudpickle does not know.
        odd = isinstance(value, types.ModuleType) and type(value) is not types.ModuleType
        if odd and sys.modules.get(name := value.__name__) is value:
            return importlib.import_module, (name,)
        return super().reducer_override(value)


def switches() -> tuple[torch.dtype, bool]:
    """torch's global settings. With them, the other interpreter computes what this one would."""
    return torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()


def set_switches(dtype: torch.dtype, deterministic: bool) -> None:
    torch.set_default_dtype(dtype)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def packed(value: Any) -> bytes:
    _Packer(stream := io.BytesIO()).dump(value)
    return stream.getvalue()
