"""`watch`."""

from typing import Annotated, Any

import typer

from milepost.cli.common import JsonOption
from milepost.cli.results import print_results
from milepost.errors import SettingError
from milepost.run.directory import Run
from milepost.run.rules import Declaration, KeepBest

_FLAGS = {"directory": "DIR", "count": "--keep-best", "keep_checkpoint_max": "--keep"}


def _seconds(text: str) -> Any:
    return typer.Option(metavar="SECONDS", help=text)


def _earlier_rule(run: Run, name: str) -> KeepBest | None:
    run.check_place()
    return run.ledger().declared.get(name, Declaration()).keep_best


def watch(
    directory: Annotated[
        str, typer.Argument(metavar="DIR", help="Where the trainer saves its checkpoints.", show_default=False)
    ],
    run: Annotated[
        str,
        typer.Option(
            metavar="COMMAND", help="Scores {checkpoint}, and prints the metrics as a line of JSON.", show_default=False
        ),
    ],
    model_dir: Annotated[
        str, typer.Option("--model-dir", "--model_dir", metavar="RUN", help="The run directory, for pins and results.")
    ],
    once: Annotated[bool, typer.Option("--once", help="Score what is there now, and exit.")] = False,
    idle: Annotated[float | None, _seconds("Finish after this long without a new checkpoint.")] = None,
    pattern: Annotated[str | None, typer.Option(help="How checkpoints are named, such as 'model_{step}.pt'.")] = None,
    name: Annotated[str, typer.Option(help="The evaluation's name.")] = "eval",
    metric: Annotated[str | None, typer.Option(help="The metric that says which checkpoint is best.")] = None,
    mode: Annotated[str | None, typer.Option(metavar="min|max", help="Its better direction.")] = None,
    keep_best: Annotated[int | None, typer.Option(metavar="K", help="Keep the best K pins: 1 with --metric.")] = None,
    keep: Annotated[int | None, typer.Option(metavar="N", help="Keep the newest N pins: 5 at first. 0 is all.")] = None,
    timeout: Annotated[float | None, _seconds("Stop a command that takes longer.")] = None,
    max_attempts: Annotated[int, typer.Option(metavar="N", help="How often a command is tried.")] = 3,
    retry: Annotated[
        bool | None, typer.Option("--retry/--no-retry", help="Try earlier failures again. On with --once.")
    ] = None,
    settle: Annotated[float, _seconds("How long files must rest, where they cannot show that they are whole.")] = 2.0,
    copy: Annotated[bool, typer.Option("--copy", help="Pin copies, and not hard links.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Evaluate every checkpoint of another trainer, with your own command."""
    from milepost.watching.watcher import watch as watch_folder

    given = {"metric": metric, "mode": mode, "count": keep_best}
    rule = {key: value for key, value in given.items() if value is not None}
    try:
        if rule and (earlier := _earlier_rule(Run(model_dir), name)):  # A flag left out at a restart deletes nothing.
            rule = earlier.plain(*["mode"] * (metric not in (None, earlier.metric))) | rule
        results = watch_folder(
            directory,
            run,
            model_dir,
            once=once,
            idle_secs=idle,
            name=name,
            pattern=pattern,
            keep_best=KeepBest.from_mapping(rule) if rule else None,
            keep_checkpoint_max=keep,
            timeout_secs=timeout,
            max_attempts=max_attempts,
            retry=retry,
            settle_secs=settle,
            copy=copy,
        )
    except SettingError as error:
        flag = _FLAGS.get(error.key, f"--{error.key.removesuffix('_secs').replace('_', '-')}")
        raise SettingError(flag, error.problem, error.hint) from None
    print_results(Run(model_dir), {name: results}, as_json)
