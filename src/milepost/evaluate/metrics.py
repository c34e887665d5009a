"""The running totals of one evaluation: the loss, and the task's metrics."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

from milepost.data import nested
from milepost.data.identity import digest_code, digest_data
from milepost.errors import ConfigError
from milepost.spec.task import EvalOutput, Task, as_sum

_EXECUTION_ONLY = ("validate_args", "compute_on_cpu", "sync_on_compute", "dist_sync_on_step", "compute_with_cache")


class Tally:
    def __init__(self, task: Task, device: torch.device, *, with_metrics: bool) -> None:
        built = task.build_metrics() if with_metrics else {}
        if not hasattr(built, "items"):
            raise ConfigError(f"build_metrics must return a dictionary of metrics by name, not {type(built).__name__}")
        self.metrics = dict(built.items())
        for name, metric in self.metrics.items():
            if name == "loss" or not isinstance(name, str):
                raise ConfigError(f"a metric cannot be named {name!r}")
            if missing := [method for method in ("update", "compute", "reset") if not hasattr(metric, method)]:
                raise ConfigError(f"the metric {name} has no {' or '.join(missing)}")
        self._device = device
        self._wide = torch.float32 if device.type == "mps" else torch.float64
        self.identity = {name: _identity(metric) for name, metric in self.metrics.items()}
        self.reset()

    def reset(self) -> None:
        self.examples = 0
        self._sums: dict[str, Any] = {}
        self._count: Any = 0
        for metric in self.metrics.values():
            metric.reset()
            if isinstance(metric, torch.nn.Module):
                metric.to(self._device)

    def add(self, output: EvalOutput, examples: int) -> None:
        self.examples += examples
        if output.loss is not None:
            loss = as_sum(output.loss, examples)
            self._count = self._count + (
                loss.count.to(self._wide) if isinstance(loss.count, torch.Tensor) else loss.count
            )
            for name, total in {"loss": loss.total, **loss.parts}.items():
                self._sums[name] = self._sums.get(name, 0) + total.to(self._wide)
        if self.metrics:
            predictions = nested.map_leaves(_at_least_single, output.predictions)
            for metric in self.metrics.values():
                metric.update(predictions, output.targets)

    def compute(self) -> dict[str, Any]:
        """A metric that gives a dictionary adds each of its entries."""
        count = float(self._count)
        found: dict[str, Any] = {
            name: float(total) / count if count else math.nan for name, total in self._sums.items()
        }
        for name, metric in self.metrics.items():
            value = nested.to_plain(metric.compute())
            for key, item in value.items() if isinstance(value, Mapping) else [(name, value)]:
                taken = key in found or (key != name and key in self.metrics)
                found[f"{name}/{key}" if taken else key] = item[0] if _is_single(item) else item
        return found


def _is_single(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], int | float)


def _at_least_single(leaf: Any) -> Any:
    """Autocast leaves outputs in half precision, in which a metric's own sums would lose count."""
    half = isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if half else leaf


def _identity(metric: Any) -> dict[str, Any]:
    """A metric's class, the arguments that it kept from its constructor, and its code if that is the user's."""
    classes: Any = type(metric).__mro__[:-1]
    names = {name for cls in classes for name in inspect.signature(cls.__init__).parameters}
    arguments: dict[str, Any] = {}
    for name in sorted(names - {"self", *_EXECUTION_ONLY}):
        value = getattr(metric, name, None)
        if isinstance(value, bool | int | float | str | tuple):
            arguments[name] = str(value) if not isinstance(value, tuple) else digest_data([value])
        elif isinstance(value, torch.Tensor):
            arguments[name] = digest_data([value])
        elif hasattr(value, "compute"):
            arguments[name] = _identity(value)
    return {"class": type(metric).__name__, "arguments": arguments, "code": digest_code([metric])}
