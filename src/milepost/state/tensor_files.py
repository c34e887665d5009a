"""Safetensors files inside committed folders."""

import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch.torch_version import TorchVersion

from milepost.errors import ConfigError
from milepost.run.checkpoints import Checkpoint
from milepost.runtime import codec
from milepost.runtime.distributed import sharding
from milepost.runtime.wire import raw_bytes
from milepost.storage.files import Chunk

Tensors = Mapping[str, torch.Tensor]

_TIED = "milepost.tied"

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
if TorchVersion(safetensors.__version__) >= "0.8":  # What an older one could not read back is not written.
    _NEWER = {"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0"}
    _DTYPES |= {getattr(torch, name): code for name, code in _NEWER.items() if hasattr(torch, name)}


def check_storable(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise ConfigError(
                f"{name} is of type {tensor.dtype}, which cannot be saved with safetensors {safetensors.__version__}. "
                "Hold it as a view of another type, such as torch.uint8."
            )


def place_of(tensor: torch.Tensor) -> Any:
    """A key that tied tensors share.

    It goes by the storage, and not by the address: every empty shard has the same one, and the ranks must agree.
    """
    rows = sharding.local(tensor)
    view = rows.storage_offset(), rows.dtype, tensor.shape, rows.stride(), rows.is_neg()
    return rows.untyped_storage()._cdata, *view


def serialize(tensors: Tensors, *, tied_once: bool = False) -> Iterator[Chunk]:
    """A safetensors file as views of the tensors' own memory.

    The library's writers either build the whole file in memory or need a local path. With `tied_once`, a tensor that
    has several names is stored under the first, and the metadata leads from each other name to that one.
    """
    first = {id(tensor): name for name, tensor in reversed(list(tensors.items()))} if tied_once else {}
    ties = {name: kept for name, tensor in tensors.items() if (kept := first.get(id(tensor), name)) != name}
    names = [name for name in tensors if name not in ties]
    names.sort(key=lambda name: -tensors[name].element_size())  # Widest first keeps each one aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | ({_TIED: json.dumps(ties)} if ties else {})}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.numel() * tensor.element_size()]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for name in names:
        yield raw_bytes(sharding.whole(tensors[name]))


def read_tensors(checkpoint: Checkpoint, file: str) -> dict[str, torch.Tensor]:
    """Checked against the manifest first. The file, or each of its shards, is mapped and not copied."""
    return {name: item for shard in checkpoint.shards(file) for name, item in _read(checkpoint, shard).items()}


def _read(checkpoint: Checkpoint, file: str) -> dict[str, torch.Tensor]:
    with checkpoint.on_disk(file) as path:
        return read_file(path)


def read_file(path: Path) -> dict[str, torch.Tensor]:
    """Mapped, and with every name of a tied tensor."""
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # It is no mapping.
        ties = json.loads((file.metadata() or {}).get(_TIED, "{}"))
    return tensors | {name: tensors[kept] for name, kept in ties.items()}


def read_state(checkpoint: Checkpoint, part: str, *, copy: bool = True) -> Any:
    """The value that was saved as `<part>.json`, with its tensors in `<part>.safetensors`."""
    tree = json.loads(checkpoint.read(f"{part}.json"))
    file = f"{part}.safetensors"
    return codec.decode(
        tree, read_tensors(checkpoint, file) if checkpoint.shards(file)[0] in checkpoint.files else {}, copy
    )


def json_file(value: Any) -> list[Chunk]:
    return [json.dumps(value, allow_nan=False, separators=(",", ":")).encode()]
