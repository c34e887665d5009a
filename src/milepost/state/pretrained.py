"""Weights from wherever people keep them: runs, exports, safetensors and `.pt` files, and Hugging Face."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from milepost.errors import ConfigError, StoreError, require
from milepost.notices import muted
from milepost.run.checkpoints import Checkpoint, entry_for
from milepost.run.layout import MANIFEST
from milepost.run.locate import locate
from milepost.state import weights
from milepost.state.frozen import read_model
from milepost.state.tensor_files import read_file
from milepost.storage.files import LocalFiles
from milepost.storage.opening import open_files

WeightsLike = str | os.PathLike[str] | nn.Module | Mapping[str, Any] | Checkpoint

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_HUB_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_NESTS = ("state_dict", "model_state_dict", "model", "module", "net")


def is_hub_name(text: str) -> bool:
    return text.startswith("hf:") or (bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", text)) and not text.endswith(_SUFFIXES))


def read_weights(source: WeightsLike, kind: str = "auto", *, hub: bool = False) -> dict[str, torch.Tensor]:
    """A run stands for its best checkpoint, and `kind` chooses where that has both raw and averaged weights.

    With `hub`, a name that is no path is looked up on Hugging Face.
    """
    if isinstance(source, nn.Module):
        return weights.weights_of(source)
    if isinstance(source, Mapping):
        return weights.flatten(source)
    if hub and isinstance(source, str) and is_hub_name(source) and not Path(source).parent.is_dir():
        return _from_hub(source.removeprefix("hf:"))
    if isinstance(source, str) and _is_remote_file(source):
        folder, _, name = source.rpartition("/")
        with open_files(folder).local_copy(name) as copy:
            return _from_file(copy)
    if not isinstance(source, Checkpoint) and (file := _file_at(os.fspath(source))):
        return _from_file(file)
    checkpoint = source if isinstance(source, Checkpoint) else locate(source)
    held = checkpoint.resolve(kind if len(checkpoint.fingerprints) > 1 else "auto")
    return read_model(checkpoint, held)


def as_checkpoint(source: WeightsLike) -> Checkpoint | None:
    """None for weights in memory, and for another tool's files."""
    if isinstance(source, str | os.PathLike):
        return None if _is_remote_file(os.fspath(source)) or _file_at(os.fspath(source)) else locate(source)
    return source if isinstance(source, Checkpoint) else None


def identity_of(source: str | os.PathLike[str]) -> str | None:
    """Which a copy shares. None for weights that are not at hand."""
    if file := _file_at(os.fspath(source)):
        return entry_for(LocalFiles(str(file.parent)).chunks(file.name))["xxh3_128"]
    with contextlib.suppress(ConfigError, StoreError), muted(True):
        return found.fingerprint if (found := as_checkpoint(source)) else None
    return None


def _is_remote_file(location: str) -> bool:
    return "://" in location and location.endswith(_SUFFIXES)


def _file_at(location: str) -> Path | None:
    path = Path(location).expanduser()
    ours = (path / MANIFEST).exists() and ((path / weights.INDEX).exists() or not (path / "config.json").exists())
    candidates = [] if ours else [path, *(path / name for name in _HUB_FILES)]
    return next((file for file in candidates if file.is_file()), None)


def _from_file(path: Path) -> dict[str, torch.Tensor]:
    if path.name.endswith(".index.json"):
        shards = sorted(set(json.loads(path.read_text())["weight_map"].values()))
        return {name: tensor for shard in shards for name, tensor in _from_file(path.parent / shard).items()}
    with path.open("rb") as file:
        is_safetensors = path.suffix == ".safetensors" or file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return read_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Both readers raise many kinds of error for a file that is not theirs.
        cause = "it holds objects other than weights" if "Unsupported global" in str(error) else "it is damaged"
        raise ConfigError(
            f"{path} cannot be read: {cause}, or is no weights file. Milepost never runs code from a file, so save "
            "a plain state_dict, or use safetensors."
        ) from error
    while isinstance(state, Mapping) and (nests := [key for key in _NESTS if isinstance(state.get(key), Mapping)]):
        state = state[nests[0]]
    if not isinstance(state, Mapping) or not any(isinstance(value, torch.Tensor) for value in state.values()):
        raise ConfigError(f"{path} holds no state_dict, neither at its top nor under {', '.join(_NESTS)}")
    return weights.flatten({str(key): value for key, value in state.items()})


def _from_hub(name: str) -> dict[str, torch.Tensor]:
    hub = require("huggingface_hub", "hub")
    problem: Exception | None = None
    for file in _HUB_FILES:
        try:
            path = Path(hub.hf_hub_download(name, file))
            if file.endswith(".index.json"):
                for shard in set(json.loads(path.read_text())["weight_map"].values()):
                    hub.hf_hub_download(name, shard)
        except Exception as error:  # noqa: BLE001  # The client's errors share no base class across its versions.
            problem = problem or error
        else:
            return _from_file(path)
    reason = str(problem).strip().partition("\n")[0]
    raise ConfigError(f"{name} is not a path here, and could not be fetched from Hugging Face: {reason}") from problem
