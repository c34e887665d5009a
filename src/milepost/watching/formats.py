"""What other tools' files say about themselves. They are only looked at: nothing is unpickled or loaded."""

import contextlib
import io
import json
import os
import pickletools
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_ZIP, _HDF5 = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n"
_TABLE_END = (0xDB4775248B80FB57).to_bytes(8, "little")
"""The last bytes of a LevelDB table, which is what a TensorFlow index is."""
_PADDLE = (".pdparams", ".pdopt", ".pdema", ".pdstates")
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_MOST_BYTES = 2**26


def ends_properly(name: str, file: BinaryIO) -> bool | None:
    """True if the file has the end that its format writes last, False if it is cut short, and None if none can tell."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - 8))
    tail = file.read(8)
    file.seek(0)
    head = file.read(64)
    if head.startswith(_ZIP):  # torch.save, .keras and .npz
        return zipfile.is_zipfile(file)
    if head.startswith(_HDF5):  # Its length is right after any flush, and not only after the last.
        return None if _hdf5_length(head) in (size, None) else False
    if name.endswith(".safetensors") and head[8:9] == b"{":  # Its length may be reserved before it is filled.
        return None if _safetensors_length(head, file) == size else False
    if name.endswith(_PADDLE) and head.startswith(_PICKLES):
        return tail.endswith(b".")  # A pickle's STOP.
    if name.endswith(".index") and tail == _TABLE_END:
        return True
    if name.endswith("trainer_state.json") and head[:1] in (b"{", b""):
        return _is_json(file)
    return None


def _is_json(file: BinaryIO) -> bool:
    file.seek(0)
    try:
        json.loads(file.read().decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True


def _hdf5_length(head: bytes) -> int | None:
    """The end-of-file address of the superblock, by its version. Addresses of other than 8 bytes are rare."""
    if len(head) < 64:
        return -1
    width, start = (13, 40 + 4 * head[8]) if head[8] < 2 else (9, 28)
    return int.from_bytes(head[start : start + 8], "little") if head[width] == 8 else None


def _safetensors_length(head: bytes, file: BinaryIO) -> int | None:
    length = int.from_bytes(head[:8], "little")
    file.seek(8)
    try:
        tensors = json.loads(file.read(min(length, _MOST_BYTES)))
        ends = [int(item["data_offsets"][1]) for name, item in tensors.items() if name != "__metadata__"]
    except (ValueError, LookupError, TypeError):
        return None
    return 8 + length + max(ends, default=0)


def lightning_step(path: Path) -> int | None:
    """`global_step`, which is among the first keys of a Lightning checkpoint."""
    return _saved_count(path, "global_step", 2**16)


def ultralytics_epoch(path: Path) -> int | None:
    """From 0, as in the files' names. It comes first, and the end of training blanks it."""
    return _saved_count(path, "epoch", 2**16)


def detectron2_iteration(path: Path) -> int | None:
    """It comes after the names of all the tensors."""
    return _saved_count(path, "iteration", 2**23)


def _saved_count(path: Path, key: str, within_bytes: int) -> int | None:
    unreadable = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)
    with contextlib.suppress(*unreadable), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith("/data.pkl"):
                with archive.open(name) as file:
                    return next(_counts_under(key, io.BytesIO(file.read(within_bytes))), None)
    return None


def paddle_epoch(path: Path) -> int | None:
    """The last epoch trained, from 0 as in the files' names. A `.pdopt` has the count after its schedule's own."""
    with contextlib.suppress(OSError, ValueError, MemoryError), path.open("rb") as file:
        if ends_properly(path.name, file):
            file.seek(0)
            counts = list(_counts_under("last_epoch", file))
            return counts[-1] - 1 if counts and counts[-1] else None
    return None


def _counts_under(key: str, pickle: BinaryIO) -> Iterator[int]:
    """The whole numbers that follow a key. A pickle spells a key out once, and then refers to its place in the memo."""
    places, memo_size, after_key = set(), 0, False
    for code, value, _ in pickletools.genops(pickle):
        if code.name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            if after_key:
                places.add(memo_size if value is None else value)
            memo_size += 1
        elif code.name in ("BINGET", "LONG_BINGET"):
            after_key = value in places
        elif code.name != "FRAME":
            if after_key and isinstance(value, int) and 0 <= value < 10**18:
                yield value
            after_key = isinstance(value, str) and value == key
