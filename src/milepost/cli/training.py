"""`train`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from milepost.cli import their_flags as theirs
from milepost.cli.common import JsonOption, OverridesOption, PredictionOnlyOption, print_json, stdout_kept_clean
from milepost.cli.evaluating import follow_run
from milepost.cli.processes import ProcessesOption, as_ranks
from milepost.cli.results import predicting_only, print_results, with_intervals
from milepost.errors import ConfigError
from milepost.notices import metrics_text, say, write_out
from milepost.run.directory import Run


def train(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Argument(
            help="Milepost's or PaddleDetection's YAML, a pipeline.config, or a Python file with experiment().",
            show_default=False,
        ),
    ] = None,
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
    save_prediction_only: PredictionOnlyOption = False,
    as_json: JsonOption = False,
    config_flag: theirs.ConfigFlag = None,
    num_train_steps: theirs.NumTrainSteps = None,
    checkpoint_every_n: theirs.CheckpointEveryN = None,
    checkpoint_dir: theirs.CheckpointDir = None,
    eval_timeout: theirs.EvalTimeout = None,
    eval_on_train_data: theirs.EvalOnTrainData = False,
    sample_eval: theirs.SampleEval = None,
    sample_train: theirs.SampleTrain = 5,
    num_workers: theirs.NumWorkers = None,
    record_summaries: theirs.RecordSummaries = True,
    use_tpu: theirs.UseTpu = False,
    log_to_stderr: theirs.LogToStderr = False,
    evaluates: theirs.Eval = None,
    amp: theirs.Amp = False,
    fleet: theirs.Fleet = False,
    enable_ce: theirs.EnableCe = False,
    use_vdl: theirs.UseVdl = None,
    vdl_log_dir: theirs.VdlLogDir = None,
    slim_config: theirs.SlimConfig = None,
) -> None:
    """Train, and evaluate every checkpoint. A run that has begun is resumed."""
    from milepost.config.foreign.flags import Flags

    if (config and config_flag) or not (config := config or config_flag):
        raise ConfigError("name one config: as CONFIG, with -c, or with --pipeline_config_path")
    if use_tpu:
        raise ConfigError("--use_tpu: Milepost runs on CPUs and GPUs")
    theirs.refuse_paddle_weights("--resume", resume)
    flags = Flags(
        eval=evaluates,
        num_train_steps=num_train_steps,
        checkpoint_every_n=checkpoint_every_n,
        record_summaries=record_summaries,
        sample_1_of_n_eval_examples=sample_eval,
        eval_on_train_data=eval_on_train_data,
        sample_1_of_n_eval_on_train_examples=sample_train,
        amp=amp,
        enable_ce=enable_ce,
        use_vdl=use_vdl,
        vdl_log_dir=vdl_log_dir,
    )
    if checkpoint_dir:
        if overwrite or resume or cluster or slim_config:
            raise ConfigError(
                "--checkpoint_dir only evaluates, and takes no --overwrite, --resume, --cluster or --slim_config"
            )
        run = Run(checkpoint_dir)
        if model_dir and str(Run(model_dir)) != str(run):
            say(f"results go into the run that they belong to, {run}, and not into --model_dir")
        with stdout_kept_clean(as_json), as_ranks(processes, context.obj):
            results = follow_run(run, config, overrides or (), flags, eval_timeout, save_prediction_only)
        print_results(run, results, as_json)
        return

    from milepost.config.load import load_experiment
    from milepost.launch.dispatch import run_experiment
    from milepost.runtime.distributed.joining import placement

    with stdout_kept_clean(as_json):
        experiment = load_experiment(
            config,
            overrides or (),
            model_dir=model_dir,
            resume=resume,
            flags=flags,
            slim=slim_config,
            overwrite=overwrite,
        )
        specs = predicting_only(experiment.eval_specs) if save_prediction_only else experiment.eval_specs
        experiment = experiment.replace(test_spec=None) if save_prediction_only else experiment
        settings = dataclasses.replace(experiment.config, remote_cluster=cluster or experiment.config.remote_cluster)
        if settings.remote_cluster and processes:
            settings, processes = dataclasses.replace(settings, remote_trainers=processes), None
        if (fleet or (num_workers or 1) > 1) and not (processes or settings.remote_cluster or placement().source):
            flag = "--fleet" if fleet else "--num_workers"
            say(f"{flag} finds no cluster in the environment, so one process trains. See --processes.")
        with as_ranks(processes, context.obj):
            outcome = run_experiment(experiment.replace(config=settings, eval_specs=specs, overwrite=overwrite))
    metrics, exports = outcome.metrics, outcome.exports
    test = metrics["test"].result if experiment.test_spec and metrics else None
    if as_json and outcome.step is not None:
        document = {"path": str(settings.model_dir), "step": outcome.step, "metrics": metrics, "exports": exports}
        facts = ("step", "examples", "metrics", "intervals")
        print_json(document | ({"test": {key: getattr(test, key) for key in facts}} if test else {}))
        return
    for name, values in metrics.items():
        if test and name == test.name:
            write_out(with_intervals(test))
        elif values:
            write_out(f"{name}: {metrics_text(values)}")
    for name, path in exports.items():
        write_out(f"export {name}: {path}")
