"""`watch`. A scanner stands in for the trainer and adds checkpoints, and the evaluator works as in any run."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from milepost.errors import ConfigError, EvaluationError, SettingError, explain
from milepost.evaluate.evaluator import Evaluator
from milepost.evaluate.follow import drain, shortfall
from milepost.notices import say, warn
from milepost.run.directory import WATCHER, Run
from milepost.run.ledger import Ending
from milepost.run.records import Result
from milepost.run.rules import KeepBest
from milepost.runtime.signals import StopSignals
from milepost.settings import Count, Location, NonNegative, Positive, Settings, Whole, check_name
from milepost.watching import layouts, opening
from milepost.watching.command import Command
from milepost.watching.evaluation import CommandEvaluation, Function
from milepost.watching.pins import Pins
from milepost.watching.scanner import FolderScanner

_FOLDER_SECS = 3600.0


@dataclass(frozen=True, kw_only=True)
class _Options(Settings):
    directory: Location
    model_dir: Location
    name: str
    pattern: str | None
    keep_best: KeepBest | None
    keep_checkpoint_max: Whole | None
    timeout_secs: Positive | None
    max_attempts: Count
    settle_secs: NonNegative
    idle_secs: Positive | None

    def check(self) -> None:
        check_name("name", self.name)
        for key in ("directory", "model_dir"):
            if getattr(self, key) == "":
                raise SettingError(key, "must not be empty")


def watch(
    directory: str | os.PathLike[str],
    run: str | Sequence[str] | Function,
    model_dir: str | os.PathLike[str],
    *,
    once: bool = False,
    until: Callable[[], bool] | None = None,
    idle_secs: float | None = None,
    name: str = "eval",
    pattern: str | None = None,
    keep_best: KeepBest | None = None,
    keep_checkpoint_max: int | None = None,
    timeout_secs: float | None = None,
    max_attempts: int = 3,
    retry: bool | None = None,
    settle_secs: float = 2.0,
    copy: bool = False,
) -> list[Result]:
    """Give every checkpoint that another trainer saves in `directory` one result, in the run at `model_dir`.

    `run` is a function from a checkpoint's path to its metrics, or a command with `{checkpoint}` in it. The watch
    ends with what is there now (`once`), when `until()` is true, or after `idle_secs` without a new checkpoint. It
    then drains the backlog, and returns the results in step order, or raises `EvaluationError` if some have failed.
    """
    options = _Options(
        directory=os.fspath(directory),
        model_dir=os.fspath(model_dir),
        name=name,
        pattern=pattern,
        keep_best=keep_best,
        keep_checkpoint_max=keep_checkpoint_max,
        timeout_secs=timeout_secs,
        max_attempts=max_attempts,
        settle_secs=settle_secs,
        idle_secs=idle_secs,
    )
    if callable(run) and timeout_secs:
        raise SettingError("timeout_secs", "needs a command, since a function cannot be stopped")
    signals, home = StopSignals(), Run(model_dir)
    scorer = run if callable(run) else Command(run, options.timeout_secs, signals.check)
    evaluation = CommandEvaluation(home, name, scorer, options.max_attempts)
    folder = opening.check_places(directory, home)
    if pattern is None:
        pattern = (home.header() or {}).get("watched", {}).get("pattern")
    layout = None if pattern is None else layouts.from_pattern(pattern)
    over = (lambda: True) if once else until or (lambda: False)
    with signals, contextlib.ExitStack() as stack:
        opening.await_folder(folder, options.idle_secs or _FOLDER_SECS, signals.check, over)
        if not (any(layout.find(folder, ())) if layout else layouts.recognise(folder)):
            if once and not home.header():  # A run may have pins that are still to be scored.
                raise ConfigError(opening.nothing_found(folder, pattern))
            if layouts.names_in(folder):
                warn(f"so far, {opening.nothing_found(folder, pattern)}")
        evaluator = Evaluator(home, [evaluation], signals.check)
        evaluator.retry = home.records.setbacks() if (once if retry is None else retry) else ()
        with home.turn("header"):
            opening.check_alone(home, name, evaluation.digest())
            opening.check_goal(home, name, evaluation.digest(), options.keep_best)
            presence = home.leases.acquire(f"{WATCHER}{uuid.uuid4().hex[:8]}", digests={name: evaluation.digest()})
            assert presence is not None
            stack.enter_context(presence)
            rule = opening.declare(home, folder, pattern, name, options.keep_best, options.keep_checkpoint_max)
            evaluation.needs = rule.keep_best.metric if rule.keep_best else None
            evaluator.digest(evaluation)  # Before any pin, or retention would judge it by an earlier command's result.
        pins = Pins(str(home), name, evaluation.digest(), copy=copy)
        scanner = stack.enter_context(contextlib.closing(FolderScanner(folder, layout, pins, options.settle_secs)))
        stack.enter_context(_failure_on_record(home))
        if not once:
            _follow(evaluator, scanner, folder, over, options.idle_secs, signals)
        _finish(evaluator, scanner, signals)
    return _conclude(evaluator)


@contextlib.contextmanager
def _failure_on_record(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):  # The first error is the one that matters.
            run.fail(max(run.checkpoints.all(), default=0), explain(error))
        raise


def _follow(
    evaluator: Evaluator[CommandEvaluation],
    scanner: FolderScanner,
    folder: Path,
    over: Callable[[], bool],
    idle_secs: float | None,
    signals: StopSignals,
) -> None:
    with scanner.looking() as check:
        say(f"watching {folder}. Results go to {evaluator.run}.")
        while not over() and not (idle_secs and time.monotonic() - scanner.last_news >= idle_secs):
            evaluator.round(evaluator.evaluations, deferred=True)
            time.sleep(evaluator.run.poll_secs)
            signals.check()
            check()


def _finish(evaluator: Evaluator[CommandEvaluation], scanner: FolderScanner, signals: StopSignals) -> None:
    """A pin that is overwritten meanwhile fails as damaged. One more look then finds what took its place."""
    name = evaluator.evaluations[0].name
    for _ in range(2):
        scanner.catch_up(signals.check)
        drain(evaluator, signals.check, deferred=True)
        ledger = evaluator.run.ledger()
        if all(ledger.statuses[name][step].failures[-1].cause != "damaged" for step in ledger.steps(name, "failed")):
            break
    signals.check()


def _conclude(evaluator: Evaluator[CommandEvaluation]) -> list[Result]:
    run, name = evaluator.run, evaluator.evaluations[0].name
    run.tidy()
    ledger = run.ledger()
    if not any(claim.startswith(WATCHER) for claim in run.leases.live()):
        run.end(Ending(step=ledger.newest(), reason="drained", detail="the backlog was drained"))
    if problem := shortfall(ledger, name):
        raise EvaluationError(problem)
    return ledger.results(name)
