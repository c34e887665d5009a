"""Questions and answers over TCP."""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Any

from milepost.errors import PeerError, explain
from milepost.runtime import wire
from milepost.runtime.distributed import sockets
from milepost.runtime.distributed.placement import Address

_JOINED_BYTES = 2**18


class LostError(PeerError):
    """The other end has gone, or has been silent for too long."""


class Link:
    def __init__(self, connection: socket.socket, peer: str, timeout: float | None) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self._socket, self._reader, self._peer, self._timeout = connection, connection.makefile("rb"), peer, timeout

    def _lost(self, error: Exception) -> LostError:
        if isinstance(error, TimeoutError):
            return LostError(f"{self._peer} has not answered for {self._timeout:g} s (peer_timeout_secs)")
        return LostError(f"{self._peer} died, or cannot be reached ({error})")

    def send(self, value: Any) -> None:
        chunks = wire.pack(value)
        try:
            for chunk in [b"".join(chunks)] if sum(map(len, chunks)) < _JOINED_BYTES else chunks:
                for start in range(0, len(chunk), 2**22):  # The timeout is for each call, however slow the link.
                    self._socket.sendall(chunk[start : start + 2**22])
        except OSError as error:
            raise self._lost(error) from None

    def _fill(self, buffer: memoryview) -> None:
        if self._reader.readinto(buffer) != len(buffer):
            raise ConnectionError("it closed the connection")

    def receive(self) -> Any:
        try:
            return wire.read(self._fill)
        except (OSError, ValueError) as error:
            raise self._lost(error) from None

    def answer(self) -> Any:
        problem, value = self.receive()
        if problem:
            raise PeerError(f"{self._peer} says: {problem}")
        return value

    def ask(self, question: str, *arguments: Any) -> Any:
        self.send((question, arguments))
        return self.answer()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Forked loader workers hold a copy, which `close` would leave.
        self._socket.close()


class Listener:
    """Answers each connection on a thread of its own. A question `x` goes to the method `on_x` of `desk`."""

    def __init__(self, address: Address, who: str, desk: Any, left: Callable[[], None] = lambda: None) -> None:
        """`left` is called on a connection's thread when it has ended."""
        self._socket, self._desk, self._left = sockets.listen(address, who), desk, left
        self._links: set[Link] = set()
        threading.Thread(target=self._accept, name="milepost-listener", daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link = Link(self._socket.accept()[0], "a peer", None)
                self._links.add(link)
                threading.Thread(target=self._serve, args=(link,), name="milepost-link", daemon=True).start()

    def _serve(self, link: Link) -> None:
        with contextlib.suppress(LostError):  # Also a health check, or whatever else is not of this job.
            while True:
                link.send(self._answer(link.receive()))
        self._links.discard(link)
        link.close()
        self._left()

    def _answer(self, message: Any) -> tuple[str | None, Any]:
        try:
            return None, getattr(self._desk, f"on_{message[0]}")(*message[1])
        except Exception as error:  # noqa: BLE001  # The one who asked raises it.
            return explain(error), None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        for link in list(self._links):
            link.close()
