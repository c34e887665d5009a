"""Hints that spare the processes of a long run from listing it: `journal/<n>.json` names one thing that changed.

A note says only where to look. The notes are numbered without gaps and each is created once, so a reader asks for the
next by name, and knows from the last one that it read whether it has lost its place. Only the latest are kept. A short
run has no journal, and any run may lose it.
"""

import contextlib
import json
import threading
import uuid
from collections.abc import Iterator

from milepost.errors import StoreError
from milepost.run import documents
from milepost.storage.files import Files, numbered

FOLDER = "journal"
KEPT = 256
_READ_BACK = 16
"""Notes that a newcomer reads, since the writes that they announce may still be under way."""


class Journal:
    def __init__(self, store: Files) -> None:
        self._store, self._lock = store, threading.Lock()
        self._place: tuple[int, bytes] | None = None
        """The number and the bytes of the last note that was read."""
        self._news: dict[str, bool] = {}
        self._whole = False

    @contextlib.contextmanager
    def adding(self, path: str) -> Iterator[None]:
        """The note goes first, so that a writer who is killed leaves nothing unannounced."""
        self._note(path, coming=True)
        try:
            yield
        finally:
            with self._lock:
                self._news[path] = False

    def removed(self, path: str) -> None:
        """The note goes last, since a full disk has no room for it before."""
        with self._lock:
            self._news[path] = False
        self._note(path, coming=False)

    def changes(self, *, rejoin: bool = False) -> tuple[dict[str, bool], bool]:
        """The paths noted since the last call, each with whether it is yet to come, and whether those are all.

        `rejoin` is for a caller who is about to list the run. It finds the journal's end anew, or starts a journal.
        """
        with self._lock:
            with self._dispensable():
                self._catch_up()
                if rejoin:
                    self._join()
                    if not self._place:
                        self._append("", coming=False)
            news, whole = self._news, self._whole
            self._news, self._whole = {}, self._place is not None
            return news, whole

    def _note(self, path: str, *, coming: bool) -> None:
        with self._lock, self._dispensable():
            self._catch_up()
            if not self._place:
                self._join()
            while self._place and not self._append(path, coming=coming):
                before = self._place
                self._catch_up()
                if self._place == before:  # It is there and cannot be read, as NFS may have it for a while.
                    self._lose_place()

    @contextlib.contextmanager
    def _dispensable(self) -> Iterator[None]:
        """A journal that cannot be used stops nothing. A store that has stopped answering is another matter."""
        try:
            yield
        except OSError as error:
            self._lose_place()
            if isinstance(error, StoreError) and not self._store.local_path():
                raise

    def _lose_place(self) -> None:
        self._place, self._whole = None, False

    def _read(self, number: int) -> bytes | None:
        try:
            return self._store.read(_file(number))
        except FileNotFoundError:
            return None

    def _catch_up(self) -> None:
        if self._place and self._read(self._place[0]) != self._place[1]:
            self._lose_place()
        while self._place and self._take(self._place[0] + 1):
            pass

    def _take(self, number: int) -> bool:
        if (data := self._read(number)) is None:
            return False
        self._place = number, data
        try:
            note = json.loads(data)
            self._news[str(note["path"])] = bool(note["coming"])
        except (ValueError, RecursionError, LookupError, TypeError):  # Notes are not flushed, so one may be torn.
            self._whole = False
        return True

    def _join(self) -> None:
        numbers = numbered(self._store, FOLDER, ".json")
        for number in numbers[-_READ_BACK:]:
            if not self._place or number > self._place[0]:
                self._whole = False
                self._take(number)
        self._catch_up()
        for number in numbers:  # What killed writers did not get to remove.
            if self._place and number <= self._place[0] - KEPT:
                self._store.remove(_file(number))

    def _append(self, path: str, *, coming: bool) -> bool:
        number = self._place[0] + 1 if self._place else 0
        data = documents.dump({"path": path, "coming": coming, "token": uuid.uuid4().hex})
        if not self._store.create(_file(number), data, durable=False):
            return False
        self._place = number, data
        if number >= KEPT:
            self._store.remove(_file(number - KEPT))
        return True


def _file(number: int) -> str:
    return f"{FOLDER}/{number}.json"
