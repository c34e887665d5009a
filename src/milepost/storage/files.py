"""The few file operations that a run needs, on a local disk or on any fsspec store."""

import abc
import contextlib
import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from milepost.errors import RequestError, StoreError

Chunk = bytes | memoryview
STAGED = r"\.[0-9a-f]{32}"
"""The name of a file on its way to its place."""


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

    def entries(self, folder: str = "") -> Sequence[str]:
        """What `list` gives, and the hidden names too."""
        return self.list(folder)

    def publish(self, name: str, chunks: Iterable[Chunk]) -> None:
        """`replace`, for a file of any size."""
        self.write(name, chunks)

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
        """Remove a folder and all in it, if it is there. For one in which a user may keep files, see `ownership`."""


class LocalFiles(Files):
    """A fenced writer may be frozen at any point, and wake after another has taken over. So it only creates files that
    are not there, and passes the fence between staging a file and publishing it, and just before any other change.
    """

    def __init__(self, root: str, fence: Callable[[], None] | None = None) -> None:
        self.root = os.path.abspath(os.path.expanduser(root))
        self._fence, self._overwrites = fence or (lambda: None), fence is None

    def fenced(self, fence: Callable[[], None]) -> Files:
        return LocalFiles(self.root, fence)

    def local_path(self, name: str = "") -> Path:
        return Path(self.url(name))

    def open(self, name: str) -> BinaryIO:
        return open(self.url(name), "rb")

    def list(self, folder: str = "") -> list[str]:
        return [name for name in self.entries(folder) if not name.startswith(".")]

    def entries(self, folder: str = "") -> Sequence[str]:
        try:
            return os.listdir(self.url(folder))
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            if os.path.isdir(self.root):  # A file of the user's, where a folder of ours might be.
                return []
            raise

    @contextlib.contextmanager
    def _changing(self, verb: str, name: str) -> Iterator[str]:
        try:
            yield self.url(name)
        except OSError as error:
            if isinstance(error, StoreError):
                raise
            if isinstance(error, FileExistsError | FileNotFoundError):
                self._fence()  # The likeliest cause is a successor's work.
            raise RequestError(f"cannot {verb} {self.url(name)}: {error.strerror or error}") from error

    def write(self, name: str, chunks: Iterable[Chunk]) -> None:
        with self._changing("write", name) as path:
            _write(path, chunks, durable=True, mode="wb" if self._overwrites else "xb")
            _flush_folder(os.path.dirname(path))

    def create(self, name: str, data: bytes, *, durable: bool = True) -> bool:
        with self._changing("write", name) as path:
            try:
                with self._staged(path, [data], durable) as staged:
                    try:
                        os.link(staged, path)
                    except OSError as error:
                        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                            raise
                        _write(path, [data], durable, mode="xb")  # FAT and FUSE mounts have no hard links.
            except FileExistsError:
                return False
        return True

    def replace(self, name: str, data: bytes, *, durable: bool = True) -> None:
        self.publish(name, [data], durable=durable)

    def publish(self, name: str, chunks: Iterable[Chunk], *, durable: bool = True) -> None:
        with self._changing("write", name) as path, self._staged(path, chunks, durable) as staged:
            os.replace(staged, path)

    @contextlib.contextmanager
    def _staged(self, path: str, chunks: Iterable[Chunk], durable: bool) -> Iterator[str]:
        folder = os.path.dirname(path)
        staged = f"{folder}/.{uuid.uuid4().hex}"
        try:
            _write(staged, chunks, durable)
            self._fence()
            yield staged
        finally:
            with contextlib.suppress(OSError):  # No reader sees it.
                os.unlink(staged)
        if durable:
            _flush_folder(folder)

    def append(self, name: str, data: bytes) -> None:
        self._fence()
        with self._changing("write", name) as path:
            _write(path, [data], durable=False, mode="ab")

    def remove(self, name: str) -> None:
        self._remove(name, os.unlink)

    def remove_folder(self, folder: str) -> None:
        self._remove(folder, shutil.rmtree)

    def _remove(self, name: str, remove: Callable[[str], None]) -> None:
        with self._changing("remove", name) as path, contextlib.suppress(FileNotFoundError):
            os.lstat(path)  # What is not there yet may be a successor's by the time that it is removed.
            self._fence()
            remove(path)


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


def numbered(store: Files, folder: str, suffix: str = "") -> list[int]:
    """The numbers that name what is in a folder, lowest first."""
    stems = (name.removesuffix(suffix) for name in store.list(folder))
    return sorted(int(stem) for stem in stems if stem.isdecimal())
