"""A set of images and their boxes, held in a few flat arrays.

A forked worker copies every page on which it touches a Python object, so there is no object per image or per box.
"""

import dataclasses
import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from milepost.datasets.detection.entries import Id
from milepost.datasets.detection.stored import Stored
from milepost.datasets.pictures import MOST_BYTES_TO_HASH, range_of, spread
from milepost.errors import ConfigError, some

if TYPE_CHECKING:
    from PIL.Image import Image


class Texts:
    """Many strings in one buffer."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.buffer, self._ends = bytearray(), array("q", [0])
        for text in texts:
            self.append(text)

    def append(self, text: str) -> None:
        self.buffer += text.encode(errors="surrogatepass") + b"\0"
        self._ends.append(len(self.buffer))

    def __getitem__(self, index: int) -> str:
        index = range(len(self._ends) - 1)[index]
        return self.buffer[self._ends[index] : self._ends[index + 1] - 1].decode(errors="surrogatepass")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Annotations:
    """The boxes of image `i` are rows `offsets[i]` to `offsets[i + 1]` of `boxes` and the four arrays after it."""

    source: str
    classes: list[str]
    class_ids: list[Id]
    """The data's own ids, in the order of `classes`."""
    invented: frozenset[str]
    """The classes to which the data gives no id, so that theirs is only a position."""
    sizes: NDArray[np.int64]
    """Width and height, upright. 0 where the annotation has none and the images were not opened."""
    offsets: NDArray[np.int64]
    boxes: NDArray[np.float64]
    """x1, y1, x2, y2 in upright pixels."""
    labels: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    area: NDArray[np.float64]
    problems: list[str]
    """What the reader changed or left out, for the caller to print."""
    pixel_range: Sequence[float] | None = None
    """Black and white in images of more than 8 bits."""
    _by_file: str
    _ids: Texts
    _names: Texts
    _paths: Texts
    _spans: NDArray[np.int64]
    _orientations: NDArray[np.uint8]
    _with_images: bool

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"<{self.source}: {len(self):,} images, {len(self.boxes):,} boxes, {len(self.classes):,} classes>"

    def image_id(self, index: int) -> Id:
        found: Id = json.loads(self._ids[index])
        return found

    def file_name(self, index: int) -> str:
        return self._names[index]

    def problems_by_file(self) -> list[str]:
        """`problems` in full: one for each kind in each file or image."""
        return self._by_file.split("\0") if self._by_file else []

    def image(self, index: int, at_least: tuple[int, int] | None = None) -> "Image":
        """Upright and RGB. Given a width and height, a JPEG may be decoded at a fraction of its size above them."""
        if not self._with_images:
            raise ConfigError(f"{self.source} was opened without its images")
        return self._stored(index).decode(int(self._orientations[index]), at_least, self.pixel_range)

    def range_of_pixels(self) -> list[float] | None:
        return range_of(filter(None, (self._stored(index).deep() for index in spread(range(len(self))))))

    def identities(self) -> list[int]:
        return [self._stored(index).identity() for index in range(len(self))]

    def only(self, images: NDArray[np.intp]) -> Self:
        """These images, given in rising order, with all the classes."""
        counts = np.diff(self.offsets)
        rows = np.repeat(np.isin(np.arange(len(self)), images), counts)
        changes: dict[str, Any] = {"offsets": np.r_[0, np.cumsum(counts[images])]}
        changes |= {key: getattr(self, key)[rows] for key in ("boxes", "labels", "crowd", "difficult", "area")}
        changes |= {key: getattr(self, key)[images] for key in ("sizes", "_spans", "_orientations")}
        changes |= {
            key: Texts(getattr(self, key)[at] for at in images.tolist()) for key in ("_ids", "_names", "_paths")
        }
        return dataclasses.replace(self, **changes)

    def _stored(self, index: int) -> Stored:
        return Stored(self._paths[index], *self._spans[index].tolist())

    def fingerprint(self, *, whole: bool = False) -> str:
        """Of contents, so that a copy is the same data. Unless `whole`, of pieces of a large set's images."""
        digest = xxhash.xxh3_128(json.dumps([self.classes, self.class_ids]).encode() + self._ids.buffer)
        for values in (self.sizes, self.offsets, self.boxes, self.labels, self.crowd, self.difficult, self.area):
            digest.update(values.tobytes())
        indices = range(len(self) if self._with_images else 0)
        total = 0
        whole = whole or all(
            (total := total + self._stored(index).byte_count()) <= MOST_BYTES_TO_HASH for index in indices
        )
        for index in indices:
            digest.update(self._stored(index).sample(whole))
        return digest.hexdigest()

    def matched_to(self, classes: Sequence[str], class_ids: Sequence[Id]) -> Self:
        """Labelled with a model's classes, by name. A class keeps this data's id, so that results fit this data."""
        place = {name: index for index, name in enumerate(classes)}
        used = [self.classes[label] for label in np.unique(self.labels)]
        if unknown := [name for name in used if name not in place]:
            raise ConfigError(
                f"{self.source} has boxes of {some(unknown, 20)}, which the model does not know. "
                f"The data's classes are {some(self.classes, 100)}, and the model's are {some(classes, 100)}."
            )
        ids = self.ids_for(classes, class_ids)
        labels = np.array([place.get(name, -1) for name in self.classes], np.int64)[self.labels]
        return dataclasses.replace(self, classes=list(classes), class_ids=ids, invented=frozenset(), labels=labels)

    def ids_for(self, classes: Sequence[str], class_ids: Sequence[Id]) -> list[Id]:
        """For each of a model's classes, this data's id where it gives one, and else the model's."""
        own = [pair for pair in zip(self.classes, self.class_ids, strict=True) if pair[0] not in self.invented]
        ids = with_free_ids([*own, *zip(classes, class_ids, strict=True)])
        return [ids[name] for name in classes]


def with_free_ids(wishes: Iterable[tuple[str, Id | None]]) -> dict[str, Id]:
    """Each name gets the first id that it asks for. If that is taken or is None, it gets one past the rest."""
    ids, owners = dict[str, Id | None](), dict[Id, str]()
    for name, wish in wishes:
        if name not in ids:
            ids[name] = wish if wish is not None and owners.setdefault(wish, name) == name else None
    last = max((taken for taken in owners if isinstance(taken, int)), default=0)
    return {name: (last := last + 1) if given is None else given for name, given in ids.items()}
