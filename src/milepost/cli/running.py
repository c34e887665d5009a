"""`train` and `evaluate`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from milepost.cli.common import (
    ConfigOption,
    JsonOption,
    OverridesOption,
    PredictionOnlyOption,
    RunArgument,
    print_json,
    stdout_kept_clean,
)
from milepost.cli.processes import ProcessesOption, as_ranks
from milepost.errors import ConfigError, did_you_mean
from milepost.notices import say
from milepost.store.run import Run

if TYPE_CHECKING:
    from milepost.spec.specs import EvalSpec


def _without_rules(spec: "EvalSpec") -> "EvalSpec":
    return dataclasses.replace(spec, exporters=(), keep_best=None, early_stopping=None, plateau_metric=None)


def _predicting_only(specs: "Sequence[EvalSpec]") -> "list[EvalSpec]":
    """Under a name of their own, so that the scores and the best model stay as they are."""
    return [
        dataclasses.replace(_without_rules(spec), name=f"{spec.label}-predictions", save_prediction_only=True)
        for spec in specs
    ]


def _numbers(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, int | float))


def train(
    context: typer.Context,
    config: Annotated[
        Path, typer.Argument(help="A YAML file, or a Python file with experiment().", show_default=False)
    ],
    model_dir: Annotated[
        str | None, typer.Option("--model-dir", "--model_dir", metavar="RUN", help="The run directory.")
    ] = None,
    overrides: OverridesOption = None,
    resume: Annotated[
        str | None, typer.Option("--resume", "-r", metavar="CHECKPOINT", help="Go on from another run's checkpoint.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Delete the run and start afresh.")] = False,
    processes: ProcessesOption = None,
    cluster: Annotated[str | None, typer.Option(metavar="ray://HOST:PORT", help="Run on this Ray cluster.")] = None,
    fleet: Annotated[bool, typer.Option("--fleet", help="Accepted. A cluster is found without it.")] = False,
    save_prediction_only: PredictionOnlyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train, and evaluate every checkpoint. A run that has begun is resumed."""
    from milepost.config.load import load_experiment
    from milepost.estimator import roles
    from milepost.estimator.evaluating import listed
    from milepost.estimator.training import Plan
    from milepost.world.joining import placement

    with stdout_kept_clean(as_json):
        experiment = load_experiment(config, overrides or (), model_dir=model_dir, resume=resume)
        estimator, specs = experiment.estimator, listed(experiment.eval_specs)
        specs = _predicting_only(specs) if save_prediction_only else specs
        assert experiment.train_spec
        settings = dataclasses.replace(estimator.config, remote_cluster=cluster or estimator.config.remote_cluster)
        if settings.remote_cluster and processes:
            settings, processes = dataclasses.replace(settings, remote_trainers=processes), None
        if fleet and not (processes or settings.remote_cluster or placement().source):
            say("--fleet finds no cluster in the environment, so one process trains. See --processes.")
        with as_ranks(processes, context.obj):
            outcome = roles.play(
                Plan(estimator.task, settings, experiment.train_spec, specs, overwrite, experiment.resolved)
            )
    metrics, exports = outcome.metrics, outcome.exports
    if as_json and outcome.step is not None:
        print_json({"path": estimator.model_dir, "step": outcome.step, "metrics": metrics, "exports": exports})
        return
    for name, values in metrics.items():
        if values:
            print(f"{name}: {_numbers(values)}")
    for name, path in exports.items():
        print(f"export {name}: {path}")


def evaluate(
    context: typer.Context,
    run_dir: RunArgument,
    config: ConfigOption = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep going until the run has ended.")] = False,
    step: Annotated[int | None, typer.Option(help="Only this checkpoint.")] = None,
    name: Annotated[str | None, typer.Option(help="Only this evaluation. With --data, the name of a new one.")] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Evaluate on this set, under a new --name.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="How long --follow waits without a trainer: 3600.")
    ] = None,
    retry: Annotated[
        bool | None, typer.Option("--retry/--no-retry", help="Try failed evaluations again. On, except with --follow.")
    ] = None,
    processes: ProcessesOption = None,
    overrides: OverridesOption = None,
    save_prediction_only: PredictionOnlyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Evaluate every checkpoint that has no result yet."""
    from milepost.store.waiting import await_run

    run = Run(run_dir)
    if data and not name:
        raise ConfigError("--data needs a --name for the new evaluation")
    if follow and not config:  # The run holds the only config there is.
        await_run(run, 3600 if timeout is None else timeout)
    elif not follow:
        run.require()

    from milepost.config.data_sets import DataSet, input_fn
    from milepost.config.load import experiment_of
    from milepost.estimator.estimator import evaluate_run
    from milepost.spec.specs import EvalSpec

    with stdout_kept_clean(as_json):
        experiment = experiment_of(run, config, overrides or ())
        specs = list(experiment.eval_specs)
        if data:
            read = DataSet(data).reader(experiment.estimator.task, "predict" if save_prediction_only else "eval")
            like = _without_rules(specs[0]) if specs else EvalSpec(read)
            size = getattr(experiment.estimator.task, "defaults", dict)().get("eval_batch_size", 256)
            specs = [dataclasses.replace(like, input_fn=input_fn(read, {"batch_size": size}), name=name)]
        elif name:
            known = [spec.label for spec in specs]
            if not (specs := [spec for spec in specs if spec.label == name]):
                raise ConfigError(f"there is no evaluation {name!r}. {did_you_mean(name, known)}")
        specs = _predicting_only(specs) if save_prediction_only else specs
        with as_ranks(processes, context.obj):
            estimator = experiment.estimator
            results = evaluate_run(estimator, specs, follow=follow, step=step, timeout_secs=timeout, retry=retry)
    if not results:  # Another rank is the chief.
        return
    rows = [result for found in results.values() for result in found]
    if as_json:
        print_json({"evaluations": [result.shown(run.store) for result in rows]})
        return
    for result in rows:
        saved = f"  {run.store.url(result.predictions)}" if result.predictions else ""
        print(f"{result.name} at step {result.step}: {_numbers(result.metrics)}{saved}")
