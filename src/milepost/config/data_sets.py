"""The `data` section: where each set is, and how it becomes an `input_fn`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from milepost.config import user_code
from milepost.config.nodes import Node, typed
from milepost.data.batches import Batches
from milepost.datasets.arrays import read_arrays
from milepost.datasets.tokenized import Tokenized
from milepost.errors import ConfigError, SettingError, did_you_mean
from milepost.settings import validate
from milepost.spec.task import Role, Task, overrides


@dataclass(frozen=True)
class DataSet:
    path: Any
    """A file or folder for the task to read, or `file.py:function`, which returns a dataset.

    Or a list of files, for a task whose `config_data` allows that.
    """
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = [f"{key} {self.options[key]}" for key in ("subset", "split", "labels") if key in self.options]
        return f"{self.path} ({', '.join(parts)})" if parts else str(self.path)

    def plain(self) -> Any:
        return {"path": self.path, **self.options} if self.options else self.path

    def reader(self, task: Task, role: Role) -> Callable[[], Any]:
        if user_code.names_code(self.path):
            function = user_code.resolve(self.path)
            return functools.partial(user_code.call, function, self.path, **self.options)
        if overrides(task, "read_data"):
            read = functools.partial(task.read_data, self.path, role, **self.options)
            return functools.partial(user_code.call, read, f"reading {self.path}")
        return functools.partial(read_arrays, self.path)


def data_set(node: Node, key: str, task: type[Task]) -> DataSet:
    entries = node.entries(key) if isinstance(node.value, dict) else {"path": node}
    where = entries.pop("path", node)
    several = isinstance(where.value, list) and task.config_data.several_paths
    paths = [item.as_path() for item in (where.value if several else [where])]
    path = paths if several else paths[0]
    if not paths or not all(isinstance(item, str) and item for item in paths):
        raise ConfigError(f"{key} must be a path, or a mapping with a `path` ({node.place})")
    known = task.config_data.options
    if known is None and not user_code.names_code(path) and task.read_data is Task.read_data:
        known = {}
    for name in entries:
        if known is not None and name not in known:
            raise SettingError(
                f"{key.removeprefix('data.')}.{name}", "is not a setting", did_you_mean(name, ["path", *known])
            )
    return DataSet(path, {name: typed(option, (known or {}).get(name, Any)) for name, option in entries.items()})


def eval_batch_size(task: Task) -> int:
    return int(task.config_defaults().get("eval_batch_size", 256))


def input_fn(
    read: Callable[[], Any], batching: Mapping[str, Any], *, training: bool = False, in_pairs: bool = False
) -> Callable[[], Batches]:
    """`in_pairs` is for models with BatchNorm, which cannot train on a last batch of one example."""
    # The settings are checked now, where an error can still name their line.
    Batches([None], **{**batching, "group_by_length": False})
    validate("group_by_length", bool, batching.get("group_by_length", False))
    return functools.partial(_batches, read, batching, training, in_pairs)


def _batches(read: Callable[[], Any], batching: Mapping[str, Any], training: bool, in_pairs: bool) -> Batches:
    dataset = read()
    if isinstance(dataset, Batches | DataLoader):
        raise ConfigError(f"a config's data must be a dataset, not a {type(dataset).__name__}: the config batches it")
    whole, size = Batches(dataset), batching["batch_size"]
    defaults = {}
    if training and whole.indexable:
        defaults = {"shuffle": True, "drop_last": in_pairs and whole.examples > size and whole.examples % size == 1}
        defaults["group_by_length"] = isinstance(dataset, Tokenized)
    return Batches(dataset, collate_fn=getattr(dataset, "collate_fn", None), **{**defaults, **batching})
