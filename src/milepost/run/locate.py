"""From what a person names (a run, a checkpoint, an export, a step) to a committed folder."""

import os
from typing import Literal

from milepost.errors import ConfigError, some
from milepost.run.checkpoints import Checkpoint, StepFolders, open_checkpoint
from milepost.run.directory import Run
from milepost.storage.opening import open_files

Which = int | str | os.PathLike[str]
"""A step, `"best"`, `"latest"`, or the path of a checkpoint, an export or a run."""


def locate(location: str | os.PathLike[str], default: Literal["best", "latest"] = "best") -> Checkpoint:
    """`location` is a checkpoint, an export, an exporter's folder (its newest export), or a run (its `default`)."""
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
    path = store.local_path()
    if path and not path.is_dir():
        raise ConfigError(f"{store.url()} {'is a file, not a folder' if path.exists() else 'does not exist'}")
    if not parent.endswith(":/") and (inside := StepFolders(open_files(parent or "/"), last).all()):
        return inside[max(inside)]
    raise ConfigError(f"{store.url()} is not a Milepost run, checkpoint or export: it has no run.json or manifest.json")


def choose(run: Run, which: Which) -> Checkpoint:
    """A checkpoint of this run, or whatever a path names."""
    if not isinstance(which, int) and which not in ("best", "latest"):
        return locate(which)
    run.refuse_watched()
    if which == "best" and (found := best(run)):
        return found
    on_disk = run.checkpoints.all()
    if not on_disk:
        raise ConfigError(f"{run} has no checkpoint. Train first: an untrained model is never scored or served.")
    if not isinstance(which, int):
        return on_disk[max(on_disk)]
    if which not in on_disk:
        raise ConfigError(f"{run} has no checkpoint at step {which}. It has {some(reversed(on_disk), 10)}.")
    return on_disk[which]


def best(run: Run) -> Checkpoint | None:
    """The best model that is still on disk, by the first evaluation that says what best means."""
    ledger = run.ledger()
    for name, declaration in ledger.declared.items():
        if declaration.best is None and declaration.best_exporter is None:
            continue
        exporters = (declaration.exporters or []) if declaration.best else [str(declaration.best_exporter)]
        exports = {step: export for exporter in exporters for step, export in run.exports(exporter).all().items()}
        results = ledger.results(name)
        for result in declaration.best.ranked(results) if declaration.best else reversed(results):
            if declaration.best or result.step in exports:
                for found in (ledger.checkpoints.get(result.step), exports.get(result.step)):
                    if found and result.fingerprint in found.fingerprints.values():
                        return found.preferring(result.weights)
    return None
