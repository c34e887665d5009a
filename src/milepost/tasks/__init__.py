"""The built-in tasks."""

import importlib
from typing import Any

BUILT_IN = {"images": "milepost.tasks.images:ImageClassification"}
"""The only classes that a run directory can name. They are imported when asked for."""


def built_in(kind: str) -> Any:
    module, _, name = BUILT_IN[kind].partition(":")
    return getattr(importlib.import_module(module), name)
