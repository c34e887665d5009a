"""A value as bytes for another process: the codec's JSON, and then the tensors' own memory. Nothing is pickled."""

import io
import json
import struct
from collections.abc import Callable
from typing import Any

import torch

from milepost.runtime import codec

_MARK = b"MLP1"
_HEAD = struct.Struct("<4sI")
_MOST_JSON = 2**30


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's values in row-major order. There is no copy for a contiguous tensor on the CPU."""
    flat = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().reshape(-1).contiguous()
    if flat.numel() < 2:  # Such a tensor counts as contiguous with any stride, and `view` needs a stride of 1.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def pack(value: Any, where: str = "a message") -> list[bytes | memoryview]:
    tensors: dict[str, torch.Tensor] = {}
    tree = codec.Encoder(tensors, lenient=True).encode(value, where)
    table = [[name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)] for name, tensor in tensors.items()]
    text = json.dumps([tree, table], separators=(",", ":")).encode()
    return [_HEAD.pack(_MARK, len(text)) + text, *map(raw_bytes, tensors.values())]


def read(fill: Callable[[memoryview], object]) -> Any:
    """The next value from a source that fills each buffer it is given. Raises `ValueError` for anything else."""
    fill(head := memoryview(bytearray(_HEAD.size)))
    mark, length = _HEAD.unpack(head)
    if mark != _MARK or length > _MOST_JSON:
        raise ValueError("it is not one of Milepost's messages")
    fill(memoryview(text := bytearray(length)))
    tree, table = json.loads(text)
    tensors = {}
    for name, dtype, shape in table:
        tensors[name] = tensor = torch.empty(shape, dtype=vars(torch)[dtype], device="cpu")
        if tensor.numel():
            fill(tensor.view(-1).view(torch.uint8).numpy().data)
    return codec.decode(tree, tensors, copy=False)


def unpack(data: bytes | memoryview) -> Any:
    return read(io.BytesIO(data).readinto)
