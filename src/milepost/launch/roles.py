"""One program, many roles: the environment says which of them this process plays."""

import dataclasses
import functools
import math
import time
import uuid
from collections.abc import Sequence
from typing import Any

from milepost.errors import ConfigError, LockstepError, MilepostError
from milepost.evaluate import running
from milepost.evaluate.evaluator import Evaluator
from milepost.evaluate.follow import follow
from milepost.launch import job, training
from milepost.launch.training import Plan
from milepost.notices import say
from milepost.run.directory import TRAINER
from milepost.run.waiting import WaitLimit
from milepost.runtime import devices, resources
from milepost.runtime.distributed import joining
from milepost.runtime.distributed.group import ALONE
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.spec.specs import EvalSpec, TrainSpec
from milepost.train.learner import Learner
from milepost.train.ranks import RankLearner

_LATE_SECS = 10.0
"""How long a worker that finds the run finished still waits for a chief who might train on."""


def play(plan: Plan, place: Placement | None = None, signals: StopSignals | None = None) -> running.Outcome:
    """Only the chief, or the client of a remote cluster, gets an outcome with anything in it."""
    devices.check_versions()
    _check_together(plan.spec, plan.eval_specs)
    place, signals = place or joining.placement(), signals or StopSignals()
    if plan.config.remote_cluster:
        from milepost.launch.ray_client import run_remotely

        return run_remotely(plan, place)
    if place.source:
        say(str(place))
    config, specs = job.localized(plan.config, plan.eval_specs, place)
    plan = dataclasses.replace(plan, config=config, eval_specs=specs)
    if place.role == "evaluator":
        _evaluate(plan, signals)
    elif place.servers:
        _train_asynchronously(plan, place, signals)
    else:
        with job.ranks_of(plan.run(), config, place) as group:
            learner = Learner if group.size == 1 else RankLearner
            training.train(_without_the_evaluators_work(plan, place), place, group, signals, learner)
    return running.outcome(plan.run(), specs) if place.is_chief else running.Outcome()


def _check_together(spec: TrainSpec, eval_specs: Sequence[EvalSpec]) -> None:
    if not isinstance(spec, TrainSpec):
        raise ConfigError(f"train_spec must be a TrainSpec, not {type(spec).__name__}")
    for eval_spec in eval_specs:
        if eval_spec.weights == "ema" and spec.ema_decay is None:
            raise ConfigError(f"the evaluation `{eval_spec.label}` asks for EMA weights, and ema_decay is not set")


def _without_the_evaluators_work(plan: Plan, place: Placement) -> Plan:
    if place.evaluator == "possible" and plan.eval_specs:
        say(f"TF_CONFIG lists no evaluator, so {place.trainers[0]} evaluates, unless an evaluator starts")
    if place.evaluator != "listed":
        return plan
    if any(spec.plateau_metric for spec in plan.eval_specs):
        raise LockstepError("plateau_metric needs an inline evaluation, and the cluster's evaluator would take it over")
    return dataclasses.replace(
        plan, eval_specs=[dataclasses.replace(spec, when="external") for spec in plan.eval_specs]
    )


def _train_asynchronously(plan: Plan, place: Placement, signals: StopSignals) -> None:
    from milepost.launch.parameter_server import chief, coordinator, server, worker

    config, device = plan.config, devices.choose_device(plan.config.device)
    if place.is_chief:
        with coordinator.Coordinator(place, config, signals) as desk:
            learner = functools.partial(chief.ChiefLearner, desk)
            training.train(_without_the_evaluators_work(plan, place), place, ALONE, signals, learner)
    elif place.role == "ps":
        with resources.allotted(device, config.threads, None):
            server.serve(plan.task, config, plan.spec, place)
    else:
        run, began = plan.run(), time.monotonic()
        earlier = run.ending()

        def finished() -> bool:
            waited = time.monotonic() - began >= min(_LATE_SECS, config.join_timeout_secs / 2)
            return (ending := run.ending()) is not None and (ending != earlier or (waited and not _goes_on(plan)))

        spec = dataclasses.replace(plan.spec, hooks=[hook for hook in plan.spec.hooks or () if not hook.chief_only])
        with resources.allotted(device, config.threads, config.memory_bytes):
            worker.work(plan.task, config, spec, place, finished)


def _goes_on(plan: Plan) -> bool:
    """Whether the run has an ending that this job's chief is about to take back."""
    ending = plan.run().ending()
    if ending is None or plan.overwrite:
        return ending is not None
    return ending.reason != "early_stopping" and ending.is_raised_by(plan.spec.limits())


def _evaluate(plan: Plan, signals: StopSignals) -> None:
    """The evaluator role. It meets the others only in the run directory."""
    run, config = plan.run(), plan.config
    run.check_place()
    timeout = max((spec.timeout_secs for spec in plan.eval_specs), default=math.inf)
    presence = run.leases.acquire(f"{running.CLUSTER_EVALUATOR}{uuid.uuid4().hex[:8]}")
    assert presence is not None
    with presence, signals:
        # What an earlier job left would look like a run that has ended, or whose trainer has died.
        patience, header = WaitLimit(min(timeout, config.join_timeout_secs)), run.header()
        while run.header() == header and (not run.ending() or _goes_on(plan)):
            if run.leases.holder(TRAINER) and not run.ending():
                break
            try:
                patience.wait_for(f"the chief to open {run}")
            except MilepostError:
                if run.header() is None:
                    raise
                break  # There is a backlog to score, even if no chief comes.
            signals.check()
            time.sleep(run.poll_secs)
        # A cluster is restarted as a whole, so its evaluator gives a lost chief no longer than the other roles do.
        timeout = min(timeout, config.peer_timeout_secs)
        if plan.eval_specs:
            settings: dict[str, Any] = {"follow_run": True, "step": None, "timeout": timeout, "retry": False}
            running.evaluate_run(run, plan.task, config, plan.eval_specs, signals, **settings)
        else:  # The program may go on to use the trained model.
            follow(Evaluator(run, [], lambda *_: None, signals.check), timeout, signals.check)
