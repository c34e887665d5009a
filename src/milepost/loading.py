"""`load`: from a run, a checkpoint or an export to a module that is ready to serve."""

import json
import os

from torch import nn

from milepost.errors import ConfigError
from milepost.spec.task import Task
from milepost.state import proof
from milepost.store.checkpoints import Checkpoint
from milepost.store.locate import locate
from milepost.tasks import BUILT_IN, built_in
from milepost.world.devices import check_device_name, choose_device


def task_of(checkpoint: Checkpoint, way_out: str) -> Task:
    """The built-in task that wrote a checkpoint. Reading a run never imports code that the run names."""
    saved = json.loads(checkpoint.read(f"{proof.TASK}.json"))
    if (kind := saved["description"].get("kind")) not in BUILT_IN or saved["class"] != BUILT_IN[kind]:
        name = saved["class"].partition(":")[2]
        raise ConfigError(
            f"{checkpoint.path} was trained by your own task, {name}, whose code it does not hold. {way_out}"
        )
    task: Task = built_in(kind).from_mapping(saved["description"]["settings"])
    return task


def load(
    path: str | os.PathLike[str], task: Task | None = None, *, weights: str = "auto", device: str = "cpu"
) -> nn.Module:
    """The proved model, in test mode. For a run, that is its best checkpoint, or else its latest.

    A built-in task is rebuilt from what was saved. For your own, pass it as `task`.
    """
    check_device_name(device)
    checkpoint = locate(path)
    task = task_of(checkpoint, "Pass it: mp.load(path, task=...).") if task is None else task
    loader = proof.Loader(task, choose_device(device), proof.seed_of(checkpoint))
    loader.load(checkpoint, weights).judge()
    return loader.model
