"""An image in a file of its own or inside a record file. Every read opens the file anew, so a fork shares nothing."""

import io
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from milepost.datasets.pictures import SUFFIXES, in_mode, opened, visible
from milepost.errors import ConfigError

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION = 0x0112
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
"""From EXIF's orientations to Pillow's `Transpose`."""
_LAST_BYTES = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_SAMPLE_BYTES = 4096


class Stored(NamedTuple):
    path: str
    offset: int = 0
    length: int = 0
    """0 for a whole file."""

    def __str__(self) -> str:
        return f"the image at byte {self.offset:,} of {self.path}" if self.length else self.path

    @contextmanager
    def _content(self) -> Iterator[IO[bytes]]:
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                yield io.BytesIO(file.read(self.length)) if self.length else file
        except ConfigError:
            raise
        except FileNotFoundError as error:
            raise ConfigError(f"{self.path} does not exist") from error
        except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
            raise ConfigError(f"{self.path} cannot be read: {error.strerror}") from error
        except (OSError, SyntaxError, ValueError) as error:
            raise ConfigError(f"{self} is damaged: {error}") from error

    def inspect(self) -> tuple[tuple[int, int], int]:
        """The size as stored, and the EXIF orientation. Only a file that does not end as it should is decoded."""
        with self._content() as content:
            content.seek(max(0, content.seek(0, os.SEEK_END) - 8))
            tail = content.read()
            with opened(str(self), content) as image:
                # Asked for its EXIF, a PNG decodes all its pixels. Pillow turns a TIFF by itself.
                tagged = "exif" in image.info and image.format != "TIFF"
                size, orientation = image.size, image.getexif().get(_ORIENTATION) if tagged else 1
                if image.format not in _LAST_BYTES or not tail.endswith(_LAST_BYTES[image.format]):
                    image.draft(None, (1, 1))
                    image.load()
                    size = image.size if image.format == "TIFF" else size
        return size, int(orientation) if orientation and orientation in _TRANSPOSES else 1

    def decode(self, orientation: int, at_least: tuple[int, int] | None) -> "Image":
        from PIL.Image import Transpose

        with self._content() as content, opened(str(self), content) as stored:
            if at_least:
                stored.draft(None, turned((max(1, at_least[0]), max(1, at_least[1])), orientation))
            image = in_mode(stored, "RGB")
        image.info.clear()  # Or whoever saves or turns it next would apply the tag again.
        return image.transpose(Transpose(_TRANSPOSES[orientation])) if orientation > 1 else image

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


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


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
