"""What a trainer declares in the run's header."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from importlib import metadata
from typing import Any

from milepost.run import documents
from milepost.run.layout import CONFIG
from milepost.run.rules import Declaration, KeepBest
from milepost.run.settings import flat
from milepost.session.start import Start
from milepost.session.state import TrainingState

_BATCH_SETTINGS = ("batch_size", "micro_batches", "shuffle", "drop_last")
_MOST_CHANGES = 100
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
            **({"experiment": experiment.arguments} if experiment.arguments else {}),
            "run": experiment.config.plain(),
            "task": {key: item for key, item in state.facts["task"].items() if len(str(item)) <= _LONGEST_SETTING},
            "train": state.settings()
            | {name: batches.get(name) for name in _BATCH_SETTINGS}
            | {"hooks": _described(experiment.training_hooks)},
            "eval": {
                spec.label: spec.plain(*spec.CODE)
                | {"hooks": _described(spec.hooks or ()), "exporters": _described(spec.all_exporters)}
                for spec in experiment.eval_specs
            },
        },
    }
    if origin.checkpoint and not origin.foreign:
        facts["changes"] = _changes(start.run.header() or {}, facts["settings"], state)
    if origin.foreign and origin.checkpoint:
        facts["resumed_from"] = {
            "named": str(experiment.training.resume),
            "step": origin.checkpoint.step,
            "fingerprint": origin.checkpoint.fingerprint,
        }
    return facts


def _described(objects: Iterable[object]) -> list[dict[str, Any]]:
    """Each one's class, and the plain arguments of its constructor that it keeps under their names."""
    found = []
    for item in objects:
        names = inspect.signature(type(item)).parameters
        holders = (item, getattr(item, "goal", None))
        kept = {
            name: getattr(own, key)
            for name in names
            for own in holders
            for key in (f"_{name}", name)
            if hasattr(own, key)
        }
        plain = {
            name: value for name, value in kept.items() if _is_plain(value) and len(str(value)) <= _LONGEST_SETTING
        }
        found.append({**flat(plain), "kind": type(item).__name__})
    return found


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in (bool, int, float, str)


def _changes(header: Mapping[str, Any], settings: Mapping[str, Any], state: TrainingState) -> list[dict[str, Any]]:
    """Those on record, and what this resume sets otherwise than the last start did."""
    then, now = flat(header.get("settings", {})), flat(documents.strict(settings))
    moved = [name for name in now if name in then and then[name] != now[name] and name != "run.model_dir"]
    texts = [f"{name} from {then[name]} to {now[name]}" for name in moved]
    known = [item for item in header.get("changes", ()) if item["step"] <= state.step]
    earlier = [item["text"] for item in known if item["step"] == state.step]
    # A rate that the task's own code sets is in no setting.
    texts += [text for text in state.changed if not any(other.endswith(text) for other in texts + earlier)]
    return [*known, *({"step": state.step, "text": text} for text in texts)][-_MOST_CHANGES:]
