"""What the reader of each format is given, and what it gives."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from milepost.datasets.decoding import LabelTexts, check_encoding, check_size
from milepost.datasets.splits import check_split
from milepost.errors import ConfigError
from milepost.settings import Count, Location, Settings, Whole
from milepost.spec.sets import EDITION

Id = int | str
Format = Literal["coco", "voc", "yolo", "tfrecord", "labelme", "cvat", "csv"]

_SHOWN_PLACES = 3


@dataclass(frozen=True, kw_only=True)
class DetectionOptions(Settings):
    format: Format | None = None
    """By default it is recognised from the path."""
    images: Location | None = None
    """The folder of images, or the root that the paths in a Paddle list file start from."""
    label_map: Location | None = None
    """A label_map.pbtxt, label_list.txt, classes.txt or data.yaml. By default it is looked for beside the data."""
    every: Count = 1
    """Keep one image in this many."""
    encoding: str | None = None
    subset: Literal["train", "val", "test"] | None = None
    """One of the splits that a data.yaml, a CVAT file or a table names."""
    split: Sequence[float] | None = None
    split_seed: Whole = 0
    edition: Count = EDITION

    def check(self) -> None:
        check_encoding(self.encoding)
        check_split(self.split)


class Box(NamedTuple):
    name: str
    corners: Sequence[float]
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    id: Id | None = None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One image as its annotation describes it. It lives only while the set is read."""

    source: str
    id: Id
    file_name: str
    path: str
    span: tuple[int, int] = (0, 0)
    """The offset and length of an image that lies inside a larger file."""
    size: tuple[int, int] | None = None
    boxes: Sequence[Box] = ()
    relative: bool = False
    """The corners are fractions of the image's size."""
    subset: str = ""
    """The split that the annotation puts it in."""


@dataclass(frozen=True, kw_only=True)
class Listing:
    entries: Iterable[Entry]
    classes: Mapping[str, Id]
    """Those that the data declares. A reader may add to them until its entries end."""
    tidy: bool = True
    """Whether to clip boxes and drop empty ones."""


class Findings:
    """Errors, which are gathered so that one run shows them all, and problems that the reader got round."""

    def __init__(self, encoding: str | None = None) -> None:
        self.texts = LabelTexts(encoding)
        self.errors: list[str] = []
        self._places = defaultdict[str, Counter[str]](Counter)

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Keep an error from inside the block, and go on after it."""
        try:
            yield
        except ConfigError as error:
            self.errors.append(f"{place}: {str(error).removeprefix(place).removeprefix(':').lstrip()}")

    def note(self, problem: str, place: str) -> None:
        self._places[problem][place] += 1

    def problems(self) -> list[str]:
        return [f"{kind}: {places.total():,} ({_few(list(places))})" for kind, places in self._places.items()]

    def by_file(self) -> list[str]:
        return sorted(f"{at}: {kind}: {count:,}" for kind, found in self._places.items() for at, count in found.items())


def _few(places: Sequence[str]) -> str:
    more = len(places) - _SHOWN_PLACES
    return "; ".join(places[:_SHOWN_PLACES]) + (f" and {more:,} more" if more > 0 else "")


def check_fractions(values: Iterable[float]) -> None:
    """A box may stick out of its image, but a number above 2 is in pixels."""
    if (largest := max(values, default=0)) > 2:
        raise ConfigError(f"{largest:g} is not a fraction of the image's size. Divide pixels by width and height.")


def read_bytes(path: str | Path, limit: int | None = None) -> bytes:
    if "\0" in str(path):
        raise ConfigError(f"{str(path)!r:.200} cannot be a file's name: the list that names it is not text")
    try:
        if limit:
            check_size(Path(path), limit)
        return Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from error


def text_of(path: str | Path, texts: LabelTexts, limit: int | None = None) -> str:
    return texts.decode(read_bytes(path, limit), str(path))


def lines_of(path: str | Path, texts: LabelTexts, limit: int | None = None) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = (line.strip(" \t\x1a\xa0\ufeff") for line in text_of(path, texts, limit).splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def number(value: object, what: str) -> float:
    """From a number or its text. Tools that follow the locale write a decimal comma."""
    try:
        if isinstance(value, str):
            return float(value.replace(",", "."))
        if isinstance(value, int | float):
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise ConfigError(f"{what} is missing" if value is None else f"{what} must be a number, not {value!r:.40}")


def around(points: Sequence[float]) -> tuple[float, float, float, float]:
    """The box around x, y, x, y and so on."""
    if len(points) < 4 or len(points) % 2 or not all(map(math.isfinite, points)):
        raise ConfigError("an outline must be two or more points, each a finite x and y")
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def flag(value: object, what: str) -> bool:
    text = str(value).strip().lower()
    if text in ("none", "", "false", "no", "unspecified"):
        return False
    return text in ("true", "yes") or number(value, what) != 0


def stated_size(width: object, height: object) -> tuple[int, int] | None:
    """Labelling tools write 0, or nothing, when they could not open the image."""
    sides = number(width or 0, "width"), number(height or 0, "height")
    if not all(abs(side) < 2**31 for side in sides):
        raise ConfigError(f"{width} x {height} is not the size of an image")
    return (round(sides[0]), round(sides[1])) if min(sides) >= 1 else None
