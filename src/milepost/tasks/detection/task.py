"""The `detection` task."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from milepost.datasets.detection import DetectionOptions, open_detections, open_unlabelled
from milepost.datasets.detection.layouts import DetectionSets
from milepost.datasets.splits import warn_if_split
from milepost.errors import ConfigError, some
from milepost.notices import say, warn
from milepost.settings import hints
from milepost.spec.serving import Serving
from milepost.spec.task import ConfigData, EvalOutput, Loss, Role, overrides
from milepost.tasks.base import BuiltInTask
from milepost.tasks.detection.detector import Found
from milepost.tasks.detection.from_torchvision import Torchvision
from milepost.tasks.detection.outputs import BoxOutputs
from milepost.tasks.detection.settings import NAMED, DetectionSettings
from milepost.tasks.published import fetch_failed, timm_facts

_SAMPLED_IMAGES = 200
_LOW_THRESHOLD = 0.005
"""AP counts unlikely boxes too, and these detectors' scores stay low for long."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Detection(DetectionSettings, BuiltInTask, BoxOutputs):
    """A batch is a list of resized images of bytes, and a list of targets. For a detector of your own, subclass it."""

    evaluation_settings = (
        "score_threshold",
        "nms_threshold",
        "max_detections",
        "metric",
        "map_type",
        "iou_threshold",
        "classwise",
        "num_classes",
    )
    config_data = ConfigData(
        options=hints(DetectionOptions), several_paths=True, eval_fraction=0.2, sets=DetectionSets()
    )
    usual_model = "yolo"
    shaping = ("model", "strides")

    @classmethod
    def recommended(cls, given: Mapping[str, Any], path: Any, **options: Any) -> dict[str, Any]:
        if (model := given.get("model", "yolo")) != "yolo":
            return {"score_threshold": _LOW_THRESHOLD} if model == "rt_detr" or model not in NAMED else {}
        return {
            "model": "yolo",
            "head_convs": 1,
            "frozen_stages": 2 if given.get("pretrained", True) else 0,
            "score_threshold": _LOW_THRESHOLD,
            "nms_threshold": 0.6,
        }

    @classmethod
    def infer(cls, given: Mapping[str, Any], path: Any, **options: Any) -> dict[str, Any]:
        """`given`, with the classes and their ids from the training data, and a transformers detector's config."""
        if "/" in (name := str(given.get("model"))) and not given.get("architecture"):
            from milepost.tasks.detection import hub

            fetched = hub.fetch(name)
            given = {**({"architecture": fetched["architecture"]} if "size" in given else fetched), **given}
        if given.get("classes") and given.get("category_ids"):
            return dict(given)
        reading = DetectionOptions.from_mapping(options)
        found = open_detections(path, reading, images=False)
        if options.get("edition", 1) > 1 and "pixel_range" not in given:
            with contextlib.suppress(ConfigError):  # Reading the whole set reports all its errors together.
                sample = dataclasses.replace(reading, every=max(reading.every, len(found) // _SAMPLED_IMAGES))
                given = {**given, "pixel_range": open_detections(path, sample).range_of_pixels()}
        if named := given.get("classes"):
            found = found.matched_to(named, range(1, len(named) + 1))
        say(f"{len(found):,} training images with {len(found.boxes):,} boxes of the classes {some(found.classes, 12)}")
        return {
            **given,
            "classes": list(found.classes),
            "category_ids": given.get("category_ids") or list(found.class_ids),
        }

    def defaults(self) -> dict[str, Any]:
        first = {
            "max_epochs": 12,
            "batch_size": 4,
            "eval_batch_size": 4,
            "optimizer": {"name": "adamw", "lr": 1e-3, "weight_decay": 0.05, "fused": True},
            "schedule": {"name": "cosine", "warmup_fraction": 0.1},
            "metric": "AP" if self.metric == "coco" else "mAP",
        }
        if self._users_own or not (self.is_transformer or self.model == "yolo"):
            return first
        own = {"name": "muon_adamw", "lr": 3e-3, "weight_decay": 0.05, "fused": True, "muon_limit": 256}
        if self.is_transformer:
            slower = self.pretrained and self.published.get("config", {}).get("model_type") != "yolos"
            own = {"name": "adamw", "lr": 2e-4, "weight_decay": 1e-4, "fused": True}
            own |= {"lr_factors": {"*backbone*": 0.1}} if slower else {}
        clipped = {"clip_norm": 0.1} if self.is_transformer else {}
        return first | {"optimizer": own, "ema_decay": 0.99, "in_pairs": True} | clipped

    def needs_sync_bn(self) -> bool:
        return self.norm_type == "sync_bn"

    def distilled_features(self) -> Sequence[str]:
        return ("net.backbone",)

    def _normalization(self) -> tuple[list[float], list[float]]:
        facts = self.published or timm_facts("backbone", self.backbone)
        return list(facts.get("mean", [0.5] * 3)), list(facts.get("std", [0.5] * 3))

    def build_detector(self) -> nn.Module:
        """Override it for your own. Like torchvision's, that takes images from 0 to 1 and labels from 1."""
        from milepost.tasks.detection import architectures

        return architectures.build(self, *self._normalization()).to(memory_format=torch.channels_last)

    @property
    def _users_own(self) -> bool:
        return overrides(self, "build_detector", Detection)

    def build_model(self) -> nn.Module:
        from milepost.tasks.detection import architectures, from_transformers, yolo

        if self._users_own:
            return Torchvision(self.build_detector(), 1)
        if self.is_transformer:
            return from_transformers.Transformer(self, *self._normalization())
        if self.model == "yolo":
            return yolo.Yolo(self, *self._normalization()).to(memory_format=torch.channels_last)
        shared = ("backbone", "rpn.head" if self.model == "faster_rcnn" else "head")
        return Torchvision(self.build_detector(), architectures.first_label(str(self.model)), shared)

    def initialize(self, model: Any) -> None:
        from milepost.tasks.detection import backbones, hub

        if self._users_own:
            return
        if not self.pretrained:
            if self.norm_type == "frozen":
                warn("norm_type is frozen and the backbone is not pretrained, so nothing in it is normalised")
            return
        if self.published:
            known = hub.load_weights(model.net, str(self.model), self.published["config"], self.classes)
            head = f"a new head for {len(self.classes)} classes{f', which knows {some(known)}' * bool(known)}"
            say(f"starting from the published weights of {self.model}, with {head}")
            return
        try:
            published = backbones.stages(self.backbone, self.strides_in_use, pretrained=True)
        except Exception as error:  # The hub's client raises many kinds.
            raise fetch_failed(self.backbone, error) from error
        model.body.load_state_dict({name: published.state_dict()[name] for name in model.body.state_dict()})
        say(f"starting from the published weights of {self.backbone}, with a new head for {len(self.classes)} classes")

    def shard_units(self, model: Any) -> Sequence[nn.Module]:
        return ()  # Test mode runs once for each image, and the ranks have unequally many.

    def loss(self, model: Any, batch: Any) -> Loss:
        return _summed([model.losses(*batch)], len(batch[0]))

    def predict(self, model: Any, batch: Any) -> list[dict[str, Any]]:
        return list(map(self._named, model(batch[0]), batch[1]))

    def _named(self, found: Found, target: Mapping[str, Any]) -> dict[str, Any]:
        labels = found["labels"].tolist()
        if labels and not 0 <= min(labels) <= max(labels) < len(self.classes):
            raise ConfigError(f"the detector's labels must be from 1 to {len(self.classes)}, with 0 for the background")
        return {
            "image_id": target["image_id"],
            "boxes": found["boxes"].float() / target["scale"].repeat(2),
            "scores": found["scores"].float(),
            "class_ids": found["labels"],
            "classes": [self.classes[label] for label in labels],
            "category_ids": [target["category_ids"][label] for label in labels],
        }

    def eval_step(self, model: Any, batch: Any) -> EvalOutput:
        losses, found = zip(*model.scored(*batch), strict=True)
        loss = None
        if losses[0]:  # An exported detector gives boxes alone.
            each = torch.stack([torch.stack(list(image.values())).sum() for image in losses])
            loss = dataclasses.replace(_summed(losses, 1), each=each)
        return EvalOutput(loss, list(map(self._named, found, batch[1])), batch[1])

    def probe(self, model: Any, batch: Any) -> Any:
        if self._users_own:
            return model.losses(*batch)
        return [model.raw(image, target["boxes"]) for image, target in zip(*batch, strict=True)]

    def serving(self, model: Any, batch: Any) -> Serving:
        from milepost.tasks.detection.serving import DetectorServing

        # What `resized` does, for a reader who has only the metadata.
        resize: dict[str, float]
        if self.is_ssd or self.stretch or not self.takes_any_shape:
            resize = dict(zip(("width", "height"), self.resized(1, 1, self.size), strict=True))
        else:
            resize = {"short_side": self.size, "longest_side": self.max_size or self.size * 5 / 3}
        return DetectorServing(model, [batch[0]], facts={"resize_to": resize})

    def build_metrics(self) -> dict[str, Any]:
        from milepost.tasks.detection.scores import DetectionScores

        settings = {
            key: getattr(self, key) for key in ("metric", "map_type", "iou_threshold", "classwise", "max_detections")
        }
        return {"scores": DetectionScores(list(self.classes), **settings)}

    def read_data(self, path: Any, role: Role, **options: Any) -> Any:
        from milepost.tasks.detection.examples import Examples

        given = DetectionOptions.from_mapping(options)
        warn_if_split(DetectionSets(), path, options, role)
        if role == "predict":
            annotations = open_unlabelled(path, given)
        else:
            annotations = open_detections(path, given).matched_to(self.classes, self.category_ids)
            for problem in () if given.split and given.split[0] else annotations.problems:  # Both parts have them all.
                warn(problem)
        return Examples(self, dataclasses.replace(annotations, pixel_range=self.pixel_range), role)

    def describe(self) -> dict[str, Any]:
        mean, std = self._normalization()
        keys = ("size", "max_size", "stretch", "score_threshold", "nms_threshold", "max_detections")
        return {
            "kind": "detection",
            "settings": self.plain(),
            "labels": list(self.classes),
            "category_ids": list(self.category_ids),
            "preprocessing": {
                **{key: getattr(self, key) for key in keys},
                "resize": "bilinear with antialiasing, upright by the EXIF tag",
                "range": [0, 255],
                **({"pixel_range": list(self.pixel_range)} if self.pixel_range else {}),
                "inside_the_model": {"divide_by": 255} | ({} if self._users_own else {"mean": mean, "std": std}),
            },
        }


def _summed(losses: Sequence[Mapping[str, torch.Tensor]], images_each: int) -> Loss:
    """A detector's losses are means. Counted by images, they merge over micro-batches and ranks."""
    parts = {f"loss/{name}": torch.stack([each[name] for each in losses]).sum() * images_each for name in losses[0]}
    return Loss(torch.stack(list(parts.values())).sum(), len(losses) * images_each, parts)
