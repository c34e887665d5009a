"""TFRecord files of `tf.Example`s with TF Object Detection's keys."""

import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from milepost.datasets.decoding import LabelTexts
from milepost.datasets.detection import label_maps
from milepost.datasets.detection.entries import (
    Box,
    DetectionOptions,
    Entry,
    Findings,
    Id,
    Listing,
    check_fractions,
    stated_size,
)
from milepost.datasets.detection.messages import message, protobuf
from milepost.datasets.detection.stored import stem
from milepost.errors import ConfigError, require, some
from milepost.run.logs.framing import checksum, masked

MOST_RECORD_BYTES = 2**28

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")

Features = dict[str, Sequence[Any]]


def _length(header: bytes) -> int | None:
    """The length of a record, if its header's masked CRC-32C is right."""
    if len(header) < _HEADER.size:
        return None
    length, stated = _HEADER.unpack_from(header)
    return int(length) if stated == checksum(header[:8]) else None


def starts_with_record(head: bytes) -> bool:
    return _length(head) is not None


def _records(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each record, after the offset at which it lies."""
    crc32c = require("google_crc32c", "vision").value
    try:
        with path.open("rb") as file:
            while header := file.read(_HEADER.size):
                start = file.tell() - len(header)
                if (length := _length(header)) is None:
                    if not start and header.startswith((b"\x1f\x8b", b"\x78")):
                        raise ConfigError("is compressed. Unpack it, since images are read by their place in the file.")
                    raise ConfigError(f"is damaged at byte {start:,}" if start else "is not a TFRecord file")
                if length > MOST_RECORD_BYTES:
                    raise ConfigError(f"has a record of {length:,} bytes, and the limit is {MOST_RECORD_BYTES:,}")
                record = file.read(length)
                if len(footer := file.read(_FOOTER.size)) < _FOOTER.size:
                    raise ConfigError(f"is cut short inside the record at byte {start:,}")
                if footer != _FOOTER.pack(masked(crc32c(record))):
                    raise ConfigError(f"is damaged: the record at byte {start:,} does not match its checksum")
                yield start + _HEADER.size, record
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from error


def _features(record: bytes) -> Features:
    example = message("Example")
    try:
        example.ParseFromString(record)
    except protobuf("message").DecodeError as error:
        raise ConfigError("is not a tf.Example") from error
    return {
        pair.key.decode(errors="replace"): pair.value.bytes_list.value
        or pair.value.float_list.value
        or pair.value.int64_list.value
        for pair in example.features.feature
    }


class _Classes:
    """Names boxes as TF Object Detection does: by their text if the label map has it, and else by their number."""

    def __init__(self, label_map: Path | None, texts: LabelTexts) -> None:
        self._label_map = label_map
        self.ids: dict[str, Id] = dict(label_maps.read(label_map, texts)) if label_map else {}
        self._names = {own: name for name, own in self.ids.items()}
        self._aliases = label_maps.aliases(label_map, texts) if label_map else {}

    def knows(self, text: str) -> bool:
        return not self._label_map or text in self.ids or text in self._aliases

    def name(self, text: str, own: int | None) -> str:
        if not text and own is None:
            raise ConfigError("has boxes, but neither image/object/class/text nor image/object/class/label")
        if not self._label_map:
            if own is not None:
                self.ids.setdefault(text or str(own), own)
            return text or str(own)
        if text in self.ids:
            return text
        if text in self._aliases:
            return self._aliases[text]
        if own in self._names:
            return self._names[own]
        raise ConfigError(f"class {text or own} is not in {self._label_map}, which has {some(self.ids, 20)}")


def read(path: Path, options: DetectionOptions, findings: Findings, images: bool) -> Listing:
    here = path if path.is_dir() else path.parent
    classes = _Classes(label_maps.find(options, [here, here.parent], label_maps.PBTXT), findings.texts)

    def entries() -> Iterator[Entry]:
        for file in files_in(path) if path.is_dir() else [path]:
            with findings.at(str(file)):
                for index, (offset, record) in enumerate(_records(file)):
                    with findings.at(f"{file}, record {index}"):
                        yield _entry(file, index, offset, record, classes, findings)

    return Listing(entries=entries(), classes=classes.ids)


def is_named_so(path: Path) -> bool:
    return any(suffix.lower().startswith((".record", ".tfrec")) for suffix in path.suffixes) or "-of-0" in path.name


def files_in(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.glob("[!.]*")) if is_named_so(file) and os.path.isfile(file)]


def _entry(path: Path, index: int, offset: int, record: bytes, classes: _Classes, findings: Findings) -> Entry:
    features = _features(record)

    def first(key: str) -> Any:
        value = next(iter(features.get(key, ())), None)
        return findings.texts.decode(value, str(path)) if isinstance(value, bytes) else value

    encoded = next(iter(features.get("image/encoded", ())), None)
    if not encoded or not isinstance(encoded, bytes):
        raise ConfigError(f"has no image/encoded. Its keys are {some(sorted(features), 8) or 'none'}.")
    name = str(first("image/filename") or "")
    written = first("image/source_id")
    own = str(written) if written not in (None, "") else stem(name) or f"{path.name}-{index}"
    numeric = written is not None and own.isdecimal() and len(own) <= 20 and str(int(own)) == own
    return Entry(
        source=str(path),
        id=int(own) if numeric else own,
        file_name=name or own,
        path=str(path),
        span=(offset + record.index(encoded), len(encoded)),
        size=stated_size(first("image/width"), first("image/height")),
        boxes=_boxes(features, classes, findings, f"{path}, image {own}"),
        relative=True,
    )


def _boxes(features: Features, classes: _Classes, findings: Findings, place: str) -> list[Box]:
    count = max(len(features.get(f"image/object/{key}", ())) for key in ("bbox/xmin", "class/label", "class/text"))

    def column(key: str, kind: Any = int | float, required: bool = False) -> Sequence[Any]:
        values = features.get(f"image/object/{key}", ())
        if len(values) != count and (values or required):
            raise ConfigError(f"image/object/{key} has {len(values)} values for {count} boxes")
        if values and not isinstance(values[0], kind):
            raise ConfigError(f"image/object/{key} holds values of the wrong type, such as {values[0]!r:.40}")
        return list(values) or [None] * count

    sides = [column(f"bbox/{key}", required=True) for key in ("xmin", "ymin", "xmax", "ymax")]
    check_fractions(value for side in sides for value in side)
    rest = column("class/text", bytes), column("class/label", int), column("is_crowd"), column("difficult")
    boxes = []
    for *corners, written, own, crowd, difficult, area in zip(*sides, *rest, column("area"), strict=True):
        name = classes.name(text := findings.texts.decode(written or b"", place).strip(), own)
        if text and not classes.knows(text):
            findings.note("boxes whose class text is not in the label map, named by their number", place)
        boxes.append(Box(name, corners, bool(crowd), bool(difficult), area))
    return boxes
