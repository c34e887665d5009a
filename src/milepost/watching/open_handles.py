"""A grip on a checkpoint from its first sight. An open file outlives its name, so deleting it no longer loses it."""

import contextlib
import dataclasses
import functools
import os
import resource
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from milepost.watching import formats
from milepost.watching.layouts import Sighting, Stamp


class Changed(Exception):
    """A file is gone, or is no longer the one that was seen."""


def allowance() -> threading.Semaphore:
    """How many files may be held. Past that, a file is opened only when it is read."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return threading.Semaphore(512 if limit == resource.RLIM_INFINITY else min(512, limit // 4))


def open_for_writing() -> set[str]:
    """The files that this host's processes are writing, as far as this user may know."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            found |= {file.path for file in process.open_files() if getattr(file, "mode", "r") != "r"}
    return found


class Hold:
    """One thread at a time may use it."""

    def __init__(self, folder: Path, sighting: Sighting, allowed: threading.Semaphore) -> None:
        self.folder, self.sighting, self._allowed = folder, sighting, allowed
        self.since = time.monotonic()
        self._files: dict[str, BinaryIO] = {}
        for name in sighting.files:
            if allowed.acquire(blocking=False):
                try:
                    self._files[name] = (folder / name).open("rb")
                except OSError:  # Whoever reads it meets the error again.
                    allowed.release()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
            self._allowed.release()

    def outlive(self) -> None:
        """Take deleted files as they were left. They may have been finished, too, since the last look."""
        found = {name: os.fstat(file.fileno()) for name, file in self._files.items()}
        files = {**self.sighting.files, **{name: Stamp.of(now) for name, now in found.items() if not now.st_nlink}}
        if files != self.sighting.files and not self.sighting.reused:
            self.sighting, self.since = dataclasses.replace(self.sighting, files=files), time.monotonic()
            vars(self).pop("_ends", None)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[BinaryIO]:
        """Raises `Changed` unless the file is the one that was seen, before and after."""
        with contextlib.ExitStack() as stack:
            try:
                file = self._files.get(name) or stack.enter_context((self.folder / name).open("rb"))
            except FileNotFoundError:
                raise Changed(name) from None
            self.check(name, os.fstat(file.fileno()))
            file.seek(0)
            yield file
            self.check(name, os.fstat(file.fileno()))

    def check(self, name: str, found: os.stat_result) -> None:
        if Stamp.of(found) != self.sighting.files[name]:
            raise Changed(name)

    @functools.cached_property
    def _ends(self) -> dict[str, bool | None]:
        found = {}
        for name in self.sighting.files:
            try:
                with self.reading(name) as file:
                    found[name] = formats.ends_properly(name, file)
            except Changed:
                found[name] = False
        return found

    @property
    def flaw(self) -> str | None:
        """Why it is certainly not whole."""
        seen = self.sighting
        if seen.lacks:
            return f"it lacks {seen.lacks}"
        if not any(stamp.size for stamp in seen.core.values()):
            return "it is empty"
        return next((f"{name} is cut short" for name, proper in self._ends.items() if proper is False), None)

    @property
    def sealed(self) -> bool:
        """Whether it is certainly whole. A marker that is older than the rest is left from an earlier save."""
        seen = self.sighting
        if self.flaw or seen.marker is None or seen.marker not in seen.files:
            return False
        return bool(self._ends[seen.marker]) and seen.files[seen.marker].modified >= seen.modified

    def paths(self) -> set[str]:
        return {os.path.realpath(self.folder / name) for name in self.sighting.files}
