"""`load`: from a run, a checkpoint or an export to a module that is ready to serve."""

import os

from torch import nn

from milepost.errors import ConfigError
from milepost.run.checkpoints import Checkpoint
from milepost.run.exports import task_facts
from milepost.run.locate import locate
from milepost.runtime.devices import check_device_name, choose_device
from milepost.slim.wrapping import as_trained
from milepost.spec.task import Task
from milepost.state import proof
from milepost.tasks import saved_task


def task_of(checkpoint: Checkpoint, way_out: str) -> Task:
    """The built-in task that wrote a checkpoint, slimmed if it was."""
    task: Task | None = saved_task(checkpoint)
    if task is None:
        name = task_facts(checkpoint)["class"].partition(":")[2]
        raise ConfigError(
            f"{checkpoint.path} was trained by your own task, {name}, whose code it does not hold. {way_out}"
        )
    return as_trained(task, checkpoint)


def load(
    path: str | os.PathLike[str], task: Task | None = None, *, weights: str = "auto", device: str = "cpu"
) -> nn.Module:
    """The proved model, in test mode. For a run, that is its best checkpoint, or else its latest.

    A built-in task is rebuilt from what was saved. For your own, pass it as `task`.
    """
    check_device_name(device)
    checkpoint = locate(path)
    task = task_of(checkpoint, "Pass it: mp.load(path, task=...).") if task is None else as_trained(task, checkpoint)
    loader = proof.CheckpointLoader(task, choose_device(device), proof.seed_of(checkpoint))
    loader.load(checkpoint, weights).judge()
    return loader.model
