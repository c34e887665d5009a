"""The way back from evaluation to training: results reach the plateau schedulers and the hooks, once each."""

from collections.abc import Sequence

from milepost.errors import ConfigError, LockstepError, did_you_mean
from milepost.run.ledger import Ledger
from milepost.run.records import Result
from milepost.spec.hooks import Context, Hook
from milepost.spec.specs import EvalSpec
from milepost.train.optimizers import Optimizers


class Feedback:
    def __init__(self, evaluations: Sequence[EvalSpec], hooks: Sequence[Hook], ctx: Context) -> None:
        self._evaluations, self._hooks, self._ctx = evaluations, hooks, ctx
        self._plateau: tuple[str, str, Optimizers] | None = None
        self.delivered: dict[str, int] = {}
        """For each evaluation, the last step whose result the hooks and schedulers have had."""

    def drive(self, schedule: Optimizers) -> None:
        """Choose the evaluation and the metric that its plateau schedulers follow."""
        named = [(spec.label, spec.plateau_metric) for spec in self._evaluations if spec.plateau_metric]
        if len(named) > bool(schedule.plateaus):
            raise ConfigError("plateau_metric needs a ReduceLROnPlateau scheduler, and only one evaluation may set it")
        if schedule.plateaus:
            name, metric = named[0] if named else (self._first_in_lockstep(schedule), "loss")
            self._plateau = name, metric, schedule

    def _first_in_lockstep(self, schedule: Optimizers) -> str:
        first = next((spec for spec in self._evaluations if spec.in_lockstep and not spec.save_prediction_only), None)
        if first is None:
            raise LockstepError("a plateau scheduler needs an inline evaluation with no delay or throttle")
        if any(scheduler.mode == "max" for scheduler in schedule.plateaus):
            raise ConfigError('a plateau scheduler with mode="max" needs plateau_metric on an inline evaluation')
        return first.label

    def undelivered(self, ledger: Ledger) -> list[Result]:
        """For each evaluation, in step order."""
        new = (ledger.settled(spec.label, after=self.delivered.get(spec.label, 0)) for spec in self._evaluations)
        return [result for results in new for result in results if result.step <= self._ctx.step]

    def deliver(self, results: Sequence[Result]) -> None:
        for result in results:
            self.delivered[result.name] = result.step
            if self._plateau and self._plateau[0] == result.name and result.scheduled and not result.mismatch:
                name, metric, schedule = self._plateau
                if metric not in result.metrics:
                    raise ConfigError(f"{name} has no metric {metric!r}. {did_you_mean(metric, result.metrics)}")
                schedule.observe(result.metrics[metric])
            for hook in self._hooks:
                hook.on_result(self._ctx, result)
