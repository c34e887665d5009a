"""Optimizers and schedules by name, for configs and for tasks that do not build their own."""

import fnmatch
import inspect
import math
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge, Le, Lt
from torch import nn

from milepost.errors import SettingError, did_you_mean
from milepost.settings import Count, NonNegative, Positive, Settings, Whole
from milepost.spec.muon import Muon, matrices_of

Fraction = Annotated[float, Ge(0), Le(1)]
Decay = Annotated[float, Ge(0), Lt(1)]

_MUON = "muon_adamw"


def sparse_embeddings(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    """Those whose table nothing else uses, so that its gradient is sure to be sparse."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    sparse = [module for module in tables if module.sparse]
    others = {id(item) for module in model.modules() if module not in sparse for item in module.parameters(False)}
    return [module for module in sparse if id(module.weight) not in others]


def _optimizer_classes() -> dict[str, type[torch.optim.Optimizer]]:
    found = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}
    return {_MUON: torch.optim.AdamW} | {
        name: cls
        for name, cls in found.items()
        if isinstance(cls, type) and name not in ("optimizer", "lbfgs")  # L-BFGS needs a train_step of its own.
    }


@dataclass(frozen=True)
class OptimizerSpec(Settings):
    """One of `torch.optim`'s optimizers, or `muon_adamw`. A setting that is left out has torch's default."""

    name: str = "adamw"
    _: KW_ONLY
    lr: NonNegative = 1e-3
    weight_decay: NonNegative | None = None
    momentum: NonNegative | None = None
    nesterov: bool | None = None
    betas: Sequence[Decay] | None = None
    alpha: Decay | None = None
    eps: Positive | None = None
    initial_accumulator_value: NonNegative | None = None
    fused: bool | None = None
    lr_factors: dict[str, NonNegative] | None = None
    """For the parameters whose names match a pattern, such as `head.*`: their rate, as a multiple of `lr`."""
    muon_limit: Count | None = None
    """For `muon_adamw`: a matrix whose shorter side is longer goes to AdamW. Muon's work grows with its square."""

    def check(self) -> None:
        if self.muon_limit and self.name.lower() != _MUON:
            raise SettingError("muon_limit", f"is not a setting of {self.name}")
        classes = _optimizer_classes()
        if self.name.lower() not in classes:
            raise SettingError("name", f"cannot be {self.name!r}", did_you_mean(self.name.lower(), classes))
        accepted = inspect.signature(classes[self.name.lower()]).parameters
        for key in self._arguments():
            if key not in accepted:
                raise SettingError(key, f"is not a setting of {self.name}")
        if self.betas is not None and len(self.betas) != 2:
            raise SettingError("betas", f"must be two numbers, not {len(self.betas)}")
        if self.nesterov and not self.momentum:
            raise SettingError("nesterov", "needs a momentum")

    def _arguments(self) -> dict[str, Any]:
        given = {
            key: value for key, value in self.plain("name", "lr_factors", "muon_limit").items() if value is not None
        }
        return {key: tuple(map(float, value)) if key == "betas" else value for key, value in given.items()}

    @property
    def takes_sparse(self) -> bool:
        return self.name.lower() in ("sgd", "adagrad", "adam", "adamw", "sparseadam", _MUON)

    def build(self, model: nn.Module) -> torch.optim.Optimizer | list[torch.optim.Optimizer]:
        """Sparse embeddings get a second optimizer, without weight decay, and for Adam it is `SparseAdam`."""
        name, arguments, classes = self.name.lower(), self._arguments(), _optimizer_classes()
        tables = {id(module.weight): module.weight for module in sparse_embeddings(model)}
        if tables and not self.takes_sparse:
            raise SettingError("optimizer", f"{self.name} cannot update sparse embeddings", "Use adagrad, adam or sgd.")
        # Frozen parameters too: they cost nothing, and a hook may thaw them.
        matrices = matrices_of(model, self.muon_limit) if name == _MUON else []
        apart = {*tables, *map(id, matrices)}
        dense = [parameter for parameter in model.parameters() if id(parameter) not in apart]
        try:
            built = [classes[name](self._groups(model, dense), **arguments)] if dense or not apart else []
            if matrices:
                shared = {key: value for key, value in arguments.items() if key in ("lr", "weight_decay")}
                built.append(Muon(self._groups(model, matrices), **shared))
            if tables:
                # torch's own optimizers set this off, and it tells a user nothing.
                warnings.filterwarnings("ignore", "Sparse invariant checks", module="torch.optim")
                own = {key: value for key, value in arguments.items() if key not in ("weight_decay", "fused")}
                built.append(classes["sparseadam" if "adam" in name else name](list(tables.values()), **own))
            return built if len(built) > 1 else built[0]
        except SettingError:
            raise
        except (ValueError, RuntimeError) as error:
            raise SettingError("optimizer", f"{self.name} does not suit this model or device: {error}") from error

    def _groups(self, model: nn.Module, parameters: list[Any]) -> list[Any]:
        """The first pattern that matches decides."""
        if not self.lr_factors:
            return parameters
        left, groups = {id(item): item for item in parameters}, list[dict[str, Any]]()
        for pattern, factor in self.lr_factors.items():
            if not (named := [item for name, item in model.named_parameters() if fnmatch.fnmatchcase(name, pattern)]):
                parts = (f"{name}.*" for name, _ in model.named_children())
                raise SettingError(
                    "lr_factors", f"has {pattern!r}, which matches no parameter", did_you_mean(pattern, parts)
                )
            groups.append(
                {"params": [left.pop(id(item)) for item in named if id(item) in left], "lr": self.lr * factor}
            )
        return [group for group in [dict[str, Any](params=list(left.values())), *groups] if group["params"]]


@dataclass(frozen=True)
class ScheduleSpec(Settings):
    """A linear warm-up to the optimizer's rate, and then a decay."""

    name: Literal["constant", "cosine", "linear", "step", "exponential", "plateau"] = "cosine"
    _: KW_ONLY
    unit: Literal["steps", "epochs"] = "steps"
    """What `milestones` and `period` count."""
    warmup_steps: Whole = 0
    warmup_epochs: NonNegative = 0.0
    warmup_fraction: Fraction = 0.0
    """The warm-up as a share of the whole schedule, where neither of the two above is given."""
    warmup_start: Fraction | None = None
    """The first rate, as a share of the full one. By default, one increment above zero."""
    period: Count | None = None
    """Where `cosine` and `linear` end, if not with the run. For `exponential`, the time between multiplications."""
    final_factor: Fraction = 0.0
    """Where the decay ends, as a share of the full rate."""
    milestones: Sequence[Count] = ()
    """Where `step` multiplies the rate by `factor`."""
    factor: Decay = 0.1
    levels: Sequence[NonNegative] = ()
    """In place of `factor`: the rate from each milestone on, as a share of the full one."""
    patience: Whole = 2
    """Evaluations without a lower loss that `plateau` lets pass before it multiplies the rate by `factor`."""

    def check(self) -> None:
        if (self.name == "step") != bool(self.milestones):
            raise SettingError("milestones", "are needed by the `step` schedule, and by no other")
        if self.levels and (len(self.levels) != len(self.milestones) or [*self.milestones] != sorted(self.milestones)):
            raise SettingError("levels", "need one milestone each, in rising order")
        if self.name == "exponential" and not self.period:
            raise SettingError("period", "is needed by the `exponential` schedule")
        if self.name == "plateau" and (self.warmup_steps or self.warmup_epochs or self.warmup_fraction):
            raise SettingError("name", "cannot be plateau together with a warm-up")
        gradual, stepwise = ("cosine", "linear", "exponential"), ("step", "exponential", "plateau")
        users = {"final_factor": gradual, "period": gradual, "factor": stepwise, "patience": ("plateau",)}
        for key, names in users.items():
            if self.name not in names and getattr(self, key) != getattr(ScheduleSpec, key):
                raise SettingError(key, f"is not a setting of the `{self.name}` schedule")

    def in_steps(self, per_epoch: int | None) -> "ScheduleSpec":
        """The same schedule, with nothing counted in epochs."""
        if self.unit == "steps" and not self.warmup_epochs:
            return self
        if not per_epoch:
            raise SettingError("schedule", "counts epochs, and the training data has no known length", "Count steps.")
        scale = per_epoch if self.unit == "epochs" else 1
        return replace(
            self,
            unit="steps",
            warmup_steps=self.warmup_steps or round(self.warmup_epochs * per_epoch),
            warmup_epochs=0.0,
            period=self.period and self.period * scale,
            milestones=[milestone * scale for milestone in self.milestones],
        )

    def build(self, optimizer: torch.optim.Optimizer, total_steps: int | None) -> Any:
        if self.name == "plateau":
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=self.factor, patience=self.patience)
        decays, total = self.name in ("cosine", "linear"), self.period or total_steps
        if (decays and not total) or (total_steps is None and self.warmup_fraction and not self.warmup_steps):
            raise SettingError(
                "schedule", f"{self.name} needs the run's length", "Set max_steps or schedule_steps, or use `constant`."
            )
        warmup = self.warmup_steps or round(self.warmup_fraction * (total_steps or 0))
        shape = self.in_steps(None).plain("unit", "warmup_epochs")
        return _Schedule(optimizer, shape | {"warmup_steps": warmup, "total": total if decays else None})


class _Schedule(torch.optim.lr_scheduler.LRScheduler):
    """Its whole shape is in its state, so a change to it is seen on resuming."""

    def __init__(self, optimizer: torch.optim.Optimizer, shape: dict[str, Any]) -> None:
        self.shape = shape
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        shape, step = self.shape, self.last_epoch
        warmup, start = shape["warmup_steps"], shape["warmup_start"]
        if step < warmup:
            factor = (step + 1) / warmup if start is None else start + (1 - start) * step / warmup
        elif shape["name"] == "exponential":
            factor = max(shape["factor"] ** ((step - warmup) // shape["period"]), shape["final_factor"])
        elif shape["total"] is None:
            passed = sum(step >= milestone for milestone in shape["milestones"])
            factor = [1, *shape["levels"]][passed] if shape["levels"] else shape["factor"] ** passed
        else:
            done = min((step - warmup) / max(shape["total"] - warmup, 1), 1.0)
            left = (1 + math.cos(math.pi * done)) / 2 if shape["name"] == "cosine" else 1 - done
            factor = shape["final_factor"] + (1 - shape["final_factor"]) * left
        return [rate * factor for rate in self.base_lrs]
