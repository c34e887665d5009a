"""What the evaluator asks of an evaluation. It names no model, so an evaluation may score another trainer's files."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from milepost.run.checkpoints import Checkpoint
from milepost.run.records import Cause, Result


class Pace(Protocol):
    """When an evaluation works, and how long it persists. `EvalSpec` says what each of these means."""

    @property
    def start_delay_secs(self) -> float: ...
    @property
    def throttle_secs(self) -> float: ...
    @property
    def latest_only(self) -> bool: ...
    @property
    def on_backlog(self) -> str: ...
    @property
    def max_attempts(self) -> int: ...


class EvaluationLike(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def spec(self) -> Pace: ...
    @property
    def exporters(self) -> Sequence[str]:
        """Their names."""

    def digest(self) -> str:
        """Of all that decides a score. It may cost a pass over the data."""

    def score(self, checkpoint: Checkpoint) -> Result:
        """Score one checkpoint, and record the result."""

    def export(self, digest: str) -> None:
        """Bring the exports into line with the results that have this digest."""

    def diagnose(self, error: Exception) -> tuple[Cause, str]:
        """For an error that `score` raised: its cause, and the detail that goes on record, such as a traceback."""


@runtime_checkable
class Caching(Protocol):
    """An evaluation that reads its data itself, and so can read it once for a whole backlog."""

    def cache_data(self, wanted: bool) -> None:
        """Start to keep what is read, or let go of it."""
