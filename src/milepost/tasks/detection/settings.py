"""The settings of the `detection` task, which are all that its networks and its examples are built from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from milepost.datasets.pictures import check_range
from milepost.errors import SettingError, did_you_mean, require, some
from milepost.settings import Count, Settings, Whole
from milepost.spec.optimizers import Decay, Fraction
from milepost.tasks import MAY_BE_FOLDER
from milepost.tasks.published import timm_facts

_LEAST_SIZE, _MOST_SIZE = 64, 8192
_STRIDES = (4, 8, 16, 32)

Named = Literal["yolo", "rt_detr", "fcos", "retinanet", "ssd", "ssdlite", "faster_rcnn"]
NAMED = get_args(Named)
MASKED = ("detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer")
"""transformers' types that take a mask of the padding, and so images of any shape."""


@dataclass(frozen=True, kw_only=True, eq=False)
class DetectionSettings(Settings):
    classes: Sequence[str]
    category_ids: Sequence[int | str] = ()
    """The training data's own ids, in the order of `classes`."""
    num_classes: Count | None = None
    """Only checked against the data."""
    model: Annotated[Named | str | Path, MAY_BE_FOLDER] = "fcos"
    """Or a transformers detector: a folder, or a name on the hub."""
    architecture: str | None = field(default=None, repr=False)
    """Taken from such a `model` and kept, so that reading a run needs neither the hub nor the folder."""
    backbone: str = "resnet18"
    pretrained: bool = True
    frozen_stages: Whole = 0
    """The backbone's layers stay as they are until its maps have been halved more often than this."""
    strides: Sequence[Count] | None = None
    """For `yolo`: those of the maps that it detects on."""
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
    augment: Sequence[Literal["flip", "vflip", "crop", "color", "mosaic"]] = ("flip",)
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
        self._check_model()
        require("torchvision", "vision")
        timm_facts("backbone", self.backbone)

    def _check_model(self) -> None:
        object.__setattr__(self, "model", str(self.model))
        if self.model not in NAMED and not self.architecture:
            if "/" in str(self.model):
                raise SettingError("model", "needs its architecture", "Detection.infer fetches it.")
            hint = did_you_mean(str(self.model), NAMED)
            raise SettingError("model", f"cannot be {self.model!r}", f"{hint} Or name a transformers detector.")
        for key in ("frozen_stages", "backbone", "channels", "norm_type") if self.published else ():
            if getattr(self, key) != getattr(DetectionSettings, key):
                raise SettingError(key, f"does not suit {self.model}, which has its own network")
        if self.strides is not None and self.model != "yolo":
            raise SettingError("strides", "is only for yolo")
        strides = tuple(self.strides_in_use)
        if not strides or strides not in [_STRIDES[at : at + len(strides)] for at in range(4)]:
            raise SettingError("strides", f"must follow one another in {list(_STRIDES)}, as [8, 16] do")
        if self.model == "rt_detr" and self.channels % 32:
            raise SettingError("channels", "must be a multiple of 32 for rt_detr, which has 8 heads of attention")
        if self.is_ssd and self.scales:
            raise SettingError("scales", f"does not suit {self.model}, whose anchors are shares of one square")
        if self.model == "fcos" and self.channels % 32:
            raise SettingError("channels", "must be a multiple of 32 for fcos, whose head normalises in 32 groups")
        if self.model == "retinanet" and self.head_convs > 4:
            raise SettingError("head_convs", "must be at most 4 for retinanet")

    @property
    def published(self) -> dict[str, Any]:
        """A transformers detector's `config`, `mean` and `std`. Empty for the other models."""
        try:
            kept = {} if self.model in NAMED else json.loads(str(self.architecture))
            return kept and {"config": dict(kept["config"]), "mean": list(kept["mean"]), "std": list(kept["std"])}
        except (ValueError, TypeError, KeyError):
            raise SettingError("architecture", "is damaged", "Leave it out, and it comes from `model`.") from None

    @property
    def is_ssd(self) -> bool:
        return self.model in ("ssd", "ssdlite")

    @property
    def is_transformer(self) -> bool:
        return self.model == "rt_detr" or self.model not in NAMED

    @property
    def takes_any_shape(self) -> bool:
        return not self.is_transformer or self.published.get("config", {}).get("model_type") in MASKED

    @property
    def strides_in_use(self) -> list[int]:
        return list(self.strides if self.strides is not None else _STRIDES[self.model != "faster_rcnn" :])

    def resized(self, width: int, height: int, side: int) -> tuple[int, int]:
        """The width and height at which the network gets an image, where its short side is to be `side`."""
        if self.is_ssd:
            return self.size, self.size
        stretched = round((self.max_size or self.size) * side / self.size), side
        if not self.takes_any_shape:  # Their maps are doubled and added to one another.
            return -(-stretched[0] // 32) * 32, -(-side // 32) * 32
        if self.stretch:
            return stretched
        longest = self.max_size or side * 5 / 3
        factor = min(side / min(width, height), longest / max(width, height))
        return max(round(width * factor), 1), max(round(height * factor), 1)
