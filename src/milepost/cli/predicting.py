"""`predict`."""

import glob
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence, Sized
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from milepost.cli import boxes
from milepost.cli import keys as columns
from milepost.cli.common import ConfigOption, JsonOption, stdout_kept_clean
from milepost.errors import ConfigError
from milepost.notices import for_a_terminal, say, write_out
from milepost.report.predictions import write_csv
from milepost.run.directory import Run
from milepost.run.documents import strict
from milepost.run.exports import run_of
from milepost.run.layout import check_output
from milepost.run.locate import choose, locate, runs_behind
from milepost.storage.ownership import place_in


def predict(
    run_dir: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, a checkpoint, an export or a sweep.", show_default=False)
    ],
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="What the task reads: a file or a folder.", show_default=False)
    ],
    config: ConfigOption = None,
    step: Annotated[int | None, typer.Option(help="This checkpoint, and not the best or else the latest.")] = None,
    keys: Annotated[
        str | None,
        typer.Option(help="Only these predictions and input columns, such as id,classes. HEADING=KEY renames one."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="A .csv, .jsonl or .json file. By default, CSV is printed.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="By default, the task's for evaluating.")] = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="For a detector: the least score of a box. By default, 0.5.")
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For a detector: save each image here with its boxes.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Predict with a run's best model."""
    if output and output.suffix not in (".csv", ".jsonl", ".json"):
        raise ConfigError(f"--output must end in .csv, .jsonl or .json, and is {output}")
    if output:
        _check_output(output, source, config)
    run_dir, *others = runs_behind(run_dir) or [run_dir]
    checkpoint = locate(run_dir) if step is None else choose(Run(run_dir), step)

    from milepost.config.data_sets import DataSet, eval_batch_size, input_fn
    from milepost.config.experiment import estimator_of, saved_experiment
    from milepost.config.load import experiment_of
    from milepost.data.nested import to_plain
    from milepost.tasks.detection.outputs import BoxOutputs

    stdout = sys.stdout
    with stdout_kept_clean(True):
        experiment = (
            experiment_of(Run(run_dir), config, like=checkpoint) if config else saved_experiment(checkpoint, run_dir)
        )
        if output:
            check_output(output, _data_of(experiment.resolved or (run_of(checkpoint).config() or b"").decode()))
        estimator = estimator_of(experiment)
        detects, wanted = isinstance(estimator.task, BoxOutputs), columns.parsed(keys) if keys else {}
        if not detects and (draw or threshold is not None):
            raise ConfigError(f"--threshold and --draw are for detectors, not for {type(estimator.task).__name__}")
        dataset = DataSet(source).reader(estimator.task, "predict")()
        if draw and not hasattr(dataset, "annotations"):
            raise ConfigError("--draw needs an image, a folder of images or a labelled set as the input")
        names, weights = getattr(dataset, "names", None), checkpoint.resolve()
        data = input_fn(lambda: dataset, {"batch_size": batch_size or eval_batch_size(estimator.task)})
        predictions = estimator.predict(data, None, checkpoint.path, weights=weights)
        say(f"predicting with the {'averaged ' * (weights == 'ema')}weights of step {checkpoint.step}")
        if others:
            predictions = _averaged(estimator.task, predictions, others, source, step, batch_size)
        rows: Iterator[dict[str, Any]] = (
            {"input": names[index] if names else index, **(row if isinstance(row, dict) else {"prediction": row})}
            for index, row in enumerate(strict(to_plain(prediction)) for prediction in predictions)
        )
        form, header = output.suffix if output else ".json" if as_json else ".csv", list[str]()
        if detects:
            rows = boxes.above(rows, boxes.DEFAULT_THRESHOLD if threshold is None else threshold)
            rows = boxes.drawn(rows, dataset.annotations, draw) if draw else rows
            if form == ".csv":
                rows, header = boxes.by_box(rows), ["input", *wanted] if wanted else list(boxes.COLUMNS)
        count = len(dataset) if isinstance(dataset, Sized) else None
        if wanted:
            rows = columns.chosen(rows, wanted, estimator.task, source, count)
        else:
            rows = columns.with_ids(rows, estimator.task, source, count)
        labels = estimator.task.describe().get("labels") or []
        if output is None:
            _write(rows, labels, form, for_a_terminal(stdout), header)
            return
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = output.with_name(f".{output.name}.{os.getpid()}")  # A failure must not cost the file that was there.
        try:
            with partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
                _write(rows, labels, form, file, header)
            partial.replace(output)
        finally:
            partial.unlink(missing_ok=True)
    write_out(json.dumps({"output": str(output)}) if as_json else f"wrote {output}")


def _averaged(
    task: Any, own: Iterator[Any], others: Sequence[str], source: str, step: int | None, batch_size: int | None
) -> Iterator[Any]:
    """With a trial's other folds and seeds, each of which reads the table by the columns that it has fitted."""
    from milepost.config.data_sets import DataSet, eval_batch_size, input_fn
    from milepost.config.experiment import estimator_of, saved_experiment

    if task.describe().get("kind") != "tabular":
        say(f"only a table's predictions are averaged, so this is the first of {len(others) + 1} runs alone")
        return own
    streams = [own]
    for run in others:
        checkpoint = choose(Run(run), step)
        estimator = estimator_of(saved_experiment(checkpoint, run))
        if estimator.task.describe()["labels"] != task.describe()["labels"]:
            raise ConfigError(f"{run} has other classes than the trial's first run, so they cannot be averaged")
        data = input_fn(
            DataSet(source).reader(estimator.task, "predict"), {"batch_size": batch_size or eval_batch_size(task)}
        )
        streams.append(estimator.predict(data, None, checkpoint.path, weights=checkpoint.resolve()))
    say(f"and with {len(others)} more of the trial's runs, whose predictions are averaged")
    return map(task.averaged, zip(*streams, strict=True))


def _check_output(output: Path, source: str, config: Path | None) -> None:
    """A file in the input folder may be its labels, unless it begins as predictions do."""
    check_output(output, [source, config, *glob.glob(os.path.expanduser(source), recursive=True)])
    if output.is_file() and place_in(output, source):
        with output.open("rb") as file:
            if not file.read(16).startswith((b"input,", b'{"input": ', b'{"predictions": ')):
                raise ConfigError(f"{output} lies in {source}, which this command reads. Name another output.")


def _data_of(resolved: str) -> list[str]:
    """The files that a run was trained and scored on."""
    section = re.search(r"(?m)^data:\n( .*\n)*", resolved)
    paths = re.findall(r"(?m)^ +(?:\S+:|-) ['\"]?(/.*?)['\"]?$", section[0]) if section else []
    return [file for path in paths for file in (path, *glob.glob(path))]


def _write(rows: Iterator[dict[str, Any]], labels: list[str], form: str, stream: TextIO, header: Sequence[str]) -> None:
    if form == ".csv":
        write_csv(rows, labels, stream, header)
    elif form == ".jsonl":
        stream.writelines(f"{json.dumps(row)}\n" for row in rows)
    else:
        stream.write('{"predictions": [')
        stream.writelines(f"{',' * (index > 0)}\n{json.dumps(row)}" for index, row in enumerate(rows))
        stream.write("\n]}\n")
