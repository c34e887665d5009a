"""A checkpoint's contents, copied out of the live model so that training can go on while they are written."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import torch

from milepost.errors import NonFiniteError, some
from milepost.run.checkpoints import MODEL
from milepost.runtime import codec
from milepost.runtime.distributed import sharding
from milepost.runtime.distributed.group import ALONE, Group
from milepost.state import weights
from milepost.state.frozen import Base
from milepost.state.tensor_files import Tensors, check_storable, json_file, place_of, serialize
from milepost.storage.files import Chunk


class Staging:
    """Host buffers that every save reuses. A copy into memory that is already mapped is several times as fast.

    Sharded tensors are dealt out among the ranks, each whole to one of them, so no rank holds more than its part of the
    state, and a reader needs to know nothing of how training divided it. All other tensors are the chief's.
    """

    def __init__(self, group: Group = ALONE) -> None:
        self.group = group
        self._buffers: dict[str, dict[str, torch.Tensor]] = {}

    def copy(self, part: str, tensors: Tensors) -> dict[str, torch.Tensor]:
        earlier, copies = self._buffers.get(part, {}), {}
        tied: dict[Any, torch.Tensor] = {}
        used: dict[str, torch.Tensor] = {}
        for name, tensor, place in self._own(tensors):
            if place not in tied:
                buffer = earlier.get(name)
                if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
                tied[place] = used[name] = buffer.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
            copies[name] = tied[place]
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        self._buffers[part] = used
        return copies

    def _own(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor, Any]]:
        """This rank's tensors, each with a key that tied ones share."""
        loads = [0] * self.group.size
        owners: dict[Any, int] = {}
        for name, tensor in tensors.items():
            place = place_of(tensor)
            if sharding.is_sharded(tensor):
                if place not in owners:
                    owners[place] = loads.index(min(loads))
                    loads[owners[place]] += tensor.numel()
                    tensor = sharding.whole(tensor)
                if owners[place] == self.group.rank:
                    yield name, tensor, place
            elif self.group.chief:
                yield name, tensor, place


@dataclass
class Snapshot:
    """Filled in the training loop, and then read by the writer's thread."""

    staging: Staging
    base: Base = field(default_factory=Base)
    weights: dict[str, Tensors] = field(default_factory=dict)
    """Without those that `base` holds."""
    _shared: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    _parts: dict[str, tuple[Any, Tensors]] = field(default_factory=dict)
    _dealt: set[str] = field(default_factory=set)

    def _copy(self, part: str, tensors: Tensors) -> Tensors:
        if any(map(sharding.is_sharded, tensors.values())):
            self._dealt.add(part)
        return self.staging.copy(part, tensors)

    def add_weights(self, sets: Mapping[str, Tensors]) -> None:
        seen: dict[Any, Any] = {}
        for kind, tensors in sets.items():
            check_storable(tensors)
            self._shared[kind] = shared = self.base.unchanged(tensors, seen)
            self.weights[kind] = self._copy(kind, {name: item for name, item in tensors.items() if name not in shared})

    @property
    def shared_files(self) -> Mapping[str, Any]:
        return self.base.files if any(self._shared.values()) else {}

    def add_state(self, part: str, value: Any, *, lenient: bool = False) -> None:
        tree, tensors = _encoded(part, value, lenient)
        self._parts[part] = tree, self._copy(part, tensors)

    @contextlib.contextmanager
    def adding_state(self, part: str, value: Any, helper: Executor) -> Iterator[None]:
        """`add_state`, with `helper` making the copy while the block runs. The block must leave `value` alone."""
        tree, tensors = _encoded(part, value, lenient=False)
        # Streams and collectives belong to the thread that trains.
        if self.staging.group.size > 1 or not all(tensor.is_cpu for tensor in tensors.values()):
            self._parts[part] = tree, self._copy(part, tensors)
            yield
            return
        copying = helper.submit(self.staging.copy, part, tensors)
        try:
            yield
        finally:
            self._parts[part] = tree, copying.result()

    def contents(self, may_be_infinite: Collection[str]) -> tuple[dict[str, Iterable[Chunk]], dict[str, str]]:
        """This rank's files, and the fingerprint of each set of weights."""
        group = self.staging.group.background
        indices: list[Mapping[str, Any]] = group.gather(
            {kind: weights.index_of(tensors) for kind, tensors in self.weights.items()}
        )
        indices.append(self._shared)
        index = {kind: {name: item for own in indices for name, item in own[kind].items()} for kind in self.weights}
        for described in index.values():
            if bad := [
                name for name, item in described.items() if item["norm"] is None and name not in may_be_infinite
            ]:
                raise NonFiniteError(f"{some(bad)} became NaN or infinite")
        files: dict[str, Iterable[Chunk]] = {}
        if group.chief:
            files = {weights.INDEX: json_file(index)}
            files |= {f"{part}.json": json_file(tree) for part, (tree, _) in self._parts.items()}
        for part, tensors in {**self.weights, **{part: own for part, (_, own) in self._parts.items()}}.items():
            shard = f"-{group.rank + 1:05}-of-{group.size:05}" if part in self._dealt else ""
            if tensors or (part in self.weights and group.chief):
                stem = MODEL.partition(".")[0] if part == "raw" else part
                files[f"{stem}{shard}.safetensors"] = serialize(tensors, tied_once=True)
        return files, {kind: weights.fingerprint_of(described) for kind, described in index.items()}


def _encoded(part: str, value: Any, lenient: bool) -> tuple[Any, Tensors]:
    tensors: dict[str, torch.Tensor] = {}
    tree = codec.Encoder(tensors, lenient=lenient).encode(value, part)
    check_storable(tensors)
    return tree, tensors
