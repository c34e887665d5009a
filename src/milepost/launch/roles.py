"""One program, many roles: the environment says which of them this process plays."""

import dataclasses
import functools
import math
import time
import uuid
from typing import Any

from milepost.errors import LockstepError, MilepostError
from milepost.evaluate import running
from milepost.evaluate.evaluator import Evaluator
from milepost.evaluate.follow import follow
from milepost.launch import job
from milepost.notices import say
from milepost.run.directory import TRAINER
from milepost.run.waiting import WaitLimit
from milepost.runtime import devices, resources, switches
from milepost.runtime.distributed import sockets
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.session.start import ranks_of
from milepost.spec.experiment import Experiment, listed
from milepost.train.loop import train
from milepost.train.strategy import strategy_for

_LATE_SECS = 10.0
"""How long a worker that finds the run finished still waits for a chief who might train on."""


def play(experiment: Experiment, place: Placement, signals: StopSignals) -> running.Outcome:
    """Only the chief gets an outcome with anything in it."""
    if place.source:
        say(str(place))
    if place.host:
        sockets.await_name(place.host, sockets.Deadline(experiment.config.join_timeout_secs, place.name))
    config, specs = job.localized(experiment.config, experiment.eval_specs, place)
    tests = job.localized(experiment.config, listed(experiment.test_spec), place)[1]
    experiment = experiment.replace(config=config, eval_specs=specs, test_spec=next(iter(tests), None))
    with switches.deterministic(config.deterministic):
        if place.role == "evaluator":
            _evaluate(experiment, signals)
        elif place.servers:
            _train_asynchronously(experiment, place, signals)
        else:
            with ranks_of(experiment.run(), config, place) as group:
                train(_without_the_evaluators_work(experiment, place), place, signals, strategy_for(experiment, group))
    return running.outcome(experiment.run(), specs, tested=bool(tests)) if place.is_chief else running.Outcome()


def _without_the_evaluators_work(experiment: Experiment, place: Placement) -> Experiment:
    if place.evaluator == "possible" and experiment.eval_specs:
        say(f"TF_CONFIG lists no evaluator, so {place.trainers[0]} evaluates, unless an evaluator starts")
    if place.evaluator != "listed":
        return experiment
    if any(spec.plateau_metric for spec in experiment.eval_specs):
        raise LockstepError("plateau_metric needs an inline evaluation, and the cluster's evaluator would take it over")
    return dataclasses.replace(
        experiment, eval_specs=[dataclasses.replace(spec, when="external") for spec in experiment.eval_specs]
    )


def _train_asynchronously(experiment: Experiment, place: Placement, signals: StopSignals) -> None:
    from milepost.launch.parameter_server import chief, coordinator, server, worker

    config, device = experiment.config, devices.choose_device(experiment.config.device)
    if place.is_chief:
        with coordinator.Coordinator(place, config, signals) as desk:
            stepper = functools.partial(chief.Chief, strategy := chief.ChiefStrategy(desk), config)
            train(_without_the_evaluators_work(experiment, place), place, signals, strategy, stepper)
    elif place.role == "ps":
        with resources.allotted(device, config.threads, None):
            server.serve(experiment.task, config, experiment.training, place)
    else:
        run, began = experiment.run(), time.monotonic()
        earlier = run.ending()

        def finished() -> bool:
            waited = time.monotonic() - began >= min(_LATE_SECS, config.join_timeout_secs / 2)
            return (ending := run.ending()) is not None and (ending != earlier or (waited and not _goes_on(experiment)))

        spec = dataclasses.replace(
            experiment.training, hooks=[hook for hook in experiment.training.hooks or () if not hook.chief_only]
        )
        with resources.allotted(device, config.threads, config.memory_bytes):
            worker.work(experiment.replace(train_spec=spec), place, finished)


def _goes_on(experiment: Experiment) -> bool:
    """Whether the run has an ending that this job's chief is about to take back."""
    ending = experiment.run().ending()
    if ending is None or experiment.overwrite:
        return ending is not None
    return ending.reason != "early_stopping" and ending.is_raised_by(experiment.training.limits())


def _evaluate(experiment: Experiment, signals: StopSignals) -> None:
    """The evaluator role. It meets the others only in the run directory."""
    run, config = experiment.run(), experiment.config
    run.check_place()
    timeout = max((spec.timeout_secs for spec in experiment.eval_specs), default=math.inf)
    presence = run.leases.acquire(f"{running.CLUSTER_EVALUATOR}{uuid.uuid4().hex[:8]}")
    assert presence is not None
    with presence, signals:
        # What an earlier job left would look like a run that has ended, or whose trainer has died.
        patience, header = WaitLimit(min(timeout, config.join_timeout_secs)), run.header()
        # A chief that overwrites holds the claim while the old run is still there, and writes the new header last.
        doomed = experiment.overwrite and not run.leases.holder(TRAINER)
        while run.header() == header and (not run.ending() or _goes_on(experiment)):
            if not doomed and run.leases.holder(TRAINER) and not run.ending():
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
        if experiment.eval_specs:
            settings: dict[str, Any] = {"follow_run": True, "step": None, "timeout": timeout, "retry": False}
            running.evaluate_run(run, experiment.task, config, experiment.eval_specs, signals, **settings)
        else:  # The program may go on to use the trained model.
            follow(Evaluator(run, [], signals.check), timeout, signals.check)
