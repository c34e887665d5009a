"""Before a loop's state is built: meeting the ranks, checking the place, and finding where the run goes on from."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from milepost.errors import ConfigError, some
from milepost.evaluate.sidecar import Sidecar
from milepost.run.directory import Run
from milepost.run.layout import CONFIG
from milepost.run.logs import visualdl
from milepost.run.wiping import refuse_to_wipe
from milepost.runtime import devices, resources
from milepost.runtime.distributed import joining
from milepost.runtime.distributed.group import Group
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.session.resume import Origin, find_origin
from milepost.spec.experiment import Experiment
from milepost.spec.specs import RunConfig

_VISIBLE_SECS = 10.0
"""A network file system may take a while to show another host's new file."""


@dataclass(frozen=True, kw_only=True)
class Start:
    experiment: Experiment
    run: Run
    place: Placement
    group: Group
    signals: StopSignals
    origin: Origin
    newest: list[int]
    """The run's newest step, if it has one. By it the claim finds out whether another trainer came in between."""
    sidecar: Sidecar | None
    training_memory: contextlib.ExitStack
    """Holds the trainer's `memory_limit`, which ends with training."""


@contextlib.contextmanager
def ranks_of(run: Run, config: RunConfig, place: Placement) -> Iterator[Group]:
    device = devices.choose_device(config.device)
    with joining.joined(place, device, config.join_timeout_secs, config.peer_timeout_secs) as group:
        if group.size > 1:
            _check_shared(run, group)
        yield group


def _check_shared(run: Run, group: Group) -> None:
    name = group.broadcast(f"leases/roll-call-{uuid.uuid4().hex}")
    with group.agreeing():
        if group.chief:
            run.check_place()
            run.store.replace(name, b"here", durable=False)
    try:
        deadline = time.monotonic() + _VISIBLE_SECS
        while not (seen := run.store.exists(name)) and time.monotonic() < deadline:
            time.sleep(run.poll_secs)
        reports = group.gather((seen, str(run)))
    finally:
        if group.chief:
            run.store.remove(name)
    if apart := [f"{path} on {group.names[rank]}" for rank, (seen, path) in enumerate(reports) if not seen]:
        raise ConfigError(
            f"the ranks do not share model_dir: {some(apart, 3)} is not the chief's {reports[0][1]}. "
            "Set it to a shared file system or an object store."
        )


def _check_inputs(experiment: Experiment, run: Run) -> None:
    if experiment.resolved and run.config() is None and run.store.exists(CONFIG):
        raise ConfigError(f"{run.store.url(CONFIG)} is not Milepost's, which keeps a run's config there. Move it away.")
    if experiment.overwrite and (spec := experiment.train_spec):
        refuse_to_wipe(run, "pretrain_weights", spec.pretrain_weights)
        refuse_to_wipe(run, "resume", spec.resume)


@contextlib.contextmanager
def starting(experiment: Experiment, place: Placement, group: Group, signals: StopSignals) -> Iterator[Start]:
    """It writes nothing. Within the block, the process keeps to its share of the machine."""
    config, run = experiment.config, experiment.run()
    device = devices.choose_device(config.device)
    with group.agreeing():
        if group.chief:
            if place.source:
                run.outwait_trainer()
            run.check_usable()
            _check_inputs(experiment, run)
        resources.check_memory_limit(device, config.memory_bytes)
    if config.vdl_log_dir:
        visualdl.record_class()
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as training_memory:
        stack.enter_context(resources.allotted(device, config.threads, None))
        sidecar = None
        if group.chief and (beside := [spec for spec in experiment.eval_specs if spec.when == "sidecar"]):
            # It starts up while the trainer does.
            sidecar = stack.enter_context(contextlib.closing(Sidecar(experiment.task, config, beside)))
        newest = [] if experiment.overwrite or not group.chief else list(run.checkpoints.all())[-1:]
        named = experiment.train_spec and experiment.train_spec.resume
        origin = find_origin(run, named, group, afresh=experiment.overwrite)
        training_memory.enter_context(resources.allotted(device, None, config.memory_bytes))
        yield Start(
            experiment=experiment,
            run=run,
            place=place,
            group=group,
            signals=signals,
            origin=origin,
            newest=newest,
            sidecar=sidecar,
            training_memory=training_memory,
        )
