"""The checks before a watch, and the run's header."""

import dataclasses
import itertools
import os
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from milepost.errors import ConfigError, RunBusyError, did_you_mean, near_miss, some
from milepost.notices import say, warn
from milepost.run.directory import WATCHER, Run
from milepost.run.rules import Declaration, Goal, KeepBest, Retention
from milepost.watching import layouts

_NEWEST = 5
_MOST_FOLDERS = 200


def check_places(directory: str | os.PathLike[str], run: Run) -> Path:
    """The folder to watch. Nothing is written."""
    home = run.store.local_path()
    if home is None or "://" in os.fspath(directory):
        raise ConfigError("watch links files and hands their paths on, so both folders must be on a file system")
    folder = Path(os.path.abspath(os.path.expanduser(directory)))
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Name the folder that the checkpoints are saved in.")
    if home.resolve().is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(home.resolve()):
        raise ConfigError(
            f"one of {folder} and model_dir {run} lies in the other, and watch changes nothing in the trainer's "
            "folder. Choose a model_dir beside it."
        )
    if (folder / "run.json").is_file() and (folder / "leases").is_dir():
        raise ConfigError(f"{folder} is a Milepost run. `milepost evaluate --follow` scores its checkpoints.")
    run.check_place()
    if (header := run.header()) is None:
        run.check_usable()
    elif "watched" not in header:
        raise ConfigError(f"{run} is a run that Milepost trained. Choose another model_dir.")
    elif (earlier := Path(header["watched"]["directory"])).exists() and earlier.resolve() != folder.resolve():
        raise ConfigError(f"{run} holds the results of {earlier}. Choose another model_dir for {folder}.")
    return folder


def await_folder(folder: Path, timeout: float, interrupt: Callable[[], None], until: Callable[[], bool]) -> None:
    """A trainer may make its folder only for its first save, so a missing one may be early rather than mistyped."""
    deadline, told = time.monotonic() + timeout, False
    while True:
        over = until() or time.monotonic() >= deadline
        if folder.is_dir():
            os.scandir(folder).close()  # One that cannot be read must not pass for an empty one.
            return
        if over or not told:
            near = near_miss(folder.name, layouts.names_in(folder.parent), f"{folder.parent}/")
            problem = f"{folder} does not exist. {near}".strip()
            if over:
                raise ConfigError(problem)
            warn(f"{problem} Waiting up to {timeout:g} s for a trainer to make it.")
            told = True
        interrupt()
        time.sleep(0.025)


def nothing_found(folder: Path, pattern: str | None) -> str:
    """Why a folder shows no checkpoint, and what may help."""
    if not (names := layouts.names_in(folder)):
        return f"{folder} is empty"
    if pattern:
        return f"nothing in {folder} fits the pattern {pattern!r}. It holds {some(names)}."
    for inner, _, _ in itertools.islice(os.walk(folder), 1, _MOST_FOLDERS):
        if layout := layouts.recognise(Path(inner)):
            return f"{folder} holds no checkpoint itself. {layout.name} checkpoints are in {inner}: watch that."
    return (
        f"{folder} holds no checkpoint with a step in a layout that Milepost knows, only {some(names)}. "
        "Say how they are named, as with --pattern 'model_{step}.pt'."
    )


def check_alone(run: Run, name: str, digest: str) -> None:
    for claim, holder in run.leases.live().items():
        if claim.startswith(WATCHER) and holder.note.get("digests", {}).get(name, digest) != digest:
            raise RunBusyError(
                f"{holder} scores `{name}` in {run} with another command. Stop it, or give this one another name."
            )


def check_goal(run: Run, name: str, digest: str, goal: Goal | None) -> None:
    """A rule that can rank none of the results so far would have the best pins deleted."""
    metrics = {metric for result in run.ledger({name: digest}).results(name) for metric in result.metrics}
    if goal and metrics and goal.metric not in metrics:
        raise ConfigError(f"no result in {run} has the metric {goal.metric!r}. {did_you_mean(goal.metric, metrics)}")


def declare(
    run: Run, folder: Path, pattern: str | None, name: str, keep_best: KeepBest | None, newest: int | None
) -> Declaration:
    """What is not given stays as it was, so that a flag forgotten at a restart deletes nothing."""
    header, ledger = run.header(), run.ledger()
    if header and header["watched"]["directory"] != str(folder):
        say(f"{run} watched {header['watched']['directory']} before, and goes on with {folder}")
    declaration = ledger.declared.get(name, Declaration(when="external"))
    if keep_best:
        declaration = dataclasses.replace(declaration, keep_best=keep_best, best=Goal(keep_best.metric, keep_best.mode))
    retention = ledger.retention if header else Retention(newest=_NEWEST)
    run.write_header(
        declared={**ledger.declared, name: declaration},
        retention=retention if newest is None else Retention(newest=newest or None),
        watched={"directory": str(folder), "pattern": pattern},
        versions={"milepost": metadata.version("milepost")},
    )
    run.reopen()
    return declaration
