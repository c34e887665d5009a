"""Finding and decoding image files, without torch."""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from milepost.errors import ConfigError, SettingError, require
from milepost.notices import say, warn
from milepost.spec.sets import EDITION

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

FIRST_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
"""All that edition 1 takes for images."""
MOST_PIXELS = 89_000_000
MOST_BYTES_TO_HASH = 2**28

_NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
"""Formats that Pillow recognises, but does not decode by itself."""
_MOST_FOR_A_RANGE = 200
_NO_DATA = {"F": 1e30, "I": 2**31 - 1}
"""Rasters mark a pixel without data by a number near the end of their type."""
_CLUTTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


@functools.cache
def _suffixes() -> tuple[str, ...]:
    pillow = require("PIL.Image", "vision")
    readers = {**dict.fromkeys(FIRST_SUFFIXES, "JPEG"), ".mpo": "JPEG", **pillow.registered_extensions()}
    return tuple(end for end, kind in readers.items() if kind in (*pillow.OPEN, "MPO") and kind not in _NOT_PICTURES)


def is_image(name: str, edition: int = EDITION) -> bool:
    """By its name: whether the installed Pillow reads such files."""
    return name.lower().endswith(FIRST_SUFFIXES) or (edition > 1 and name.lower().endswith(_suffixes()))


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


def is_deep(image: "Image") -> bool:
    """Whether its pixels are 16-bit or 32-bit numbers."""
    return image.mode.startswith(("I", "F"))


def spread(items: Sequence[Any]) -> Sequence[Any]:
    """An even sample, large enough to judge the range of pixels from."""
    return items[:: max(1, -(-len(items) // _MOST_FOR_A_RANGE))]


def range_of(images: Iterable["Image"]) -> list[float] | None:
    """The lowest and the highest pixel of those images that are deep. None if there are none."""
    low = inner_low = math.inf
    high = inner_high = -math.inf
    for image in filter(is_deep, images):
        pixels = np.asarray(image)
        if (finite := pixels[np.abs(pixels, dtype=np.float64) < _NO_DATA[image.mode[0]]]).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
            if (inner := finite[(finite > finite.min()) & (finite < finite.max())]).size:
                inner_low, inner_high = min(inner_low, float(inner.min())), max(inner_high, float(inner.max()))
    if low > high:
        return None
    say(f"16-bit and float pixels are scaled from {low:g} and {high:g} to 0 and 255 (task.pixel_range)")
    if 0 < (inner_high - inner_low) * 16 < high - low:
        warn(
            f"but for each image's extremes, pixels lie from {inner_low:g} to {inner_high:g}, and get few greys. "
            f"If the extremes mean no data, set task.pixel_range to [{inner_low:g}, {inner_high:g}]."
        )
    return [low, high if high > low else low + 1]


def check_range(pixel_range: Sequence[float] | None) -> None:
    if pixel_range is not None and not (len(pixel_range) == 2 and pixel_range[0] < pixel_range[1]):
        raise SettingError("pixel_range", f"must be two rising numbers, such as [0, 4095], not {pixel_range}")


@functools.cache
def _warn_of_floats() -> None:
    warn("float images are read as they are, from 0 to 255, since the run has no task.pixel_range")


def in_mode(image: "Image", mode: str, pixel_range: Sequence[float] | None = None) -> "Image":
    """As `L` or `RGB`, on white where it is transparent. `pixel_range` is black and white in a deep image."""
    from PIL import Image

    if pixel_range and is_deep(image):
        shares = (np.asarray(image, np.float64) - pixel_range[0]) / (pixel_range[1] - pixel_range[0])
        image = Image.fromarray(np.rint(np.nan_to_num(shares.clip(0, 1)) * 255).astype(np.uint8))
    elif image.mode.startswith("I"):  # Converting would clip 16 bits to 8 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "F":
        _warn_of_floats()
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
