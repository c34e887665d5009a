"""The settings of the `detection` task, which are all that its networks and its examples are built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from milepost.datasets.pictures import check_range
from milepost.errors import SettingError, require, some
from milepost.settings import Count, Settings
from milepost.spec.optimizers import Decay, Fraction
from milepost.tasks.published import timm_facts

_LEAST_SIZE, _MOST_SIZE = 64, 8192


@dataclass(frozen=True, kw_only=True, eq=False)
class DetectionSettings(Settings):
    classes: Sequence[str]
    category_ids: Sequence[int | str] = ()
    """The training data's own ids, in the order of `classes`."""
    num_classes: Count | None = None
    """Only checked against the data."""
    model: Literal["fcos", "retinanet", "ssd", "ssdlite", "faster_rcnn"] = "fcos"
    backbone: str = "resnet18"
    pretrained: bool = True
    channels: Count = 64
    head_convs: Count = 2
    norm_type: Literal["bn", "sync_bn", "frozen", "group"] = "bn"
    size: Count = 320
    """The short side, or for SSD that of the square."""
    max_size: Count | None = None
    """The long side. By default, five thirds of the short one."""
    stretch: bool = False
    """Resize to `size` high and `max_size` wide, whatever the image's shape."""
    scales: Sequence[Count] = ()
    """Short sides, of which training draws one for each image."""
    augment: Sequence[Literal["flip", "vflip", "crop", "color"]] = ("flip",)
    pixel_range: Sequence[float] | None = None
    """Black and white in 16-bit and float images."""
    score_threshold: Decay = 0.05
    nms_threshold: Fraction = 0.5
    max_detections: Count = 100
    metric: Literal["coco", "voc"] = "coco"
    map_type: Literal["11point", "integral"] = "11point"
    iou_threshold: Fraction = 0.5
    classwise: bool = False

    def check(self) -> None:
        if not self.classes or len(set(self.classes)) < len(self.classes):
            raise SettingError("classes", f"must be one or more different names, not {some(self.classes) or 'none'}")
        check_range(self.pixel_range)
        count = len(self.classes)
        if self.num_classes not in (None, count):
            raise SettingError("num_classes", f"is {self.num_classes}, and there are {count}: {some(self.classes, 12)}")
        if len(self.category_ids) not in (0, count):
            raise SettingError("category_ids", f"must have one id for each of the {count} classes")
        object.__setattr__(self, "category_ids", self.category_ids or list(range(1, count + 1)))
        sides = [self.size, self.max_size or self.size, *self.scales]
        if not _LEAST_SIZE <= min(sides) <= max(sides) <= _MOST_SIZE:
            raise SettingError("size", f"and max_size and scales must be from {_LEAST_SIZE} to {_MOST_SIZE}")
        if self.model.startswith("ssd") and self.scales:
            raise SettingError("scales", f"does not suit {self.model}, whose anchors are shares of one square")
        if self.model == "fcos" and self.channels % 32:
            raise SettingError("channels", "must be a multiple of 32 for fcos, whose head normalises in 32 groups")
        if self.model == "retinanet" and self.head_convs > 4:
            raise SettingError("head_convs", "must be at most 4 for retinanet")
        require("torchvision", "vision")
        timm_facts("backbone", self.backbone)

    def resized(self, width: int, height: int, side: int) -> tuple[int, int]:
        """The width and height at which the network gets an image, where its short side is to be `side`."""
        if self.model.startswith("ssd"):
            return self.size, self.size
        if self.stretch:
            return round((self.max_size or self.size) * side / self.size), side
        longest = self.max_size or side * 5 / 3
        factor = min(side / min(width, height), longest / max(width, height))
        return max(round(width * factor), 1), max(round(height * factor), 1)
