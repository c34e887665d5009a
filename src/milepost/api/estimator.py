"""`Estimator`, and the functions that take one."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn

from milepost.api import exporting
from milepost.data import nested
from milepost.data.opening import open_source
from milepost.errors import ConfigError, did_you_mean, some
from milepost.evaluate import kept, running, served, test_set
from milepost.evaluate.evaluation import Evaluation, open_scorer
from milepost.evaluate.running import Metrics, shaped_like
from milepost.evaluate.scorer import EvaluationContext
from milepost.export.average import members_of
from milepost.export.models import CALIBRATION_BATCHES, ModelExporter
from milepost.launch import job
from milepost.launch.dispatch import run_experiment
from milepost.notices import say
from milepost.run.checkpoints import open_checkpoint
from milepost.run.directory import Run
from milepost.run.exports import FORMATS, export_at
from milepost.run.locate import Which, choose
from milepost.run.records import Result
from milepost.run.waiting import await_run
from milepost.runtime import randomness, switches
from milepost.runtime.distributed import joining
from milepost.runtime.distributed.environment import find_placement
from milepost.runtime.distributed.placement import Placement
from milepost.runtime.signals import StopSignals
from milepost.session.start import ranks_of
from milepost.settings import Count, Location, validate
from milepost.spec.experiment import Experiment, listed, located
from milepost.spec.hooks import Hook
from milepost.spec.specs import EvalSpec, RunConfig, TrainSpec
from milepost.spec.task import Task, prepared
from milepost.state import preserve
from milepost.state.plain_model import ModelTask, copier_of, device_of
from milepost.storage.opening import open_files


class Estimator:
    """A task and the run directory that holds its checkpoints. It keeps no weights in memory between calls.

    Wherever a `checkpoint` is taken, it is a step, `"best"`, `"latest"`, or the path of a checkpoint, export or run.
    """

    def __init__(self, task: Task, config: RunConfig | None = None, *, model_dir: Location | None = None) -> None:
        if not isinstance(task, Task):
            raise ConfigError(f"an Estimator takes an instance of a Task subclass, not {task!r:.80}")
        config = RunConfig() if config is None else config
        if not isinstance(config, RunConfig):
            raise ConfigError(f"config must be a RunConfig, not {type(config).__name__}")
        self.task, self.config = task, located(config, model_dir)
        self._origin: Experiment | None = None

    @property
    def model_dir(self) -> str:
        return str(self.config.model_dir)

    def latest_checkpoint(self) -> str | None:
        found = Run(self.model_dir).checkpoints.all()
        return found[max(found)].path if found else None

    def train(
        self,
        input_fn: Callable[[], Any],
        max_steps: int | None = None,
        hooks: Sequence[Hook] | None = (),
        *,
        steps: int | None = None,
        **settings: Any,
    ) -> Self:
        """Train without evaluating, up to `max_steps` or for `steps` more. `settings` are `TrainSpec`'s."""
        if steps is not None:
            if max_steps is not None:
                raise ConfigError("give steps or max_steps, not both")
            max_steps = max(Run(self.model_dir).checkpoints.all(), default=0) + validate("steps", Count, steps)
        spec = TrainSpec.from_mapping({"input_fn": input_fn, "max_steps": max_steps, "hooks": hooks, **settings})
        run_experiment(Experiment(self.task, self.config, spec))
        return self

    def evaluate(
        self,
        input_fn: Callable[[], Any] | None = None,
        steps: int | None = None,
        checkpoint: Which | None = None,
        name: str | None = None,
        *,
        model: nn.Module | None = None,
        **settings: Any,
    ) -> Metrics:
        """Prove and score one checkpoint, the latest by default, and record the result. `settings` are `EvalSpec`'s.

        Given the path of an export's `model.onnx` or `model.pt2`, it scores that file in its own runtime.
        Given a `model`, such as a hook's `ctx.model`, it scores those live weights and records nothing.
        Where `eval_distribute` is set, every rank must call it and they share the work. Otherwise it is local.
        """
        spec = EvalSpec.from_mapping({"input_fn": input_fn, "steps": steps, "name": name, **settings})
        if spec.all_exporters or spec.metrics_in_use():
            raise ConfigError("exporters and rules act on a whole run: use train_and_evaluate or evaluate_run")
        if model is None and str(checkpoint).endswith(tuple(FORMATS.values())):
            if (found := export_at(str(checkpoint))) is None:
                raise ConfigError(f"{checkpoint} is not a file of a Milepost export")
            models = ModelExporter(self.task, self.config, eval_spec=spec)
            return Metrics.of(served.score_file(models, found[0], str(found[1])))
        if model is None:
            return Metrics.of(self._evaluate_checkpoint(spec, "latest" if checkpoint is None else checkpoint))
        if checkpoint is not None:
            raise ConfigError("give a model or a checkpoint, not both")
        spec = dataclasses.replace(spec, per_example_limit=0)  # There is no result to keep them with.
        scorer = open_scorer(self.task, spec, device_of(model), self.config.seed, lambda: None)
        with contextlib.closing(scorer), scorer.isolated(model):
            return Metrics(scorer.score(EvaluationContext(spec.label, 0, model, self.model_dir)).metrics)

    def _evaluate_checkpoint(self, spec: EvalSpec, which: Which) -> Result:
        run, place = Run(self.model_dir), joining.placement()
        config, specs = job.localized(self.config, [spec], place)
        with ranks_of(run, config, place if config.eval_distribute else Placement()) as group:
            source = choose(run, which) if group.chief else None

            def score(evaluation: Evaluation) -> Result | None:
                return kept.score(run, evaluation, source) if source else None

            return running.score_each(run, self.task, config, specs, group, score)[0]

    def predict(
        self,
        input_fn: Callable[[], Any],
        keys: Sequence[str] | str | None = None,
        checkpoint: Which | None = None,
        *,
        weights: str = "auto",
    ) -> Iterator[Any]:
        """One prediction per example, on the CPU, from the best checkpoint or else the latest.

        Where the task predicts a dictionary, `keys` chooses among its entries.
        """
        models = ModelExporter(self.task, self.config)
        found = choose(models.run, checkpoint)
        loader, proof = models.load(found.preferring(found.resolve(weights)), self.config.device)
        source = open_source(
            prepared(self.task, input_fn, "predict"), seed=self.config.seed, role="the data to predict on"
        )
        wanted = [keys] if isinstance(keys, str) else keys

        def predictions() -> Iterator[Any]:
            rows = nested.Rows()
            with contextlib.closing(source):
                for index, (batch, examples) in enumerate(source.once(None)):
                    seed = randomness.derive(self.config.seed, index)
                    # The caller's code runs between batches, so no mode may stay switched on across a yield.
                    with (
                        torch.no_grad(),
                        switches.deterministic(self.config.deterministic),
                        loader.bound(),
                        randomness.borrowed(seed, loader.device),
                        preserve.task_state(self.task, proof.task_state),
                    ):
                        output = self.task.predict(loader.model, nested.to_device(batch, loader.device))
                    yield from rows.of(nested.to_device(_chosen(output, wanted), randomness.CPU), examples)

        return predictions()

    def export(
        self,
        output: Location | None = None,
        checkpoint: Which | None = None,
        *,
        weights: str = "auto",
        formats: Sequence[str] | str = (),
        int8: bool = False,
        average: str | int | None = None,
        input_fn: Callable[[], Any] | None = None,
        batches: int = CALIBRATION_BATCHES,
        eval_spec: EvalSpec | None = None,
        tolerance: float | None = None,
    ) -> str:
        """Write the best checkpoint's model, or else the latest's, where `mp.load` can open it. Returns the path.

        Each of `formats` (`onnx`, `pt2`, `hf`, `peft`) adds checked files. `int8` quantises the ONNX one, and
        `average`, such as `best:3` or `last:5`, takes the mean of those checkpoints. Both read some `batches` of the
        training data in `input_fn`, and both make a new model, which `eval_spec` scores.
        """
        if average is not None and checkpoint is not None:
            raise ConfigError("give a checkpoint or an average, not both")
        models = ModelExporter(self.task, self.config, input_fn, eval_spec, validate("batches", Count, batches))
        request, run = models.request(formats, tolerance, int8=int8), models.run
        found = [choose(run, checkpoint)] if average is None else members_of(run, average)
        sources, facts = [item.preferring(item.resolve(weights)) for item in found], {}
        with contextlib.ExitStack() as stack:
            source = sources[0]
            for held in sources:
                stack.enter_context(models.holding(held))
            if average is not None:
                facts["average_of"] = [member.step for member in sources]
                say(f"averaging the checkpoints {some(facts['average_of'], 10)}")
                source = stack.enter_context(models.averaged(sources))
            kind = "average" if facts else "int8" if int8 else "manual"
            target = open_files(output or f"{self.model_dir}/export/{kind}/{source.step}")
            if find_placement().source:  # Every process of a job may come here at once.
                stack.enter_context(run.turn("manual-export"))
                if (there := open_checkpoint(target, "")) and request.is_met_by(there, source):
                    return there.path
            return exporting.export(models, source, target, request, own=not output, facts=facts).path


def _chosen(output: Any, keys: Sequence[str] | None) -> Any:
    if keys is None:
        return output
    fields = None if isinstance(output, list | tuple) else nested.children(output)
    if fields is None:
        raise ConfigError(f"keys needs predictions that are a dictionary, and the task gives {type(output).__name__}")
    for key in keys:
        if key not in fields:
            raise ConfigError(f"there is no prediction {key!r}. {did_you_mean(key, fields)}")
    return {key: fields[key] for key in keys}


def train_and_evaluate(
    estimator: Estimator,
    train_spec: TrainSpec,
    eval_spec: EvalSpec | Sequence[EvalSpec] | None = None,
    *,
    overwrite: bool = False,
    test_spec: EvalSpec | None = None,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Train, resuming if the run has begun, and evaluate every checkpoint.

    Returns the last step's metrics, nested by name if `eval_spec` is a list, and each exporter's newest export.
    In a job of several processes only the chief gets them, and the others get `({}, {})`. `overwrite` deletes the run
    and starts afresh. `test_spec` is scored once, on the best checkpoint, into the metrics' `test`.
    """
    if not isinstance(estimator, Estimator):
        raise ConfigError(f"estimator must be an Estimator, not {type(estimator).__name__}")
    task, config, specs = estimator.task, estimator.config, listed(eval_spec)
    experiment = Experiment(task, config, train_spec, specs, test_spec=test_spec, overwrite=overwrite)
    if origin := estimator._origin:
        experiment = experiment.replace(test_spec=test_spec or origin.test_spec)
        if dataclasses.replace(experiment, overwrite=False) == Experiment(
            origin.task, origin.config, origin.train_spec, origin.eval_specs, test_spec=origin.test_spec
        ):
            experiment = origin.replace(overwrite=overwrite)  # So the run keeps the config, which still describes it.
    outcome = run_experiment(experiment)
    return shaped_like(eval_spec, outcome.metrics), outcome.exports


def configured(experiment: Experiment) -> tuple[Estimator, TrainSpec, EvalSpec | list[EvalSpec] | None]:
    """The arguments of `train_and_evaluate` that carry out a config, with its test set."""
    estimator, specs = Estimator(experiment.task, experiment.config), list(experiment.eval_specs)
    estimator._origin = experiment
    return estimator, experiment.training, specs[0] if len(specs) == 1 else specs or None


def estimator_for(target: Estimator | Location, model: nn.Module | None) -> Estimator:
    """`target` itself, or one for the run at that path, which loads checkpoints into copies of `model`."""
    if isinstance(target, Estimator):
        if model is not None:
            raise ConfigError("an Estimator builds its own model. With model=, give the path of the run.")
        return target
    if not isinstance(target, str | os.PathLike) or not isinstance(model, nn.Module):
        raise ConfigError(
            "give an Estimator, or the path of a run together with model=, an nn.Module like the trained one"
        )
    recorded = (Run(target).header() or {}).get("settings", {}).get("run", {})
    config = RunConfig(
        target,
        device=str(device_of(model)),
        **{key: recorded[key] for key in ("seed", "on_mismatch") if key in recorded},
    )
    return Estimator(ModelTask(type(model).__name__, copier_of(model)), config)


def evaluate_run(
    estimator: Estimator | Location,
    eval_spec: EvalSpec | Sequence[EvalSpec],
    *,
    model: nn.Module | None = None,
    follow: bool = False,
    step: int | None = None,
    timeout_secs: float | None = None,
    retry: bool | None = None,
) -> dict[str, list[Result]]:
    """Score every checkpoint that has no result yet, as `milepost evaluate` does. Returns all results by name.

    With `follow` it goes on until the run has ended. `retry` gives evaluations that failed earlier one more attempt,
    and is on unless following. In place of an estimator it takes the path of a run, and a `model` like the trained one.
    """
    if follow and model is not None and not isinstance(estimator, Estimator):  # The run says under which seed.
        waits = [spec.timeout_secs for spec in listed(eval_spec)] if timeout_secs is None else [timeout_secs]
        await_run(Run(estimator), max(waits, default=0))
    estimator = estimator_for(estimator, model)
    run, place = Run(estimator.model_dir), joining.placement()
    config, specs = job.localized(estimator.config, listed(eval_spec), place)
    with ranks_of(run, config, place) as group, StopSignals() as signals:
        return running.evaluate_run(
            run,
            estimator.task,
            config,
            specs,
            signals,
            group=group,
            follow_run=follow,
            step=step,
            timeout=timeout_secs,
            retry=not follow if retry is None else retry,
        )


def score_test_set(experiment: Experiment) -> list[Result]:
    """What training does at its end, for a run whose evaluations have finished later. Only the chief gets a result."""
    run, place = experiment.run(), joining.placement()
    config, specs = job.localized(experiment.config, listed(experiment.test_spec), place)
    with ranks_of(run, config, place) as group:
        results = running.score_each(run, experiment.task, config, specs, group, functools.partial(test_set.score, run))
    return results if group.chief else []
