"""All the parameter servers, as a trainer sees them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from milepost.launch.parameter_server.link import Link
from milepost.runtime.distributed import sockets
from milepost.runtime.distributed.placement import Placement
from milepost.spec.specs import RunConfig
from milepost.state.tensor_files import Tensors

T = TypeVar("T")


def spread(sizes: Mapping[str, int], servers: int) -> dict[str, int]:
    """Each tensor's server: the largest first, and each to the one that holds the least so far."""
    loads, homes = [0] * servers, {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        homes[name] = home = loads.index(min(loads))
        loads[home] += sizes[name]
    return homes


class Servers:
    """For one thread at a time."""

    def __init__(self, place: Placement, config: RunConfig, homes: Mapping[str, int], timeout: float) -> None:
        """`timeout` is how long they may take to start listening."""
        self._homes, deadline = homes, sockets.Deadline(timeout, place.name)
        names = [place.server_name(index) for index in range(len(place.servers))]
        self._links = [
            Link(sockets.connect(address, name, deadline), name, config.peer_timeout_secs)
            for address, name in zip(place.servers, names, strict=True)
        ]

    def parts(self, named: Mapping[str, T]) -> list[dict[str, T]]:
        found: list[dict[str, T]] = [{} for _ in self._links]
        for name, value in named.items():
            found[self._homes[name]][name] = value
        return found

    def ask_each(self, question: str, arguments: Iterable[Sequence[Any]]) -> list[Any]:
        """All are asked before any answer is read, so that they work at the same time."""
        for link, own in zip(self._links, arguments, strict=False):
            link.send((question, own))
        return [link.answer() for link in self._links]

    def ask_all(self, question: str, *arguments: Any) -> list[Any]:
        return self.ask_each(question, [arguments] * len(self._links))

    def pull(self, parameters: Tensors) -> None:
        parts = self.parts(parameters)
        for part, values in zip(parts, self.ask_each("pull", [(list(part),) for part in parts]), strict=True):
            for parameter, value in zip(part.values(), values, strict=True):
                parameter.data.copy_(value)

    def pull_rows(self, name: str, table: torch.Tensor, ids: torch.Tensor) -> None:
        rows = ids.unique().long()
        rows = rows[(rows >= 0) & (rows < len(table))]  # The lookup itself complains of any other.
        table.data.index_copy_(0, rows, self._links[self._homes[name]].ask("rows", name, rows).to(table.device))

    def stage(self, trainer: str, updates: Sequence[tuple[Any, Tensors]]) -> None:
        divided = [(key, self.parts(gradients)) for key, gradients in updates]
        own = ([(key, parts[index]) for key, parts in divided] for index in range(len(self._links)))
        self.ask_each("stage", [(trainer, each) for each in own])

    def close(self) -> None:
        for link in self._links:
            link.close()
