"""`export`, and `evaluate` where it is given an export."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from milepost.cli import their_flags as theirs
from milepost.cli.common import ConfigOption, JsonOption, OverridesOption, print_json, stdout_kept_clean
from milepost.errors import ConfigError, did_you_mean
from milepost.notices import metrics_text, size_text, write_out
from milepost.run.checkpoints import MODEL, Checkpoint
from milepost.run.directory import Run
from milepost.run.exports import FORMATS, PRETRAINED, metadata_of, run_of
from milepost.run.locate import choose, locate

if TYPE_CHECKING:
    from milepost.spec.experiment import Experiment
    from milepost.spec.specs import EvalSpec

_WEIGHTS_ONLY = "safetensors"


def export(
    run_dir: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, a checkpoint or an export.", show_default=False)
    ],
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", help="onnx (the default), pt2, hf, peft or safetensors. May be repeated."),
    ] = None,
    output: Annotated[
        str | None, typer.Option(metavar="DIR", help="An empty folder. By default, one in the run's export folder.")
    ] = None,
    config: ConfigOption = None,
    step: Annotated[int | None, typer.Option(help="This checkpoint, and not the best or else the latest.")] = None,
    weights: Annotated[str, typer.Option(help="raw or ema. By default, those that were scored.")] = "auto",
    average: Annotated[
        str | None, typer.Option(metavar="best:K|last:K", help="Export the mean of these checkpoints.")
    ] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise the ONNX file, and score it.")] = False,
    batches: Annotated[
        int | None, typer.Option(min=1, help="Training batches that calibrate int8 or refresh BatchNorm: 32.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="How far a file may be from the model on the probe.")
    ] = None,
    slim_config: theirs.SlimConfig = None,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run's best model as files that need no Milepost, and check them in their own runtimes."""
    wanted = [form.strip().lower() for given in formats or ["onnx"] for form in given.split(",")]
    known = [*FORMATS, *PRETRAINED, _WEIGHTS_ONLY]
    if unknown := [form for form in wanted if form not in known]:
        raise ConfigError(f"--format cannot be {unknown[0]!r}. {did_you_mean(unknown[0], known)}")
    if average and step is not None:
        raise ConfigError("--average and --step both choose the weights. Keep one.")
    source = locate(run_dir) if step is None else choose(Run(run_dir), step)

    from milepost.config.experiment import estimator_of
    from milepost.export.models import CALIBRATION_BATCHES
    from milepost.slim.wrapping import calibration_of

    with stdout_kept_clean(as_json):
        if slim_config:
            from milepost.config.slim_files import calibration_in

            stated = calibration_in(slim_config)
            batches, int8 = batches or stated, True
        elif "onnx" in wanted and (planned := calibration_of(source)):
            batches, int8 = batches or planned, True
        experiment = _experiment(source, config, overrides or (), training=bool(int8 or average))
        train_spec = experiment.train_spec
        path = estimator_of(experiment).export(
            output,
            None if average else source.path,
            weights=weights if average else source.resolve(weights),
            formats=[form for form in wanted if form != _WEIGHTS_ONLY],
            int8=int8,
            average=average,
            input_fn=train_spec.input_fn if train_spec else None,
            batches=batches or CALIBRATION_BATCHES,
            eval_spec=next(iter(experiment.eval_specs), None),
            tolerance=tolerance,
        )
    _print_export(locate(path), as_json)


def _print_export(made: Checkpoint, as_json: bool) -> None:
    facts = metadata_of(made)
    if as_json:
        keys = ("step", "fingerprint", "weights", "average_of", "metrics", "inputs", "outputs", "files", "table")
        print_json({"path": made.path, **{key: facts[key] for key in keys if key in facts}})
        return
    write_out(f"export: {made.path}")
    if "metrics" in facts:
        write_out(f"{facts['evaluation']}: {metrics_text(facts['metrics'])}")
    for name, entry in facts.get("files", {}).items():
        check, scores = entry["check"], f"; {metrics_text(entry['metrics'])}" if "metrics" in entry else ""
        size = sum(made.files[part]["size"] for part in entry.get("parts", [name]))
        write_out(
            f"{entry['format'] if 'parts' in entry else name}: {size_text(size)}, {entry['precision']}; "
            f"differs by {check['difference']:.2g} in {check['runtime']} (tolerance {check['tolerance']:g}){scores}"
        )


def _experiment(source: Checkpoint, config: Path | None, overrides: Sequence[str], *, training: bool) -> "Experiment":
    """From the config that is named, or the run's own, or else from what a built-in task has saved of itself."""
    from milepost.config.experiment import saved_experiment
    from milepost.config.load import experiment_of

    run = run_of(source)
    if config or run.config():
        return experiment_of(run, config, overrides, training=training, like=source)
    if overrides:
        raise ConfigError(f"-o changes a config, and {source.path} has none. Name one with --config.")
    return saved_experiment(source, str(run))


def evaluate_export(
    made: Checkpoint,
    file: str | None,
    config: Path | None,
    overrides: Sequence[str],
    name: str | None,
    data: str | None,
    as_json: bool,
) -> None:
    """Score one file of an export, or each that is served. Under a `name`, its run records an export's results."""
    from milepost.cli.evaluations import chosen_evaluations
    from milepost.evaluate import served
    from milepost.export.models import ModelExporter

    with stdout_kept_clean(as_json):
        experiment = _experiment(made, config, overrides, training=False)
        specs: Sequence[EvalSpec] = chosen_evaluations(
            experiment, name or (data and "eval"), data, False, of_export=True
        )
        if not specs:
            raise ConfigError(f"there is no data to score {made.path} on. Name some with --data, or with --config.")
        files = [file] if file else [each for each in FORMATS.values() if each in made.files] or [MODEL]
        scorers = (ModelExporter(experiment.task, experiment.config, eval_spec=spec) for spec in specs)
        results = [
            (each, served.score_file(models, made, each, record=bool(name) and file in (None, MODEL)))
            for models in scorers
            for each in files
        ]
    if as_json:
        print_json(
            {"evaluations": [{**result.shown(experiment.run().store), "file": each} for each, result in results]}
        )
        return
    for each, result in results:
        write_out(f"{result.name} of {each}: {metrics_text(result.metrics)}")
