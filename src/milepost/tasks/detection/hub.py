"""A transformers detector's config as the string that a run keeps. Only `fetch` and `load_weights` use its name."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import torch

from milepost.errors import ConfigError, SettingError, require, some
from milepost.export.pretrained import quietly
from milepost.tasks.detection.settings import MASKED
from milepost.tasks.hugging_face import inert, reading
from milepost.tasks.published import timm_facts

_UNNORMALISED = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2")
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_BY_CLASS = re.compile("class|score_head")


def library(module: str = "") -> Any:
    require("scipy", "detr")  # For the matching in their losses.
    return require(f"transformers{module}", "detr")


def fetch(name: str) -> dict[str, Any]:
    """The setting `architecture`, and the size at which the model was trained, from a folder or the hub."""
    if not os.path.isdir(name) and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise SettingError("model", f"must be a folder or a name on the Hugging Face hub, and {name} is neither")
    with reading(name, "config"), quietly():
        _check_kind(library().PretrainedConfig.get_config_dict(name)[0])
        config = library().AutoConfig.from_pretrained(name, trust_remote_code=False)
    processor = {}
    with contextlib.suppress(OSError):  # A model that was saved by itself has none.
        processor = library().ImageProcessingMixin.get_image_processor_dict(name)[0]
    scaling = {key: processor.get(f"image_{key}") or values for key, values in _IMAGENET.items()}
    if not processor.get("do_normalize", config.model_type not in _UNNORMALISED):
        scaling = {"mean": [0.0] * 3, "std": [1.0] * 3}
    size = processor.get("size") or {}
    size = size if isinstance(size, dict) else {"shortest_edge": size, "longest_edge": processor.get("max_size")}
    sides = {"size": size.get("height") or size.get("shortest_edge"), "max_size": size.get("width")}
    if config.model_type in MASKED:
        sides["max_size"] = sides["max_size"] or size.get("longest_edge")
    architecture = json.dumps({"config": _inert(config.to_dict()), **scaling})
    return {"architecture": architecture, **{key: side for key, side in sides.items() if side}}


def _check_kind(values: dict[str, Any]) -> None:
    kinds = library(".models.auto.modeling_auto").MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES
    # Paddle's models of documents give maps of text, or an order of reading.
    if (kind := str(values.get("model_type"))) not in kinds or kind.startswith("pp_"):
        problem = f"its type is {kind!r}" if "model_type" in values else "it has no config.json with a model_type"
        raise SettingError("model", f"must be a detector that transformers has the code for, and {problem}")


def _inert(values: dict[str, Any]) -> dict[str, Any]:
    """A backbone that is only named would be looked for on the hub."""

    def check(part: dict[str, Any]) -> None:
        if part["model_type"] == "timm_backbone":
            timm_facts("architecture", part.get("backbone"))  # type: ignore[arg-type]
        elif part["model_type"] not in library(".models.auto.modeling_auto").MODEL_FOR_BACKBONE_MAPPING_NAMES:
            raise SettingError("model", f"has a part {part['model_type']!r}, which is no backbone")

    return {key: item for key, item in inert(values, check).items() if key != "backbone"}


def config_of(values: dict[str, Any], classes: Sequence[str] | None = None) -> Any:
    """For `classes`, or else for those that it was published with."""
    values = _inert(values)
    _check_kind(values)
    if classes:
        values |= {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
        values.pop("num_labels", None)
    with reading("the model", "architecture"), quietly():
        return library().AutoConfig.for_model(**values)


@torch.no_grad()
def load_weights(net: Any, name: str, values: dict[str, Any], classes: Sequence[str]) -> list[str]:
    """Returns the classes that the published head knows by name. They keep their rows of it."""
    with reading(name, "weights"), quietly():
        published, report = library().AutoModelForObjectDetection.from_pretrained(
            name, config=config_of(values), trust_remote_code=False, weights_only=True, output_loading_info=True
        )
    if report["missing_keys"]:
        raise ConfigError(f"the weights of {name} lack {some(sorted(report['missing_keys']))}")
    theirs = {str(label).casefold(): int(at) for at, label in published.config.id2label.items()}
    named = {at: theirs[label.casefold()] for at, label in enumerate(classes) if label.casefold() in theirs}
    count, own = published.config.num_labels, net.state_dict()
    rows = {at: at for at in range(count) if count == len(classes)} | named
    for key, tensor in published.state_dict().items():
        if _BY_CLASS.search(key) and tensor.ndim and (more := len(tensor) - count) == len(own[key]) - len(classes):
            kept = rows | {len(classes) + at: count + at for at in range(more)}  # Such as the row for no object.
            own[key][list(kept)] = tensor[list(kept.values())].to(own[key])
        else:
            own[key].copy_(tensor)
    return [classes[at] for at in named]
