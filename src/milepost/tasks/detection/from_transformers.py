"""The adapter for transformers' detectors, which give a fixed set of boxes and need no NMS."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision import ops

from milepost.data import nested
from milepost.notices import libraries_muted
from milepost.spec.serving import replaced
from milepost.tasks.detection import backbones, candidates, hub
from milepost.tasks.detection.detector import (
    Detector,
    Found,
    Graph,
    Losses,
    Normalize,
    Padded,
    Target,
    by_image,
    by_size,
    is_taught,
    stacked,
)
from milepost.tasks.detection.settings import DetectionSettings

_QUERIES = 300


class Transformer(Detector):
    def __init__(self, task: DetectionSettings, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        config = hub.config_of(task.published.get("config") or _rt_detr(task), task.classes)
        with libraries_muted():
            self.net = hub.library().AutoModelForObjectDetection.from_config(
                config, trust_remote_code=False, dtype=torch.float32
            )
        if not task.published:
            backbones.adapted(self.body, task)
        self.net.loss_function = functools.partial(_alone_in_single, self.net.loss_function)
        self.normalize, self._masked = Normalize(mean, std), task.takes_any_shape
        self._classes, self._threshold, self._most = len(task.classes), task.score_threshold, task.max_detections

    @property
    def body(self) -> nn.Module:
        return self.net.model.backbone.model._backbone  # type: ignore[no-any-return]

    def _chosen(self, outputs: Any, size: Sequence[int]) -> Padded:
        """As their image processors choose. Like those, it does not clip boxes to the image."""
        logits = outputs.logits.float()
        if logits.shape[2] > self._classes:  # A softmax, with a last class for no object.
            scores, labels = logits.softmax(2)[..., :-1].max(2)
            scores, places = candidates.best(scores, self._most, self._threshold)
            labels = labels.gather(1, places)
        else:
            scores, places = candidates.best(logits.sigmoid().flatten(1), self._most, self._threshold)
            places, labels = places // self._classes, places % self._classes
        boxes = ops.box_convert(candidates.at(outputs.pred_boxes.float(), places), "cxcywh", "xyxy")
        return candidates.finished(boxes * candidates.far_corners(boxes, size), scores, labels)

    def padded(self, images: Tensor) -> Padded:
        # In an export, `len` of a batch would fix its size, and their checks of shapes have no ONNX form.
        traceable = {"len": _length, "torch_compilable_check": lambda *_, **__: None}
        tracing: dict[str, Any] = traceable if isinstance(images.shape[0], torch.SymInt) else {}
        with replaced(sys.modules[type(self.net).__module__], **tracing):
            return self._chosen(self.net(self.normalize(images)), images.shape[2:])

    def forward(self, images: Sequence[Tensor]) -> list[Found]:
        return by_size(images, lambda batch, _: by_image(self.padded(batch)))

    def _taught(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Any:
        labels = []
        for image, target in zip(images, targets, strict=True):
            boxes = target["boxes"][taught := is_taught(target)]
            shares = ops.box_convert(boxes / candidates.far_corners(boxes, image.shape[1:]), "xyxy", "cxcywh")
            labels.append({"class_labels": target["labels"][taught], "boxes": shares})
        pixels = list(map(self.normalize, images))
        if self._masked:
            mask = stacked([torch.ones_like(image[:1], dtype=torch.long) for image in images])[:, 0]
            return self.net(stacked(pixels), pixel_mask=mask, labels=labels)
        # Boxes are shares of their image, so a batch of several `scales` can take the first one's.
        alike = [F.interpolate(item[None], pixels[0].shape[1:], mode="bilinear") for item in pixels]
        return self.net(torch.cat(alike), labels=labels)

    def losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        return {"matched": self._taught(images, targets).loss}

    def scored(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[tuple[Losses, Found]]:
        """One image at a time, since the loss of a batch cannot be divided among its images."""
        each = ((self._taught([image], [target]), image) for image, target in zip(images, targets, strict=True))
        return [({"matched": own.loss}, by_image(self._chosen(own, image.shape[1:]))[0]) for own, image in each]

    def raw(self, image: Tensor, boxes: Tensor) -> Any:
        with _Replacing(torch.topk, _evenly):
            outputs = self.net(self.normalize(image[None]))
        return outputs.logits, outputs.pred_boxes

    def graph(self, image: Tensor) -> Graph:
        return Graph(self, self._threshold, self._most, fixed_size=not self._masked)


def _length(value: Any) -> int:
    return value.shape[0] if torch.is_tensor(value) else len(value)


def _rt_detr(task: DetectionSettings) -> dict[str, Any]:
    indices, widths = backbones.maps_at(task.backbone, task.strides_in_use)
    return {
        "model_type": "rt_detr",
        "backbone_config": {"model_type": "timm_backbone", "backbone": task.backbone, "out_indices": indices},
        "freeze_backbone_batch_norms": False,
        "encoder_in_channels": widths,
        "decoder_in_channels": [task.channels] * len(widths),
        **dict.fromkeys(("encoder_hidden_dim", "d_model"), task.channels),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 4 * task.channels),
        "num_queries": min(_QUERIES, (min([task.size, task.max_size or task.size, *task.scales]) // 8) ** 2),
    }


class _Replacing(TorchFunctionMode):
    def __init__(self, function: Callable[..., Any], other: Callable[..., Any]) -> None:
        super().__init__()
        self._function, self._other = function, other

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._other if func is self._function else func)(*args, **kwargs or {})


def _evenly(scores: Tensor, k: int, dim: int = -1) -> tuple[Tensor, Tensor]:
    """In place of the best candidates for queries, among which a last bit could choose."""
    places = torch.arange(k, device=scores.device) * (scores.shape[dim] // k)
    values = scores.index_select(dim, places).movedim(dim, -1)
    return values.movedim(-1, dim), places.expand_as(values).movedim(-1, dim)


def _alone_in_single(loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SciPy's matching takes no half precision. Some losses count the boxes of all ranks, which evaluate apart."""
    args, kwargs = nested.map_leaves(_single, (args, kwargs))
    alone = _Replacing(torch.distributed.all_reduce, lambda count, **_: count.mul_(torch.distributed.get_world_size()))
    with torch.autocast(args[0].device.type, enabled=False), alone:
        return loss(*args, **kwargs)


def _single(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value
