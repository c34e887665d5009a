"""What decides the course of training outside the optimizer, so that a resumed run can say what has changed."""

import platform
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from milepost.data.identity import digest_code
from milepost.runtime import devices
from milepost.spec.task import Task

Facts = Mapping[str, Mapping[str, Any]]

_DATA_CONTENT = ("examples", "content", "weights")


def gather_facts(
    task: Task, model: nn.Module, device: torch.device, settings: Mapping[str, Any], *, ranks: int, distribute: str
) -> dict[str, Mapping[str, Any]]:
    return {
        "settings": settings,
        "data": {},
        "task": task.recorded_settings(),
        "code": digest_code([task, *model.modules()]),
        "stack": {
            **devices.stack(device),
            "python": ".".join(platform.python_version_tuple()[:2]),
            "ranks": ranks,
            "distribute": distribute,
        },
    }


def with_data(facts: Facts, data: Mapping[str, Any]) -> Facts:
    """`data` is a source's description."""
    batching = {("data seed" if key == "seed" else key): item for key, item in data.items() if key not in _DATA_CONTENT}
    content = {key: item for key, item in data.items() if key in _DATA_CONTENT}
    return {**facts, "settings": {**facts["settings"], **batching}, "data": content}


def changes(then: Facts, now: Facts) -> list[str]:
    """One sentence for each kind of change. Empty if training goes on exactly as it would have."""

    def moved(group: str) -> dict[str, str]:
        old, new = then[group], now[group]
        return {
            key: f"{key} from {old[key]!s:.80} to {new[key]!s:.80}"
            for key in new
            if key in old and old[key] != new[key]
        }

    found = []
    if settings := moved("settings") | moved("task"):
        found.append(f"settings changed, and apply from here on: {', '.join(settings.values())}")
    if data := moved("data"):
        found.append(f"the training data changed: {data.get('examples') or 'it has the same size, but other content'}")
    if (code := moved("code")) and "python" not in moved("stack"):  # Bytecode differs between versions of Python.
        found.append(f"the code of {', '.join(sorted(code))} changed")
    if stack := moved("stack"):
        found.append(f"results may differ in the last bits from an unbroken run's: {', '.join(stack.values())}")
    return found
