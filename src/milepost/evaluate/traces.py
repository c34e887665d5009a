"""What a metric, a task or a score function computes with, where that is torch's: tensors, modules and data sets."""

import contextlib
import dataclasses
import inspect
import re
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils import data as torch_data

from milepost.data.batching import Batching, adopt, reading_of
from milepost.data.identity import digest_tensor
from milepost.data.opening import open_source
from milepost.errors import explain
from milepost.notices import warn
from milepost.run import documents, references
from milepost.run.bytecode import uses_of
from milepost.run.references import Trace
from milepost.spec.task import Task

_SCORING = ("loss", "predict", "targets", "eval_step")
_SETTINGS = (bool, int, float, str, tuple)
_EXECUTION = {"self", "kwargs", "args", "validate_args", "training"}
_HOW = re.compile("compute|sync|distributed|process_group")


def of_metrics(metrics: Any) -> Trace:
    return references.trace(metrics, _special)


def of_task(task: Task, hooks: Collection[Any] = ()) -> Trace:
    """With the hooks that may change a batch or the model. The task's state is each checkpoint's, and is left out."""
    calls = (getattr(hook, name) for hook in hooks for name in ("start", "before_step"))
    uses = ((call, uses_of(call.__code__)) for call in calls if references.digest_function(call))
    acting = [call for call, own in uses if ".batch" in own.assigned or ".model" in own.read]
    root = [_methods(task, *_SCORING), repr(task.recorded_settings()), *acting]
    return references.trace(root, _special, writers=[task])


def of_training(task: Task, model: nn.Module, hooks: Collection[Any] = (), *, everything: bool = False) -> Trace:
    """The loss and the model, apart from their tensors."""
    modules: list[Any] = []
    for module in model.modules():
        public = {key: item for key, item in vars(module).items() if key[0] != "_" and key != "training"}
        if references.is_users_own(type(module).__module__):
            modules += [type(module), types.SimpleNamespace(**public)]
        else:
            modules.append(repr([type(module), *(item for item in public.items() if type(item[1]) in _SETTINGS)]))
    found = references.trace(
        [_methods(task, "loss", "train_step"), modules], _special, writers=[task, *hooks], everything=everything
    )
    libraries = (module for module in model.modules() if not references.is_users_own(type(module).__module__))
    named = {item for module in libraries for item in vars(module).items() if type(item[1]) is float}
    numbers: dict[str, list[float]] = {
        "the model's dropout": sorted({value for name, value in named if name == "p" or "drop" in name}),
        "the model's momentum": sorted(value for name, value in named if name == "momentum"),
        "the number of frozen parameters": [sum(not item.requires_grad for item in model.parameters())],
    }
    return dataclasses.replace(found, numbers=numbers | dict(found.numbers))


def _methods(task: Task, *names: str) -> list[Any]:
    tasks = [task, *(item for item in vars(task).values() if isinstance(item, Task))]  # One may wrap another.
    return [getattr(each, name) for each in tasks for name in names]


class TracedFunction:
    """A score function, with what it referred to at one moment: before training or resuming changed any of that."""

    def __init__(self, function: Callable[..., Any], ignoring: Collection[Any] = ()) -> None:
        self.__wrapped__, self._data = function, list[Batching]()
        self.trace = references.trace(function, lambda value: self._data_set(value) or _special(value), ignoring)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.__wrapped__(*arguments, **named)

    def _data_set(self, value: Any) -> Any:
        if isinstance(value, torch_data.DataLoader):
            found = adopt(value) or reading_of(value)
        elif isinstance(value, Batching):
            found = value
        elif isinstance(value, torch_data.Dataset) or type(value).__module__ == "datasets.arrow_dataset":
            found = Batching(value, collate_fn=list) if hasattr(value, "__len__") else None
        else:
            return None
        if not (found and found.indexable and found.examples):
            return [getattr(value, "dataset", None)]
        self._data.append(found)
        return [found.examples, found.collate_fn]

    def data_digest(self, seed: int) -> str:
        """It takes a pass over each data set."""
        found = []
        for batches in self._data:
            try:
                source = open_source(lambda own=batches: own, seed=seed, role="the data")  # type: ignore[misc]
                with contextlib.closing(source):
                    found.append(source.identity(None)["exact"])
            except Exception as error:  # noqa: BLE001  # The function may read it in a way of its own.
                kind = type(batches.dataset).__name__
                warn(f"a change in a score function's {kind} would go unnoticed: {explain(error)}")
        return documents.digest(found)


def _special(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return "trained" if value.requires_grad or isinstance(value, nn.Parameter) else digest_tensor(value)
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, torch.device | torch.Generator):
        return type(value).__name__
    if not isinstance(value, nn.Module):
        return None
    library = sys.modules.get("torchmetrics")
    if library and isinstance(value, library.Metric | library.MetricCollection):
        return [type(value).__name__, *_arguments(value), *value.buffers(recurse=False), *value.children()]
    if next(value.parameters(), None) is not None:  # It may be the model in training, or its average.
        return type(value).__name__
    public = {key: item for key, item in vars(value).items() if key[0] != "_" and key not in _EXECUTION}
    return [type(value).__name__, *sorted(public.items()), *value.buffers(recurse=False), *value.children()]


def _arguments(metric: Any) -> list[tuple[str, Any]]:
    """A constructor's arguments, or all that it has set where it keeps one of them under another name."""
    if type(metric).__module__.startswith("milepost."):
        return []
    given = inspect.signature(type(metric).__init__).parameters.keys() - _EXECUTION
    names = given if all(hasattr(metric, name) for name in given) else (key for key in vars(metric) if key[0] != "_")
    left_out = {*getattr(metric, "_defaults", ()), *_EXECUTION}
    return [(name, getattr(metric, name)) for name in sorted(names) if name not in left_out and not _HOW.search(name)]
