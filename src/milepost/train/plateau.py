"""Which evaluation's results drive the `ReduceLROnPlateau` schedulers."""

from collections.abc import Sequence
from dataclasses import dataclass

from milepost.errors import ConfigError, LockstepError, did_you_mean
from milepost.run.records import Result
from milepost.spec.specs import EvalSpec
from milepost.train.optimizers import Optimizers


@dataclass(frozen=True)
class Plateau:
    name: str
    metric: str
    optimizers: Optimizers

    def observe(self, result: Result) -> None:
        if result.name == self.name and result.scheduled and not result.mismatch:
            if self.metric not in result.metrics:
                raise ConfigError(
                    f"{self.name} has no metric {self.metric!r}. {did_you_mean(self.metric, result.metrics)}"
                )
            self.optimizers.observe(result.metrics[self.metric])


def plateau_of(optimizers: Optimizers, specs: Sequence[EvalSpec]) -> Plateau | None:
    named = [Plateau(spec.label, spec.plateau_metric, optimizers) for spec in specs if spec.plateau_metric]
    if len(named) > bool(optimizers.plateaus):
        raise ConfigError("plateau_metric needs a ReduceLROnPlateau scheduler, and only one evaluation may set it")
    if named or not optimizers.plateaus:
        return next(iter(named), None)
    first = next((spec for spec in specs if spec.in_lockstep and not spec.save_prediction_only), None)
    if first is None:
        raise LockstepError("a plateau scheduler needs an inline evaluation with no delay or throttle")
    if any(scheduler.mode == "max" for scheduler in optimizers.plateaus):
        raise ConfigError('a plateau scheduler with mode="max" needs plateau_metric on an inline evaluation')
    return Plateau(first.label, "loss", optimizers)
