"""What the `detection` task asks of a model. Each family of detectors has an adapter that answers it."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Found = dict[str, Tensor]
"""One image's `boxes`, `scores` and `labels`."""
Losses = dict[str, Tensor]
Target = Mapping[str, Any]
Padded = tuple[Tensor, ...]
"""By image: boxes, scores, labels and their count, the best box first. Places beyond the count are empty."""

T = TypeVar("T")


class Detector(nn.Module, abc.ABC):
    """It takes a list of images of bytes, channels first. Its labels count from 0, whatever those of `net` do."""

    net: Any

    @abc.abstractmethod
    def forward(self, images: Sequence[Tensor]) -> list[Found]:
        """No image's boxes depend on the others in the batch."""

    @abc.abstractmethod
    def losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        """Means over the batch. In test mode too, and then with no effect on BatchNorm."""

    @abc.abstractmethod
    def scored(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[tuple[Losses, Found]]:
        """Each image's own losses and boxes, from one pass in test mode."""

    @abc.abstractmethod
    def raw(self, image: Tensor, boxes: Tensor) -> Any:
        """The heads' outputs, before any threshold or sorting could turn a last bit into another box."""

    @abc.abstractmethod
    def graph(self, image: Tensor) -> "Graph":
        """For an export that is to take images like this one."""

    @property
    def body(self) -> nn.Module:
        """The timm network in it."""
        return self.net.backbone.body  # type: ignore[no-any-return]


class Graph(nn.Module):
    """A detector with its post-processing, from a batch of images of one size to `Padded`."""

    def __init__(self, net: Any, score_threshold: float, max_detections: int, *, fixed_size: bool) -> None:
        super().__init__()
        self.net, self.training, self.fixed_size = net, False, fixed_size
        self.score_threshold, self.max_detections = score_threshold, max_detections

    def forward(self, images: Tensor) -> Padded:
        return self.net.padded(images)  # type: ignore[no-any-return]


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images / 255 - self.mean) / self.std


def is_taught(target: Target) -> Tensor:
    """Crowds and boxes of no area are not."""
    return ~target["crowd"] & (target["boxes"][:, 2:] > target["boxes"][:, :2]).all(1)  # type: ignore[no-any-return]


def by_image(outputs: Sequence[Tensor]) -> list[Found]:
    rows = zip(*outputs, strict=True)
    return [{"boxes": boxes[:n], "scores": scores[:n], "labels": labels[:n]} for boxes, scores, labels, n in rows]


def by_size(images: Sequence[Tensor], work: Callable[[Tensor, list[int]], Sequence[T]]) -> list[T]:
    """`work` takes a batch of images of one size, which so need no padding, and their places among `images`."""
    groups, done = dict[torch.Size, list[int]](), dict[int, T]()
    for place, image in enumerate(images):
        groups.setdefault(image.shape, []).append(place)
    for places in groups.values():
        done.update(zip(places, work(torch.stack([images[place] for place in places]), places), strict=True))
    return [done[place] for place in range(len(images))]


def stacked(images: Sequence[Tensor]) -> Tensor:
    """With zeros below and to the right of the smaller ones."""
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    return torch.stack(
        [nn.functional.pad(item, (0, width - item.shape[2], 0, height - item.shape[1])) for item in images]
    )
