"""From what a person names (a run, a checkpoint, an export, a step) to a committed folder."""

import contextlib
import os
from collections.abc import Mapping
from typing import Literal

from milepost.errors import ConfigError, StoreError, some
from milepost.notices import say
from milepost.run import best
from milepost.run.checkpoints import Checkpoint, StepFolders, open_checkpoint
from milepost.run.directory import Run
from milepost.run.exports import metadata_of
from milepost.run.sweeps import halving
from milepost.run.sweeps.record import read_sweep, runs_of_trial
from milepost.storage import ownership
from milepost.storage.opening import open_files

Which = int | str | os.PathLike[str]
"""A step, `"best"`, `"latest"`, or the path of a checkpoint, an export or a run."""


def locate(location: str | os.PathLike[str], default: Literal["latest"] | None = None) -> Checkpoint:
    """`location` is a checkpoint, an export, an exporter's folder (its current choice), a run, or a sweep."""
    store = open_files(location)
    parent, _, last = store.url().rpartition("/")
    if last.isdecimal() and parent.endswith("/checkpoints"):
        found = open_checkpoint(open_files(parent), last, int(last))
    else:
        found = open_checkpoint(store, "")
    if found and found.entry:
        raise ConfigError(f"{found.path} holds another trainer's checkpoint. Open {found.entry_path} with its tools.")
    if found:
        return found
    if Run(store).header():
        return choose(Run(store), default)
    if runs := runs_behind(location):
        if len(runs) > 1:
            say(f"of its {len(runs)} runs, {runs[0]} is used")
        return choose(Run(runs[0]), default)
    path = store.local_path()
    if path and not path.is_dir():
        raise ConfigError(f"{store.url()} {'is a file, not a folder' if path.exists() else 'does not exist'}")
    if not parent.endswith(":/") and (inside := StepFolders(open_files(parent or "/"), last).all()):
        return _chosen_export(parent, last, inside)
    raise ConfigError(f"{store.url()} is not a Milepost run, checkpoint or export: it has no run.json or manifest.json")


def _chosen_export(parent: str, exporter: str, exports: Mapping[int, Checkpoint]) -> Checkpoint:
    run = Run(ownership.real(parent).removesuffix("/export") or "/")
    with contextlib.suppress(StoreError):  # An export outlives its run, and needs nothing of it.
        if parent.endswith("/export") and run.header():
            return best.current_export(run, run.ledger(), exporter, exports)
    return exports[max(exports)]


def runs_behind(location: str | os.PathLike[str]) -> list[str]:
    """For a sweep, the runs of its winner, and for a trial of several folds or seeds, its own. Otherwise empty."""
    store = open_files(location)
    if sweep := read_sweep(store):
        if (trial := halving.winner(sweep)) is None:
            raise ConfigError(f"the sweep {store.url()} has no trial with a result")
        say(f"trial {trial['number']} is the best of the sweep{' so far' * (not sweep['finished'])}")
        return [store.url(member["folder"]) for member in trial["members"]]
    return runs_of_trial(store)


def choose(run: Run, which: Which | None = None) -> Checkpoint:
    """A checkpoint of this run, or whatever a path names. By default the best, if the run has a rule for that."""
    if not isinstance(which, int) and which not in (None, "best", "latest"):
        return locate(which)
    run.refuse_watched()
    on_disk = run.checkpoints.all()
    if which in (None, "best") and (found := _best(run, asked=which == "best")):
        return found
    if not on_disk:
        raise ConfigError(f"{run} has no checkpoint. Train first: an untrained model is never scored or served.")
    if not isinstance(which, int):
        return on_disk[max(on_disk)]
    if which not in on_disk and which < max(on_disk) and (export := _export_of_step(run, which)):
        say(f"checkpoint {which} is no longer on disk, so its export {export.path} is used")
        return export
    if which not in on_disk:
        raise ConfigError(f"{run} has no checkpoint at step {which}. It has {some(reversed(on_disk), 10)}.")
    return on_disk[which]


def _export_of_step(run: Run, step: int) -> Checkpoint | None:
    """Not an average, nor one from before that step was trained again."""
    ledger = run.ledger()
    scored = {result.fingerprint for name in ledger.declared for result in ledger.results(name) if result.step == step}
    exports = (run.exports(name).all().get(step) for name in sorted(run.store.list("export")))
    trained = (export for export in exports if export and "average_of" not in metadata_of(export))
    return next((export for export in trained if not scored or export.fingerprint in scored), None)


def _best(run: Run, *, asked: bool) -> Checkpoint | None:
    """None stands for the latest. Whatever is not the one that `status` marks is taken aloud."""
    ledger = run.ledger()
    for name in best.by_precedence(ledger):
        if not (results := best.ranked(run, ledger, name)):
            continue
        ruled = asked or best.has_rule(ledger, name)
        found = next(best.ranked_on_disk(run, ledger, name), None) if ruled else None
        if (step := found.step if found else ledger.newest()) != results[0].step:
            why = "it is no longer on disk" if ruled else "the run has no best exporter, keep_best or early_stopping"
            say(f"step {step} is used, and not {results[0].step}, the best by {name}: {why}")
        return found
    return None


def checkpoints(run: str | os.PathLike[str]) -> list[Checkpoint]:
    """The sound checkpoints that a run has on disk, oldest first."""
    (opened := Run(run)).require()
    return [checkpoint for checkpoint in opened.checkpoints.all().values() if not checkpoint.damage]
