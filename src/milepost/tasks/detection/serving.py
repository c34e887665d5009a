"""A detector's export: what it takes and gives, and what it means for two lists of boxes to agree."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from milepost.spec.serving import BATCH, Feed, Runtime, Serving
from milepost.tasks.detection.detector import Found, Graph, by_image

_NEAR = {True: (1e-3, 1e-3), False: (0.15, 0.3)}
"""For a float and for an int8 file: how far a box's score may move, and its sides, as a share of its longer one."""


class DetectorServing(Serving):
    tolerances = (0.02, 0.25)

    @functools.cached_property
    def _whole(self) -> Graph:
        detector: Any = self.module
        return detector.graph(self.args[0][0])  # type: ignore[no-any-return]

    def graph(self) -> Graph:
        return self._whole

    def feeds(self) -> list[Feed]:
        images = self.args[0]
        same = [image for image in images if image.shape == images[0].shape]
        others = [] if self._whole.fixed_size else [image for image in images if image.shape != images[0].shape]
        return [{"images": torch.stack(group)} for group in (same, *([image] for image in others))]

    def free_axes(self, feed: Feed) -> dict[str, dict[int, str]]:
        return {"images": {0: BATCH} | ({} if self._whole.fixed_size else {2: "height", 3: "width"})}

    def output_names(self) -> Sequence[str]:
        return ["boxes", "scores", "labels", "counts"]

    def gap(self, feed: Feed, outputs: Sequence[torch.Tensor], exact: bool) -> float:
        """The share of both sides' boxes that the other side lacks.

        A last bit can take a box over a threshold, so each counts by how far its score is above the lowest kept.
        """
        limits, lacking, total = self._whole, 0.0, 0.0
        for pair in zip(self.module(list(feed["images"])), by_image(outputs), strict=True):
            full = [float(side["scores"].min()) for side in pair if len(side["scores"]) == limits.max_detections]
            for own, other in (pair, pair[::-1]):
                weights = (own["scores"] - max([limits.score_threshold, *full]) - _NEAR[exact][0]).clamp(min=0)
                lacking += float(weights[~_matched(own, other, *_NEAR[exact])].sum())
                total += float(weights.sum())
        return lacking / total if total else 0.0

    def stand_ins(self, runtime: Runtime) -> dict[str, Callable[..., Any]]:
        def forward(images: Sequence[torch.Tensor]) -> list[Found]:
            return [by_image(runtime({"images": image[None]}))[0] for image in images]

        return {"forward": forward, "scored": lambda images, _: [({}, found) for found in forward(images)]}


def _matched(own: Found, other: Found, score: float, share: float) -> torch.Tensor:
    reach = (own["boxes"][:, 2:] - own["boxes"][:, :2]).amax(1, keepdim=True).clamp(min=10) * share
    near = (own["boxes"][:, None] - other["boxes"]).abs().amax(2) <= reach
    alike = (own["labels"][:, None] == other["labels"]) & ((own["scores"][:, None] - other["scores"]).abs() <= score)
    return (near & alike).any(1)
