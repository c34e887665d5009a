"""Finding and decoding image files, without torch."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from milepost.errors import ConfigError, require

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MOST_PIXELS = 89_000_000
MOST_BYTES_TO_HASH = 2**28

_CLUTTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def files_under(root: Path) -> Iterator[Path]:
    """In a fixed order, following links but not in circles, and without what file managers leave behind."""
    for folder, folders, names in os.walk(root, followlinks=True):
        above = {Path(folder).resolve(), *(parent.resolve() for parent in Path(folder).parents)}
        folders[:] = sorted(name for name in folders if visible(name) and Path(folder, name).resolve() not in above)
        yield from (Path(folder, name) for name in sorted(filter(visible, names)))


def opened(name: str | Path, content: IO[bytes] | None = None) -> "ImageFile":
    """An image of which only the header has been read."""
    pillow = require("PIL.Image", "vision")
    try:
        image: ImageFile = pillow.open(content or name)
    except pillow.UnidentifiedImageError as error:
        raise ConfigError(f"{name} cannot be read as an image: it is damaged, or in no known format") from error
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise ConfigError(f"{name} has too many pixels: the limit is {MOST_PIXELS:,}") from error
    except (OSError, ValueError) as error:
        raise ConfigError(f"{name} cannot be read as an image: {error}") from error
    if image.width * image.height > MOST_PIXELS:
        image.close()
        raise ConfigError(f"{name} has {image.width} x {image.height} pixels, and the limit is {MOST_PIXELS:,}")
    return image


def in_mode(image: "Image", mode: str) -> "Image":
    """As `L` or `RGB`, on white where it is transparent."""
    from PIL import Image

    if image.mode.startswith("I"):  # Converting would clip 16 bits to 8 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
