"""Deciding where a run goes on from, and saying what is different this time."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from milepost.errors import ConfigError, DamagedError, MismatchError, explain
from milepost.notices import warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.locate import locate
from milepost.runtime.distributed import sharding
from milepost.runtime.distributed.group import Group
from milepost.session.facts import Facts, changes
from milepost.session.state import TRAINING, TRAINING_WEIGHTS, TrainingState
from milepost.spec.task import Task
from milepost.state import frozen, probe, proof, weights
from milepost.state.plain_model import OWN_LOOP, ModelTask
from milepost.state.tensor_files import read_state


@dataclass(frozen=True, kw_only=True)
class Origin:
    checkpoint: Checkpoint | None = None
    foreign: bool = False
    """The checkpoint is another run's."""
    passed_over: list[Checkpoint] = field(default_factory=list)
    """Damaged checkpoints that are newer."""


def find_origin(run: Run, named: Any, group: Group, *, afresh: bool) -> Origin:
    """The newest sound checkpoint of the run, or else the one that `resume` names, as the chief sees it."""
    with group.agreeing():
        origin = _find_origin(run, named, afresh) if group.chief else Origin()
    fields, foreign = group.broadcast((origin.checkpoint and origin.checkpoint.plain(), origin.foreign))
    if group.chief or not fields:
        return origin
    return Origin(checkpoint=Checkpoint.from_plain(fields, run.store), foreign=foreign)


def _find_origin(run: Run, named: Any, afresh: bool) -> Origin:
    own = Origin() if afresh else _newest_sound(run)
    if named is None:
        return own
    # Run again after a crash, the same command must go on from where it got to, whatever has become of its source.
    began = (run.require().get("resumed_from") or {}) if own.checkpoint else {}
    if str(named) == began.get("named"):
        return own
    try:
        wanted = locate(named, "latest")
    except ConfigError as error:
        if not began:
            raise
        warn(f"{error}. The run has checkpoints of its own, and goes on from those.")
        return own
    if run.owns(wanted):
        if own.checkpoint and wanted.step < own.checkpoint.step:
            raise ConfigError(
                f"resume names step {wanted.step}, and this run has gone on to step {own.checkpoint.step}. "
                "Checkpoints are never rewritten, so going back needs a new model_dir."
            )
        return own
    if own.checkpoint is None:
        wanted.verify()
        return Origin(checkpoint=wanted, foreign=True)
    if wanted.fingerprint != began.get("fingerprint"):
        raise ConfigError(f"{run} has checkpoints that do not come from {wanted.path}. Resume into a new model_dir.")
    return own


def _newest_sound(run: Run) -> Origin:
    damaged: list[Checkpoint] = []
    problems = []
    for checkpoint in reversed(run.checkpoints.all().values()):
        try:
            checkpoint.verify()
        except DamagedError as error:
            damaged.append(checkpoint)
            problems.append(str(error))
        else:
            for problem in problems:
                warn(f"{problem}. It is passed over.")
            return Origin(checkpoint=checkpoint, passed_over=damaged)
    ending = run.ending()
    if damaged or (ending and ending.step) or any(run.records.of(name) for name in run.records.names()):
        raise DamagedError(
            f"{run} was trained, but has no sound checkpoint to go on from{': ' + problems[0] if problems else ''}. "
            "Restore one, choose a new model_dir, or start afresh with overwrite."
        )
    return Origin()


def load_model(
    task: Task, model: nn.Module, checkpoint: Checkpoint, seed: int, group: Group, *, copy: bool = True
) -> dict[str, Any]:
    """Give the model the weights that training goes on from. Returns the training state, as this rank must take it."""
    source = f"checkpoint {checkpoint.step}"
    if f"{TRAINING}.json" not in checkpoint.files:
        raise ConfigError(f"{checkpoint.path} holds only a model, and cannot be resumed. Use pretrain_weights.")
    state, about = read_state(checkpoint, TRAINING, copy=copy), read_state(checkpoint, proof.TASK)
    if isinstance(task, ModelTask) != (OWN_LOOP in about["description"]):
        theirs = "a Task" if isinstance(task, ModelTask) else "a loop of your own, on a Session"
        raise ConfigError(
            f"{checkpoint.path} was trained by {theirs}, and only that can resume it. Use a new model_dir."
        )
    if (then := state["facts"]["settings"]["seed"]) != seed:
        raise ConfigError(f"the run has the seed {then}, and cannot resume with {seed}. Start a new model_dir.")
    try:
        task.check_checkpoint(about["description"], source)
        weights.load_strictly(model, frozen.read_model(checkpoint, "raw"), source)
    except MismatchError as error:
        raise ConfigError(f"cannot resume: {error}. For a changed model, start a new model_dir.") from None
    state, others = {**state, "task": about["state"]}, state.get("ranks", ())
    if state.get(TRAINING_WEIGHTS):
        weights.assign(model, state[TRAINING_WEIGHTS])
    if len(others) + 1 != group.size:
        if state["facts"]["settings"].get("per_rank"):
            warn("the ranks' own streams cannot be divided anew, so some examples are repeated or left out")
        return state if group.chief else {**state, "random": None}
    if group.chief:
        return state
    weights.assign(model, others[group.rank - 1]["buffers"])
    return {**state, **others[group.rank - 1]}


@dataclass(frozen=True)
class Differences:
    """How a restored state, and all around it, differs from what was saved."""

    facts: Facts
    """The saved ones."""
    warnings: list[str]
    probed: str | None = None
    """What the probe has found in the model or its loss."""


def differences(state: TrainingState, checkpoint: Checkpoint) -> Differences:
    facts = state.resumed["facts"]
    warnings = [f"since step {checkpoint.step}, {change}" for change in changes(facts, state.facts)]
    if state.changed and not isinstance(state.task, ModelTask):
        warnings.append(
            f"since step {checkpoint.step}, these changed and apply from here on: {', '.join(state.changed)}"
        )
    # Another rank has its own BatchNorm statistics back, and so is not the saved model.
    if not (state.sharded or state.ctx.is_chief) or f"{probe.PART}.json" not in checkpoint.files:
        return Differences(facts, warnings)
    if training := state.resumed.get(TRAINING_WEIGHTS):
        weights.assign(state.model, weights.unflatten(frozen.read_model(checkpoint, "raw")))
    spared = frozen.uncopied(state.model) if checkpoint.frozen else {}
    claim = proof.Proof(weights="raw", fingerprint=checkpoint.fingerprint, tensors=spared, task_state=None, checks=[])
    if problem := _probe_problem(state, checkpoint, claim):
        warnings.append(
            f"this resume is not exact, because the restored model is not the one that was saved: {problem}"
        )
    if training:
        weights.assign(state.model, training)
    only_predictions = claim.difference and claim.task_differs and "loss" not in claim.difference.names
    return Differences(facts, warnings, None if only_predictions else problem)


def _probe_problem(state: TrainingState, checkpoint: Checkpoint, claim: proof.Proof) -> str | None:
    saved = read_state(checkpoint, probe.PART)
    if sharding.group_of(state.model).broadcast(weights.fingerprint(state.model)) != claim.fingerprint:
        return "its tensors changed on loading"
    try:
        return proof.replay(state.task, state.model, state.device, saved, claim)
    except Exception as error:  # noqa: BLE001  # Changed code may not take the old batch, which is no reason to stop.
        return f"the saved probe no longer runs ({explain(error)})"
