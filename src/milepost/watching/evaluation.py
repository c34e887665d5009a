"""The evaluation of pins: a command or a function gives the metrics."""

import functools
import math
import shlex
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.errors import DamagedError, did_you_mean
from milepost.notices import metrics_text, say
from milepost.run import references
from milepost.run.checkpoints import Checkpoint
from milepost.run.definitions import Definition, define
from milepost.run.directory import Run, events_folder
from milepost.run.logs.events import EventLog
from milepost.run.records import Cause, Result
from milepost.watching.command import Command, ScoringError
from milepost.watching.layouts import stamps

Function = Callable[[str], Mapping[str, Any]]
_MOST_SAID = 8


@dataclass(frozen=True)
class _Pace:
    max_attempts: int
    start_delay_secs: float = 0.0
    throttle_secs: float = 0.0
    latest_only: bool = False
    on_backlog: str = "pause"


class CommandEvaluation:
    exporters = ()

    def __init__(self, run: Run, name: str, scorer: Command | Function, max_attempts: int) -> None:
        self._run, self.name, self._scorer, self.spec = run, name, scorer, _Pace(max_attempts)
        if isinstance(scorer, Command):
            self._settings, self._basis = {"command": shlex.join(scorer.words)}, {}
        else:
            self._settings, self._basis = {"function": _name_of(scorer)}, {"metrics": references.trace(scorer).digest}
        self.needs: str | None = None
        """The metric that decides which pins are kept. Without it, a slip in its name would lose the best."""
        self._events: EventLog | None = None

    def digest(self) -> str:
        return self._definition().digest

    def _definition(self) -> Definition:
        return define(self._run, self.name, self._settings, self._basis)

    def export(self, digest: str) -> None:
        """A pin is its own export."""

    def diagnose(self, error: Exception) -> tuple[Cause, str]:
        if isinstance(error, ScoringError):
            return "timeout" if error.timed_out else "error", error.output
        return "damaged" if isinstance(error, DamagedError) else "error", "".join(traceback.format_exception(error))

    def score(self, checkpoint: Checkpoint) -> Result:
        began, folder = time.monotonic(), Path(checkpoint.path)
        before = stamps(folder, *checkpoint.files)
        _verify(checkpoint)
        try:
            metrics = self._measure(checkpoint)
        finally:
            if stamps(folder, *checkpoint.files) != before:
                _verify(checkpoint)
        examples, definition = metrics.get("examples"), self._definition()
        result = Result(
            name=self.name,
            step=checkpoint.step,
            checkpoint=checkpoint.fingerprint,
            digest=definition.digest,
            metrics=metrics,
            examples=examples if type(examples) is int and 0 <= examples < 2**63 else 0,
            fingerprint=checkpoint.fingerprint,
            checks=("checksums",),
            settings=definition.settings,
            basis=definition.basis,
            seconds=time.monotonic() - began,
        )
        if self._run.records.add(result):
            self._announce(result)
        return result

    def _measure(self, checkpoint: Checkpoint) -> dict[str, Any]:
        if isinstance(self._scorer, Command):
            given: object = self._scorer(checkpoint.entry_path, checkpoint.step)
        else:
            given = self._scorer(checkpoint.entry_path)
        if not isinstance(given, Mapping):
            raise ScoringError(f"the function must return a dictionary of metrics, not {given!r:.80}.")
        metrics = dict(_flat(given))
        numbers = [name for name, value in metrics.items() if isinstance(value, int | float | None)]
        if not numbers:
            raise ScoringError(f"the metrics hold no number: {given!r:.200}.")
        if self.needs and self.needs not in numbers:
            hint = did_you_mean(self.needs, numbers[:100])
            raise ScoringError(f"the best is chosen by {self.needs!r}, which is not among the metrics. {hint}")
        return metrics

    def _announce(self, result: Result) -> None:
        say(f"{self.name} at step {result.step}: {metrics_text(result.metrics, _MOST_SAID)}")
        self._events = self._events or EventLog(self._run.store, events_folder(self.name))
        self._events.scalars(result.step, result.metrics)
        self._events.flush()


def _verify(checkpoint: Checkpoint) -> None:
    try:
        checkpoint.verify()
    except DamagedError as error:
        raise DamagedError(
            f"{error}. If the trainer overwrites its files, a hard link changes with them: pin copies, with --copy."
        ) from None


def _name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def _flat(metrics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested names are joined by slashes, as TensorBoard groups them, so that a rule can name any number."""
    for key, value in metrics.items():
        name = prefix + "".join(letter if letter.isprintable() else "?" for letter in str(key))
        if isinstance(value, Mapping):
            yield from _flat(value, f"{name}/")
        else:
            yield name, _plain(name, value)


def _plain(name: str, value: Any) -> Any:
    """A JSON value, from the numbers and arrays of NumPy, torch, TensorFlow or Paddle too."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "numpy"):
        value = value.numpy().tolist()
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, Mapping):
        return dict(_flat(value))
    if isinstance(value, int) and value.bit_length() > 1000:
        return math.nan
    if not isinstance(value, int | float | str | None):
        raise ScoringError(f"the metric {name!r} is a {type(value).__name__}, and must be a number, a list or text.")
    return value
