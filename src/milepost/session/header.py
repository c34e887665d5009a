"""What a trainer declares in the run's header."""

import dataclasses
from importlib import metadata
from typing import Any

from milepost.run.layout import CONFIG
from milepost.run.rules import Declaration, KeepBest
from milepost.session.start import Start
from milepost.session.state import TrainingState

_BATCH_SETTINGS = ("batch_size", "micro_batches", "shuffle", "drop_last")
_LONGEST_SETTING = 1000
"""Every poll reads the header, so a vocabulary or a corpus that a task holds stays out of it."""


def declarations(start: Start, step: int) -> dict[str, Declaration]:
    """An evaluation that is no longer given keeps what it is owed so far, and its best, but gets no new checkpoint."""
    declared = {spec.label: spec.declaration() for spec in start.experiment.eval_specs}
    for name, old in start.run.ledger().declared.items():
        goal = None if old.best_exporter else old.best
        kept = old.keep_best or (KeepBest(goal.metric, goal.mode) if goal else None)
        if kept and name in declared and declared[name].best is None:  # A rule that is left out deletes nothing.
            declared[name] = dataclasses.replace(declared[name], keep_best=kept)
        until = step if old.until is None else old.until
        declared.setdefault(name, dataclasses.replace(old, early_stopping=None, until=until))
    return declared


def record_training(start: Start, state: TrainingState) -> dict[str, Any]:
    """Keep the config, before the header that a waiting evaluator looks for. Returns the header's facts."""
    experiment, origin, batches = start.experiment, start.origin, state.facts["settings"]
    if experiment.resolved:
        start.run.owned.replace(CONFIG, experiment.resolved.encode())
    elif start.run.config():
        start.run.owned.remove(CONFIG)  # It would describe another program than the one that now trains.
    facts: dict[str, Any] = {
        "ema": state.settings().get("ema_decay") is not None,
        "task": state.name,
        "versions": {"milepost": metadata.version("milepost"), **state.facts["stack"]},
        "settings": {
            "run": experiment.config.plain(),
            "task": {key: item for key, item in state.facts["task"].items() if len(str(item)) <= _LONGEST_SETTING},
            "train": state.settings() | {name: batches.get(name) for name in _BATCH_SETTINGS},
            "eval": {spec.label: spec.plain(*spec.CODE) for spec in experiment.eval_specs},
        },
    }
    if origin.foreign and origin.checkpoint:
        facts["resumed_from"] = {
            "named": str(experiment.training.resume),
            "step": origin.checkpoint.step,
            "fingerprint": origin.checkpoint.fingerprint,
        }
    return facts
