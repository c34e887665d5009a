"""Deciding where a run goes on from, and saying what is different this time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from milepost.errors import ConfigError, DamagedError, explain
from milepost.notices import say, warn
from milepost.run.checkpoints import Checkpoint
from milepost.run.directory import Run
from milepost.run.locate import locate
from milepost.runtime.distributed import sharding
from milepost.runtime.distributed.group import Group
from milepost.state import probe, proof, weights
from milepost.state.tensor_files import read_state
from milepost.train.facts import changes
from milepost.train.learner import Learner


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
    wanted = locate(named, "latest")
    if wanted.path.startswith(f"{run}/checkpoints/"):
        if afresh:
            raise ConfigError("resume names a checkpoint of the very run that overwrite would delete")
        if own.checkpoint and wanted.step < own.checkpoint.step:
            raise ConfigError(
                f"resume names step {wanted.step}, and this run has gone on to step {own.checkpoint.step}. "
                "Checkpoints are never rewritten, so going back needs a new model_dir."
            )
        return own
    if own.checkpoint is None:
        wanted.verify()
        return Origin(checkpoint=wanted, foreign=True)
    # Run again after a crash, the same command must go on from where it got to. The other run may have moved too.
    began = run.require().get("resumed_from") or {}
    if wanted.fingerprint != began.get("fingerprint") and str(named) != began.get("named"):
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


def resume(learner: Learner, checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Restore the learner, and report every difference from the run that saved. Returns the saved state."""
    state, optimizer_changes = learner.restore(checkpoint)
    say(f"resuming from step {checkpoint.step} ({checkpoint.path})")
    if learner.spec.pretrain_weights:
        say("pretrain_weights is not used, since the run resumes")
    if optimizer_changes:
        warn(f"since step {checkpoint.step}, these changed and apply from here on: {', '.join(optimizer_changes)}")
    for change in changes(state["facts"], learner.facts):
        warn(f"since step {checkpoint.step}, {change}")
    # Another rank has its own BatchNorm statistics back, and so is not the saved model.
    if (learner.sharded or learner.group.chief) and (problem := _probe_problem(learner, checkpoint)):
        warn(f"this resume is not exact, because the restored model is not the one that was saved: {problem}")
    return state


def _probe_problem(learner: Learner, checkpoint: Checkpoint) -> str | None:
    if f"{probe.PART}.json" not in checkpoint.files:
        return None
    saved = read_state(checkpoint, probe.PART)
    fingerprint = checkpoint.fingerprint
    if sharding.group_of(learner.model).broadcast(weights.fingerprint(learner.model)) != fingerprint:
        return "its tensors changed on loading"
    claim = proof.Proof(weights="raw", fingerprint=fingerprint, tensors={}, task_state=None, checks=[])
    try:
        return proof.replay(learner.task, learner.model, learner.device, saved, claim)
    except Exception as error:  # noqa: BLE001  # Changed code may not take the old batch, which is no reason to stop.
        return f"the saved probe no longer runs ({explain(error)})"
