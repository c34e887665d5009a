"""TensorBoard event files. They are a view for people: no decision is ever read back from them."""

import contextlib
import io
import re
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from milepost.run.directory import Run
from milepost.run.layout import EVENTS
from milepost.run.logs.framing import framed
from milepost.run.logs.visualdl import VisualDLLog
from milepost.storage.files import Files

PREFIX = "events.out.tfevents."
_REWRITTEN_BYTES = 2**16
"""Where appending writes the whole file again, a new file begins at this size. TensorBoard reads them in turn."""


class Picture(NamedTuple):
    width: int
    height: int
    encoded: bytes


def open_events(run: Run, folder: str, vdl_log_dir: str | Path | None) -> "EventLog":
    mirror = VisualDLLog(vdl_log_dir, folder, (run.header() or {}).get("created", 0)) if vdl_log_dir else None
    return EventLog(run.owned if folder == "train" else run.store, folder, mirror)


class EventLog:
    """One new event file in `folder`. What is logged gathers in memory until `flush`, and goes to `mirror` too."""

    def __init__(self, store: Files, folder: str, mirror: VisualDLLog | None = None) -> None:
        from tensorboard.compat.proto import event_pb2

        self._store, self._folder, self._protos, self._mirror = store, folder, event_pb2, mirror
        self._pending = io.BytesIO()
        self._earlier: dict[str, int] = {}
        self._begin_file()

    def _begin_file(self) -> None:
        self._file, self._written = self._next_name(), 0
        self._add(self._protos.Event(file_version="brain.Event:2"))

    def _next_name(self) -> str:
        """TensorBoard reads files in the order of their names, and an earlier host's clock may have been ahead."""
        last = max(self._earlier, default="0").removeprefix(PREFIX).partition(".")[0]
        return f"{PREFIX}{max(time.time(), int(last) + 1):.6f}.{uuid.uuid4().hex[:8]}"

    def _add(self, event: Any) -> None:
        event.wall_time = time.time()
        self._pending.write(framed(event.SerializeToString()))

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        event = self._protos.Event(step=step)
        for tag, value in values.items():
            if isinstance(value, int | float):
                event.summary.value.add(tag=tag, simple_value=value)
        self._add(event)
        if self._mirror:
            self._mirror.scalars(step, values)

    def image(self, step: int, tag: str, picture: Picture) -> None:
        event = self._protos.Event(step=step)
        image = event.summary.value.add(tag=tag).image
        image.width, image.height, image.encoded_image_string = picture
        image.colorspace = 3
        self._add(event)
        if self._mirror:
            self._mirror.image(step, tag, picture.encoded)

    def flush(self) -> None:
        if self._mirror:
            self._mirror.flush()
        if data := self._pending.getvalue():
            self._store.append(f"{self._folder}/{self._file}", data)
            self._written += len(data)
            self._pending.seek(0)
            self._pending.truncate()
            if not self._store.appends and self._written >= _REWRITTEN_BYTES:
                self._earlier[self._file] = self._written
                self._begin_file()

    def position(self) -> dict[str, int]:
        """The length of each file so far, for a checkpoint to hold."""
        self.flush()
        return {**self._earlier, self._file: self._written}

    def rewind(self, position: Mapping[str, int], step: int) -> None:
        """Drop what was logged after the checkpoint of `step`, since those steps are about to be trained again."""
        if self._mirror:
            self._mirror.rewind(step)
        for file in self._store.list(self._folder):
            name = f"{self._folder}/{file}"
            if file in position:
                self._earlier[file] = position[file]
                with contextlib.suppress(FileNotFoundError):
                    if len(data := self._store.read(name)) > position[file]:
                        self._store.replace(name, data[: position[file]])
            elif re.fullmatch(EVENTS, file):  # A hook may have a writer of its own here.
                self._store.remove(name)
        if not self._written:
            self._file = self._next_name()
        if step:  # A TensorBoard that is already open forgets the dropped steps when it meets this mark.
            restart = self._protos.SessionLog(status=self._protos.SessionLog.START)
            self._add(self._protos.Event(step=step + 1, session_log=restart))
