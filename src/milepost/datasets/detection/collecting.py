"""From the entries of any format to `Annotations`: the checks and repairs that all formats share."""

import json
import math
import unicodedata
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from milepost.datasets.detection.annotations import Annotations, Texts, with_free_ids
from milepost.datasets.detection.entries import Box, DetectionOptions, Entry, Findings, Id, Listing
from milepost.datasets.detection.stored import BYTES_TO_DECODE, Stored, turned
from milepost.datasets.splits import split_named
from milepost.datasets.tables.names import look_alikes
from milepost.errors import ConfigError

_SHOWN_ERRORS = 20
_ROUNDING = 0.02
"""In pixels. Fractions of a side, and a corner plus a width, overshoot the edge by this much through rounding alone."""


class BadDataError(ConfigError):
    """A dataset has errors. The message has the first few, `errors` all, and `rest` what could be read."""

    def __init__(self, errors: Sequence[str], rest: Annotations) -> None:
        super().__init__(errors, rest)
        self.errors, self.rest = errors, rest

    def __str__(self) -> str:
        count, lines = len(self.errors), list(self.errors[:_SHOWN_ERRORS])
        if count > len(lines):
            lines.append(f"and {count - len(lines):,} more, which `milepost data --json` lists")
        return "\n  ".join([f"{self.rest.source} has {count:,} error{'s' * (count > 1)}:", *lines])


def collect(
    source: str, listings: Iterable[Listing], findings: Findings, options: DetectionOptions, *, images: bool
) -> Annotations:
    collector, declared, seen = _Collector(findings, images), list[tuple[str, Id]](), 0
    for listing in listings:
        for entry in listing.entries:
            for box in entry.boxes:  # Also of images that are left out, so that `every` does not change the classes.
                collector.labels_by_name.setdefault(box.name, len(collector.labels_by_name))
            if options.subset and entry.subset and (split := split_named(entry.subset)) != options.subset:
                if split is None:
                    findings.note(f"images of the subset {entry.subset:.40}, which is no split, left out", source)
                continue
            if seen % options.every == 0:
                with findings.at(_place(entry)):
                    collector.add(entry, listing.tidy)
            seen += 1
        declared += listing.classes.items()
    findings.texts.report()
    if findings.errors:
        raise BadDataError(findings.errors, collector.finish(source, declared))
    if not seen:
        raise ConfigError(f"{source} holds no images")
    return collector.finish(source, declared)


def _place(entry: Entry) -> str:
    own_file = not entry.span[1] and not entry.source.lower().endswith(".json")
    return entry.source if own_file else f"{entry.source}, image {entry.id}"


def _name(written: str) -> str:
    """macOS stores an accented name decomposed, and others composed."""
    return unicodedata.normalize("NFC", written.strip())


class _Collector:
    def __init__(self, findings: Findings, images: bool) -> None:
        self.labels_by_name: dict[str, int] = {}
        self._findings, self._images = findings, images
        self._left_to_decode = BYTES_TO_DECODE if images else 0
        self._taken: set[Id] = set()
        self._ids, self._names, self._paths = Texts(), Texts(), Texts()
        self._sizes, self._spans, self._offsets, self._labels = array("q"), array("q"), array("q", [0]), array("q")
        self._orientations, self._crowd, self._difficult = array("B"), array("B"), array("B")
        self._corners, self._area = array("d"), array("d")

    def add(self, entry: Entry, tidy: bool) -> None:
        size, orientation = entry.size or (0, 0), 1
        if self._images or (entry.relative and not entry.size):
            size, orientation = self._frame(entry)
        for index, box in enumerate(entry.boxes):
            try:
                self._add_box(entry, box, size, tidy)
            except ConfigError as error:
                which = f"box {index + 1}" if box.id is None else f"annotation {box.id}"
                self._findings.errors.append(f"{_place(entry)}, {which}: {error}")
        image_id = entry.id
        if image_id in self._taken:
            image_id = f"{image_id}#{len(self._taken)}"
            self._findings.note("images whose id was taken, and now ends in # and their position", _place(entry))
        self._taken.add(image_id)
        self._ids.append(json.dumps(image_id))
        self._names.append(entry.file_name)
        self._paths.append(entry.path)
        self._spans.extend(entry.span)
        self._sizes.extend(size)
        self._orientations.append(orientation)
        self._offsets.append(len(self._labels))

    def _frame(self, entry: Entry) -> tuple[tuple[int, int], int]:
        """The size of the picture that the boxes were drawn on, and the orientation that gives that picture."""
        stored = Stored(entry.path, *entry.span)
        size, orientation, count = stored.inspect(self._left_to_decode)
        self._left_to_decode -= count
        upright = turned(size, orientation)
        if entry.size is None or entry.size == upright:
            return upright, orientation
        if entry.size == size:
            self._findings.note("images labelled without their EXIF rotation, and so used without it", _place(entry))
            return size, 1
        raise ConfigError(
            f"the annotation is for {entry.size[0]} x {entry.size[1]} pixels, "
            f"and {stored} has {upright[0]} x {upright[1]}{' once upright' * (upright != size)}"
        )

    def _add_box(self, entry: Entry, box: Box, size: tuple[int, int], tidy: bool) -> None:
        (x1, y1, x2, y2), (width, height) = box.corners, size
        if entry.relative:
            x1, y1, x2, y2 = x1 * width, y1 * height, x2 * width, y2 * height
        if not math.isfinite(x1 + y1 + x2 + y2 + (box.area or 0)):
            raise ConfigError("the box holds a number that is NaN or infinite")
        if x2 < x1 or y2 < y1:
            raise ConfigError(f"the box is inverted: it runs from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g})")
        if x1 == x2 or y1 == y2:
            self._findings.note(f"zero-area boxes {'dropped' if tidy else 'kept, as COCO scores them'}", _place(entry))
            if tidy:
                return
        if tidy and width and (overshoot := max(-x1, -y1, x2 - width, y2 - height)) > 0:
            x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
            if x2 <= x1 or y2 <= y1:
                self._findings.note("boxes outside their image dropped", _place(entry))
                return
            if overshoot > _ROUNDING:
                self._findings.note("boxes clipped to their image", _place(entry))
        self._corners.extend((x1, y1, x2, y2))
        self._labels.append(self.labels_by_name[box.name])
        self._crowd.append(box.crowd)
        self._difficult.append(box.difficult)
        self._area.append((x2 - x1) * (y2 - y1) if box.area is None else box.area)

    def finish(self, source: str, declared: list[tuple[str, Id]]) -> Annotations:
        met = [_name(name) for name in self.labels_by_name]
        ids = with_free_ids([*((_name(name), own) for name, own in declared), *((name, None) for name in sorted(met))])
        classes = sorted(ids, key=lambda name: (isinstance(ids[name], str), ids[name]))
        place = {name: index for index, name in enumerate(classes)}
        return Annotations(
            source=source,
            classes=classes,
            class_ids=[ids[name] for name in classes],
            invented=frozenset(ids) - {_name(name) for name, own in declared if own is not None},
            sizes=np.array(self._sizes, np.int64).reshape(-1, 2),
            offsets=np.array(self._offsets, np.int64),
            boxes=np.array(self._corners, np.float64).reshape(-1, 4),
            labels=np.array([place[name] for name in met], np.int64)[np.array(self._labels, np.int64)],
            crowd=np.array(self._crowd, np.bool_),
            difficult=np.array(self._difficult, np.bool_),
            area=np.array(self._area, np.float64),
            problems=[*self._findings.problems(), *look_alikes(classes)],
            _by_file="\0".join([*self._findings.by_file(), *look_alikes(classes)]),
            _ids=self._ids,
            _names=self._names,
            _paths=self._paths,
            _spans=np.array(self._spans, np.int64).reshape(-1, 2),
            _orientations=np.array(self._orientations, np.uint8),
            _with_images=self._images,
        )
