"""Forming the group of ranks, and leaving it so that every rank learns why."""

import atexit
import collections
import contextlib
import functools
import itertools
import os
import re
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from milepost import notices
from milepost.errors import ConfigError, PeerError, some
from milepost.runtime import devices, pickling
from milepost.runtime.distributed import sockets
from milepost.runtime.distributed.environment import find_placement
from milepost.runtime.distributed.group import ALONE, Group
from milepost.runtime.distributed.heartbeat import Heartbeat
from milepost.runtime.distributed.placement import Address, Placement, rank_names

_FOREVER = timedelta(days=20)
"""The heartbeat decides when a wait is in vain."""
_STEP = timedelta(minutes=30)
"""For the collectives inside a step. Ranks that are all alive and wait this long are waiting for each other."""
_FROM_A_COLLECTIVE = re.compile(r"gloo|nccl|closed by peer|reset by peer", re.IGNORECASE)


def placement() -> Placement:
    """From the environment, or else from a process group that the program has formed itself."""
    if pickling.starting_as_a_worker():
        raise ConfigError(
            "a loader's worker that is not forked runs the script again, and this one would train too. "
            'Put the script\'s work under `if __name__ == "__main__":`.'
        )
    found = find_placement()
    if not found.source and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        local = dist.get_rank() if (index := devices.current_index()) is None else index
        names = rank_names(dist.get_world_size())
        return Placement(source="torch.distributed", index=dist.get_rank(), trainers=names, local_index=local)
    return found


class _Meeting:
    """One for each process. Its group serves every call, and is formed anew only after a failure."""

    def __init__(self, place: Placement) -> None:
        self._place = place
        self._server: Any = None
        self._owns_default = False
        self._route = ("", "")
        """The addresses of this end and of the chief's, of the connection that reached it."""
        self.group: Group | None = None
        atexit.register(self.dissolve)

    def _client(self, prefix: str, timeout: float) -> Any:
        place = self._place
        if place.chief is None or (dist.is_initialized() and not self._owns_default):
            store = dist.distributed_c10d._get_default_store()
        else:
            deadline, (host, port) = sockets.Deadline(timeout, place.name), place.chief
            if place.index == 0 and not place.launcher_store and self._server is None:
                own = sockets.listen(Address(place.host or "", port), place.name).detach()
                libuv = torch.__version__ >= "2.9"  # Older libuv stores take no socket that is given to them.
                self._server = dist.TCPStore(
                    host, port, is_master=True, wait_for_workers=False, master_listen_fd=own, use_libuv=libuv
                )
            with sockets.connect(place.chief, place.trainers[0], deadline) as reached:
                self._route = reached.getsockname()[0], reached.getpeername()[0]
                store = dist.TCPStore(self._route[1], port, timeout=timedelta(seconds=timeout))
        return dist.PrefixStore(f"milepost/{prefix}", store)

    def open(self, join_secs: float, peer_secs: float) -> Heartbeat:
        place = self._place
        if self.group:
            self.group.barrier()  # Between two calls, a rank may take as long as it likes.
        lobby, deadline = self._client("", join_secs), sockets.Deadline(join_secs, place.name)
        absent = [0]
        try:
            meeting = uuid.uuid4().hex if place.index == 0 else _ask_chief(lobby, place, deadline)
            store, absent = dist.PrefixStore(meeting, lobby), list(range(place.ranks))
            store.set(f"here/{place.index}", self._route[1])
            while absent := [rank for rank in absent if not store.check([f"here/{rank}"])]:
                for rank in absent if place.index == 0 else ():
                    if lobby.check([f"asks/{rank}"]):
                        lobby.set(f"answer/{lobby.get(f'asks/{rank}').decode()}", meeting)
                deadline.wait_for(some(place.trainers[rank] for rank in absent))
        except RuntimeError as error:
            missing = some(place.trainers[rank] for rank in absent)
            raise PeerError(f"{place.trainers[0]} left while {place.name} was waiting for {missing}") from error
        self._form = functools.partial(self._form_group, f"/{meeting}", join_secs)
        return Heartbeat(store, place.index, place.trainers, peer_secs)

    def formed(self, device: torch.device) -> Group:
        self.group = self.group or self._form(device)
        return self.group

    def _form_group(self, meeting: str, join_secs: float, device: torch.device) -> Group:
        place, store = self._place, self._client(meeting, join_secs)
        self._choose_interface(store)
        if not dist.is_initialized():
            _check_cards(store, place, device)
            devices.select(device)
            backend = devices.backend(device)
            dist.init_process_group(backend, store=store, rank=place.index, world_size=place.ranks, timeout=_STEP)
            self._owns_default = True
        group, background = (
            Group(place.index, place.trainers, dist.new_group(backend="gloo", timeout=_FOREVER)) for _ in range(2)
        )
        group.background, group.gradients = background, dist.new_group(timeout=_STEP)
        return group

    def _choose_interface(self, store: Any) -> None:
        """Left alone, gloo listens where the host's name leads, which is often loopback."""
        if host := self._place.host:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, sockets.interface_of(host))
        elif (own := self._route[0]) and "GLOO_SOCKET_IFNAME" not in os.environ:
            if sockets.is_loopback(own):  # This is the chief's host, and the others know its address.
                reached = map(bytes.decode, store.multi_get([f"here/{rank}" for rank in range(self._place.ranks)]))
                own = next(itertools.filterfalse(sockets.is_loopback, reached), own)
            with contextlib.suppress(ConfigError):  # They came through a translated address.
                os.environ["GLOO_SOCKET_IFNAME"] = sockets.interface_of(own)

    def dissolve(self) -> None:
        """Closing the connections wakes any rank that is waiting for this one."""
        group, self.group = self.group, None
        if group and dist.is_initialized():
            dist.destroy_process_group(group.gradients)
            group.gradients = None
            for each in (group.background, group):
                dist.destroy_process_group(each.channel)
                each.channel = None
        if self._owns_default and dist.is_initialized():
            dist.destroy_process_group()
        self._owns_default = False


def _ask_chief(lobby: Any, place: Placement, deadline: sockets.Deadline) -> str:
    """For the name of this meeting. The question is new each time, so no earlier answer can be taken for it.

    torchrun keeps its store over restarts, and each of its agents counts those for itself.
    """
    lobby.set(f"asks/{place.index}", question := uuid.uuid4().hex)
    while not lobby.check([f"answer/{question}"]):
        deadline.wait_for(place.trainers[0])
    return str(lobby.get(f"answer/{question}").decode())


def _check_cards(store: Any, place: Placement, device: torch.device) -> None:
    """A scheduler may show each rank only its own card, so neither indices nor counts can tell."""
    if device.type == "cpu":
        return
    store.set(f"card/{place.index}", devices.identity(device))
    cards = store.multi_get([f"card/{rank}" for rank in range(place.ranks)])
    card, users = collections.Counter(cards).most_common(1)[0]
    if users > 1:
        sharing = some(name for name, own in zip(place.trainers, cards, strict=True) if own == card)
        raise ConfigError(
            f"{sharing} would share one card ({card.decode()}), and each rank needs its own. Start no more ranks on a "
            "host than it has cards, and name no index in `device`. Or set device to cpu."
        )


_meeting = functools.cache(_Meeting)


@contextlib.contextmanager
def joined(place: Placement, device: torch.device, join_secs: float, peer_secs: float) -> Iterator[Group]:
    """The group of ranks. If the block fails on one of them, it fails on all, and names that first error."""
    if place.ranks == 1:
        yield ALONE
        return
    meeting = _meeting(place)
    heartbeat = meeting.open(join_secs, peer_secs)

    def cause_of(error: BaseException) -> BaseException | None:
        return heartbeat.diagnose() if _may_be_a_peers(error) else None

    try:
        group = meeting.formed(device)
        outer_cause, group.cause_of = group.cause_of, cause_of
        outer, group.jobs = group.jobs, {}  # A hook may evaluate in the middle of training.
        with notices.muted(not group.chief):
            yield group
        group.barrier()
    except BaseException as error:
        cause = cause_of(error)
        if cause is None:
            heartbeat.report(error)
        meeting.dissolve()
        if cause is None:
            raise
        raise cause from None
    finally:
        heartbeat.stop()
    group.jobs, group.cause_of = outer, outer_cause
    group.barrier()  # The store may go with the chief, and no heartbeat may be using it then.


def _may_be_a_peers(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, RuntimeError) and _FROM_A_COLLECTIVE.search(str(error)):
            return True
        error = error.__cause__
    return False
