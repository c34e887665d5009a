"""Choosing among boxes in dense tensors, in which a score of 0 marks an empty place, so that it can be traced."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import ops

from milepost.tasks.detection.detector import Padded

Candidates = tuple[Tensor, Tensor, Tensor]
"""Boxes, scores and groups, by image and place. Boxes suppress one another only within a group."""


def to_multiple(pixels: Tensor, multiple: int) -> Tensor:
    """Padding by a varying amount would have a trace assume that it is, or is not, zero."""
    height, width = ((side + multiple - 1) // multiple * multiple for side in pixels.shape[2:])
    return F.pad(pixels, (0, multiple, 0, multiple)).narrow(2, 0, height).narrow(3, 0, width)


def far_corners(like: Tensor, size: Sequence[int]) -> Tensor:
    height, width = (torch.full((), side, dtype=like.dtype, device=like.device) for side in size)
    return torch.stack([width, height, width, height])


def clipped(boxes: Tensor, size: Sequence[int]) -> Tensor:
    return boxes.clamp(min=0).minimum(far_corners(boxes, size))


def best(scores: Tensor, count: int, threshold: float = 0.0) -> tuple[Tensor, Tensor]:
    """The highest scores above the threshold and their places. Always `count` of them, however few there are."""
    scores, places = F.pad(scores * (scores > threshold), (0, count)).topk(count)
    return scores, places * (scores > 0)


def at(boxes: Tensor, places: Tensor) -> Tensor:
    return boxes.gather(1, places[..., None].expand(-1, -1, 4))


def suppressed(candidates: Candidates, overlap: float, count: int) -> Candidates:
    """One suppression serves the batch: groups are moved apart along x, and images along y."""
    boxes, scores, groups = candidates
    x, y = (
        groups.to(boxes.dtype),
        torch.arange(scores.shape[0], dtype=boxes.dtype, device=boxes.device)[:, None].expand_as(scores),
    )
    apart, flat = (boxes + torch.stack([x, y, x, y], 2) * (boxes.max() + 1)).flatten(0, 1), scores.flatten()
    live = (flat > 0).nonzero()[:, 0]
    kept = live[ops.nms(apart[live], flat[live], overlap)]
    scores, places = best(torch.zeros_like(flat).scatter(0, kept, flat[kept]).view_as(scores), count)
    return at(boxes, places), scores, groups.gather(1, places)


def finished(boxes: Tensor, scores: Tensor, labels: Tensor) -> Padded:
    present = scores > 0
    return boxes * present[..., None], scores, torch.where(present, labels, -1), present.sum(1)
