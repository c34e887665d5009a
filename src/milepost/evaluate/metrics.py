"""The running totals of one evaluation: the loss, and the task's metrics."""

import functools
import inspect
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from milepost.data import nested
from milepost.data.identity import digest_code, digest_data
from milepost.errors import ConfigError
from milepost.evaluate import parts
from milepost.evaluate.columns import Columns, Key, joined
from milepost.evaluate.evidence import Evidence
from milepost.run.documents import digest
from milepost.run.references import digest_function
from milepost.runtime import devices
from milepost.spec.per_example import Part
from milepost.spec.task import EvalOutput, Task, as_sum
from milepost.state.preserve import reachable

_EXECUTION_ONLY = {"self", "validate_args", "compute_on_cpu", "sync_on_compute", "compute_with_cache", "compute_groups"}
_MOST_DEPTH = 6


class Tally:
    def __init__(self, task: Task, device: torch.device, *, with_metrics: bool, limit: int = 0) -> None:
        """Up to `limit` examples, it keeps each one's values."""
        built = task.build_metrics() if with_metrics else {}
        if not hasattr(built, "items"):
            raise ConfigError(f"build_metrics must return a dictionary of metrics by name, not {type(built).__name__}")
        self.metrics = dict(built.items())
        for name, metric in self.metrics.items():
            if name == "loss" or not isinstance(name, str):
                raise ConfigError(f"a metric cannot be named {name!r}")
            if missing := [method for method in ("update", "compute", "reset") if not hasattr(metric, method)]:
                raise ConfigError(f"the metric {name} has no {' or '.join(missing)}")
        for metric in _torchmetrics_in(self.metrics.values()):
            metric.sync_on_compute = metric._to_sync = metric.dist_sync_on_step = False  # It would wait for idle ranks.
        self._merged, self.unmerged = list(self.metrics), list[str]()
        self._device, self._limit = device, limit
        self._wide = devices.widest_float(device)
        self.reset()
        self.identity = {name: _identity(metric) for name, metric in self.metrics.items()}

    def reset(self) -> None:
        self.examples = 0
        self._sums: dict[str, Any] = {}
        self._count: Any = 0
        self.columns = Columns(self._limit)
        self._scores: dict[Key, tuple[str, Any]] = {}
        """The name in the result and the value, of each score that has been computed."""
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
        predictions = nested.map_leaves(_at_least_single, output.predictions) if self.metrics else None
        for name in self._merged:
            self.metrics[name].update(predictions, output.targets)
        if self.columns.takes(examples):
            if output.loss is not None and (part := parts.of_loss(output.loss, examples)):
                self.columns.add(("loss", "loss"), part)
            for name, metric in self.metrics.items():
                for key, part in parts.of_metric(name, metric, predictions, output.targets, examples).items():
                    self.columns.add((name, key), part)

    def update(self, names: Sequence[str], predictions: Any, targets: Any) -> None:
        if names:
            predictions = nested.map_leaves(_at_least_single, predictions)
            for name in names:
                self.metrics[name].update(predictions, targets)

    def share(self) -> None:
        """As one of several ranks. `add` then passes over `unmerged`, which need all the predictions in one place."""
        self._merged = [name for name, metric in self.metrics.items() if _merges(metric)]
        self.unmerged = [name for name in self.metrics if name not in self._merged]

    def state(self) -> dict[str, Any]:
        metrics = {name: self.metrics[name] for name in self._merged}
        states = {name: {key: getattr(metric, key) for key in metric._defaults} for name, metric in metrics.items()}
        return {"examples": self.examples, "count": self._count, "sums": self._sums, "metrics": states}

    def merge(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Become the tally of all these."""
        states = [nested.to_device(state, self._device) for state in states if state["examples"]]
        self.examples, self._count = (sum(state[key] for state in states) for key in ("examples", "count"))
        names = dict.fromkeys(name for state in states for name in state["sums"])
        self._sums = {name: sum(state["sums"].get(name, 0) for state in states) for name in names}
        for name in self._merged:
            metric = self.metrics[name]
            for key, reduce in metric._reductions.items():
                shares = [state["metrics"][name][key] for state in states]
                listed = [item for share in shares for item in share] if isinstance(shares[0], list) else None
                setattr(metric, key, reduce(torch.stack(shares)) if listed is None else listed)
            metric._update_count, metric._computed = len(states), None

    def compute(self) -> dict[str, Any]:
        """A metric that gives a dictionary adds each of its entries."""
        count = float(self._count)
        found: dict[str, Any] = {
            name: float(total) / count if count else math.nan for name, total in self._sums.items()
        }
        self._scores = {("loss", "loss"): ("loss", found.get("loss"))}
        for name, metric in self.metrics.items():
            value = nested.to_plain(metric.compute())
            for key, item in value.items() if isinstance(value, Mapping) else [(name, value)]:
                taken = key in found or (key != name and key in self.metrics)
                found[shown := f"{name}/{key}" if taken else key] = item[0] if _is_single(item) else item
                self._scores[name, key] = shown, found[shown]
        return found

    def evidence(self, states: Sequence[Mapping[str, Any]], labels: Any, *, in_turn: bool = True) -> Evidence:
        """After `compute`, from the state of every rank's `columns`."""
        found = Evidence()
        for metric in self.metrics.values():
            if callable(details := getattr(metric, "result_details", None)):
                found.details |= nested.to_plain(details())
        if self.examples > self._limit:
            if self._limit:
                found.notes.append(f"no intervals: there are more examples than per_example_limit, {self._limit:,}")
            return found
        try:
            self._add_intervals(found, joined(states, in_turn=in_turn), labels if isinstance(labels, list) else None)
        except MemoryError:  # The scores stand without them.
            return Evidence(details=found.details, notes=["no intervals: there was no memory to work them out"])
        return found

    def _add_intervals(self, found: Evidence, columns: Mapping[Key, Part], labels: list[Any] | None) -> None:
        numbers = {key: score for key, score in self._scores.items() if isinstance(score[1], int | float)}
        for key, part in columns.items():
            if key in numbers:
                found.add(*numbers[key], part, labels)
        for name, metric in self.metrics.items():
            if callable(getattr(metric, "resampled", None)) and (given := metric.resampled()):
                found.add_resampled({key: numbers[name, key] for key in given.draws if (name, key) in numbers}, given)


def _torchmetrics_in(metrics: Iterable[Any]) -> Iterator[Any]:
    if library := sys.modules.get("torchmetrics"):
        for metric in metrics:
            for item in (metric, *(reachable(metric) if hasattr(metric, "__dict__") else ())):
                modules = item.modules() if isinstance(item, torch.nn.Module) else ()
                yield from (part for part in modules if isinstance(part, library.Metric))


def _merges(metric: Any) -> bool:
    """Whether it is one torchmetrics metric whose states are all sums from zero, extremes or lists."""
    if [id(item) for item in _torchmetrics_in([metric])] != [id(metric)] or not metric._defaults:
        return False
    for key, default in metric._defaults.items():
        rule = getattr(metric._reductions[key], "__name__", None)
        allowed = ("dim_zero_cat", None) if isinstance(default, list) else ("dim_zero_max", "dim_zero_min")
        if rule not in allowed and (rule != "dim_zero_sum" or isinstance(default, list) or default.any()):
            return False
    return True


def _is_single(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], int | float)


def _at_least_single(leaf: Any) -> Any:
    """Autocast leaves outputs in half precision, in which a metric's own sums would lose count."""
    half = isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if half else leaf


def _identity(value: Any, depth: int = 0) -> Any:
    """A metric's class, the arguments that it kept from its constructor, its parts, and the user's code in it."""
    if value is None or isinstance(value, bool | int | float | str):
        return str(value)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return digest_data([value])
    if depth < _MOST_DEPTH and hasattr(value, "compute"):
        classes: Any = type(value).__mro__[:-1]
        names = {name for cls in classes for name in inspect.signature(cls.__init__).parameters} - _EXECUTION_ONLY
        kept = {name: getattr(value, name, getattr(value, f"_{name}", None)) for name in names}
        kept |= dict(value.named_children()) if isinstance(value, torch.nn.Module) else {}
        arguments = {name: _identity(item, depth + 1) for name, item in sorted(kept.items()) if item is not None}
        return {"class": type(value).__name__, "arguments": arguments, "code": digest_code([value])}
    if depth < _MOST_DEPTH and (inside := nested.children(value)) is not None:
        return digest([[str(key), _identity(item, depth + 1)] for key, item in inside.items()])
    if isinstance(value, functools.partial):
        return _identity([value.func, value.args, value.keywords], depth + 1)
    return digest_function(value) or getattr(value, "__name__", type(value).__name__)
