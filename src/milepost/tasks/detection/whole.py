"""One of torchvision's detectors with its post-processing as one graph, for a batch of any length.

torchvision decodes image by image, in Python, which a trace would unroll for one length. The check of each export
compares this with torchvision's own way.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList

from milepost.errors import ExportError
from milepost.tasks.detection.candidates import Candidates, at, best, clipped, finished, suppressed, to_multiple
from milepost.tasks.detection.detector import Graph, Padded

_KINDS = (detection.FCOS, detection.RetinaNet, detection.ssd.SSD, detection.FasterRCNN)
_LEAST_SIDE = 1e-2
_ROOT = 8
"""This root of the odds fits single precision for logits of up to 700 either way."""


class Whole(Graph):
    def __init__(self, net: Any, first_label: int, image: Tensor) -> None:
        if not isinstance(net, _KINDS):
            raise ExportError(
                f"{type(net).__name__} is none of torchvision's FCOS, RetinaNet, SSD and Faster R-CNN, so the task "
                "needs a serving(model, batch) of its own"
            )
        resizes = type(net.transform) is detection.transform.GeneralizedRCNNTransform
        limits, fixed_size = getattr(net, "roi_heads", net), resizes or isinstance(net, detection.ssd.SSD)
        super().__init__(net, limits.score_thresh, limits.detections_per_img, fixed_size=fixed_size)
        pixels = net.transform([image / 255])[0]
        net([image / 255])  # A user's own pooler learns the scales of its maps at its first call.
        self._first_label, self._resized = first_label, pixels.image_sizes[0] if resizes else None
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(net.transform, f"image_{name}")).view(-1, 1, 1))
        if isinstance(net, detection.ssd.SSD):
            maps = _listed(net.backbone(pixels.tensors))
            self.register_buffer("anchors", net.anchor_generator(ImageList(pixels.tensors, [(0, 0)]), maps)[0])

    def forward(self, images: Tensor) -> Padded:
        net, pixels = self.net, (images / 255 - self.get_buffer("mean")) / self.get_buffer("std")
        if self._resized:
            pixels = F.interpolate(pixels, self._resized, mode="bilinear")
        size, multiple = pixels.shape[2:], net.transform.size_divisible
        if multiple > 1:
            pixels = to_multiple(pixels, multiple)
        maps = net.backbone(pixels)
        if isinstance(net, detection.FasterRCNN):
            found, limits = self._two_stages(maps, pixels, size), net.roi_heads
        elif isinstance(net, detection.ssd.SSD):
            found, limits = self._single_shot(_listed(maps), size), net
        else:
            found, limits = self._dense(_listed(maps), pixels, size), net
        boxes, scores, labels = suppressed(found, limits.nms_thresh, limits.detections_per_img)
        if self._resized:
            boxes = boxes * torch.tensor([images.shape[3] / size[1], images.shape[2] / size[0]] * 2)
        return finished(boxes, scores, labels - self._first_label)

    def _dense(self, maps: Sequence[Tensor], pixels: Tensor, size: Sequence[int]) -> Candidates:
        net, levels = self.net, []
        for level, cell in zip(maps, net.anchor_generator.cell_anchors, strict=True):
            heads, anchors = net.head([level]), _anchors(cell, level, pixels)
            scores, codes = heads["cls_logits"].sigmoid(), heads["bbox_regression"]
            if isinstance(net, detection.FCOS):
                scores, boxes = (scores * heads["bbox_ctrness"].sigmoid()).sqrt(), net.box_coder.decode(codes, anchors)
            else:
                boxes = _decoded(net.box_coder, codes, anchors)
            classes = scores.shape[2]
            scores, places = best(scores.flatten(1), net.topk_candidates, net.score_thresh)
            levels.append((clipped(at(boxes, places // classes), size), scores, places % classes))
        return _joined(levels)

    def _single_shot(self, maps: Sequence[Tensor], size: Sequence[int]) -> Candidates:
        net, heads = self.net, self.net.head(list(maps))
        boxes = clipped(_decoded(net.box_coder, heads["bbox_regression"], self.get_buffer("anchors")), size)
        by_class = heads["cls_logits"].softmax(2)[..., 1:].transpose(1, 2)
        scores, places = best(by_class, net.topk_candidates, net.score_thresh)
        labels = torch.arange(1, by_class.shape[1] + 1)[:, None].expand_as(places)
        return at(boxes, places.flatten(1)), scores.flatten(1), labels.flatten(1)

    def _proposals(self, maps: Sequence[Tensor], pixels: Tensor, size: Sequence[int]) -> Candidates:
        """Their scores are a root of the odds, which ranks as the logits do.

        Most proposals are very unlikely, and onnxruntime's sigmoid is good only to 1e-7: it would tie them, or give 0.
        """
        rpn, levels = self.net.rpn, []
        least = (rpn.score_thresh / (1 - rpn.score_thresh)) ** (1 / _ROOT)
        for index, (level, cell) in enumerate(zip(maps, rpn.anchor_generator.cell_anchors, strict=True)):
            logits, codes = (each[0].permute(0, 2, 3, 1) for each in rpn.head([level]))
            boxes = _decoded(rpn.box_coder, codes.reshape(codes.shape[0], -1, 4), _anchors(cell, level, pixels))
            scores, places = best((logits.flatten(1) / _ROOT).exp(), rpn.pre_nms_top_n(), least)
            boxes = clipped(at(boxes, places), size)
            levels.append((boxes, scores * _at_least(boxes, rpn.min_size), torch.full_like(places, index)))
        return suppressed(_joined(levels), rpn.nms_thresh, rpn.post_nms_top_n())

    def _two_stages(self, maps: Any, pixels: Tensor, size: Sequence[int]) -> Candidates:
        proposals, objectness, _ = self._proposals(_listed(maps), pixels, size)
        heads, (images, each) = self.net.roi_heads, objectness.shape
        pool, flat = heads.box_roi_pool, proposals.flatten(0, 1)
        owners = torch.arange(images, dtype=flat.dtype)[:, None].expand(-1, each).reshape(-1, 1)
        regions, wanted = torch.cat([owners, flat], 1), pool.map_levels([flat]).view(-1, 1, 1, 1)
        levels = [maps[name] for name in pool.featmap_names] if isinstance(maps, dict) else [maps]
        pooled = sum(
            ops.roi_align(level, regions, pool.output_size, scale, pool.sampling_ratio) * (wanted == index)
            for index, (level, scale) in enumerate(zip(levels, pool.scales, strict=True))
        )
        logits, codes = heads.box_predictor(heads.box_head(pooled))
        classes = logits.shape[1]
        boxes = heads.box_coder.decode_single(codes, flat).view(images, each, classes, 4)[:, :, 1:]
        boxes = clipped(boxes.flatten(1, 2), size)
        scores = (logits.softmax(1).view(images, each, classes)[..., 1:] * (objectness[..., None] > 0)).flatten(1)
        labels = torch.arange(1, classes).repeat(each).expand_as(scores)
        return boxes, scores * (scores > heads.score_thresh) * _at_least(boxes, _LEAST_SIDE), labels


def _listed(maps: Any) -> list[Tensor]:
    return [maps] if isinstance(maps, Tensor) else list(maps.values())


def _anchors(cell: Tensor, level: Tensor, pixels: Tensor) -> Tensor:
    ys, xs = (torch.arange(level.shape[axis]) * (pixels.shape[axis] // level.shape[axis]) for axis in (2, 3))
    y, x = torch.meshgrid(ys, xs, indexing="ij")
    return (torch.stack([x, y, x, y], 2).view(-1, 1, 4) + cell).view(-1, 4)


def _decoded(coder: Any, codes: Tensor, anchors: Tensor) -> Tensor:
    boxes: Tensor = coder.decode_single(codes.reshape(-1, 4), anchors.expand_as(codes).reshape(-1, 4))
    return boxes.view_as(codes)


def _at_least(boxes: Tensor, side: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] >= side) & (boxes[..., 3] - boxes[..., 1] >= side)


def _joined(levels: Sequence[Candidates]) -> Candidates:
    boxes, scores, groups = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
    return boxes, scores, groups
