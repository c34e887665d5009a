"""An image in a file of its own or inside a record file. Every read opens the file anew, so a fork shares nothing."""

import io
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import xxhash

from milepost.datasets.pictures import in_mode, is_deep, is_image, opened, visible
from milepost.errors import ConfigError

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION = 0x0112
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
"""From EXIF's orientations to Pillow's `Transpose`."""
_LAST_BYTES = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_SAMPLE_BYTES = 4096
BYTES_TO_DECODE = 2**25
"""Decoding finds damage in the middle of a file, but would take minutes for a large set."""


class Stored(NamedTuple):
    path: str
    offset: int = 0
    length: int = 0
    """0 for a whole file."""

    def __str__(self) -> str:
        return f"the image at byte {self.offset:,} of {self.path}" if self.length else self.path

    @contextmanager
    def _content(self) -> Iterator[IO[bytes]]:
        if not os.path.isfile(self.path):
            raise ConfigError(f"{self.path} {'is not a file' if os.path.exists(self.path) else 'does not exist'}")
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                yield io.BytesIO(file.read(self.length)) if self.length else file
        except ConfigError:
            raise
        except PermissionError as error:
            raise ConfigError(f"{self.path} cannot be read: {error.strerror}") from error
        except (OSError, SyntaxError, ValueError) as error:
            raise ConfigError(f"{self} is damaged: {error}") from error

    def inspect(self, decode_up_to: int) -> tuple[tuple[int, int], int, int]:
        """The size as stored, the EXIF orientation and the count of bytes.

        An image of more than `decode_up_to` bytes is decoded only if it does not end as its format should.
        """
        with self._content() as content:
            count = content.seek(0, os.SEEK_END)
            content.seek(max(0, count - 8))
            tail = content.read()
            with opened(str(self), content) as image:
                # Asked for its EXIF, a PNG decodes all its pixels. Pillow turns a TIFF by itself.
                tagged = "exif" in image.info and image.format != "TIFF"
                size, orientation = image.size, image.getexif().get(_ORIENTATION) if tagged else 1
                ending = _LAST_BYTES.get(image.format or "")
                if count <= decode_up_to or not ending or not tail.endswith(ending):
                    image.draft(None, (1, 1))
                    image.load()
                    size = image.size if image.format == "TIFF" else size
        return size, int(orientation) if orientation and orientation in _TRANSPOSES else 1, count

    def decode(
        self, orientation: int, at_least: tuple[int, int] | None, pixel_range: Sequence[float] | None
    ) -> "Image":
        from PIL.Image import Transpose

        with self._content() as content, opened(str(self), content) as stored:
            if at_least:
                stored.draft(None, turned((max(1, at_least[0]), max(1, at_least[1])), orientation))
            image = in_mode(stored, "RGB", pixel_range)
        image.info.clear()  # Or whoever saves or turns it next would apply the tag again.
        return image.transpose(Transpose(_TRANSPOSES[orientation])) if orientation > 1 else image

    def deep(self) -> "Image | None":
        """With its pixels as they are stored, if it has more than 8 bits."""
        with self._content() as content, opened(str(self), content) as stored:
            return stored.copy() if is_deep(stored) else None

    def identity(self) -> int:
        """A copy has the same. Where compression spreads every difference, a piece of the file is enough."""
        whole = not self.path.lower().endswith((".jpg", ".jpeg")) or self.byte_count() <= 4 * _SAMPLE_BYTES
        return xxhash.xxh3_64_intdigest(self.sample(whole))

    def byte_count(self) -> int:
        with self._content() as content:
            return content.seek(0, os.SEEK_END)

    def sample(self, whole: bool) -> bytes:
        """The bytes, or else their count and a piece from the middle."""
        with self._content() as content:
            if whole:
                return content.read()
            count = content.seek(0, os.SEEK_END)
            content.seek(count // 2)
            return count.to_bytes(8) + content.read(_SAMPLE_BYTES)


def turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


def base_name(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]


def stem(name: str) -> str:
    return base_name(name).rpartition(".")[0] if is_image(name) else base_name(name)


class Finder:
    """Finds the image that an annotation names, though its folder, case or extension has changed since."""

    def __init__(self) -> None:
        self._listed: dict[Path, dict[str, str]] = {}

    def find(self, folders: Iterable[Path], *names: str) -> str:
        """The likeliest path if there is no such image, so that an error can name it."""
        folders, wanted = list(folders), [name.replace("\\", "/") for name in names if name]
        for name in wanted:
            for folder in folders:
                if os.path.isfile(path := os.path.join(folder, name)):
                    return path
            places = [place for folder in folders for place in ((folder / name).parent, folder)]
            for key in (base_name(name), stem(name)):
                for place in places:
                    if found := self._images_in(place).get(_key(key)):
                        return os.path.join(place, found)
        return os.path.join(next(filter(os.path.isdir, folders), folders[0]), wanted[0])

    def _images_in(self, folder: Path) -> dict[str, str]:
        if folder not in self._listed:
            names = sorted(os.listdir(folder), reverse=True) if os.path.isdir(folder) else []
            images = [name for name in names if is_image(name) and visible(name)]
            self._listed[folder] = {_key(key): name for name in images for key in (stem(name), name)}
        return self._listed[folder]


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()
