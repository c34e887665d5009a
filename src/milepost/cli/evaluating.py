"""`evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from milepost.cli import bbox_json
from milepost.cli import their_flags as theirs
from milepost.cli.common import ConfigOption, JsonOption, OverridesOption, PredictionOnlyOption, stdout_kept_clean
from milepost.cli.exporting import evaluate_export
from milepost.cli.processes import ProcessesOption, as_ranks
from milepost.cli.results import predicting_only, print_results
from milepost.errors import ConfigError
from milepost.run.directory import Run
from milepost.run.exports import export_at
from milepost.run.records import Result
from milepost.run.waiting import await_run

if TYPE_CHECKING:
    from milepost.config.foreign.flags import Flags


def evaluate(
    context: typer.Context,
    run_dir: Annotated[
        str | None,
        typer.Argument(metavar="RUN", help="A run, an export or its model file. By default, the run of --config."),
    ] = None,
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
    classwise: theirs.Classwise = False,
    json_eval: theirs.JsonEval = False,
    output_eval: theirs.OutputEval = None,
    amp: theirs.Amp = False,
    slim_config: theirs.SlimConfig = None,
) -> None:
    """Evaluate every checkpoint that has no result yet, or score the files of an export."""
    if run_dir and (found := export_at(run_dir)):
        others = (follow, processes, save_prediction_only, json_eval, output_eval, amp, classwise, slim_config)
        if step is not None or any(others):
            raise ConfigError("an export is scored once, here: it takes only --config, --name, --data, -o and --json")
        evaluate_export(*found, config, overrides or (), name, data, as_json)
        return
    if data and not name:
        raise ConfigError("--data needs a --name for the new evaluation")
    weights = [item.partition("=")[2] for item in overrides or () if item.startswith("weights=")]
    changes = [item for item in overrides or () if not item.startswith("weights=")] + ["eval.precision=fp16"] * amp
    if weights:
        if run_dir:
            raise ConfigError("RUN and -o weights both name what to evaluate. Keep one.")
        run_dir, step = _run_of(weights[-1], step)
    if run_dir and follow and not config:  # The run holds the only config there is.
        await_run(Run(run_dir), 3600 if timeout is None else timeout)
    elif run_dir and not follow:
        Run(run_dir).require()

    from milepost.api.estimator import evaluate_run, score_test_set
    from milepost.cli.evaluations import chosen_evaluations
    from milepost.config.experiment import estimator_of
    from milepost.config.foreign.flags import Flags
    from milepost.config.load import experiment_of, load_experiment
    from milepost.spec.experiment import TEST

    with stdout_kept_clean(as_json):
        flags = Flags(classwise=classwise)
        if run_dir:
            experiment = experiment_of(Run(run_dir), config, changes, flags=flags, slim=slim_config)
        elif config:
            experiment = load_experiment(config, changes, training=False, flags=flags, slim=slim_config)
        else:
            raise ConfigError("name the run to evaluate, or its config with --config")
    if json_eval:
        bbox_json.score_saved(experiment, output_eval or Path(), name, data, as_json)
        return
    estimator, run = estimator_of(experiment), experiment.run()
    if output_eval:
        bbox_json.check_place(experiment, output_eval, data)
    with stdout_kept_clean(as_json):
        chosen = chosen_evaluations(experiment, name, data, save_prediction_only)
        if output_eval and not chosen:
            raise ConfigError("--output_eval needs an evaluation, and the config has none")
        specs = predicting_only(chosen) if save_prediction_only else chosen
        with as_ranks(processes, context.obj):
            tests = experiment.test_spec and name in (None, TEST) and not (data or save_prediction_only or step)
            results: dict[str, list[Result]] = {}
            if not tests or (specs and not name):
                results = evaluate_run(estimator, specs, follow=follow, step=step, timeout_secs=timeout, retry=retry)
            if tests and (found_test := score_test_set(experiment)):
                results[TEST] = found_test
            if output_eval:
                bbox_json.save(estimator, chosen[0], step, output_eval)
    print_results(run, results, as_json)


def _run_of(weights: str, step: int | None) -> tuple[str, int | None]:
    """Paddle's `weights` is a file in the run's folder, such as `model_final`. A run or a checkpoint will do too."""
    theirs.refuse_paddle_weights("-o weights", weights)
    path = Path(weights)
    if path.parent.name == "checkpoints" and path.name.isdecimal():
        return str(path.parent.parent), int(path.name)
    return str(path.parent) if path.name in ("model_final", "best_model") else weights, step


def follow_run(
    run: Run, config: Path, overrides: Sequence[str], flags: "Flags", timeout: float | None, predictions_only: bool
) -> dict[str, list[Result]]:
    """What `train --checkpoint_dir` does."""
    from milepost.api.estimator import evaluate_run
    from milepost.config.experiment import estimator_of
    from milepost.config.load import experiment_of

    experiment = experiment_of(run, config, overrides, flags=flags)
    specs = predicting_only(experiment.eval_specs) if predictions_only else experiment.eval_specs
    return evaluate_run(estimator_of(experiment), specs, follow=True, timeout_secs=timeout)
