"""Labelled images: class folders, IDX files, or scikit-learn's digits. All come out as bytes, channels first."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from milepost.datasets import idx
from milepost.datasets.pictures import MOST_BYTES_TO_HASH, SUFFIXES, files_under, in_mode, opened
from milepost.errors import ConfigError, require, some
from milepost.notices import warn

DIGITS = "sklearn:digits"
_MOST_FILES_TO_CHECK = 20_000
_SAMPLED_FILES = 256


@dataclass(frozen=True)
class ImageSet:
    pixels: torch.Tensor | None
    files: Sequence[Path]
    labels: Sequence[Any]
    """One per image, as the source has them: folder names or numbers. Empty if they were not asked for."""


def open_images(path: str, *, labelled: bool, labels: str | None = None) -> ImageSet:
    if path.startswith("sklearn:"):
        return _digits(path)
    place = Path(path)
    if place.is_dir():
        return _folder(place, labelled)
    if not place.exists():
        raise ConfigError(f"{place} does not exist")
    if place.suffix.lower() in SUFFIXES and not labelled:
        return ImageSet(None, [place], [])
    if not idx.is_idx(place):
        raise ConfigError(f"{place} is neither a folder of class folders nor an IDX file")
    pixels = torch.from_numpy(idx.read_idx(place))
    if pixels.ndim < 3 or (pixels.ndim == 4 and pixels.shape[3] not in (1, 3)) or not pixels.numel():
        raise ConfigError(f"{place} holds no images: its array has the shape {list(pixels.shape)}")
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)
    if not labelled:
        return ImageSet(pixels, [], [])
    numbers = idx.read_idx(source := Path(labels) if labels else idx.labels_beside(place))
    if numbers.shape != (len(pixels),):
        raise ConfigError(
            f"{place} has {len(pixels)} images, and {source} has labels of the shape {list(numbers.shape)}"
        )
    return ImageSet(pixels, [], numbers.tolist())


def _digits(path: str) -> ImageSet:
    """Every fifth of the 1,797 digits is for testing."""
    if path not in (DIGITS, f"{DIGITS}/train", f"{DIGITS}/test"):
        raise ConfigError(f"{path} is not a dataset. There are {DIGITS}/train and {DIGITS}/test.")
    digits = require("sklearn.datasets", "examples").load_digits()
    held_out = np.arange(len(digits.target)) % 5 == 0
    rows = slice(None) if path == DIGITS else held_out if path.endswith("test") else ~held_out
    pixels = torch.from_numpy(np.rint(digits.images[rows] * 255 / 16).astype(np.uint8))
    return ImageSet(pixels[:, None], [], digits.target[rows].tolist())


def _folder(root: Path, labelled: bool) -> ImageSet:
    files, others = list[Path](), list[Path]()
    for file in files_under(root):
        (files if file.name.lower().endswith(SUFFIXES) else others).append(file)
    if not files:
        found = f", only {some((file.name for file in others), 3)}" if others else ""
        raise ConfigError(f"{root} holds no images{found}")
    if labelled and (loose := [file.name for file in files if file.parent == root]):
        raise ConfigError(f"{root} must hold one folder per class, and {some(loose, 3)} lie in no class's folder")
    if others := [file for file in others if file.parent != root]:
        warn(f"{len(others)} files in {root} are no images and are left out: {some((file.name for file in others), 3)}")
    # macOS stores an accented name decomposed, and others composed.
    names = [unicodedata.normalize("NFC", file.relative_to(root).parts[0]) for file in files] if labelled else []
    return ImageSet(None, files, names)


def natural_shape(images: ImageSet) -> tuple[int, int]:
    """The channels and the longest side of the images, judged from a sample."""
    if images.pixels is not None:
        return images.pixels.shape[1], max(images.pixels.shape[2:])
    channels = side = 1
    for file in images.files[:: -(-len(images.files) // 100)]:
        with opened(file) as image:
            channels = max(channels, 1 if image.mode in ("1", "L", "LA", "I", "I;16") else 3)
            side = max(side, *image.size)
    return channels, side


def read_image(path: Path, channels: int, size: int) -> torch.Tensor:
    """Upright by its EXIF tag, on white where it is transparent, and stretched to a square."""
    from PIL import Image, ImageOps

    with opened(path) as stored:
        try:
            stored.draft(None, (size * 2, size * 2))  # A JPEG can be decoded at a fraction of its size.
            image = ImageOps.exif_transpose(stored)
        except (OSError, SyntaxError) as error:
            raise ConfigError(f"{path} is damaged: {error}") from error
    image = in_mode(image, "L" if channels == 1 else "RGB").resize((size, size), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image).reshape(size, size, channels)).permute(2, 0, 1)


class ImageFiles:
    """A dataset of `(pixels, class index)`, or of `(pixels,)` without targets."""

    def __init__(self, files: Sequence[Path], targets: torch.Tensor | None, channels: int, size: int) -> None:
        self.names = [str(file) for file in files]
        self._targets, self._channels, self._size = targets, channels, size
        for file in files if len(files) <= _MOST_FILES_TO_CHECK else ():
            opened(file).close()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        pixels = read_image(Path(self.names[index]), self._channels, self._size)
        return (pixels,) if self._targets is None else (pixels, self._targets[index])

    def fingerprint(self) -> str:
        """Of the files' contents. Of a large set, only their sizes and an even sample of them count."""
        if self._is_small():
            return self._digest(self._contents(self.names))
        sizes = repr([os.path.getsize(name) for name in self.names]).encode()
        return self._digest([sizes, *self._contents(self.names[:: -(-len(self.names) // _SAMPLED_FILES)], 2**16)])

    def digests(self) -> tuple[str, str]:
        """For an evaluation: what format 1 knows the set by, and a digest of every byte."""
        whole = self._digest(self._contents(self.names))
        stamps = (repr((stat.st_size, int(stat.st_mtime))).encode() for stat in map(os.stat, self.names))
        return whole if self._is_small() else self._digest(stamps), whole

    def _is_small(self) -> bool:
        return sum(map(os.path.getsize, self.names)) <= MOST_BYTES_TO_HASH

    @staticmethod
    def _contents(names: Iterable[str], most: int = -1) -> Iterator[bytes]:
        for name in names:
            with open(name, "rb") as file:
                yield file.read(most)

    def _digest(self, parts: Iterable[bytes]) -> str:
        digest = xxhash.xxh3_128(repr(None if self._targets is None else self._targets.tolist()).encode())
        for part in parts:
            digest.update(part)
        return digest.hexdigest()
