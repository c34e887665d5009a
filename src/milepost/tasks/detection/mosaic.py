"""Four images as one (Bochkovskiy et al., 2020). Objects keep their size, and gain other neighbours and edges."""

from collections.abc import Sequence
from typing import Any

import torch

Example = tuple[torch.Tensor, dict[str, Any]]

_PER_BOX = ("labels", "crowd", "difficult", "area", "truth")
_LEAST_VISIBLE = 0.25


def mosaic(examples: Sequence[Example]) -> Example:
    """In the size of the first. A random point divides it in four, and each part shows a random window of one."""
    canvas = torch.full_like(examples[0][0], 127)
    height, width = canvas.shape[1:]
    x, y = (int(torch.randint(side // 4, side * 3 // 4 + 1, ())) for side in (width, height))
    places = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    parts = []
    for (pixels, target), (left, top, right, bottom) in zip(examples, places, strict=True):
        wide, high = min(right - left, pixels.shape[2]), min(bottom - top, pixels.shape[1])
        across, down = (int(torch.randint(spare + 1, ())) for spare in (pixels.shape[2] - wide, pixels.shape[1] - high))
        canvas[:, top : top + high, left : left + wide] = pixels[:, down : down + high, across : across + wide]
        moved = target["boxes"] - torch.tensor([across, down] * 2)
        boxes = moved.clamp(min=0).minimum(torch.tensor([wide, high] * 2))
        kept = _areas(boxes) > _LEAST_VISIBLE * _areas(moved)
        parts.append(
            {key: target[key][kept] for key in _PER_BOX} | {"boxes": boxes[kept] + torch.tensor([left, top] * 2)}
        )
    return canvas, examples[0][1] | {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def _areas(boxes: torch.Tensor) -> torch.Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)
