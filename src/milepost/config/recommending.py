"""A built-in task's settings where a new run's config is silent: today's, but for what trained weights decide."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from milepost.config.data_sets import DataSet
from milepost.config.nodes import Node
from milepost.errors import MilepostError
from milepost.notices import muted
from milepost.run.checkpoints import Checkpoint
from milepost.run.exports import task_facts
from milepost.run.locate import locate
from milepost.tasks import BUILT_IN, built_in


def recommended(
    kind: str, given: Mapping[str, Any], data: DataSet, config: Node, like: Checkpoint | None
) -> dict[str, Any]:
    cls = built_in(kind)
    start = like or start_of(config)
    distill = config.get("slim", "distill")
    source = start or (distill and distill.expanded("teacher").get("teacher"))
    trained = settings_at(source, kind) if source and cls.shaping else {}
    if start and not trained:  # Nothing says what these weights fit, so the class's own defaults stand.
        return {}
    # A teacher decides only for a student that may be of its own kind.
    model = given.get("model", trained.get("model") if start else None)
    fits = trained and trained["model"] in ([model] if model else [cls.model, cls.usual_model])
    fixed = {key: trained.get(key) for key in cls.shaping if fits and key not in given}
    found = cls.recommended({**fixed, **given}, data.path, **data.options) | fixed
    return {key: item for key, item in found.items() if not (start and key == "frozen_stages")}


def as_tuned(recipe: Mapping[str, Any], config: Node) -> Mapping[str, Any]:
    """A rate with no optimizer's name is AdamW's, and a decay with no schedule's name is a cosine's."""
    tuned = dict(recipe)
    optimizer, schedule = (dict(recipe.get(key) or {}) for key in ("optimizer", "schedule"))

    def sets(section: str, *keys: str) -> bool:
        return not config.get("train", section, "name") and any(config.get("train", section, key) for key in keys)

    if optimizer.get("name") == "muon_adamw" and sets("optimizer", "lr"):
        tuned["optimizer"] = {key: item for key, item in optimizer.items() if key != "muon_limit"} | {"name": "adamw"}
    if schedule.get("name") == "constant":
        if any(config.get("train", "schedule", key) for key in ("warmup_epochs", "warmup_fraction")):
            schedule.pop("warmup_steps", None)
        tuned["schedule"] = schedule | ({"name": "cosine"} if sets("schedule", "final_factor", "period") else {})
    return tuned


def start_of(config: Node) -> Node | None:
    named = (config.get("slim", "original"), config.get("train", "pretrain_weights"))
    return next((node for node in named if node and node.value), None)


def settings_at(place: Node | Checkpoint, kind: str) -> Mapping[str, Any]:
    with contextlib.suppress(MilepostError, OSError), muted(True):  # Whoever loads the weights says what is wrong.
        if isinstance(place, Node):
            place = locate(re.sub(r"/[^/]+\.safetensors$", "", str(place.as_path())))
        facts = task_facts(place)
        if facts["class"] == BUILT_IN[kind]:
            return dict(facts["description"]["settings"])
    return {}
