"""Annotated images as a dataset of resized pixels and targets."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from milepost.datasets.detection import Annotations
from milepost.spec.task import Role
from milepost.tasks.detection.mosaic import Example, mosaic
from milepost.tasks.detection.settings import DetectionSettings

_AUGMENTATIONS = {
    # Two images in three, around any box. Asking for an overlap would mostly be tried in vain on small ones.
    "crop": lambda: v2.RandomIoUCrop(min_scale=0.5, sampler_options=[0.0, 0.0, 1.0]),
    "flip": v2.RandomHorizontalFlip,
    "vflip": v2.RandomVerticalFlip,
    "color": lambda: v2.ColorJitter(0.2, 0.2, 0.2, 0.02),
}
_MOSAICS = 0.5


class _Names(Sequence[str]):
    def __init__(self, annotations: Annotations) -> None:
        self._annotations = annotations

    def __len__(self) -> int:
        return len(self._annotations)

    def __getitem__(self, index: Any) -> Any:
        return self._annotations.file_name(index)


class Examples:
    """A target's `boxes` are in the resized image. Outside training, its `truth` is in the original one."""

    def __init__(self, task: DetectionSettings, annotations: Annotations, role: Role) -> None:
        self._task, self.annotations, self._training = task, annotations, role == "train"
        self._category_ids = annotations.ids_for(task.classes, task.category_ids)
        self._labelled, self.names = role != "predict", _Names(annotations)
        chosen = {name: make() for name, make in _AUGMENTATIONS.items() if self._training and name in task.augment}
        self._crop, self._after = chosen.pop("crop", None), list(chosen.values())

    def __len__(self) -> int:
        return len(self.annotations)

    def fingerprint(self) -> str:
        return self.annotations.fingerprint()

    def digests(self) -> tuple[str, str]:
        return self.fingerprint(), self.annotations.fingerprint(whole=True)

    @staticmethod
    def collate_fn(examples: Sequence[Any]) -> list[list[Any]]:
        return [list(column) for column in zip(*examples, strict=True)]

    def __getitem__(self, index: int) -> Example:
        if self._training and "mosaic" in self._task.augment and torch.rand(()) < _MOSAICS:
            return mosaic([self._one(each) for each in (index, *torch.randint(len(self), (3,)).tolist())])
        return self._one(index)

    def _one(self, index: int) -> Example:
        task, annotations = self._task, self.annotations
        width, height = annotations.sizes[index].tolist()
        scales = task.scales if self._training and task.scales else [task.size]
        side = scales[int(torch.randint(len(scales), ()))] if len(scales) > 1 else scales[0]
        image = annotations.image(index, None if self._crop else task.resized(width, height, side))
        span = slice(*annotations.offsets[index : index + 2]) if self._labelled else slice(0, 0)
        fields = {
            name: torch.tensor(getattr(annotations, name)[span]) for name in ("labels", "crowd", "difficult", "area")
        }
        truth = torch.tensor(annotations.boxes[span])
        decoded = (truth * torch.tensor([image.width / width, image.height / height] * 2)).float()
        pixels = v2.functional.pil_to_tensor(image)
        boxes = tv_tensors.BoundingBoxes(decoded, format="XYXY", canvas_size=pixels.shape[1:])
        if self._crop and len(boxes):
            pixels, boxes = self._crop(pixels, boxes)
            width, height = pixels.shape[2], pixels.shape[1]
        size = task.resized(width, height, side)
        for step in (v2.Resize(size[::-1]), *self._after):
            pixels, boxes = step(pixels, boxes)
        target = {
            **fields,
            "labels": fields["labels"].long(),
            "boxes": boxes.as_subclass(torch.Tensor),
            "truth": truth,
            "scale": torch.tensor([size[0] / width, size[1] / height]),
            "image_id": annotations.image_id(index),
            "category_ids": self._category_ids,
        }
        return pixels.contiguous(), target
