"""Images for the logs."""

import io
from typing import Any

import torch

from milepost.errors import ConfigError, require
from milepost.run.logs.events import Picture

_MOST_LOSSLESS_PIXELS = 2**16
"""Larger images become JPEG, since a photograph at every checkpoint would otherwise outweigh all the curves."""


def encode(image: Any) -> Picture:
    """A Pillow image, or a tensor or array with 1 or 3 channels, first or last. Floats run from 0 to 1."""
    require("PIL", "vision")
    from PIL import Image

    if not isinstance(image, Image.Image):
        image = Image.fromarray(_pixels(image).numpy())
    data = io.BytesIO()
    image.convert("RGB").save(
        data, "PNG" if image.width * image.height <= _MOST_LOSSLESS_PIXELS else "JPEG", quality=90
    )
    return Picture(image.width, image.height, data.getvalue())


def _pixels(image: Any) -> torch.Tensor:
    pixels = (image if isinstance(image, torch.Tensor) else torch.tensor(image.copy())).detach().cpu()
    shape = tuple(pixels.shape)
    if pixels.ndim == 3 and shape[0] in (1, 3):
        pixels = pixels.permute(1, 2, 0)
    if not pixels.numel() or pixels.shape[2:] not in ((), (1,), (3,)) or pixels.ndim < 2:
        raise ConfigError(f"log_image takes one image of 1 or 3 channels, and not a shape of {shape}")
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = (pixels.float().nan_to_num() * 255).round()
    pixels = pixels.clamp(0, 255).to(torch.uint8)
    return pixels.squeeze(2) if pixels.ndim == 3 else pixels
