"""The entry point: the commands, and how their errors end the process."""

import os
import sys
from importlib import metadata
from typing import Annotated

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
    training,
    watching,
)
from milepost.cli.spellings import respelt
from milepost.errors import MilepostError, explain

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    training.train,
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
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"milepost {metadata.version('milepost')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train a PyTorch model, evaluate every checkpoint, and prove that it is the model you trained."""


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        app(respelt(arguments), prog_name="milepost", obj=arguments)
    except (MilepostError, OSError) as error:
        if os.environ.get("MILEPOST_TRACEBACK"):
            raise
        print(f"error: {explain(error)}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, MilepostError) else 1)
