"""Listening on one address, and waiting for a peer to listen on its own."""

import socket
import time
from collections.abc import Callable

import psutil

from milepost.errors import ConfigError, PeerError
from milepost.notices import say, warn
from milepost.runtime.distributed.placement import Address

_QUIET_SECS = 5


def listen(address: Address, who: str) -> socket.socket:
    """An empty host stands for every interface."""
    try:
        if not address.host:
            both = socket.has_dualstack_ipv6()
            family, place = socket.AF_INET6 if both else socket.AF_INET, ("", address.port)
            return socket.create_server(place, family=family, backlog=4096, dualstack_ipv6=both)
        family, ip = resolve(address.host)
        return socket.create_server((ip, address.port), family=family, backlog=4096)
    except OSError as error:
        raise ConfigError(f"{who} cannot listen on {address}: {error}") from None


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """IPv4 where the name has both, so that every role chooses alike."""
    return min((family, str(place[0])) for family, _, _, _, place in socket.getaddrinfo(host, None))


def await_name(host: str, deadline: "Deadline") -> None:
    """Kubernetes publishes a pod's name only some time after the pod has started."""
    while True:
        try:
            resolve(host)
        except socket.gaierror as error:
            deadline.wait_for(f"its own name, {host}, to resolve ({error.strerror})")
        else:
            return


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.") or ip == "::1"


def interface_of(host: str) -> str:
    family, ip = resolve(host)
    ip = "127.0.0.1" if ip.startswith("127.") else ip
    for name, addresses in psutil.net_if_addrs().items():
        own = [item.address.partition("%")[0] for item in addresses if item.family == family]
        if ip in own:
            if ip != own[0]:  # Torch lets gloo be told an interface, but not an address.
                warn(f"collectives listen on {own[0]}, the first address of {name}, and not on {ip}")
            return name
    raise ConfigError(f"this process was given the address {host}, which no interface of this host has")


def free_port(host: str = "127.0.0.1") -> int:
    with listen(Address(host, 0), "this process") as taken:
        return int(taken.getsockname()[1])


class Deadline:
    """Bounds a wait for peers, and says whom it is for once it has taken a while."""

    def __init__(self, timeout: float, who: str) -> None:
        self._timeout, self._who, self._began, self._said = timeout, who, time.monotonic(), False

    def wait_for(self, what: str) -> None:
        waited = time.monotonic() - self._began
        if waited >= self._timeout:
            raise PeerError(
                f"{self._who} gave up after {self._timeout:g} s of waiting for {what}. Check that it has started and "
                "can be reached, or raise join_timeout_secs.",
            )
        if waited >= _QUIET_SECS and not self._said:
            self._said = True
            say(f"{self._who} is waiting up to {self._timeout:g} s for {what}")
        time.sleep(min(0.01 + waited / 20, 0.5))


def connect(address: Address, peer: str, deadline: Deadline, check: Callable[[], None] = lambda: None) -> socket.socket:
    """`check` is called after each failure, and raises to give up."""
    while True:
        try:
            connection = socket.create_connection(address, timeout=2)
        except OSError as error:
            check()
            where = "" if str(address) in peer else f" at {address}"
            deadline.wait_for(f"{peer}{where} ({error.strerror or error})")
        else:
            # With nobody listening, a port in the kernel's own range can connect to itself.
            if connection.getsockname() != connection.getpeername():
                return connection
            connection.close()
