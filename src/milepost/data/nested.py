"""Batches as people build them: tensors inside tuples, lists, mappings and dataclasses, beside strings and numbers."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from milepost.runtime import devices


def children(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key, index or field. None for a leaf."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _remade(like: Any, items: dict[Any, Any]) -> Any:
    if type(like) is dict or (isinstance(like, Mapping) and not isinstance(like, MutableMapping)):
        return items
    if isinstance(like, list | tuple):
        return type(like)(*items.values()) if hasattr(like, "_fields") else type(like)(items.values())
    made = copy.copy(like)
    for key, item in items.items():
        if isinstance(made, MutableMapping):
            made[key] = item
        else:
            object.__setattr__(made, key, item)
    return made


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor) or (inside := children(value)) is None:
        return function(value)
    return _remade(value, {key: map_leaves(function, item) for key, item in inside.items()})


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if (inside := children(value)) is None:
        yield path, value
    else:
        for key, item in inside.items():
            yield from leaves(item, f"{path}[{key!r}]")


def to_device(batch: Any, device: torch.device) -> Any:
    """On a device without double precision, doubles arrive in single."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if leaf.dtype == torch.float64:
                leaf = leaf.to(devices.widest_float(device))
            return _to_cuda(leaf, device) if device.type == "cuda" else leaf.to(device)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, batch)


def _to_cuda(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory may wait for the device's queue, even if it is asked not to block."""
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if plain and not (tensor.is_quantized or tensor.requires_grad or tensor.is_pinned()):
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # `pin_memory()` refuses an expanded view.
    return tensor.to(device, non_blocking=True)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def count(batch: Any) -> int | None:
    """The number of examples in a batch that arrives already collated, judged from its first field."""
    if type(batch) in (list, tuple) and batch and type(batch[0]) is torch.Tensor and (shape := batch[0].shape):
        return int(shape[0])  # The usual case, at a fifth of the cost.
    if _is_array(batch):
        return len(batch)
    if not (inside := children(batch)):
        return getattr(batch, "num_graphs", None)
    for field in inside.values():
        if _is_array(field) or (isinstance(field, list | tuple) and not _holds_fields(field, inside)):
            return len(field)
        if found := count(field):
            return found
    return len(batch) if isinstance(batch, list | tuple) else None


def _holds_fields(field: list[Any] | tuple[Any, ...], siblings: Mapping[Any, Any]) -> bool:
    """Tell `[ids, mask]`, two fields of every example, from `[image, image]`, one field of two examples."""
    lengths = {len(item) if _is_array(item) else None for item in field}
    if len(lengths) != 1 or None in lengths:
        return False
    others = [
        len(item)
        for item in siblings.values()
        if item is not field and (_is_array(item) or type(item) in (list, tuple))
    ]
    return len(field) not in others or others[0] in lengths


def take(batch: Any, start: int, stop: int, size: int) -> Any:
    """Examples `start` to `stop` of a collated batch of `size`. A field of another length is shared by all."""
    inside = children(batch)
    if inside is None:
        return batch[start:stop] if _is_array(batch) and len(batch) == size else batch
    return _remade(batch, {key: _take_field(field, start, stop, size) for key, field in inside.items()})


def _per_example(field: Any, size: int) -> bool:
    return isinstance(field, list | tuple) and len(field) == size and not hasattr(field, "_fields")


def _take_field(field: Any, start: int, stop: int, size: int) -> Any:
    return field[start:stop] if _per_example(field, size) else take(field, start, stop, size)


def divides(batch: Any, size: int) -> bool:
    """Whether `take` would cut every array, and leave none that may hold the boxes or edges of all the examples."""
    if (inside := children(batch)) is None:
        return len(batch) == size if _is_array(batch) else not hasattr(batch, "to") or torch.is_tensor(batch)
    return all(_per_example(field, size) or divides(field, size) for field in inside.values())


class Rows:
    """Takes a model's outputs apart by example, batch after batch."""

    def __init__(self) -> None:
        self._holds_fields: dict[str, bool] = {}

    def of(self, value: Any, size: int, path: str = "") -> Iterator[Any]:
        if _is_array(value) and len(value) == size:
            return iter(list(value))
        if not (inside := children(value)):
            return (value for _ in range(size))
        if isinstance(value, list | tuple):
            # Two heads for two examples look like one item for each. An earlier batch decides, or else the type.
            like_fields = all(_is_array(item) and len(item) == size for item in value)
            if len(value) != size or not like_fields:
                self._holds_fields[path] = len(value) != size
            if not self._holds_fields.get(path, isinstance(value, tuple)):
                return iter(value)
        fields = {key: self.of(field, size, f"{path}/{key}") for key, field in inside.items()}
        made = ({key: next(field) for key, field in fields.items()} for _ in range(size))
        return (_remade(value, row) for row in made) if isinstance(value, list | tuple) else made


def gaps(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Absolute differences: 0 where both sides are NaN or the same infinity, and infinite where only one is."""
    x, y = left.detach().cpu().double(), right.detach().cpu().double()
    return (x - y).abs().nan_to_num(math.inf, math.inf).masked_fill((x == y) | (x.isnan() & y.isnan()), 0)


def to_plain(value: Any) -> Any:
    """Lists, dictionaries, numbers and text, ready for JSON."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if (inside := children(value)) is None:
        return value if value is None or isinstance(value, int | float | str) else str(value)
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return {str(key): to_plain(item) for key, item in inside.items()}
