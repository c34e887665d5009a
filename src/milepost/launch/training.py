"""A trainer's part of `train_and_evaluate`: check everything, claim the run, train, and see the evaluations through."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from milepost.notices import say
from milepost.run.directory import CONFIG, Run
from milepost.run.rules import Declaration
from milepost.runtime import devices, resources
from milepost.runtime.distributed.group import Group
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.session.evaluations import Evaluations
from milepost.spec.specs import EvalSpec, RunConfig, TrainSpec
from milepost.spec.task import Task
from milepost.train.learner import Learner
from milepost.train.loop import Trainer
from milepost.train.loss_table import print_side_by_side

_BATCH_SETTINGS = ("batch_size", "micro_batches", "shuffle", "drop_last")
_LONGEST_SETTING = 1000
"""Every poll reads the header, so a vocabulary or a corpus that a task holds stays out of it."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that one call asks for. Every role of a job has the same."""

    task: Task
    config: RunConfig
    spec: TrainSpec
    eval_specs: Sequence[EvalSpec] = ()
    overwrite: bool = False
    resolved: str | None = None
    """The YAML to keep in the run."""

    def run(self) -> Run:
        return Run(str(self.config.model_dir))


class Supervising(abc.ABC):
    """A task with a say in the whole run, as a slimmed one has."""

    @abc.abstractmethod
    def review(self, plan: Plan, place: Placement) -> Plan:
        """Before anything is built: the plan to follow."""

    @abc.abstractmethod
    def conclude(self, plan: Plan) -> None:
        """On the chief, once training and its evaluations are over."""


def train(plan: Plan, place: Placement, group: Group, signals: StopSignals, build: Callable[..., Learner]) -> None:
    supervisor = plan.task if isinstance(plan.task, Supervising) else None
    plan = supervisor.review(plan, place) if supervisor else plan
    task, config, spec, eval_specs = plan.task, plan.config, plan.spec, plan.eval_specs
    if not any(spec.limits().values()) and not spec.hooks and not any(item.early_stopping for item in eval_specs):
        say("no limit is set, so training goes on until it is interrupted")
    run, device = plan.run(), devices.choose_device(config.device)
    with group.agreeing():
        if group.chief:
            if place.source:
                run.outwait_trainer()
            run.check_usable()
        resources.check_memory_limit(device, config.memory_bytes)
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as training:
        stack.enter_context(resources.allotted(device, config.threads, None))
        evaluations = Evaluations(run, task, config, eval_specs, signals, place, group)
        stack.callback(evaluations.close)
        training.enter_context(resources.allotted(device, None, config.memory_bytes))
        learner = build(task, config, spec, eval_specs, group)
        stack.callback(learner.source.close)
        evaluations.try_out(learner)
        trainer = Trainer(run, learner, evaluations, signals, plan.overwrite)

        def open_run() -> bool:
            lease = stack.enter_context(run.claim_training())
            if plan.overwrite:
                run.wipe()
            declared = _declarations(run, eval_specs, learner.step)
            trains = trainer.take_over(lease, declared)
            # A finished run keeps the record of how it was trained.
            facts = _record(run, trainer, eval_specs, plan.resolved) if trains else {}
            run.write_header(declared=declared, retention=config.retention(), **facts)
            evaluations.opened()
            return trains

        stack.enter_context(signals)
        if trains := group.run_on_chief(open_run):
            trainer.train()
        if learner.dry_runs.frozen and group.chief:
            print_side_by_side(run, learner)
        learner.release()
        training.close()
        resources.release_memory(device)
        group.run_on_chief(lambda: evaluations.finish(learner))
        if trains:
            trainer.deliver_late_results()
        if group.chief:
            evaluations.conclude(learner)
            if supervisor:
                supervisor.conclude(plan)


def _declarations(run: Run, eval_specs: Sequence[EvalSpec], step: int) -> dict[str, Declaration]:
    """An evaluation that is no longer given keeps what it is owed so far, and its best, but gets no new checkpoint."""
    declared = {spec.label: spec.declaration() for spec in eval_specs}
    for name, old in run.ledger().declared.items():
        until = step if old.until is None else old.until
        declared.setdefault(name, dataclasses.replace(old, early_stopping=None, until=until))
    return declared


def _record(run: Run, trainer: Trainer, eval_specs: Sequence[EvalSpec], resolved: str | None) -> dict[str, Any]:
    """Keep the config, before the header that a waiting evaluator looks for. Returns the header's facts."""
    learner, start, batches = trainer.learner, trainer.origin.checkpoint, trainer.learner.facts["settings"]
    if resolved:
        run.owned.replace(CONFIG, resolved.encode())
    else:
        run.owned.remove(CONFIG)  # It would describe another program than the one that now trains.
    facts: dict[str, Any] = {
        "ema": learner.spec.ema_decay is not None,
        "task": type(learner.task).__name__,
        "versions": {"milepost": metadata.version("milepost"), **learner.facts["stack"]},
        "settings": {
            "run": learner.config.plain(),
            "task": {key: item for key, item in learner.facts["task"].items() if len(str(item)) <= _LONGEST_SETTING},
            "train": learner.spec.plain("input_fn", "hooks") | {name: batches.get(name) for name in _BATCH_SETTINGS},
            "eval": {spec.label: spec.plain("input_fn", "hooks", "exporters") for spec in eval_specs},
        },
    }
    if trainer.origin.foreign and start:
        facts["resumed_from"] = {
            "named": str(learner.spec.resume),
            "step": start.step,
            "fingerprint": start.fingerprint,
        }
    return facts
