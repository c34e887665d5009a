"""What decides the course of training outside the optimizer, so that a resumed run can say what has changed."""

import platform
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from milepost.data.identity import digest_code
from milepost.evaluate import traces
from milepost.runtime import devices
from milepost.spec.task import Task

Facts = Mapping[str, Mapping[str, Any]]

_DATA_CONTENT = ("examples", "content", "weights")


def gather_facts(
    task: Task,
    model: nn.Module,
    device: torch.device,
    settings: Mapping[str, Any],
    *,
    ranks: int,
    distribute: str,
    hooks: Collection[Any] = (),
) -> dict[str, Mapping[str, Any]]:
    program = traces.of_training(task, model, hooks)
    return {
        "settings": settings,
        "data": {},
        "task": task.recorded_settings(),
        "code": digest_code([task, *model.modules()]),
        "program": {"digest": program.digest},
        "numbers": program.numbers,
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


def moved(then: Facts, now: Facts, group: str) -> dict[str, str]:
    """What only one of them has recorded does not count."""
    old, new = then.get(group, {}), now.get(group, {})
    changed = (key for key in new if key in old and old[key] != new[key])
    return {key: f"{key} from {_shown(old[key])} to {_shown(new[key])}" for key in changed}


def _shown(value: Any) -> str:
    return f"{value[0] if isinstance(value, list) and len(value) == 1 else value!s:.80}"


def changes(then: Facts, now: Facts) -> list[str]:
    """One sentence for each kind of change. Empty if training goes on exactly as it would have."""

    found = []
    if settings := moved(then, now, "settings") | moved(then, now, "task"):
        found.append(f"settings changed, and apply from here on: {', '.join(settings.values())}")
    if data := moved(then, now, "data"):
        found.append(f"the training data changed: {data.get('examples') or 'it has the same size, but other content'}")
    if (code := moved(then, now, "code")) and "python" not in moved(then, now, "stack"):  # It is bytecode.
        found.append(f"the code of {', '.join(sorted(code))} changed")
    if stack := moved(then, now, "stack"):
        found.append(f"results may differ in the last bits from an unbroken run's: {', '.join(stack.values())}")
    return found
