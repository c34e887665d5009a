"""Image classification, with a small CNN or any timm model."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from milepost.datasets.augmented import Augmented
from milepost.datasets.images import (
    ImageFiles,
    ImageOptions,
    ImageSet,
    ImageSets,
    columns_of,
    doubts,
    natural_shape,
    open_images,
    pixel_range,
)
from milepost.datasets.pictures import check_range
from milepost.datasets.splits import warn_if_split
from milepost.errors import ConfigError, SettingError, require, some
from milepost.notices import muted, say, warn
from milepost.settings import Count, Whole, hints
from milepost.spec.optimizers import Decay
from milepost.spec.per_example import Choice, Ranking
from milepost.spec.serving import Serving
from milepost.spec.task import ConfigData, EvalOutput
from milepost.tasks.base import BuiltInTask
from milepost.tasks.freezing import freeze_stages
from milepost.tasks.image_networks import Normalize, small_cnn
from milepost.tasks.published import can_fetch, fetch_failed, timm_facts

CNN = "cnn"
_LARGEST_FOR_CNN = 64
_FOR_PHOTOS = "resnet18"
_PHOTO_SIZES = {500: 224, 5000: 160}
"""By the most images that a CPU gets through at that size within minutes."""
_LEAST_PHOTO_SIZE, _LEAST_TO_SHIFT = 128, 16
_Read = TypeVar("_Read")


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageClassification(BuiltInTask):
    """Its model takes pixels from 0 to 255, of the shape (batch, channels, size, size), and gives logits."""

    classes: Sequence[str]
    size: Count
    channels: Literal[1, 3] = 3
    model: str = CNN
    """`cnn`, or the name of a timm model."""
    pretrained: bool = False
    """Start a timm model from its published weights, with a new head."""
    frozen_stages: Whole = 0
    """A timm model's layers stay as they are until its maps have been halved more often than this."""
    width: Count | None = None
    """The channels of `cnn`'s first stage. None is a network of its own, with fewer and wider stages."""
    depth: Count = 1
    """The convolutions in each of `cnn`'s stages."""
    dropout: Decay | None = None
    """Before the last layer. By default 0.25 for `cnn`, and none for a timm model."""
    label_smoothing: Decay = 0.0
    augment: Sequence[Literal["flip", "crop", "shift"]] = ()
    pixel_range: Sequence[float] | None = None
    """Black and white in 16-bit and float images."""
    encoding: str | None = None
    """That of the training set's table, for later tables that are not UTF-8."""

    config_data = ConfigData(options=hints(ImageOptions), eval_fraction=0.2, sets=ImageSets())
    usual_model = CNN
    shaping = ("model", "width", "depth", "size", "channels", "pretrained", "augment", "label_smoothing")

    def check(self) -> None:
        check_range(self.pixel_range)
        if len(self.classes) < 2 or len(set(self.classes)) < len(self.classes):
            raise SettingError("classes", f"must be two or more different names, not {some(self.classes) or 'none'}")
        if self.model != CNN:
            timm_facts("model", self.model)
            if self.width or self.depth > 1:
                raise SettingError("width" if self.width else "depth", f"is only for `cnn`, and not for {self.model}")
        elif self.pretrained or self.frozen_stages:
            key = "pretrained" if self.pretrained else "frozen_stages"
            raise SettingError(key, "needs a timm model: `cnn` has no published weights")

    @classmethod
    def recommended(cls, given: Mapping[str, Any], path: Any, **options: Any) -> dict[str, Any]:
        if given.get("model", CNN) != CNN or given.get("width", 1) is None:
            return {}
        with muted(True):  # Inference reads them again.
            images = open_images(path, labelled=True, **options)
        channels, side = natural_shape(images)
        size = given["size"] if isinstance(given.get("size"), int) else side
        may_be_timm = not given.keys() & {"model", "width", "depth"}
        if may_be_timm and given.get("pretrained", size > _LARGEST_FOR_CNN):
            if given.get("pretrained") or can_fetch(_FOR_PHOTOS):
                fitting = next((own for most, own in _PHOTO_SIZES.items() if len(images.labels) <= most), 0)
                network = {"model": _FOR_PHOTOS, "pretrained": True, "frozen_stages": 3}
                size = max(min(side, fitting), _LEAST_PHOTO_SIZE)
                return network | {"size": size, "augment": ["flip", "shift"], "label_smoothing": 0.1}
            warn(f"the weights of {_FOR_PHOTOS} cannot be fetched, so the small CNN trains, which suits photos poorly")
            return {}
        # Digits and signs must not be mirrored.
        augment = ["shift"] * (size >= _LEAST_TO_SHIFT)
        return {"width": 16 if channels == 1 else 24, "dropout": 0.0, "label_smoothing": 0.1, "augment": augment}

    @classmethod
    def infer(cls, given: Mapping[str, Any], path: str, **options: Any) -> dict[str, Any]:
        """`given`, with whatever it leaves out taken from the training data."""
        if options.get("encoding"):
            given = {"encoding": options["encoding"], **given}
        if {"classes", "size", "channels"} <= given.keys():
            return dict(given)
        images = open_images(path, labelled=True, **options)
        channels, side = natural_shape(images, edition := options.get("edition", 1))
        if edition > 1 and "pixel_range" not in given and (found_range := pixel_range(images)):
            given = {**given, "pixel_range": found_range}
        size = min(side, _LARGEST_FOR_CNN)
        if (model := given.get("model", CNN)) != CNN:
            facts = timm_facts("model", model)
            full = facts["input_size"][-1]
            channels, size = 3, full if facts.get("fixed_input_size") else min(max(side, 32), full)
        found = sorted(set(images.labels))
        classes = [str(label) for label in (found if images.files else range(int(found[-1]) + 1))]
        if len(classes) < 2:
            raise ConfigError(f"{path} has only the class {classes[0]!r}, and a classifier needs two or more")
        chosen = {"classes": classes, "size": size, "channels": channels, **given}
        say(f"{len(images.labels)} training images of {len(classes)} classes, read at {chosen['size']} pixels square")
        say(f"the classes are {some(classes, 12)}{f', from {images.table}' * bool(images.table)}")
        for doubt in () if "classes" in given else doubts(Path(path), images, options.get("subset")):
            warn(doubt)
        return chosen

    def defaults(self) -> dict[str, Any]:
        optimizer = {"name": "adamw", "lr": 1e-3 if self.pretrained else 3e-3, "weight_decay": 0.01, "fused": True}
        schedule = {"name": "cosine", "warmup_fraction": 0.1}
        first = {"max_epochs": 10, "batch_size": 64, "in_pairs": True, "optimizer": optimizer, "schedule": schedule}
        own: dict[str, Any] = {}
        if self.width:
            own["optimizer"] = {"name": "muon_adamw", "lr": 6e-3, "weight_decay": 0.1, "fused": True}
            own |= {
                "max_epochs": 10 if self.channels == 1 else 6,
                "schedule": {"name": "linear", "warmup_fraction": 0.05},
            }
        elif self.frozen_stages:
            head = timm_facts("model", self.model).get("classifier")
            quicker = {"lr_factors": {f"net.{head}.*": 10.0}} if isinstance(head, str) else {}
            own = {"max_epochs": 6, "batch_size": 16, "optimizer": optimizer | quicker}
        return first | own | {"metric": "accuracy"}

    def build_model(self) -> nn.Module:
        if self.model == CNN:
            dropout = 0.25 if self.dropout is None else self.dropout
            net = small_cnn(self.channels, self.size, len(self.classes), dropout, self.width, self.depth)
        else:
            net = self._timm_model(pretrained=False)
            freeze_stages(net, self.frozen_stages, self.size, self.channels)
        layers = collections.OrderedDict(normalize=Normalize(*self._normalization()), net=net)
        return nn.Sequential(layers).to(memory_format=torch.channels_last)

    def _timm_model(self, *, pretrained: bool) -> Any:
        more: dict[str, Any] = {} if self.dropout is None else {"drop_rate": self.dropout}
        if timm_facts("model", self.model).get("fixed_input_size"):
            more["img_size"] = self.size
        timm = require("timm", "vision")
        return timm.create_model(self.model, pretrained, num_classes=len(self.classes), in_chans=self.channels, **more)

    def _normalization(self) -> tuple[list[float], list[float]]:
        facts = {} if self.model == CNN else timm_facts("model", self.model)
        mean, std = (list(facts.get(key, [0.5] * 3)) for key in ("mean", "std"))
        return (mean, std) if self.channels == len(mean) else ([sum(mean) / len(mean)], [sum(std) / len(std)])

    def initialize(self, model: Any) -> None:
        if self.pretrained:
            try:
                model.net.load_state_dict(self._timm_model(pretrained=True).state_dict())
            except Exception as error:  # The hub's client raises many kinds.
                raise fetch_failed(self.model, error) from error
            say(f"starting from the published weights of {self.model}, with a head for {len(self.classes)} classes")

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none", label_smoothing=self.label_smoothing)

    def predict(self, model: Any, batch: Any) -> dict[str, Any]:
        logits = model(batch[0]).float()
        ids = logits.argmax(1)
        names = [self.classes[index] for index in ids.tolist()]
        return {"classes": names, "class_ids": ids, "probabilities": logits.softmax(1), "logits": logits}

    def eval_step(self, model: Any, batch: Any) -> EvalOutput:
        predictions = self.predict(model, batch)
        return EvalOutput(F.cross_entropy(predictions["logits"], batch[1], reduction="none"), predictions, batch[1])

    def serving(self, model: Any, batch: Any) -> Serving:
        return Serving(model, [batch[0].contiguous()], inputs=["pixels"], outputs=["logits"])

    def build_metrics(self) -> dict[str, Any]:
        from torchmetrics import classification

        accuracy = classification.MulticlassAccuracy(len(self.classes), average="micro", validate_args=False)
        metrics = {"accuracy": _Of(accuracy, "class_ids")}
        if len(self.classes) == 2:
            metrics["auc"] = _Of(classification.BinaryAUROC(validate_args=False), "probabilities", 1)
        return metrics

    def read_data(self, path: str, role: Literal["train", "eval", "predict"], **options: Any) -> Any:
        warn_if_split(ImageSets(), path, options, role)
        images = self._decoded(lambda own: open_images(path, labelled=role != "predict", **{"encoding": own} | options))
        if role == "eval" and images.table and "split" not in options:
            say(f"the labels of {path} are from {images.table}")
        targets = None if role == "predict" else self._targets(images, path)
        dataset: Any
        if images.pixels is None:
            dataset = ImageFiles(images.files, targets, self.channels, self.size, self.pixel_range)
        else:
            pixels = _fitted(images.pixels, self.channels, self.size)
            dataset = TensorDataset(pixels) if targets is None else TensorDataset(pixels, targets)
        return Augmented(dataset, self.augment, self.size) if role == "train" and self.augment else dataset

    def input_columns(self, path: str, names: Sequence[str] | None) -> Mapping[str, Sequence[str]]:
        return self._decoded(lambda own: columns_of(path, names, own))

    def _decoded(self, read: Callable[[str | None], _Read]) -> _Read:
        """UTF-8 comes first, since it would pass for the training table's encoding."""
        if self.encoding:
            with contextlib.suppress(ConfigError):
                return read(None)
        return read(self.encoding)

    def prediction_aliases(self) -> Mapping[str, str]:
        return {"label": "classes"}

    def _targets(self, images: ImageSet, path: str) -> torch.Tensor:
        """Folders are matched by name. A number is a position among the classes, unless it is the name of one."""
        index = {name: at for at, name in enumerate(self.classes)}
        found = sorted(set(images.labels))
        if not images.files and not all(str(label) in index for label in found):
            index = {str(at): at for at in range(len(self.classes))}
        if unknown := [label for label in found if str(label) not in index]:
            raise ConfigError(f"{path} has the classes {some(unknown)}, which are not among {some(self.classes, 12)}")
        return torch.tensor([index[str(label)] for label in images.labels])

    def describe(self) -> dict[str, Any]:
        mean, std = self._normalization()
        return {
            "kind": "images",
            "settings": self.plain(),
            "labels": list(self.classes),
            "preprocessing": {
                "size": self.size,
                "channels": self.channels,
                "resize": "bilinear, to a square",
                "range": [0, 255],
                **({"pixel_range": list(self.pixel_range)} if self.pixel_range else {}),
                "inside_the_model": {"divide_by": 255, "mean": mean, "std": std},
            },
        }


def _fitted(pixels: torch.Tensor, channels: int, size: int) -> torch.Tensor:
    if pixels.shape[1] > channels:
        pixels = pixels.float().mean(1, keepdim=True).round().byte()
    if pixels.shape[2:] != (size, size):
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
    return pixels.expand(-1, channels, -1, -1)


class _Of(nn.Module):
    """A metric of one entry of the predictions."""

    def __init__(self, metric: Any, key: str, column: int | None = None) -> None:
        super().__init__()
        self.metric, self.key, self.column = metric, key, column

    def update(self, predictions: Mapping[str, torch.Tensor], targets: torch.Tensor) -> None:
        values = predictions[self.key]
        self.metric.update(values if self.column is None else values[:, self.column], targets)

    def per_example(self, predictions: Mapping[str, torch.Tensor], targets: torch.Tensor) -> Choice | Ranking:
        values = predictions[self.key]
        if self.column is None:
            return Choice(values, targets, self.metric.num_classes)
        return Ranking(values[:, self.column], targets)

    def compute(self) -> Any:
        return self.metric.compute()

    def reset(self) -> None:
        self.metric.reset()
