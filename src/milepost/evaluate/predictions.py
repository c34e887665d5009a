"""Predictions, streamed to disk as one line of JSON per example, or as one array of the task's own records."""

import json
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from milepost.data import nested
from milepost.run.documents import strict
from milepost.run.layout import PREDICTIONS
from milepost.storage.files import Files

_BUFFER_BYTES = 2**22


class PredictionFile:
    """Each attempt writes a file of its own, and the result names the one that counts."""

    def __init__(
        self,
        store: Files,
        evaluation: str,
        step: int,
        digest: str,
        records: Callable[[Any], Iterable[Any]] | None = None,
    ) -> None:
        self._store, self._folder, self._prefix = store, f"predictions/{evaluation}/{step}", f"{digest[:8]}-"
        self.name = f"{self._folder}/{self._prefix}{uuid.uuid4().hex[:8]}.{'json' if records else 'jsonl'}"
        self._records = records
        self._buffer, self._rows = bytearray(), nested.Rows()
        self._spool: BinaryIO | None = None
        """For a store that cannot append, the lines wait on the local disk and are uploaded once."""
        self._index = 0

    def add(self, predictions: Any, examples: int) -> None:
        on_host = nested.map_leaves(lambda leaf: leaf.cpu() if hasattr(leaf, "cpu") else leaf, predictions)
        for row in self._rows.of(on_host, examples):
            plain = nested.to_plain(row)
            if self._records is None:
                self._put(json.dumps({"index": self._index, "prediction": strict(plain)}) + "\n")
            else:
                for record in self._records(plain):
                    self._put(f"{',' if self._index else '['}\n{json.dumps(strict(nested.to_plain(record)))}")

    def _put(self, text: str) -> None:
        self._buffer += text.encode()
        self._index += 1
        if len(self._buffer) >= _BUFFER_BYTES:
            self._spill()

    def _spill(self) -> None:
        if self._store.appends:
            self._store.append(self.name, bytes(self._buffer))
        else:
            self._spool = self._spool or tempfile.TemporaryFile(prefix="milepost-")  # noqa: SIM115
            self._spool.write(self._buffer)
        self._buffer.clear()

    def flush(self) -> None:
        """Complete the file, after the last prediction."""
        if self._records:
            self._buffer += b"\n]\n" if self._index else b"[]\n"
        self._spill()
        if spool := self._spool:
            with spool:
                self._spool = None
                spool.seek(0)
                self._store.write(self.name, iter(lambda: spool.read(_BUFFER_BYTES), b""))

    def discard(self) -> None:
        if self._spool:
            self._spool.close()
            self._spool = None
        self._store.remove(self.name)
        self._buffer.clear()
        self._index = 0

    def discard_rivals(self) -> None:
        """Remove what killed attempts left."""
        for file in self._store.list(self._folder):
            if (
                file.startswith(self._prefix)
                and re.fullmatch(PREDICTIONS, file)
                and f"{self._folder}/{file}" != self.name
            ):
                self._store.remove(f"{self._folder}/{file}")
