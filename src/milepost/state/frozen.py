"""Frozen parameters, stored once in a file that a run's checkpoints and exports share."""

import collections
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from milepost.run import checkpoints
from milepost.run.checkpoints import Checkpoint, Entry
from milepost.run.directory import Run
from milepost.run.layout import FROZEN
from milepost.runtime.distributed.group import Group
from milepost.state import weights
from milepost.state.tensor_files import Tensors, place_of, read_tensors, serialize

_SMALL = 2**16
"""A frozen parameter of fewer values may be a counter or a statistic, which a forward pass writes to."""


def frozen_in(model: nn.Module) -> dict[str, torch.Tensor]:
    """By each of their names in the `state_dict`."""
    return {
        weights.plain_name(name): item
        for name, item in model.state_dict(keep_vars=True).items()
        if isinstance(item, nn.Parameter) and not item.requires_grad and not nn.parameter.is_lazy(item)
    }


def uncopied(model: nn.Module) -> dict[str, torch.Tensor]:
    """For `preserve`: the large frozen parameters as their own backups."""
    return {name: item.detach() for name, item in frozen_in(model).items() if item.numel() >= _SMALL}


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    made = (item for item in tensors if not nn.parameter.is_lazy(item))
    return sum({place_of(item): item.numel() * item.element_size() for item in made}.values())


@dataclass(frozen=True)
class Base:
    """A shared file, and the tensors that it holds as `weights.json` describes them."""

    files: Mapping[str, Entry] = field(default_factory=dict)
    index: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Base":
        return cls(checkpoint.frozen, _shared(checkpoint, "raw"))

    def unchanged(self, tensors: Tensors, seen: dict[Any, Any]) -> dict[str, Mapping[str, Any]]:
        """Those that the file holds as they are now. Every rank of a sharded model must ask.

        It takes a hash of each, since a write through `.data` leaves no other mark. `seen` saves taking it twice.
        """
        found = {}
        for name, tensor in tensors.items():
            if then := self.index.get(name):
                if (place := place_of(tensor)) not in seen:
                    seen[place] = tensor, weights.describe(tensor)  # While it is held, no other takes its place.
                if seen[place][1].items() <= then.items():
                    found[name] = then
        return found


def store(run: Run, model: nn.Module, earlier: Base, group: Group, fence: Callable[[], None]) -> Base:
    """`earlier` if that holds most of what is frozen, and else a new file, written straight from the model."""
    live = weights.weights_of(model)
    first: dict[Any, torch.Tensor] = {}
    tensors = {name: first.setdefault(place_of(live[name]), live[name]) for name in frozen_in(model) if name in live}
    if 2 * size_of(tensors[name] for name in earlier.unchanged(tensors, {})) >= size_of(tensors.values()):
        return earlier
    index = {name: {**item, weights.SHARED: True} for name, item in weights.index_of(tensors).items()}
    file, chunks = f"{weights.fingerprint_of(index)}.safetensors", serialize(tensors, tied_once=True)
    entry = None
    with group.agreeing():
        try:
            if group.chief:
                fence()
                entry = checkpoints.publish(run.store.fenced(fence), f"{FROZEN}/{file}", chunks)
        finally:
            collections.deque(chunks if group.size > 1 else (), 0)  # The ranks gather each tensor together.
    return Base({file: entry} if entry else {}, index)


def _shared(checkpoint: Checkpoint, kind: str) -> dict[str, Mapping[str, Any]]:
    index = json.loads(checkpoint.read(weights.INDEX))[kind] if checkpoint.frozen else {}
    return {name: item for name, item in index.items() if item.get(weights.SHARED)}


def read_model(checkpoint: Checkpoint, kind: str, kept: dict[str, Tensors] | None = None) -> dict[str, torch.Tensor]:
    """All of one set of weights. With `kept`, a shared file is read and checked once for many checkpoints."""
    own, kept = read_tensors(checkpoint, checkpoint.weights_file(kind)), {} if kept is None else kept
    for file in kept.keys() - checkpoint.frozen.keys():
        del kept[file]
    for file in checkpoint.frozen.keys() - kept.keys():
        kept[file] = read_tensors(checkpoint.shared(), file)
    names = _shared(checkpoint, kind)
    return {name: item for base in kept.values() for name, item in base.items() if name in names} | own
