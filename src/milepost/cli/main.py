"""The entry point: the commands, and how their errors end the process."""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer

from milepost.cli import (
    comparing,
    convert,
    data,
    evaluating,
    exporting,
    inspecting,
    predicting,
    report,
    score,
    sweeping,
    training,
    watching,
)
from milepost.cli.spellings import respelt
from milepost.errors import MilepostError, explain, users_place
from milepost.notices import for_a_terminal

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


class _CarriedError(Exception):
    """Takes its cause past typer, which would end on it without a word."""


def _carrying(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (EOFError, BrokenPipeError) as error:
            if isinstance(error, BrokenPipeError) and not users_place(traceback.extract_tb(error.__traceback__)):
                raise  # Our own output, as into `head`.
            raise _CarriedError from error

    return run


for command in (
    training.train,
    sweeping.sweep,
    evaluating.evaluate,
    watching.watch,
    inspecting.status,
    comparing.compare,
    report.report,
    predicting.predict,
    exporting.export,
    inspecting.verify,
    inspecting.diff,
    data.data,
    convert.convert,
    score.score,
):
    app.command()(_carrying(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"milepost {metadata.version('milepost')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train a PyTorch model, evaluate every checkpoint, and prove that it is the model you trained."""


def _run(arguments: list[str]) -> None:
    try:
        app(respelt(arguments), prog_name="milepost", obj=arguments)
    except _CarriedError as carried:
        cause = carried.__cause__
    else:
        return
    assert cause
    raise cause


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # The next file to be opened would get its number, and libraries' messages.
            setattr(sys, name, open(os.devnull, "w" if number else "r"))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = lambda *error: traceback.print_exception(*error, file=for_a_terminal(sys.stderr))
    try:
        _run(arguments)
    except (MilepostError, OSError) as error:
        if os.environ.get("MILEPOST_TRACEBACK"):
            raise
        print(f"error: {explain(error)}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, MilepostError) else 1)
