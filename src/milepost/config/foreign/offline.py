"""An importer's choice of backbone is only a stand-in, so a machine that cannot fetch it gets another."""

import contextlib
from pathlib import Path

from milepost.config import yaml_files
from milepost.config.nodes import Node
from milepost.errors import require
from milepost.run.directory import Run
from milepost.run.layout import CONFIG

FALLBACK = "resnet18"


def needs_fallback(config: Node, run: Run) -> bool:
    """A run that has begun keeps its backbone, whatever can be fetched today."""
    backbone, pretrained = config.get("task", "backbone"), config.get("task", "pretrained")
    if not backbone or backbone.place.startswith("-o") or backbone.value == FALLBACK:
        return False
    with contextlib.suppress(FileNotFoundError):
        saved = yaml_files.parse(yaml_files.decode(run.store.read(CONFIG), CONFIG), CONFIG, Path.cwd())
        if (before := saved.get("task", "backbone")) and before.value in (backbone.value, FALLBACK):
            return bool(before.value == FALLBACK)
    return not pretrained and not _can_fetch(backbone.value) and _can_fetch(FALLBACK)


def _can_fetch(name: str) -> bool:
    timm = require("timm", "vision")
    try:
        timm.create_model(name, pretrained=True)
    except Exception:  # noqa: BLE001  # The hub's client raises many kinds, and the task reports the cause if both fail.
        return False
    return True
