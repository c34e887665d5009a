"""VisualDL's log files, written with its own messages but without its writer's thread."""

import contextlib
import math
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from milepost.errors import ConfigError, require
from milepost.storage.opening import open_files

_LENGTH = struct.Struct("<Q")


def record_class() -> Any:
    try:
        require("visualdl", "visualdl")
    except ConfigError as error:
        raise ConfigError(f"vdl_log_dir is set, but {error}") from error
    return require("visualdl.proto.record_pb2", "visualdl").Record


class VisualDLLog:
    """VisualDL reads only the newest file of a folder, so a run keeps to one, named for when the run was created."""

    def __init__(self, root: str | Path, folder: str, created: float) -> None:
        self._record, self._store = record_class(), open_files(root)
        self._name, self._pending = f"{folder}/vdlrecords.{created:.6f}.log", bytearray()

    def _add(self, step: int, tag: str, **value: Any) -> None:
        tag = tag.replace("%", " percent")  # Its reader would turn the sign into a slash.
        entry = self._record.Value(id=step, tag=tag, timestamp=round(time.time() * 1000), **value)
        data = self._record(values=[entry]).SerializeToString()
        self._pending += _LENGTH.pack(len(data)) + data

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        for tag, value in values.items():
            if isinstance(value, int | float) and math.isfinite(value):  # Its charts travel as JSON, which has no NaN.
                self._add(step, tag, value=value)

    def image(self, step: int, tag: str, encoded: bytes) -> None:
        self._add(step, tag, image=self._record.Image(encoded_image_string=encoded))

    def flush(self) -> None:
        if self._pending:
            self._store.append(self._name, bytes(self._pending))
            self._pending.clear()

    def rewind(self, step: int) -> None:
        """Drop the records after `step`, and one that a kill cut short."""
        with contextlib.suppress(FileNotFoundError):
            data, kept, start = self._store.read(self._name), bytearray(), 0
            while (body := start + _LENGTH.size) <= len(data):
                if (end := body + _LENGTH.unpack_from(data, start)[0]) > len(data):
                    break
                if step and self._record.FromString(data[body:end]).values[0].id <= step:
                    kept += data[start:end]
                start = end
            if len(kept) < len(data):
                self._store.replace(self._name, bytes(kept))
