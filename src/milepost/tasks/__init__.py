"""The built-in tasks."""

import importlib
from typing import Any

from milepost.run.checkpoints import Checkpoint
from milepost.run.exports import task_facts

BUILT_IN = {
    "detection": "milepost.tasks.detection.task:Detection",
    "tabular": "milepost.tasks.tabular.task:Tabular",
    "images": "milepost.tasks.images:ImageClassification",
    "language": "milepost.tasks.language:LanguageModelling",
    "text": "milepost.tasks.text:TextClassification",
}
"""The only classes that a run directory can name. They are imported when asked for."""

MAY_BE_FOLDER = "name or folder"
"""Annotates a setting that a config reads as a path where there is such a folder, and otherwise as a name."""


def built_in(kind: str) -> Any:
    module, _, name = BUILT_IN[kind].partition(":")
    return getattr(importlib.import_module(module), name)


def saved_task(checkpoint: Checkpoint) -> Any:
    """The built-in task that wrote a checkpoint, or None. Reading a run never imports code that the run names."""
    saved = task_facts(checkpoint)
    if (kind := saved["description"].get("kind")) not in BUILT_IN or saved["class"] != BUILT_IN[kind]:
        return None
    return built_in(kind).from_mapping(saved["description"]["settings"])
