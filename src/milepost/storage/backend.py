"""Single attempts at the requests of a run, on any fsspec file system. `RemoteFiles` repeats them."""

import contextlib
import errno
import functools
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from milepost.errors import ConfigError
from milepost.storage.retries import without_secrets

T = TypeVar("T")

_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENAMETOOLONG}
# By name, since the libraries that define them are optional: botocore, aiohttp, urllib3 and paramiko.
_BROKEN_LINKS = {
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
    "FlexibleChecksumError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ProtocolError",
    "EOFError",
}


class Attempt(Protocol):
    """Makes a request until it works."""

    def __call__(self, request: Callable[[], T], /) -> T: ...


def busy(status: object) -> bool:
    return isinstance(status, int) and (status in (408, 429) or (500 <= status < 600 and status != 501))


class Backend:
    """Names are relative to the URL. A missing file raises `FileNotFoundError`, and a missing bucket does not."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._connections: dict[int, Any] = {}
        self._found_bucket = False
        self._path = self._parse()

    def _parse(self) -> str:
        try:
            path = str(fsspec.get_filesystem_class(self._url.partition("://")[0])._strip_protocol(self._url))
        except (ImportError, ValueError) as error:
            raise ConfigError(without_secrets(f"{self._url} cannot be opened: {error}")) from error
        if "*" in path or "[" in path:
            raise ConfigError(f"{self._url} cannot be used: fsspec would take its * or [ for a pattern when deleting")
        return path.rstrip("/")

    def _connect(self) -> Any:
        return fsspec.url_to_fs(self._url, use_listings_cache=False, skip_instance_cache=True)[0]

    @property
    def _fs(self) -> Any:
        """A forked process connects anew. It keeps its parent's connection, which collecting would close for both."""
        if (found := self._connections.get(os.getpid())) is None:
            found = self._connections[os.getpid()] = self._connect()
        return found

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}".rstrip("/")

    def recover(self, error: Exception) -> bool:
        """Whether another attempt may work. It gets a new connection, as SFTP and its like never mend their own."""
        if transient := self._transient(error):
            self._connections.pop(os.getpid(), None)
        return transient

    @staticmethod
    def _transient(error: Exception) -> bool:
        if isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError):
            return False
        if isinstance(error, OSError):
            return error.errno not in _LASTING and not str(error).startswith("Forbidden")  # gcsfs's 403.
        broken = any(kind.__name__ in _BROKEN_LINKS for kind in type(error).__mro__)
        return broken or any(busy(getattr(error, key, None)) for key in ("status", "status_code", "code"))

    @contextlib.contextmanager
    def _in_a_bucket(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if (bucket := self._path.partition("/")[0]) and not self._found_bucket:
                try:
                    self._fs.info(bucket)
                except FileNotFoundError:
                    raise OSError(errno.EINVAL, f"the bucket {bucket} does not exist") from None
                self._found_bucket = True
            raise

    def get(self, name: str) -> bytes:
        with self._in_a_bucket():
            return bytes(self._fs.cat_file(self._at(name)))

    def get_range(self, name: str, start: int, count: int) -> tuple[bytes, int]:
        """Up to `count` bytes, and the size of the whole file."""
        with self._in_a_bucket():
            size = int(self._fs.info(self._at(name))["size"])
            end = min(size, start + count)
            return bytes(self._fs.cat_file(self._at(name), start=start, end=end)) if start < end else b"", size

    def names(self, folder: str) -> list[str]:
        try:
            with self._in_a_bucket():
                paths = [path.strip("/") for path in self._fs.ls(self._at(folder), detail=False)]
        except FileNotFoundError:
            return []
        return [path.rpartition("/")[2] for path in paths if path != self._at(folder).strip("/")]

    @functools.cached_property
    def _like_a_disk(self) -> bool:
        """Whether a file needs its folder, or can be seen while it is written. On an object store neither is so."""
        folder = f".probe-{uuid.uuid4().hex}"
        try:
            with self._in_a_bucket(), self._fs.open(self._at(f"{folder}/file"), "wb") as file:
                file.write(b"probe")
                file.flush()
                with contextlib.suppress(FileNotFoundError):
                    self._fs.info(self._at(f"{folder}/file"))
                    return True
            return False
        except FileNotFoundError:
            return True
        finally:
            self.remove_folder(folder)

    def _make_parent(self, name: str) -> None:
        if self._like_a_disk:
            self._fs.makedirs(self._at(name).rpartition("/")[0], exist_ok=True)

    def _stream(self, path: str, parts: Iterable[bytes]) -> None:
        file = self._fs.open(path, "wb")
        try:
            for part in parts:
                file.write(part)
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one that matters.
                if isinstance(file, AbstractBufferedFile):
                    file.closed = True  # Or closing it, as the garbage collector does, would publish the part.
                    file.discard()
                else:
                    file.close()
            raise
        file.close()

    def _publish(self, name: str, parts: Iterable[bytes]) -> None:
        if not self._like_a_disk:
            self._stream(self._at(name), parts)
            return
        self._make_parent(name)
        staged = f"{self._at(name).rpartition('/')[0]}/.{uuid.uuid4().hex}"
        try:
            self._stream(staged, parts)
            self._fs.mv(staged, self._at(name))
        except BaseException:
            with contextlib.suppress(Exception):
                self._fs.rm_file(staged)
            raise

    def put(self, name: str, data: bytes) -> None:
        self._publish(name, [data])

    def put_new(self, name: str, data: bytes) -> None:
        """Ask for a conditional write. Raises `FileExistsError` if refused, and `NotImplementedError` if unknown."""
        kind = type(self._fs)
        # fsspec's own version looks first and writes then, which would pass the probe and lose a race.
        if not issubclass(kind, AsyncFileSystem) and kind.pipe_file is AbstractFileSystem.pipe_file:
            raise NotImplementedError
        self._make_parent(name)
        try:
            self._fs.pipe_file(self._at(name), data, mode="create")
        except TypeError as error:
            raise NotImplementedError from error
        except FileExistsError:
            raise
        except Exception as error:  # Stores disagree on which error a conflict is.
            if not self._fs.exists(self._at(name)):
                raise
            if self.get(name) != data:
                raise FileExistsError(name) from error

    def upload(self, name: str, parts: Iterator[bytes], attempt: Attempt) -> None:
        """Publish a large file. `parts` can be read only once, so they wait on the local disk for another attempt."""
        with tempfile.TemporaryFile(prefix="milepost-") as spool:
            spool.writelines(parts)

            def send() -> None:
                spool.seek(0)
                self._publish(name, iter(lambda: spool.read(2**22), b""))

            attempt(send)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._at(name))

    def remove_folder(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm(self._at(folder), recursive=True)
