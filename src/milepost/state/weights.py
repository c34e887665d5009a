"""A model's `state_dict` as a flat table of tensors: taking it, fingerprinting it, and loading it strictly."""

import collections
import json
import math
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from milepost.errors import MismatchError, some
from milepost.run import documents
from milepost.run.checkpoints import INDEX as INDEX
from milepost.runtime import codec
from milepost.runtime.distributed import sharding
from milepost.runtime.wire import raw_bytes
from milepost.state.tensor_files import Tensors

SHARED = "frozen"
"""In `weights.json`: marks a tensor that is in the run's shared file."""

_ENCODED = "#json"
"""An entry that is no plain tensor, such as a module's extra state, is its JSON as bytes, beside its own tensors."""


def plain_name(name: str) -> str:
    """Without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def flatten(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    table: dict[str, torch.Tensor] = {}
    for key, value in state.items():
        name = plain_name(key)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_complex():
            table[name] = value
        else:
            own: dict[str, torch.Tensor] = {}
            tree = codec.Encoder(own, prefix=f"{name}#").encode(value, f"the model's {name}")
            table |= {**own, name + _ENCODED: torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8)}
    return table


def unflatten(table: Tensors) -> dict[str, Any]:
    state: dict[str, Any] = {name: tensor for name, tensor in table.items() if "#" not in name}
    for name, tensor in table.items():
        if name.endswith(_ENCODED):
            state[name.removesuffix(_ENCODED)] = codec.decode(json.loads(bytes(raw_bytes(tensor))), table)
    return state


def weights_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, persistent buffers and extra state, by name. The tensors are the model's own, not copies."""
    return flatten(model.state_dict())


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """A tied one is there once."""
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    dtype, data = str(tensor.dtype).removeprefix("torch."), raw_bytes(sharding.whole(tensor))
    return {"dtype": dtype, "shape": list(tensor.shape), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}


def norm(tensor: torch.Tensor) -> float:
    """The Euclidean norm. It is finite exactly if every value is."""
    quick = tensor.is_floating_point() and tensor.element_size() > 1
    value = torch.linalg.vector_norm(tensor).item() if quick else math.nan
    return value if math.isfinite(value) else torch.linalg.vector_norm(tensor.cpu().double()).item()


def index_of(tensors: Tensors) -> dict[str, dict[str, Any]]:
    """As `weights.json` has them. A tensor under several names is read once."""
    described = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        size = norm(whole := sharding.whole(tensor))
        described[key] = {**describe(whole), "norm": size if math.isfinite(size) else None}
    return {name: described[id(tensor)] for name, tensor in tensors.items()}


def fingerprint_of(described: Mapping[str, Mapping[str, Any]]) -> str:
    return documents.digest(
        {name: [item["dtype"], item["shape"], item["xxh3_128"]] for name, item in described.items()}
    )


def fingerprint(model: nn.Module | Mapping[str, Any]) -> str:
    """A digest of the names, dtypes, shapes and bytes in a model's `state_dict`, on whatever device it is."""
    table = weights_of(model) if isinstance(model, nn.Module) else flatten(model)
    return fingerprint_of({name: describe(tensor) for name, tensor in table.items()})


def assign(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Copy in those entries of `state` that the model has."""
    own = model.state_dict(keep_vars=True)
    chosen = collections.OrderedDict(
        (key, sharding.divided(state[plain_name(key)], like)) for key, like in own.items() if plain_name(key) in state
    )
    chosen._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]  # Without it, modules assume an old layout.
    model.load_state_dict(chosen, strict=False)


def load_strictly(model: nn.Module, table: Tensors, source: str, *, by_name: bool = False) -> None:
    """Every tensor of the model comes from `table`. Only with `by_name` may the table hold more."""
    state = unflatten(table)
    own = entries_of(model)
    problems = []
    if missing := [name for name in own if name not in state]:
        problems.append(f"the model needs {some(missing)}, which it does not hold")
    if (extra := [name for name in state if name not in own]) and not by_name:
        problems.append(f"it holds {some(extra)}, which the model does not have")
    if problems:
        raise MismatchError(f"{source} does not fit the model: {'; '.join(problems)}")
    try:  # Some modules resize themselves as they load, so shapes are left to them.
        assign(model, state)
    except RuntimeError as error:
        reshaped = [
            f"{name} is {list(state[name].shape)} there and {list(value.shape)} in the model"
            for name, value in own.items()
            if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and value.shape != state[name].shape
        ]
        if not reshaped:
            raise
        raise MismatchError(f"{source} does not fit the model: {some(reshaped, 3)}") from error


def entries_of(model: nn.Module) -> dict[str, Any]:
    return {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}
