"""A run that would take no further step returns its results only to the program that trained it."""

from collections.abc import Sequence
from typing import Any

from milepost.errors import ConfigError
from milepost.notices import say, warn
from milepost.run.directory import Run
from milepost.run.ledger import Ending
from milepost.session.facts import Facts, moved
from milepost.session.state import TrainingState
from milepost.spec.task import description_of
from milepost.state.plain_model import ModelTask
from milepost.state.pretrained import identity_of
from milepost.state.proof import without_advice
from milepost.storage import ownership
from milepost.storage.opening import open_files

_EXECUTION = {
    "compile",
    "deterministic",
    "micro_batches",
    "on_non_finite",
    "per_rank",
    "foreach",
    "fused",
    "capturable",
}
"""They change how the same update is worked out."""


def refuse_new_work(run: Run, state: TrainingState, then: Facts, probed: str | None) -> None:
    """`then` are the last checkpoint's facts, and `probed` is how its probe finds the model or the loss changed."""
    if not (found := _settings(run, state, then)) and probed and not _same_program(then, state.facts):
        found = [f"the model: {without_advice(probed).rstrip('.')}"]
    if found := found or _data(state, then):
        undone = isinstance(state.task, ModelTask) and state.changed  # A session would load the saved settings.
        raise ConfigError(
            f"{run} has finished at step {state.step}, and its results are not those of this call, which changes "
            f"{'; '.join(found[:5])}. To train afresh, choose a new model_dir, or delete this run with overwrite "
            "(--overwrite, or overwrite=True). To go on from it with the change, raise its number of steps or epochs"
            + (", and make the change inside the loop." if undone else ".")
        )


def say_what_is_unseen(state: TrainingState, ending: Ending) -> None:
    afresh = "To train afresh, choose a new model_dir, or overwrite."
    for name, limit in state.limits().items():
        if name == ending.reason and limit and limit < (ending.limits.get(name) or 0):
            warn(f"{name} is now {limit}, and the results are those of {ending.limits[name]}. {afresh}")
    if isinstance(state.task, ModelTask):
        say(f"a change to your loop's code or loss, or to a loader inside session.epochs, goes unnoticed. {afresh}")


def _settings(run: Run, state: TrainingState, then: Facts) -> list[str]:
    now, task = state.facts, state.task
    harmless = _EXECUTION | ({"precision"} if "device" in moved(then, now, "stack") else set())
    declared = description_of(task).get("settings", {}).keys() - {*task.evaluation_settings}
    found = [text for key, text in moved(then, now, "settings").items() if key not in harmless]
    found += [text for key, text in moved(then, now, "task").items() if key in declared or key.startswith("slim.")]
    changed = [text for text in state.changed if text.partition(" ")[0] not in _EXECUTION]
    found += changed or ["the schedule"] * bool(moved(then, now, "rates"))
    data = moved(then, now, "data")
    if data and (data.keys() != {"content"} or state.spread() == state.spread()):
        found.append(f"the training data ({data.get('examples') or 'it has the same size, but other content'})")
    first = (run.header() or {}).get("settings", {}).get("train", {}).get("pretrain_weights")
    if _is_other(named := state.settings().get("pretrain_weights"), first, then.get("start", {}).get("weights")):
        found.append(f"pretrain_weights{f' from {first} to {named}' * (str(named) != first)}")
    return found or list(moved(then, now, "numbers").values())


def _is_other(named: Any, first: str | None, identity: str | None) -> bool:
    """Weights that are no longer where they were may only have been moved."""
    if first is None or named is None:
        return (first is None) != (named is None)
    if identity and (now := identity_of(named)):
        return now != identity
    if str(named) == first:
        return False
    path = open_files(first).local_path()
    return (path is None or path.exists()) and not ownership.same(named, first)


def _same_program(then: Facts, now: Facts) -> bool:
    """Then the probe has found state that training left outside the checkpoint, and no edit."""
    groups: Sequence[str] = ("program",) if "program" in then else ("code", "task")
    return not any(moved(then, now, group) for group in groups)


def _data(state: TrainingState, then: Facts) -> list[str]:
    """Data that differs from one reading to the next cannot show a change."""
    if (before := then["data"].get("spread")) is None or moved(then, state.facts, "stack"):
        return []
    changed = (now := state.spread()) not in (None, before) and state.spread() == now
    return ["the training data (its examples have other content)"] * changed
