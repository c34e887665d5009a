"""What a trial's process does. Each function takes the trial's experiment, and returns plain values."""

import contextlib
import dataclasses
import math
from typing import Any, Self

import torch

from milepost.api.estimator import score_test_set
from milepost.data.opening import open_source
from milepost.errors import ConfigError, NonFiniteError, did_you_mean
from milepost.evaluate import running
from milepost.launch.dispatch import run_experiment
from milepost.run import best, documents
from milepost.run.ledger import PAUSED
from milepost.run.rules import Goal, KeepBest, Mode, usual_goal
from milepost.runtime import devices
from milepost.runtime.distributed.group import ALONE
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.spec.experiment import Experiment
from milepost.spec.specs import EvalSpec
from milepost.spec.task import prepared
from milepost.tracking.hooks import trackers_of
from milepost.train import building
from milepost.train.pauses import pause_of
from milepost.train.state import epoch_steps, last_step
from milepost.train.strategy import strategy_for

_DECIDING = ("seed", "threads", "deterministic", "save_checkpoints_steps", "save_checkpoints_epochs")


class _Unheard(StopSignals):
    """A signal ends the trial without a save. A checkpoint at a step that chance has chosen could become its best."""

    def __enter__(self) -> Self:
        return self


def _in_a_sweep(experiment: Experiment) -> Experiment:
    """Every result comes at its step, so that early stopping does not depend on the machine's load."""
    prompt = {"start_delay_secs": 0.0, "throttle_secs": 0.0}
    specs = [
        dataclasses.replace(spec, when="after" if spec.when == "after" else "inline", **prompt)  # type: ignore[arg-type]
        for spec in experiment.eval_specs
    ]
    return experiment.replace(config=dataclasses.replace(experiment.config, remote_cluster=None), eval_specs=specs)


def check(
    experiment: Experiment, name: str | None, metric: str | None, mode: Mode | None, shares: int
) -> dict[str, Any]:
    """Build the model and try the evaluation, but write nothing. The first rung is one of `shares` of the length."""
    config, training, spec = experiment.config, experiment.training, _deciding(experiment, name)
    if shares > 1 and not (training.max_steps or training.max_epochs):
        raise ConfigError("halving needs a length. Set train.max_steps or train.max_epochs, or `sweep.halving: false`.")
    experiment = experiment.task.prepare_run(_in_a_sweep(experiment), Placement())
    with building.opened_parts(experiment, strategy_for(experiment, ALONE)) as parts:
        facts = {key: dict(parts.facts[key]) for key in ("settings", "data", "task", "code")}
        live = (state := building.begun(parts)).model
        facts["settings"] |= {**state.facts["numbers"], **experiment.arguments}
        for key, item in state.ctx.optimizer.defaults.items():  # The task's own code may set them.
            facts["settings"] |= {f"the optimizer's {key}": item} if isinstance(item, float) else {}
    own = spec.declaration().best
    goal = Goal(metric, mode or (own.mode if own and own.metric == metric else None)) if metric else own
    tried = dataclasses.replace(spec, keep_best=KeepBest(goal.metric, goal.mode)) if goal else spec
    (evaluation,) = running.open_evaluations(
        experiment.run(), experiment.task, config, [tried], ALONE, guest=True, live=live
    )
    names = evaluation.trial()
    if (goal := goal or usual_goal(tuple(names) or ("loss",) * (not spec.score))) is None:
        raise ConfigError(f"sweep.metric is required, with its mode. {did_you_mean('', names)}".rstrip())
    facts["settings"] |= {f"run.{key}": getattr(config, key) for key in _DECIDING}
    facts["settings"] |= {f"train.{key}": item for key, item in training.plain("input_fn", "hooks").items()}
    facts["settings"] |= {f"eval.{key}": getattr(spec, key) for key in ("steps", "weights", "precision")}
    facts["settings"] |= {
        "eval.early_stopping": spec.early_stopping and spec.early_stopping.plain(),
        "eval's best": own and own.plain(),
    }
    facts["eval"] = {"data": evaluation.scorer.basis().get("data")}
    fixed: dict[str, Any] = {"run.threads": config.threads or 1}
    if not (config.save_checkpoints_steps or config.save_checkpoints_epochs):
        if training.max_steps:
            fixed["run.save_checkpoints_steps"] = max(training.max_steps // shares, 1)
        else:
            fixed["run.save_checkpoints_epochs"] = 1
    on_cards = config.device in ("auto", "cuda") and devices.choose_device(config.device).type == "cuda"
    return {
        "evaluation": spec.label,
        "metric": goal.metric,
        "mode": mode or goal.mode,
        "fixed": fixed,
        "facts": documents.strict(facts),
        "cards": torch.cuda.device_count() if on_cards else 0,
        "on_cpu": devices.choose_device(config.device).type == "cpu",
        "timed": bool(training.max_secs),
        "remote": config.remote_cluster,
    }


def _deciding(experiment: Experiment, name: str | None) -> EvalSpec:
    specs = {spec.label: spec for spec in experiment.eval_specs if not spec.save_prediction_only}
    if not specs:
        raise ConfigError("a sweep ranks its trials by an evaluation, and the config has none")
    if name is not None and name not in specs:
        raise ConfigError(f"sweep.name is {name!r}, and there is no such evaluation. {did_you_mean(name, specs)}")
    return specs[name] if name else min(specs.values(), key=lambda spec: not spec.declaration().best)


def train(experiment: Experiment, share: float | None, name: str, metric: str) -> dict[str, Any]:
    """Up to a rung. The trial stands by the checkpoint that its own rule marks as the best, which is what it serves."""
    run = experiment.run()
    run.outwait_trainer()
    experiment = _in_a_sweep(experiment).replace(test_spec=None, pause_after=share)
    before = max(run.checkpoints.all(), default=0)
    run_experiment(experiment, _Unheard())
    ledger = run.ledger()
    assert ledger.ending
    step = ledger.ending.step
    if share and step == before:  # It may have been trained further by hand, which must give it no advantage.
        step = int(min(step, _step_of_pause(experiment)))
    if not (results := [result for result in ledger.results(name) if result.step <= step]):
        raise ConfigError(f"it has no result of `{name}`")
    chosen = next((result for result in best.ranked(run, ledger, name) if result.step <= step), results[-1])
    if (value := chosen.value(metric)) is None or math.isnan(results[-1].metrics.get("loss", 0)):
        lost = metric if value is None else "loss"
        raise NonFiniteError(chosen.mismatch or f"it has diverged: {lost} is not a number")
    ended = ledger.ending.reason != PAUSED and step == ledger.ending.step
    return {"score": {"best_step": chosen.step, "value": value}, "step": step, "ended": ended}


def _step_of_pause(experiment: Experiment) -> float:
    data = prepared(experiment.task, experiment.training.input_fn, "train")
    with contextlib.closing(open_source(data, seed=experiment.config.seed, role="the training data")) as source:
        pause = pause_of(experiment, last_step(experiment.training, source, 0), per_epoch := epoch_steps(source))
    return min(pause.steps, pause.epochs * (per_epoch or math.inf))


def test(experiment: Experiment) -> bool:
    """False if there is no test set."""
    if experiment.test_spec is None:
        return False
    with contextlib.ExitStack() as stack:
        for tracker in trackers_of(experiment):
            stack.enter_context(tracker.following(str(experiment.run())))
        return bool(score_test_set(_in_a_sweep(experiment)))


def resolved(experiment: Experiment) -> str | None:
    return experiment.resolved
