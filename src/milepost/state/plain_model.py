"""A bare `nn.Module` as a task, so that a model from the user's own loop is loaded, proved and exported like any."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from milepost.errors import ConfigError, explain
from milepost.spec.serving import Serving
from milepost.spec.task import Task

OWN_LOOP = "own loop"
"""In a description: the name of the class of a `Session`'s model."""


def unwrapped(model: nn.Module) -> nn.Module:
    """Without what `torch.compile` and data parallelism put around it."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod") if not isinstance(model, torch.jit.ScriptModule) else None
    return model if inner is None else unwrapped(inner)


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def plain_forward(model: nn.Module) -> dict[str, Any]:
    """For `replaced`: the model's own `forward`, where Accelerate has put one with autocast in its place."""
    return {"forward": own} if (own := vars(model).get("_original_forward")) else {}


def copier_of(model: nn.Module) -> Callable[[], nn.Module]:
    """Makes copies of the model as it is now. The one that it keeps takes no room on the device."""
    model = unwrapped(model)
    moved = {
        id(item): nn.Parameter(item.detach().cpu(), item.requires_grad)
        for item in model.parameters()
        if type(item) is nn.Parameter and not item.is_cpu
    }
    try:
        kept = copy.deepcopy(model, moved)
    except Exception as error:  # Copying runs the modules' own code, and may raise anything.
        raise ConfigError(
            f"{type(model).__name__} cannot be copied for evaluation ({explain(error)}). "
            "Pass build_model, a function that makes a new one."
        ) from error
    vars(kept).update(plain_forward(kept))
    return functools.partial(copy.deepcopy, kept)


class ModelTask(Task):
    """Its one kind of batch is the probe's: calls to the model or its parts, each a name, arguments and keywords."""

    def __init__(self, name: str, build: Callable[[], nn.Module]) -> None:
        self._described, self._build = {OWN_LOOP: name}, functools.partial(build)

    def build_model(self) -> nn.Module:
        built = self._build()
        return unwrapped(built) if isinstance(built, nn.Module) else built

    def describe(self) -> Mapping[str, Any]:
        return self._described

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        raise ConfigError("a model alone has no loss or metrics. Evaluate it with EvalSpec(score=function).")

    def prepare_input(self, data: Any, role: Any) -> Any:
        return self.loss(None, None)

    def serving(self, model: Any, batch: Any) -> Serving:
        (name, args, kwargs), *_ = batch
        if name:
            raise ConfigError("the loop never calls the model itself, only its parts, so there is no call to export")
        return Serving(model, args, kwargs)
