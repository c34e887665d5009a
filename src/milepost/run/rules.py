"""Which checkpoint is best, and when to stop: pure functions of results in step order."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from milepost.errors import SettingError
from milepost.run.records import Result
from milepost.settings import Count, NonNegative, Settings, Whole

Mode = Literal["min", "max"]

_LOWER = re.compile(r"(^|[_/])(loss|error|perplexity|mse|rmse|mae|wer|cer)$")
_HIGHER = re.compile(
    r"(^|[_/])(acc|accuracy|auc|auroc|f1|precision|recall|r2|bleu|chrf|rouge_l|exact_match|m?iou|m?ap(\d+|[sml])?)$"
)


@dataclass(frozen=True)
class Goal(Settings):
    """A metric and its better direction. `mode` may be left out for well-known names such as loss and accuracy."""

    metric: str = "loss"
    mode: Mode | None = None

    def check(self) -> None:
        if self.mode is None and _LOWER.search(self.metric.lower()):
            object.__setattr__(self, "mode", "min")
        elif self.mode is None and _HIGHER.search(self.metric.lower()):
            object.__setattr__(self, "mode", "max")
        elif self.mode is None:
            raise SettingError(
                "mode", f"is required for the metric {self.metric!r}", "Check its spelling, or say min or max."
            )

    def merit(self, result: Result) -> float | None:
        """The score, signed so that higher is better."""
        value = result.value(self.metric)
        return value if value is None or self.mode == "max" else -value

    def ranked(self, results: Iterable[Result]) -> list[Result]:
        """Best first. The earlier step wins a tie, and a result without a usable score is left out."""
        scored = [(-merit, result.step, result) for result in results if (merit := self.merit(result)) is not None]
        return [result for *_, result in sorted(scored, key=lambda entry: entry[:2])]


@functools.cache
def usual_goal(metrics: tuple[str, ...]) -> Goal | None:
    known = (name for name in metrics if _LOWER.search(name.lower()) or _HIGHER.search(name.lower()))
    return Goal(name) if (name := "loss" if "loss" in metrics else next(known, None)) else None


@dataclass(frozen=True, kw_only=True)
class KeepBest(Goal):
    """Keep the `count` best checkpoints, beside whatever the other retention rules keep."""

    count: Count = 1

    def kept(self, results: Iterable[Result]) -> list[Result]:
        """Scores on other data cannot be ranked together, so each digest keeps its own best."""
        kept: dict[str, list[Result]] = {}
        for result in self.ranked(results):
            kept.setdefault(result.digest, []).append(result)
        return [result for ranked in kept.values() for result in ranked[: self.count]]


class PatienceState(NamedTuple):
    """All that a stop rule needs to remember of the results so far."""

    best: float | None = None
    best_step: int = 0
    waited: int = 0
    verdict: tuple[int, str] | None = None
    """The deciding step and the reason, if the run should stop."""


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Goal):
    """Stop when the metric reaches `threshold`, or has not improved for `patience` evaluations or `patience_steps`."""

    threshold: float | None = None
    patience: Count | None = None
    patience_steps: Count | None = None
    min_delta: NonNegative = 0.0
    """A gain of this much or less is no improvement."""
    min_steps: Whole = 0
    """No result before this step stops the run."""

    def check(self) -> None:
        super().check()
        if self.threshold is None and self.patience is None and self.patience_steps is None:
            raise SettingError("patience", "or patience_steps or threshold is required")

    def advance(self, course: PatienceState, results: Iterable[Result]) -> PatienceState:
        if course.verdict:
            return course
        best, best_step, waited, _ = course
        goal = self.threshold if self.threshold is None or self.mode == "max" else -self.threshold
        for result in results:
            if result.mismatch or not result.scheduled:
                continue
            merit = self.merit(result)
            if merit is not None and (best is None or merit > best + self.min_delta):
                best, best_step, waited = merit, result.step, 0
            else:
                waited += 1
            if result.step < self.min_steps:
                continue
            if goal is not None and merit is not None and merit >= goal:
                return PatienceState(
                    verdict=(result.step, f"{self.metric} reached {self.threshold} at step {result.step}")
                )
            if (self.patience and waited >= self.patience) or (
                self.patience_steps and result.step - best_step >= self.patience_steps
            ):
                reason = f"{self.metric} did not improve from step {best_step} to step {result.step}"
                return PatienceState(verdict=(result.step, reason))
        return PatienceState(best, best_step, waited)


@dataclass(frozen=True, kw_only=True)
class Declaration(Settings):
    """What the trainer promises about one evaluation, so that any process can honour it without the user's code."""

    when: str = "inline"
    exporters: list[str] | None = None
    best: Goal | None = None
    best_exporter: str | None = None
    """The exporter whose newest export is the best model, where a comparison function decides that."""
    keep_best: KeepBest | None = None
    early_stopping: EarlyStopping | None = None
    until: int | None = None
    """The last step that is owed a result, once training has gone on without this evaluation."""


@dataclass(frozen=True, kw_only=True)
class Retention(Settings):
    newest: int | None = None
    """None keeps everything."""
    every_steps: int | None = None
    every_hours: float | None = None
