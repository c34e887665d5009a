"""Boxes drawn on an image."""

import colorsys
import hashlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from PIL.Image import Image


def draw(image: "Image", boxes: ArrayLike, names: Sequence[str], scores: Iterable[float] | None = None) -> "Image":
    """A copy of the image. Each box is x1, y1, x2, y2 and has a name, which also decides its colour."""
    from PIL import ImageDraw, ImageFont

    canvas = image.convert("RGB")
    pen, side = ImageDraw.Draw(canvas), max(canvas.size)
    font = ImageFont.load_default(max(10, side // 50))
    texts = names if scores is None else [f"{name} {score:.2f}" for name, score in zip(names, scores, strict=True)]
    rows = np.asarray(boxes, np.float64).reshape(-1, 4)
    # The first box is drawn last, and so on top: detections come best first.
    for corners, name, text in reversed(list(zip(rows, names, texts, strict=True))):
        if not np.isfinite(corners).all():
            continue
        x1, y1, x2, y2 = np.sort(corners.clip(-side, 2 * side).reshape(2, 2), axis=0).ravel().tolist()
        colour = _colour(name)
        pen.rectangle((x1, y1, x2, y2), outline=colour, width=max(1, round(side / 320)))
        _, _, width, height = pen.textbbox((0, 0), text, font)
        left, top = max(0, min(x1, canvas.width - width - 2)), max(0, y1 - height - 2)
        pen.rectangle((left, top, left + width + 2, top + height + 2), fill=colour)
        pen.text((left + 1, top), text, "black", font)
    return canvas


def _colour(name: str) -> tuple[int, ...]:
    hue = hashlib.blake2b(name.encode(errors="replace"), digest_size=1).digest()[0] / 256
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.65, 1))
