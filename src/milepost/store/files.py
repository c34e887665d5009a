"""The few file operations that a run needs, on a local disk or on any fsspec store."""

import abc
import contextlib
import errno
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from milepost.errors import ConfigError

Chunk = bytes | memoryview


class Files(abc.ABC):
    """A folder. Names are relative to it, with forward slashes.

    A missing file raises `FileNotFoundError` and a missing folder lists as empty. Every other failure is raised,
    because a store that cannot be listed must never look like a run without checkpoints.
    """

    root: str
    appends = True
    """False where `append` has to write the whole file again."""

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

    @contextlib.contextmanager
    def local_copy(self, name: str, chunks: Iterable[bytes] | None = None) -> Iterator[Path]:
        """The file itself on a local disk, and else a temporary download, from `chunks` if they are given."""
        if path := self.local_path(name):
            yield path
            return
        with tempfile.TemporaryDirectory(prefix="milepost-") as scratch:
            path = Path(scratch, name.rpartition("/")[2])
            with path.open("wb") as file:
                file.writelines(self.chunks(name) if chunks is None else chunks)
            yield path

    def exists(self, name: str) -> bool:
        """Asks for the file itself. A listing may be out of date, so nothing is deleted or claimed on its word."""
        try:
            self.open(name).close()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def exclusive(self) -> bool:
        """Whether `create` has one winner even in a race. Finding out may write to the store."""
        return True

    def fenced(self, fence: Callable[[], None]) -> "Files":
        """The same folder, for a writer who has just passed `fence`. A change that had to wait passes it again."""
        return self

    @abc.abstractmethod
    def open(self, name: str) -> BinaryIO: ...

    @abc.abstractmethod
    def list(self, folder: str = "") -> list[str]: ...

    @abc.abstractmethod
    def write(self, name: str, chunks: Iterable[Chunk]) -> None:
        """Write a file and flush it. A crash may leave a part of it."""

    @abc.abstractmethod
    def create(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        """Publish a whole file unless it exists. Of several callers, exactly one gets True: see `exclusive`."""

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


def open_files(location: str | os.PathLike[str]) -> Files:
    url = os.fspath(location).removeprefix("file://")
    if "://" in url:
        from milepost.store.remote import RemoteFiles

        return RemoteFiles(url)
    if mangled := re.match(r"(s3a?|gc?s|abfs|az|sftp|hdfs|memory):/", url):
        raise ConfigError(
            f"{mangled[0]}... is a URL that has lost a slash. Give it as text, and not as a pathlib.Path."
        )
    return LocalFiles(url)
