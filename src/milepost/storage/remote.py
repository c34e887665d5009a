"""A folder on S3 or another fsspec store, with the promises of a local one."""

import contextlib
import functools
import itertools
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TypeVar

from milepost.errors import ConfigError
from milepost.storage.backend import Backend
from milepost.storage.files import Chunk, Files
from milepost.storage.retries import Retries, without_secrets
from milepost.storage.s3 import S3

T = TypeVar("T")

PART_BYTES = 2**24
_FENCE_HOLDS_SECS = 5.0
"""Far less than a claim's lifetime."""


class _Link:
    """What a process has learnt about a URL, however often it is opened."""

    def __init__(self, url: str) -> None:
        self.backend = S3(url) if url.startswith(("s3://", "s3a://")) else Backend(url)
        self.retries = Retries(self.backend.recover)
        self.conditional: bool | None = None


_link = functools.lru_cache(maxsize=64)(_Link)


def _check(url: str) -> None:
    protocol, _, rest = url.partition("://")
    shown = without_secrets(re.sub(r"(?s)://.*@", "://***@", url))
    # The URL is printed, and recorded in the run. A password may hold a slash, which a port is followed by.
    if "?" in rest or re.match(r"(?s)[^/@:]*:(?!\d+/).*@", rest) or (protocol.startswith("s3") and _names_user(rest)):
        raise ConfigError(
            f"{shown} holds credentials or a query, which would be recorded in the run. "
            "Give them in the environment or in fsspec's configuration."
        )
    if "::" in protocol or "://" in rest:
        raise ConfigError(f"{shown} is a chain of URLs. Name the store itself: a cache would hide what others write.")


def _names_user(rest: str) -> bool:
    return bool(re.match(r"(?s)[^/]*(@|:.*@)", rest))


class RemoteFiles(Files):
    """Every request is repeated while its failure may pass, and a file appears whole or not at all."""

    appends = False

    def __init__(self, url: str, fence: Callable[[], None] | None = None) -> None:
        _check(url)
        protocol, _, rest = url.partition("://")
        self.root = f"{protocol}://{rest.rstrip('/')}"
        self._link = _link(self.root)
        self._backend = self._link.backend
        self._fence, self._fenced_at = fence, time.time()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFiles, (self.root,)

    def fenced(self, fence: Callable[[], None]) -> Files:
        return RemoteFiles(self.root, fence)

    def _pass_fence(self, again: bool) -> None:
        if self._fence and (again or abs(time.time() - self._fenced_at) > _FENCE_HOLDS_SECS):
            self._fenced_at = 0.0  # Once it has raised, it is asked before every change.
            self._fence()
            self._fenced_at = time.time()

    def _ask(self, verb: str, name: str, request: Callable[[], T]) -> T:
        return self._link.retries.call(f"{verb} {self.url(name)}", request)

    def _change(self, verb: str, name: str, request: Callable[[], T]) -> T:
        return self._link.retries.call(f"{verb} {self.url(name)}", request, self._pass_fence)

    def read(self, name: str) -> bytes:
        return self._ask("read", name, lambda: self._backend.get(name))

    def chunks(self, name: str) -> Iterator[bytes]:
        """In ranges, so that a read that breaks goes on from where it was."""
        start, size = 0, 1
        while start < size:
            chunk, size = self._ask("read", name, functools.partial(self._backend.get_range, name, start, PART_BYTES))
            if not chunk:
                return
            start += len(chunk)
            yield chunk

    def open(self, name: str) -> BinaryIO:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile(prefix="milepost-"))
            file.writelines(self.chunks(name))
            file.seek(0)
            on_failure.pop_all()
        return file

    def exists(self, name: str) -> bool:
        try:
            self._ask("read", name, lambda: self._backend.get_range(name, 0, 1))
        except FileNotFoundError:
            return False
        return True

    def list(self, folder: str = "") -> list[str]:
        return [name for name in self.entries(folder) if not name.startswith(".")]

    def entries(self, folder: str = "") -> Sequence[str]:
        return [name for name in self._ask("list", folder, lambda: self._backend.names(folder)) if name]

    def write(self, name: str, chunks: Iterable[Chunk]) -> None:
        parts = _parts(chunks)
        first = next(parts, b"")
        if len(first) < PART_BYTES:
            self.replace(name, first)
            return
        parts = itertools.chain(iter([first]), parts)
        del first
        self._backend.upload(name, parts, lambda request: self._change("write", name, request))

    def exclusive(self) -> bool:
        """Found by creating one file twice, since some stores take the condition and then ignore it."""
        if self._link.conditional is None:
            self._link.conditional = self._ask("write to", "", self._probe)
        return self._link.conditional

    def _probe(self) -> bool:
        name = f".probe-{uuid.uuid4().hex}"
        try:
            self._backend.put_new(name, b"first")
            with contextlib.suppress(FileExistsError):
                self._backend.put_new(name, b"second")
            return self._backend.get(name) == b"first"
        except NotImplementedError:
            return False
        finally:
            with contextlib.suppress(Exception):  # It is hidden, and an error here would hide the one that matters.
                self._backend.remove(name)

    def create(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        exclusive, sent = self.exclusive(), 0

        def there() -> bytes | None:
            try:
                return self._backend.get(name)
            except FileNotFoundError:
                return None

        def conditionally() -> bool:
            nonlocal sent
            sent += 1
            try:
                self._backend.put_new(name, data)
            except FileExistsError:
                return sent > 1 and there() == data  # An earlier attempt may have worked, and its answer been lost.
            return True

        def after_a_look() -> bool:
            nonlocal sent
            if (found := there()) is not None:
                return sent > 0 and found == data
            sent += 1
            self._backend.put(name, data)
            return there() == data

        return self._change("write", name, conditionally if exclusive else after_a_look)

    def replace(self, name: str, data: bytes, *, durable: bool = True) -> None:
        self._change("write", name, lambda: self._backend.put(name, data))

    def append(self, name: str, data: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            data = self.read(name) + data
        self.replace(name, data)

    def remove(self, name: str) -> None:
        self._change("remove", name, lambda: self._backend.remove(name))

    def remove_folder(self, folder: str) -> None:
        self._change("remove", folder, lambda: self._backend.remove_folder(folder))


def _parts(chunks: Iterable[Chunk]) -> Iterator[bytes]:
    """The same bytes in parts of one size. It doubles now and then, as S3 takes 10,000 parts at most."""
    part, count = bytearray(), 0
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            room = (PART_BYTES << count // 2000) - len(part)
            part += rest[:room]
            if len(rest) >= room:
                whole, part, count = bytes(part), bytearray(), count + 1
                yield whole
            rest = rest[room:]
    if part:
        yield bytes(part)
