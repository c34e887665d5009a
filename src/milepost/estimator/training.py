"""One call of `train_and_evaluate`: check everything, claim the run, train, and see the evaluations through."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from milepost.errors import ConfigError, Interrupted
from milepost.estimator import evaluating
from milepost.estimator.side_by_side import print_side_by_side
from milepost.evaluate.evaluator import Evaluator
from milepost.evaluate.follow import drain
from milepost.notices import say
from milepost.spec.specs import EvalSpec, RunConfig, TrainSpec
from milepost.spec.task import Task
from milepost.state.proof import Loader
from milepost.store.rules import Declaration
from milepost.store.run import CONFIG, Run
from milepost.train.learner import Learner
from milepost.train.loop import Trainer
from milepost.world import devices, resources
from milepost.world.signals import StopSignals


class _Evaluations:
    """The evaluations of a training process, wherever each of them runs."""

    def __init__(
        self, run: Run, task: Task, config: RunConfig, specs: Sequence[EvalSpec], signals: StopSignals
    ) -> None:
        self._run, self._task, self._config, self.specs, self._signals = run, task, config, specs, signals
        self._began = time.time()
        self._evaluators: list[Evaluator] = []
        self._sidecar = None
        if beside := self._those("sidecar"):
            from milepost.estimator.sidecar import Sidecar

            self._sidecar = Sidecar(task, config, beside)  # It starts up while the trainer does.

    def _those(self, *when: str) -> list[EvalSpec]:
        return [spec for spec in self.specs if spec.when in when]

    def _open(self, specs: Sequence[EvalSpec], learner: Learner) -> Evaluator:
        evaluator = evaluating.open_evaluator(
            self._run, self._task, self._config, specs, self._signals.check, guest=True, live=learner.model
        )
        self._evaluators.append(evaluator)
        return evaluator

    def try_out(self, learner: Learner) -> None:
        self._own = self._open(self._those("inline", "after"), learner)
        self._inline = [station for station in self._own.stations if station.spec.when == "inline"]
        if self._sidecar:
            self._sidecar.await_trial(self._signals.check)

    def opened(self) -> None:
        if self._sidecar:
            self._sidecar.go()
        if external := [spec.label for spec in self._those("external")]:
            say(f"{', '.join(external)} is left to `milepost evaluate {self._run} --follow`")

    def catch_up(self, written: Callable[[], None], *, urgent: bool = False) -> None:
        if not self._signals.pending() and (due := self._inline if urgent else self._own.due(self._inline)):
            written()
            try:
                self._own.round(due)
            except Interrupted:  # The loop sees the signal too, and saves before it stops.
                return

    def put_off(self, spec: EvalSpec) -> bool:
        return spec.when == "after" or (spec.when == "sidecar" and self._sidecar is not None and self._sidecar.gave_up)

    def finish(self, learner: Learner) -> None:
        """Training is over. Score all that is left, what had to wait for this, and what failed in an earlier call."""
        self._finish(self._own)
        if self._sidecar:
            self._sidecar.finish(self._signals.check)
            ledger = self._run.ledger()
            left = [
                spec for spec in self._those("sidecar") if ledger.steps(spec.label, "waiting", "deferred", "failed")
            ]
            if left:
                self._finish(self._open(left, learner))

    def _finish(self, evaluator: Evaluator) -> None:
        evaluator.retry_before = self._began
        drain(evaluator, self._signals.check, deferred=False)
        for station in evaluator.stations:
            station.inherit_memory()
        drain(evaluator, self._signals.check, deferred=True)

    def conclude(self, learner: Learner) -> None:
        def loader(spec: EvalSpec) -> Loader:
            device = devices.choose_device(spec.device or self._config.device)
            return Loader(self._task, device, self._config.seed, learner.model)

        evaluating.conclude(self._run, self._those("inline", "after", "sidecar"), loader)

    def close(self) -> None:
        for evaluator in self._evaluators:
            evaluating.close(evaluator)
        if self._sidecar:
            self._sidecar.close()


def train(
    task: Task,
    config: RunConfig,
    spec: TrainSpec,
    eval_specs: Sequence[EvalSpec],
    *,
    overwrite: bool = False,
    resolved: str | None = None,
) -> None:
    """`resolved` is the YAML to keep in the run."""
    devices.check_versions()
    _check_together(spec, eval_specs)
    run, device = Run(str(config.model_dir)), devices.choose_device(config.device)
    run.check_usable()
    resources.check_memory_limit(device, config.memory_bytes)
    signals = StopSignals()
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as training:
        stack.enter_context(resources.allotted(device, config.threads, None))
        evaluations = _Evaluations(run, task, config, eval_specs, signals)
        stack.callback(evaluations.close)
        training.enter_context(resources.allotted(device, None, config.memory_bytes))
        learner = Learner(task, config, spec, evaluations.specs)
        stack.callback(learner.source.close)
        evaluations.try_out(learner)
        trainer = Trainer(run, learner, evaluations, signals, overwrite)

        stack.enter_context(signals)
        lease = stack.enter_context(run.claim_training())
        if overwrite:
            run.wipe()
        declared = _declarations(run, eval_specs, learner.step)
        trains = trainer.take_over(lease, declared)
        # A finished run keeps the record of how it was trained.
        run.write_header(
            declared=declared,
            retention=config.retention(),
            **(_record(run, trainer, eval_specs, resolved) if trains else {}),
        )
        evaluations.opened()
        if trains:
            trainer.train()
        if learner.frozen:
            print_side_by_side(run, learner)
        learner.release()
        training.close()
        resources.release_memory(device)
        evaluations.finish(learner)
        if trains:
            trainer.deliver_late_results()
        evaluations.conclude(learner)


def _check_together(spec: TrainSpec, eval_specs: Sequence[EvalSpec]) -> None:
    if not isinstance(spec, TrainSpec):
        raise ConfigError(f"train_spec must be a TrainSpec, not {type(spec).__name__}")
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise ConfigError(
            "this process is one of several ranks (WORLD_SIZE is set), and Milepost trains in one process"
        )
    for eval_spec in eval_specs:
        if eval_spec.weights == "ema" and spec.ema_decay is None:
            raise ConfigError(f"the evaluation `{eval_spec.label}` asks for EMA weights, and ema_decay is not set")
    if not any(spec.limits().values()) and not spec.hooks and not any(item.early_stopping for item in eval_specs):
        say("no limit is set, so training goes on until it is interrupted")


def _declarations(run: Run, eval_specs: Sequence[EvalSpec], step: int) -> dict[str, Declaration]:
    """An evaluation that is no longer given keeps what it is owed so far, and its best, but gets no new checkpoint."""
    declared = {spec.label: spec.declaration() for spec in eval_specs}
    for name, old in run.ledger().declared.items():
        until = step if old.until is None else old.until
        declared.setdefault(name, dataclasses.replace(old, early_stopping=None, until=until))
    return declared


def _record(run: Run, trainer: Trainer, eval_specs: Sequence[EvalSpec], resolved: str | None) -> dict[str, Any]:
    """Keep the config, before the header that a waiting evaluator looks for. Returns the header's facts."""
    learner, start = trainer.learner, trainer.origin.checkpoint
    if resolved:
        run.store.replace(CONFIG, resolved.encode())
    else:
        run.store.remove(CONFIG)  # It would describe another program than the one that now trains.
    facts: dict[str, Any] = {
        "ema": learner.spec.ema_decay is not None,
        "task": type(learner.task).__name__,
        "versions": {"milepost": metadata.version("milepost"), **learner.facts["stack"]},
        "settings": {
            "run": learner.config.plain(),
            "train": learner.spec.plain("input_fn", "hooks"),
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
