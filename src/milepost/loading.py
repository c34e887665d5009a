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
from milepost.state.plain_model import OWN_LOOP, ModelTask, device_of
from milepost.tasks import saved_task


def task_of(checkpoint: Checkpoint, way_out: str) -> Task:
    """The built-in task that wrote a checkpoint, slimmed if it was."""
    task: Task | None = saved_task(checkpoint)
    if task is not None:
        return as_trained(task, checkpoint)
    facts = task_facts(checkpoint)
    if name := facts["description"].get(OWN_LOOP):
        raise ConfigError(
            f"{checkpoint.path} holds your own model, {name}, without its code. Open it from Python: "
            f"mp.load(path, model={name}(...))."
        )
    name = facts["class"].partition(":")[2]
    raise ConfigError(f"{checkpoint.path} was trained by your own task, {name}, whose code it does not hold. {way_out}")


def load(
    path: str | os.PathLike[str] | Checkpoint,
    task: Task | None = None,
    *,
    model: nn.Module | None = None,
    weights: str = "auto",
    device: str = "cpu",
) -> nn.Module:
    """The proved model, in test mode. For a run, that is its best checkpoint, or else its latest.

    A built-in task is rebuilt from what was saved. For your own, pass it as `task`. Or pass a `model`, which gets the
    weights, and stays on its device unless `device` names an accelerator.
    """
    check_device_name(device)
    if not isinstance(task, Task | None) or not isinstance(model, nn.Module | None) or None not in (task, model):
        raise ConfigError("load takes either task=, an mp.Task, or model=, an nn.Module")
    checkpoint, place = path if isinstance(path, Checkpoint) else locate(path), choose_device(device)
    if model is not None:
        task, place = ModelTask(type(model).__name__, lambda: model), device_of(model) if device == "cpu" else place
    else:
        task = (
            as_trained(task, checkpoint)
            if task is not None
            else task_of(checkpoint, "Pass it: mp.load(path, task=...).")
        )
    loader = proof.CheckpointLoader(task, place, proof.seed_of(checkpoint))
    loader.load(checkpoint, weights).judge()
    return loader.model if model is None else model.eval()
