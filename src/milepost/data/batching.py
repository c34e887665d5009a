"""How a dataset becomes batches."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch.utils import data as torch_data

from milepost.errors import SettingError
from milepost.settings import Count, Settings, Whole


@dataclass(frozen=True, eq=False)
class Batching(Settings):
    """The settings of `Batches`, which are all that the sources need."""

    dataset: Any = field(repr=False)
    batch_size: Count | None = 32
    """Examples per update, over all ranks."""
    _: KW_ONLY
    shuffle: bool = False
    workers: Whole = 0
    """Processes that read and augment. Their number never changes what is read."""
    micro_batches: Count = 1
    """Split each batch into this many forward and backward passes. The update is that of the whole batch."""
    collate_fn: Callable[..., Any] | None = None
    drop_last: bool = False
    """Leave out an epoch's short last batch in training. Evaluation never leaves anything out."""
    weights: Any = field(default=None, repr=False)
    """One sampling weight per example. Training then draws each epoch with replacement."""
    group_by_length: Any = field(default=False, repr=False)
    """Each example's length, or True for the dataset's `lengths`. Training then batches examples of like length."""
    seed: Whole | None = None
    """By default, the run's."""
    worker_init_fn: Callable[..., Any] | None = None
    start_method: Literal["fork", "spawn", "forkserver"] | None = None
    """Of the workers. By default, `multiprocessing`'s."""
    per_rank: bool = False
    """The stream is this rank's own share of the data. Otherwise every rank has all of it, and takes its part."""

    def check(self) -> None:
        if self.batch_size and self.micro_batches > self.batch_size:
            raise SettingError("micro_batches", f"must not exceed batch_size, which is {self.batch_size}")
        if not self.indexable:
            if not hasattr(self.dataset, "__iter__") or isinstance(self.dataset, str | bytes):
                raise SettingError("dataset", f"must be indexable or iterable, not {type(self.dataset).__name__}")
            for name in ("shuffle", "workers", "weights", "group_by_length"):
                if getattr(self, name) is not None and np.any(getattr(self, name)):
                    hint = (
                        "For a stream, return a DataLoader with num_workers."
                        if name == "workers"
                        else "A stream orders itself."
                    )
                    raise SettingError(name, "needs an indexable dataset and a batch_size", hint)
        elif self.per_rank:
            raise SettingError("per_rank", "is for streams", "An indexable dataset is divided among the ranks for you.")
        elif (found := self.columns()) is not None:
            sizes = [len(column) for column in (found.values() if isinstance(found, dict) else found)]
            if len(set(sizes)) > 1:
                raise SettingError("dataset", f"has columns of unequal lengths: {sizes}")
        if self.weights is not None:
            weights = np.asarray(self.weights, dtype=np.float64)
            if weights.shape != (self.examples,):
                raise SettingError("weights", f"must hold one number for each of the {self.examples} examples")
            if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.sum() > 0):
                raise SettingError("weights", "must be finite, not negative, and not all zero")
        if (lengths := self.lengths()) is not None and (
            lengths.shape != (self.examples,) or lengths.dtype.kind not in "iuf"
        ):
            problem = f"must be a length for each of the {self.examples} examples, or True for a dataset with `lengths`"
            raise SettingError("group_by_length", problem)

    def lengths(self) -> np.ndarray[Any, Any] | None:
        given = self.group_by_length
        if given is None or given is False:
            return None
        return np.asarray(getattr(self.dataset, "lengths", None) if given is True else given)

    @property
    def indexable(self) -> bool:
        sized = hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")
        return bool(self.batch_size) and sized and not isinstance(self.dataset, torch_data.IterableDataset | str)

    @property
    def examples(self) -> int:
        found = self.columns()
        return len(
            self.dataset if found is None else next(iter(found.values())) if isinstance(found, dict) else found[0]
        )

    def columns(self) -> Sequence[Any] | dict[Any, Any] | None:
        """The arrays, where the dataset is a tuple or dictionary of them."""
        dataset = self.dataset
        if type(dataset) is torch_data.TensorDataset:
            return dataset.tensors
        if not isinstance(dataset, tuple | Mapping) or not dataset:
            return None
        arrays = dataset.values() if isinstance(dataset, Mapping) else dataset
        if all(isinstance(array, torch.Tensor | np.ndarray) and array.ndim for array in arrays):
            return dict(dataset) if isinstance(dataset, Mapping) else dataset
        return None

    def __len__(self) -> int:
        """Batches per epoch."""
        if not self.indexable or not self.batch_size:
            raise TypeError("a stream has no known number of batches")
        return self.examples // self.batch_size if self.drop_last else -(-self.examples // self.batch_size)


def reading_of(loader: torch_data.DataLoader[Any]) -> Batching | None:
    """How a loader reads and collates, whatever its sampler. None unless its examples can be read one by one."""
    dataset: Any = loader.dataset
    if (
        isinstance(dataset, torch_data.IterableDataset)
        or not hasattr(dataset, "__len__")
        or loader.batch_sampler is None
    ):
        return None
    if hasattr(dataset, "__getitems__") and len(dataset) and not isinstance(dataset.__getitems__([0]), list):
        return None  # It makes whole batches by itself.
    return Batching(
        list(dataset) if isinstance(dataset, tuple) else dataset,  # Here a tuple holds examples, not columns.
        workers=loader.num_workers,
        collate_fn=None if loader.collate_fn is torch_data.default_collate else loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        start_method=loader.multiprocessing_context and loader.multiprocessing_context.get_start_method(),
    )


def adopt(loader: Any) -> Batching | None:
    """A `DataLoader` with a standard sampler as batches that can seek. None for anything else."""
    if type(loader) is not torch_data.DataLoader or type(loader.batch_sampler) is not torch_data.BatchSampler:
        return None
    if (reading := reading_of(loader)) is None:
        return None
    batching, dataset = loader.batch_sampler, reading.dataset
    sampler: Any = batching.sampler
    weights, replicas = None, 1
    whole = hasattr(sampler, "__len__") and len(sampler) == len(dataset)
    if type(sampler) is torch_data.SequentialSampler and whole:
        shuffle = False
    elif type(sampler) is torch_data.RandomSampler and whole and not sampler.replacement:
        shuffle = True
    elif type(sampler) is torch_data.WeightedRandomSampler and whole and sampler.replacement:
        shuffle, weights = True, sampler.weights
    elif type(sampler) is torch_data.DistributedSampler:
        shuffle, replicas = sampler.shuffle, sampler.num_replicas  # Its batch size is one rank's.
    elif type(sampler) is torch_data.SubsetRandomSampler:
        shuffle, dataset = True, torch_data.Subset(dataset, sampler.indices)
    else:
        return None
    generator = getattr(sampler, "generator", None)
    return dataclasses.replace(
        reading,
        dataset=dataset,
        batch_size=batching.batch_size * replicas,
        shuffle=shuffle,
        drop_last=batching.drop_last,
        weights=weights,
        seed=generator.initial_seed() if generator is not None else None,
    )
