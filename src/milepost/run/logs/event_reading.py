"""Reading event files back, for the report. It is one more view, and so no decision rests on this either."""

import contextlib
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from milepost.run.logs.events import PREFIX, Picture
from milepost.storage.files import Files

_HEAD = struct.Struct("<Q4x")
_TAIL_BYTES = 4
_CLOCK_SLACK_SECS = 0.001


def _files(store: Files, folder: str) -> dict[str, float]:
    """When each file was begun, oldest first."""
    begun = {}
    for file in store.list(folder):
        if file.startswith(PREFIX):
            with contextlib.suppress(ValueError):  # Another program's.
                begun[f"{folder}/{file}"] = float(file.removeprefix(PREFIX).rpartition(".")[0])
    return dict(sorted(begun.items(), key=lambda item: item[1]))


def _events(store: Files, name: str, offset: int = 0) -> Iterator[tuple[Any, int]]:
    """Each event with the offset after it, up to one that is half written."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    with contextlib.suppress(FileNotFoundError, DecodeError), store.open(name) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(offset)
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            (length,) = _HEAD.unpack(head)
            offset += _HEAD.size + length + _TAIL_BYTES
            if offset > size or len(record := file.read(length + _TAIL_BYTES)) < length + _TAIL_BYTES:
                return
            yield Event.FromString(record[:length]), offset


class Scalars:
    """The curves in one folder. A resume cuts its files short, and then needs a new `Scalars`."""

    def __init__(self, store: Files, folder: str) -> None:
        self._store, self._folder = store, folder
        self._offsets: dict[str, int] = {}
        self._curves: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))

    def read(self) -> "dict[str, tuple[array[int], array[float]]]":
        """Steps and values by tag. Only the newest file grows, so nothing else is read twice."""
        newest = next(reversed(self._offsets), None)
        for name in _files(self._store, self._folder):
            if name == newest or name not in self._offsets:
                self._read_on(name)
        return dict(self._curves)

    def _read_on(self, name: str) -> None:
        for event, offset in _events(self._store, name, self._offsets.setdefault(name, 0)):
            self._offsets[name], step = offset, event.step
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    steps, values = self._curves[value.tag]
                    steps.append(step)
                    values.append(value.simple_value)


def pictures_of(store: Files, folder: str, step: int, created: float) -> dict[str, Picture] | None:
    """What was drawn with the result that was `created` for `step`. None if its events are not there, or not yet.

    They are written to one file just after the result, so the search starts with the files begun nearest to then.
    """
    begun = _files(store, folder)
    for name in sorted(begun, key=lambda name: abs(begun[name] - created)):
        found: dict[str, Picture] | None = None
        for event, _ in _events(store, name):
            if event.step == step and event.wall_time >= created - _CLOCK_SLACK_SECS:
                images = {value.tag: value.image for value in event.summary.value if value.HasField("image")}
                drawn = {tag: Picture(it.width, it.height, it.encoded_image_string) for tag, it in images.items()}
                found = (found or {}) | drawn
            elif found is not None:
                break
        if found is not None:
            return found
    return None
