"""Safetensors files inside committed folders."""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch

from milepost.errors import ConfigError
from milepost.store.checkpoints import Checkpoint
from milepost.store.files import Chunk
from milepost.world import codec
from milepost.world.wire import raw_bytes

Tensors = Mapping[str, torch.Tensor]

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def check_storable(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise ConfigError(f"{name} is of type {tensor.dtype}, which safetensors cannot hold")


def serialize(tensors: Tensors) -> Iterator[Chunk]:
    """A safetensors file as views of the tensors' own memory.

    The library's writers either build the whole file in memory or need a local path, and they refuse tied tensors.
    """
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # Widest first keeps each one aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for name in names:
        yield raw_bytes(tensors[name])


def read_tensors(checkpoint: Checkpoint, file: str) -> dict[str, torch.Tensor]:
    """Checked against the manifest first. The file, or each of its shards, is mapped and not copied."""
    return {name: item for shard in checkpoint.shards(file) for name, item in _read(checkpoint, shard).items()}


def _read(checkpoint: Checkpoint, file: str) -> dict[str, torch.Tensor]:
    with checkpoint.on_disk(file) as path:
        return safetensors.torch.load_file(path)


def read_state(checkpoint: Checkpoint, part: str, *, copy: bool = True) -> Any:
    """The value that was saved as `<part>.json`, with its tensors in `<part>.safetensors`."""
    tree = json.loads(checkpoint.read(f"{part}.json"))
    file = f"{part}.safetensors"
    return codec.decode(
        tree, read_tensors(checkpoint, file) if checkpoint.shards(file)[0] in checkpoint.files else {}, copy
    )


def json_file(value: Any) -> list[Chunk]:
    return [json.dumps(value, allow_nan=False, separators=(",", ":")).encode()]
