"""The few file operations that a run needs, on a local disk or on any fsspec store."""

import abc
import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from milepost.errors import ConfigError

Chunk = bytes | memoryview


class Files(abc.ABC):
    """A folder. Names are relative to it, with forward slashes.

    A missing file raises `FileNotFoundError` and a missing folder lists as empty. Every other failure is raised,
    because a store that cannot be listed must never look like a run without checkpoints.
    """

    root: str

    def url(self, name: str = "") -> str:
        return f"{self.root}/{name}" if name else self.root

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def chunks(self, name: str) -> Iterator[bytes]:
        with self.open(name) as file:
            while chunk := file.read(2**22):
                yield chunk

    def local_path(self, name: str = "") -> Path | None:
        return None

    @abc.abstractmethod
    def open(self, name: str) -> BinaryIO: ...

    @abc.abstractmethod
    def list(self, folder: str = "") -> list[str]: ...

    @abc.abstractmethod
    def write(self, name: str, chunks: Iterable[Chunk]) -> None:
        """Write a file and flush it. A crash may leave a part of it."""

    @abc.abstractmethod
    def create(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        """Publish a whole file unless it exists. Of several callers, exactly one gets True."""

    @abc.abstractmethod
    def replace(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Publish a whole file. Readers see the old one or the new one."""

    @abc.abstractmethod
    def append(self, name: str, data: bytes) -> None: ...

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abc.abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Remove a folder and all in it, if it is there."""


class LocalFiles(Files):
    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))

    def local_path(self, name: str = "") -> Path:
        return Path(self.url(name))

    def open(self, name: str) -> BinaryIO:
        return open(self.url(name), "rb")

    def list(self, folder: str = "") -> list[str]:
        try:
            return [name for name in os.listdir(self.url(folder)) if not name.startswith(".")]
        except FileNotFoundError:
            return []

    def write(self, name: str, chunks: Iterable[Chunk]) -> None:
        _write(self.url(name), chunks, durable=True)
        _flush_folder(os.path.dirname(self.url(name)))

    def create(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        try:
            with self._staged(name, data, durable) as staged:
                try:
                    os.link(staged, self.url(name))
                except OSError as error:
                    if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                        raise
                    _write(self.url(name), [data], durable, mode="xb")  # FAT and FUSE mounts have no hard links.
        except FileExistsError:
            return False
        return True

    def replace(self, name: str, data: bytes, *, durable: bool = True) -> None:
        with self._staged(name, data, durable) as staged:
            os.replace(staged, self.url(name))

    @contextlib.contextmanager
    def _staged(self, name: str, data: bytes, durable: bool) -> Iterator[str]:
        folder = os.path.dirname(self.url(name))
        staged = f"{folder}/.{uuid.uuid4().hex}"
        try:
            _write(staged, [data], durable)
            yield staged
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(staged)
        if durable:
            _flush_folder(folder)

    def append(self, name: str, data: bytes) -> None:
        _write(self.url(name), [data], durable=False, mode="ab")

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.url(name))

    def remove_folder(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.url(folder))


def _write(path: str, chunks: Iterable[Chunk], durable: bool, mode: str = "wb") -> None:
    _make_folder(os.path.dirname(path))
    with open(path, mode) as file:
        for chunk in chunks:
            file.write(chunk)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        _flush_folder(os.path.dirname(path))


def _flush_folder(path: str) -> None:
    """A new name survives a power cut only once its folder is flushed too."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)


class RemoteFiles(Files):
    """An object store, where an upload appears whole or not at all."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.root = url.rstrip("/")
        try:
            self._fs, self._path = fsspec.url_to_fs(self.root, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"{url} cannot be opened: {error}") from error

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}".rstrip("/")

    def open(self, name: str) -> BinaryIO:
        return cast(BinaryIO, self._fs.open(self._at(name), "rb"))

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(self._at(name)))

    def list(self, folder: str = "") -> list[str]:
        try:
            paths = self._fs.ls(self._at(folder), detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self._at(folder)]

    def write(self, name: str, chunks: Iterable[Chunk]) -> None:
        with self._fs.open(self._at(name), "wb") as file:
            for chunk in chunks:
                file.write(chunk)

    def create(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        try:
            self._fs.pipe_file(self._at(name), data, mode="create")
        except OSError:
            if not self._fs.exists(self._at(name)):  # Stores disagree on which error a conflict is.
                raise
            return False
        return True

    def replace(self, name: str, data: bytes, *, durable: bool = True) -> None:
        self._fs.pipe_file(self._at(name), data)

    def append(self, name: str, data: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            data = self.read(name) + data
        self.replace(name, data)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._at(name))

    def remove_folder(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm(self._at(folder), recursive=True)


def open_files(location: str | os.PathLike[str]) -> Files:
    url = os.fspath(location).removeprefix("file://")
    return RemoteFiles(url) if "://" in url else LocalFiles(url)
