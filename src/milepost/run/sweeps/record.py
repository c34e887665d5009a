"""`sweep.json`: the settings that each trial was given, and the result that it had at each rung."""

from typing import Any, TypedDict

from milepost.run import documents
from milepost.run.layout import SWEEP, is_sweep
from milepost.run.rules import Mode
from milepost.storage.files import Files
from milepost.storage.opening import open_files

DRIVER = "sweep"
"""The claim of the one process that writes the record."""


class Score(TypedDict):
    best_step: int
    """Of the run's best result at this rung."""
    value: float


class Member(TypedDict):
    """One run of a trial. There is one for each fold and seed."""

    folder: str
    settings: dict[str, Any]
    scores: list[Score]
    step: int
    ended: bool
    """It has reached its own end, so its last score stands at every later rung."""
    error: str | None


class Trial(TypedDict):
    number: int
    settings: dict[str, Any]
    members: list[Member]


class Sweep(TypedDict):
    plan: dict[str, Any]
    """The config's `sweep` section."""
    evaluation: str
    metric: str
    mode: Mode
    factor: int
    rungs: int
    """Those before the end."""
    fixed: dict[str, Any]
    """Settings that every trial gets, so that neither the machine nor the clock decides a result."""
    facts: dict[str, Any]
    """Of one trial's experiment, to tell a later call whether its config is the same."""
    trials: list[Trial]
    config: dict[str, str]
    """The `name` and the `digest` of the winner's config, as it was written."""
    finished: bool


def read_sweep(store: Files) -> Sweep | None:
    return documents.read(store, SWEEP, sealed=True) if is_sweep(store) else None  # type: ignore[return-value]


def runs_of_trial(store: Files) -> list[str]:
    """For the folder of a trial with several folds or seeds. Otherwise empty."""
    top, _, number = store.url().rpartition("/trials/")
    if not (number.isdecimal() and (sweep := read_sweep(open_files(top or "/")))):
        return []
    folders = (member["folder"] for trial in sweep["trials"] for member in trial["members"])
    return [f"{top}/{folder}" for folder in folders if folder.startswith(f"trials/{number}/")]


def write_sweep(store: Files, sweep: Sweep) -> None:
    store.replace(SWEEP, documents.dump(sweep, sealed=True))
