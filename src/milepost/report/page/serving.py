"""The page, kept live. The server has two addresses, and neither names a file."""

import contextlib
import functools
import ipaddress
import socket
import socketserver
import threading
import time
from collections.abc import Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from milepost.errors import ConfigError, MilepostError, explain
from milepost.notices import say, warn
from milepost.report.page.reading import Location, Reader
from milepost.report.page.writing import as_json, render
from milepost.run.documents import digest
from milepost.run.ranking import runs_among

HOST, PORT = "127.0.0.1", 6116
_FRESH_SECS = 1.0
_REST_PER_WORK = 4
"""The server may share its machine with the trainer, so it reads for a fifth of the time at most."""


class _Reading(NamedTuple):
    document: dict[str, Any]
    encoded: bytes
    tag: str


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class ReportServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, runs: Location | Iterable[Location], host: str = HOST, port: int = PORT) -> None:
        self.reader, self._lock = Reader(runs), threading.Lock()
        self._latest: _Reading | None = None
        self._stale_at = 0.0
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), functools.partial(_Handler, self))
        except (OSError, OverflowError, TypeError) as error:
            raise ConfigError(f"cannot listen on {host}, port {port}: {error}. Port 0 takes any free one.") from error
        self.host, self.private = host, _is_loopback(self.socket.getsockname()[0])
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.socket.getsockname()[1]}/"

    def latest(self) -> _Reading:
        with self._lock:
            if self._latest is None or time.monotonic() >= self._stale_at:
                began = time.monotonic()
                document = self.reader.read()
                encoded = as_json(document)
                self._latest, now = _Reading(document, encoded.encode(), f'"{digest(encoded)}"'), time.monotonic()
                self._stale_at = now + max(_FRESH_SECS, _REST_PER_WORK * (now - began))
            return self._latest


class _Handler(BaseHTTPRequestHandler):
    timeout = 60

    def __init__(self, report: ReportServer, *arguments: Any) -> None:
        self._report = report
        with contextlib.suppress(ConnectionError):  # The tab was closed.
            super().__init__(*arguments)

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if self._report.private and not self._addressed_to_loopback():
            self._send(HTTPStatus.FORBIDDEN, f"Open {self._report.url}".encode())
        elif path not in ("/", "/data.json"):
            self._send(HTTPStatus.NOT_FOUND, b"The report is at /")
        else:
            self._send_report(page=path == "/")

    def _addressed_to_loopback(self) -> bool:
        """A web site can point its own name at 127.0.0.1, and would otherwise read the report through the browser."""
        try:
            host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
        except ValueError:
            return False
        return _is_loopback(host) or host == self._report.host.lower()

    def _send_report(self, page: bool) -> None:
        try:
            reading = self._report.latest()
        except (MilepostError, OSError) as error:  # The store is away, or the run is being overwritten.
            self._send(HTTPStatus.SERVICE_UNAVAILABLE, explain(error).encode(errors="replace"))
            return
        if page:
            self._send(HTTPStatus.OK, render(reading.document, live=True), "text/html")
        elif self.headers.get("If-None-Match") == reading.tag:
            self._send(HTTPStatus.NOT_MODIFIED, b"", tag=reading.tag)
        else:
            self._send(HTTPStatus.OK, reading.encoded, "application/json", reading.tag)

    def _send(self, status: HTTPStatus, body: bytes, kind: str = "text/plain", tag: str | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        if tag:
            self.send_header("ETag", tag)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        """A line for every poll would bury the address."""


def serve_report(runs: Location | Iterable[Location], *, host: str = HOST, port: int = PORT) -> None:
    """Serve a report that follows the runs, until Ctrl-C."""
    with ReportServer(runs, host, port) as server, contextlib.suppress(KeyboardInterrupt):
        if not server.private:
            warn(f"there is no password: whoever can reach {server.url} can read the report")
        say(f"the report is live at {server.url} (Ctrl-C ends it)")
        for notice in runs_among(server.reader.places)[1]:
            say(f"{notice}. The report waits for it.")
        server.serve_forever()
