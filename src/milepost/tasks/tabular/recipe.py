"""How a ready-made estimator trains, which is no part of the model that a run keeps."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from milepost.errors import ConfigError
from milepost.runtime.distributed.sharding import is_sharded
from milepost.settings import Count, Settings, validate
from milepost.spec.optimizers import OptimizerSpec
from milepost.spec.task import Task
from milepost.state.warm_start import warm_start

_RATES = {"adagrad": 0.05, "ftrl": 0.2, "sgd": 0.01}


def optimizer_of(key: str, given: Any) -> Any:
    """An `OptimizerSpec`, from one or from a name or mapping, or else a function from parameters to an optimizer."""
    if isinstance(given, torch.optim.Optimizer):
        raise ConfigError(f"{key} cannot be a finished optimizer. Give a name, or `lambda parameters: ...`.")
    if callable(given):
        if not inspect.signature(given).parameters:
            raise ConfigError(
                f"{key} must take the parameters, as in `lambda parameters: torch.optim.Adam(parameters)`"
            )
        return given
    given = {"name": given} if isinstance(given, str) else given
    if isinstance(given, Mapping) and (name := str(given.get("name")).lower()) in _RATES:
        # Without its L1 and L2 terms, which Estimator leaves at zero, FTRL makes Adagrad's updates.
        more = {} if name == "sgd" else {"initial_accumulator_value": 0.1}
        given = {"lr": _RATES[name], **more, **given, "name": name.replace("ftrl", "adagrad")}
    return validate(key, OptimizerSpec, given)


def _quickest(spec: OptimizerSpec, part: torch.nn.Module) -> OptimizerSpec:
    """On a CPU, the fused kernel takes a third of the time, and is elsewhere not in every version of torch."""
    whole_on_cpu = all(item.is_cpu and not is_sharded(item) for item in part.parameters())
    fuses = spec.fused is None and whole_on_cpu and spec.name.lower() in ("adagrad", "adam", "adamw", "sgd")
    return dataclasses.replace(spec, fused=True) if fuses else spec


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    deep_optimizer: Any = "adagrad"
    wide_optimizer: Any = "ftrl"
    batch_size: Count = 128
    warm_start_from: Any = None

    def check(self) -> None:
        for key in ("deep_optimizer", "wide_optimizer"):
            object.__setattr__(self, key, optimizer_of("optimizer", getattr(self, key)))

    def optimizers(self, model: Any) -> dict[str, torch.optim.Optimizer]:
        found: dict[str, torch.optim.Optimizer] = {}
        for name, part, way in (("deep", model.deep, self.deep_optimizer), ("wide", model.wide, self.wide_optimizer)):
            if part is not None:
                built = _quickest(way, part).build(part) if isinstance(way, OptimizerSpec) else way(part.parameters())
                own = built if isinstance(built, list) else [built]
                found |= dict(zip((name, f"{name}_sparse"), own, strict=False))
        return found

    def initialize(self, task: Task, model: Any) -> None:
        if self.warm_start_from is not None:
            warm_start(task, model, self.warm_start_from)
