"""Building a `TaskState`: first the parts that need no weights, and once the weights are there, the rest."""

import contextlib
import dataclasses
import functools
import gc
import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from milepost.data import nested
from milepost.data.base import Source
from milepost.data.opening import open_source
from milepost.notices import say
from milepost.run.checkpoints import Checkpoint
from milepost.runtime import devices, precision, randomness
from milepost.session.context import TrainingContext
from milepost.session.facts import Facts, gather_facts, with_data
from milepost.session.resume import load_model
from milepost.spec.experiment import Experiment
from milepost.spec.task import overrides, prepared
from milepost.state import frozen, preserve, proof, task_device
from milepost.state.modes import modes_of
from milepost.state.pretrained import identity_of
from milepost.state.tensor_files import read_state
from milepost.state.warm_start import warm_start
from milepost.train.dry_runs import DryRuns
from milepost.train.ema import Average
from milepost.train.hooks import Hooks, check_state_methods
from milepost.train.misnamed import check_names
from milepost.train.optimizers import Optimizers
from milepost.train.parallel import settle_batch_norm
from milepost.train.pauses import pause_of
from milepost.train.plateau import plateau_of
from milepost.train.state import TaskState, epoch_steps, last_step
from milepost.train.strategy import Strategy
from milepost.train.update import UpdateSetup

_STEP_SETTINGS = "clip_norm clip_value ema_decay ema_warmup compile on_non_finite sync_bn"


@dataclass(frozen=True, kw_only=True)
class Parts:
    experiment: Experiment
    strategy: Strategy
    device: torch.device
    source: Source
    model: nn.Module
    modes: Mapping[str, bool]
    facts: Facts
    hooks: Hooks
    dry_runs: DryRuns


@contextlib.contextmanager
def opened_parts(experiment: Experiment, strategy: Strategy) -> Iterator[Parts]:
    task, config, spec, group = experiment.task, experiment.config, experiment.training, strategy.group
    device = devices.choose_device(config.device)
    check_state_methods(task)
    check_names(task, *(spec.hooks or ()), *(hook for each in experiment.eval_specs for hook in each.hooks or ()))
    precision.check(device, spec.precision)
    _import_dynamo()
    hooks, data = Hooks(spec.hooks or (), chief=group.chief), prepared(task, spec.input_fn, "train")
    source = open_source(data, seed=config.seed, role="the training data", pin=device.type == "cuda", group=group)
    with contextlib.closing(source):
        randomness.seed_all(config.seed, device)
        model = proof.build_model(task)
        if not strategy.sharded:  # Otherwise the device gets only its shard.
            devices.moved(model, device)
        task_device.place(task, device, model)
        if not model.training:  # Otherwise the task's own choice of frozen blocks stands.
            model.train()
        dry_runs = DryRuns(task, model, source, device)
        settle_batch_norm(model, spec.sync_bn or task.needs_sync_bn(), group, device)
        settings = {**{name: getattr(spec, name) for name in _STEP_SETTINGS.split()}, "seed": config.seed}
        settings |= {"precision": precision.resolved(device, spec.precision)}
        settings |= {"deterministic": torch.are_deterministic_algorithms_enabled()}
        facts = with_data(
            gather_facts(
                task, model, device, settings, ranks=group.size, distribute=strategy.name, hooks=spec.hooks or ()
            ),
            source.describe(),
        )
        strategy.check(experiment, source)
        yield Parts(
            experiment=experiment,
            strategy=strategy,
            device=device,
            source=source,
            model=model,
            modes=modes_of(model),
            facts=facts,
            hooks=hooks,
            dry_runs=dry_runs,
        )


def _import_dynamo() -> None:
    """Every optimizer imports it. Left running, the garbage collector would go through all of torch several times."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("torch._dynamo")
    finally:
        if collecting:
            gc.enable()


def begun(parts: Parts) -> TaskState:
    """As a new run."""
    task, spec, model, device = parts.experiment.task, parts.experiment.training, parts.model, parts.device
    parts.dry_runs.materialize()
    with randomness.borrowed(device=device):
        if spec.pretrain_weights:
            warm_start(task, model, spec.pretrain_weights, spec.pretrain_ignore)
        else:
            task.initialize(model)
        task_device.place(task, device, model)
        if overrides(task, "adapt"):
            task.adapt(devices.moved(model, device), nested.to_device(parts.source.sample(2).batch, device))
    facts = {**parts.facts, "data": {**parts.facts["data"], "spread": parts.source.spread()}}
    facts["start"] = {"weights": spec.pretrain_weights and identity_of(spec.pretrain_weights)}
    return assembled(dataclasses.replace(parts, facts=facts), 0, None, {})


def restored(parts: Parts, checkpoint: Checkpoint) -> TaskState:
    """As it was at a checkpoint, but for the optimizer's settings that have changed since."""
    task, seed, strategy, step = parts.experiment.task, parts.experiment.config.seed, parts.strategy, checkpoint.step
    saved = load_model(task, parts.model, checkpoint, seed, strategy.group, copy=not strategy.sharded)
    parts.source.load_state_dict(saved["data"])
    state = assembled(parts, step, saved["schedule"]["horizon"], saved)
    changed = state.optimizers.load_state_dict(saved["schedule"], step, parts.source.epoch)
    state.optimizers.check_length(state.last_step())
    if state.average and saved["ema"]:
        averaged = frozen.read_model(checkpoint, "ema") | saved["ema"]["wide"]
        left_out = (saved["ema"].get(key, ()) for key in ("unaveraged", "spared"))
        state.average.restore(saved["ema"]["updates"], averaged, *left_out)
    if state.updater.scaler and saved["scaler"]:
        state.updater.scaler.load_state_dict(saved["scaler"])
    state.updater.skipped_in_a_row, state.updater.guesses = saved["skipped_in_a_row"], saved["guesses"]
    if saved["task"] is not None:
        on_host = read_state(checkpoint, proof.TASK, copy=False).get(task_device.ON_HOST, ())
        task.load_state_dict(task_device.moved_state(saved["task"], parts.device, on_host))
    hooks = task_device.put_back(saved["hooks"], saved.get("hooks_on_device", ()), parts.device)
    state.hooks.load_state_dict(hooks, f"checkpoint {step}")
    for generator, own in zip(preserve.generators_in(state.model, task), saved["generators"], strict=False):
        preserve.set_generator_state(generator, own)
    say(f"resuming from step {step} ({checkpoint.path})")
    if state.spec.pretrain_weights:
        say("pretrain_weights is not used, since the run resumes")
    state.changed += changed
    return state


def assembled(parts: Parts, step: int, horizon: int | None, saved: dict[str, Any]) -> TaskState:
    """Around a model that has its weights. `horizon` is the length that the run had when it first started."""
    experiment, strategy, model, source = parts.experiment, parts.strategy, parts.model, parts.source
    task, config, spec = experiment.task, experiment.config, experiment.training
    strategy.prepare_model(experiment, model, step)
    horizon = spec.schedule_steps or horizon or last_step(spec, source, step)
    per_epoch = epoch_steps(source)
    in_steps = dataclasses.replace(spec, schedule=spec.schedule.in_steps(per_epoch)) if spec.schedule else spec
    epochs = -(-horizon // per_epoch) if horizon and per_epoch else spec.max_epochs
    optimizers = Optimizers(task, model, in_steps, horizon, epochs)
    ctx = TrainingContext(model, str(config.model_dir), optimizers.optimizers, strategy.rank, strategy.ranks)
    ctx.step, ctx.epoch = step, source.epoch
    setup = UpdateSetup(
        task=task,
        model=model,
        optimizers=optimizers.optimizers,
        spec=spec,
        device=parts.device,
        horizon=horizon,
        before_optimizer_step=[
            functools.partial(call, ctx) for call in parts.hooks.overridden("before_optimizer_step")
        ],
    )
    return TaskState(
        task=task,
        name=type(task).__name__,
        model=model,
        device=parts.device,
        ctx=ctx,
        facts={**parts.facts, "rates": optimizers.check_rates()},
        rate_is_dead=optimizers.collapses,
        sharded=strategy.sharded,
        resumed=dict(saved),
        delivered=saved.get("delivered", {}),
        spec=spec,
        strategy=strategy,
        source=source,
        hooks=parts.hooks,
        optimizers=optimizers,
        updater=strategy.updater(setup, 1 if parts.device.type == "cpu" else config.log_step_count_steps or 100),
        average=None
        if spec.ema_decay is None
        else Average(model, spec.ema_decay, spec.ema_warmup, spare_frozen=bool(config.save_frozen_once)),
        plateau=plateau_of(optimizers, experiment.eval_specs) if strategy.drives_schedule else None,
        pause=pause_of(experiment, last_step(spec, source, step), per_epoch),
        dry_runs=parts.dry_runs,
        modes_as_built=parts.modes,
        resumed_modes=saved.get("modes", {}),
        resumed_random=saved.get("random"),
    )
