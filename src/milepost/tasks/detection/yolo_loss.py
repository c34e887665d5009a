"""Task-aligned assignment (Feng et al., 2021), and losses over distributions of a box's sides (Li et al., 2020).

No shape here depends on a tensor's values, so a step reads nothing back from the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import ops

from milepost.tasks.detection.detector import Losses, Target, is_taught

BINS = 16
"""A side is from 0 to 15 strides away from its point."""
_POINTS_PER_BOX = 10
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6
_OVERLAP_WEIGHT, _SIDES_WEIGHT = 7.5, 1.5
_TINY = 1e-30


class Dense(NamedTuple):
    logits: Tensor
    """By image, point and class."""
    bins: Tensor
    """By image, point, side and distance."""
    points: Tensor
    strides: Tensor

    def boxes(self) -> Tensor:
        away = (self.bins.softmax(3) * torch.arange(BINS, device=self.bins.device)).sum(3) * self.strides
        return torch.cat([self.points - away[..., :2], self.points + away[..., 2:]], 2)

    def each(self) -> list["Dense"]:
        """As batches of one image."""
        return [self._replace(logits=own[None], bins=bins[None]) for own, bins in zip(*self[:2], strict=True)]


@torch.no_grad()
def assigned(dense: Dense, logits: Tensor, found: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    """For each point of one image: the box that it is to give, and the scores, which are 0 for the background.

    A box goes to the points inside it that already give it best, in class and in place together.
    """
    boxes, labels = target["boxes"], target["labels"]
    if not len(boxes):
        return found, torch.zeros_like(logits)
    centres, halves = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2, (boxes[:, None, 2:] - boxes[:, None, :2]) / 2
    # A box that is thinner than the finest map's cells might have no point inside.
    inside = ((dense.points - centres).abs() <= halves.maximum(dense.strides[0] / 2)).all(2)
    inside &= is_taught(target)[:, None]
    overlaps = ops.box_iou(boxes, found).nan_to_num() * inside
    merits = (logits.sigmoid().T[labels] ** _SCORE_POWER * overlaps**_OVERLAP_POWER).clamp(min=_TINY) * inside
    chosen = (merits >= merits.topk(min(_POINTS_PER_BOX, len(found))).values[:, -1:]) & inside
    owners = torch.where(chosen, overlaps, -1).argmax(0)
    chosen &= owners == torch.arange(len(boxes), device=owners.device)[:, None]
    merits, overlaps = merits * chosen, overlaps * chosen
    # A box's best point is to score as high as its best overlap, so that scores rank boxes by how well they fit.
    scores = (merits / merits.amax(1, keepdim=True).clamp(min=_TINY) * overlaps.amax(1, keepdim=True)).sum(0)
    return boxes[owners], torch.zeros_like(logits).scatter(1, labels[owners, None], scores[:, None])


def losses_of(dense: Dense, targets: Sequence[Target]) -> Losses:
    found = dense.boxes()
    pairs = [assigned(dense, *own) for own in zip(dense.logits, found.detach(), targets, strict=True)]
    boxes, scores = (torch.stack(parts) for parts in zip(*pairs, strict=True))
    weights, total = scores.sum(2), scores.sum().clamp(min=1)
    away = torch.cat([dense.points - boxes[..., :2], boxes[..., 2:] - dense.points], 2) / dense.strides
    # Each distance is shared between the two bins around it.
    shares = (1 - (away.clamp(0, BINS - 1)[..., None] - torch.arange(BINS, device=away.device)).abs()).clamp(min=0)
    sides = -(shares * dense.bins.log_softmax(3)).sum(3).mean(2)
    return {
        "classification": F.binary_cross_entropy_with_logits(dense.logits, scores, reduction="sum") / total,
        "overlap": _OVERLAP_WEIGHT * ((1 - _generalized_iou(found, boxes)) * weights).sum() / total,
        "sides": _SIDES_WEIGHT * (sides * weights).sum() / total,
    }


def _generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    """Pair by pair. torchvision's selects by a mask, whose size the host must wait for."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).clamp(min=0).unbind(-1)
        return width * height

    (low, high), (other_low, other_high) = first.chunk(2, -1), second.chunk(2, -1)
    shared = area(low.maximum(other_low), high.minimum(other_high))
    union = area(low, high) + area(other_low, other_high) - shared + 1e-7
    return shared / union - 1 + union / (area(low.minimum(other_low), high.maximum(other_high)) + 1e-7)
