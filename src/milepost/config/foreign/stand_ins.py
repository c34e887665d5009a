"""An importer's network is only a stand-in. Trained weights keep theirs, and one that cannot be fetched gives way."""

import contextlib
from pathlib import Path

from milepost.config import yaml_files
from milepost.config.foreign.paddle import FAMILIES
from milepost.config.nodes import Node
from milepost.config.recommending import settings_at, start_of
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.layout import CONFIG
from milepost.tasks.published import can_fetch

FALLBACK = "resnet18"


def _saved(run: Run | None, key: str) -> object:
    with contextlib.suppress(FileNotFoundError):
        text = yaml_files.decode(run.store.read(CONFIG), CONFIG) if run else ""
        if found := text and yaml_files.parse(text, CONFIG, Path.cwd()).get("task", key):
            return found.value
    return None


def needs_fcos(config: Node, run: Run | None, like: Checkpoint | None) -> bool:
    model, start = config.get("task", "model"), like or start_of(config)
    if not model or model.value not in FAMILIES.values():
        return True
    trained = _saved(run, "model") or (start and settings_at(start, "detection").get("model"))
    return trained == "fcos" and not model.place.startswith("-o")


def needs_fallback(config: Node, run: Run) -> bool:
    backbone, pretrained = config.get("task", "backbone"), config.get("task", "pretrained")
    if not backbone or backbone.place.startswith("-o") or backbone.value == FALLBACK:
        return False
    if (before := _saved(run, "backbone")) in (backbone.value, FALLBACK):
        return before == FALLBACK
    return not pretrained and not can_fetch(backbone.value) and can_fetch(FALLBACK)
