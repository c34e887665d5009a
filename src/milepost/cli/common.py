"""What the commands share: options, and output."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from milepost.errors import ConfigError
from milepost.run.documents import strict

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run directory.", show_default=False)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", "-c", help="The run's YAML or Python config. Needed for your own code.")
]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--override", "-o", metavar="KEY=VALUE", help="Change one setting. May be repeated.")
]
PredictionOnlyOption = Annotated[
    bool,
    typer.Option("--save_prediction_only", "--save-prediction-only", help="Save predictions, and compute no metric."),
]


def reader_options(overrides: Sequence[str] | None) -> dict[str, Any]:
    """Where `-o` sets the options of a data reader."""
    options: dict[str, Any] = {}
    for override in overrides or ():
        key, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(f"-o takes KEY=VALUE, such as format=yolo or separator=tab, and not {override!r}")
        options[key.strip()] = _option(key.strip(), text)
    return options


def _option(key: str, text: str) -> Any:
    """Not YAML, in which the likeliest values, such as `,` `|` `-` and `?`, all mean something else."""
    if key in ("columns", "missing", "split"):
        items = [item.strip().strip("'\"") for item in text.strip().removeprefix("[").removesuffix("]").split(",")]
        return [_number(item) for item in items] if key == "split" else items
    if key in ("separator", "decimal", "encoding"):
        return text.strip("'\"") or text
    if key in ("header", "quotes"):
        return {"true": True, "false": False}.get(text.lower(), text)
    return _number(text) if key in ("every", "split_seed", "edition", "skip_rows", "skip_footer") else text


def _number(text: str) -> int | float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def print_json(document: Any) -> None:
    print(json.dumps(strict(document), indent=1))


@contextlib.contextmanager
def stdout_kept_clean(as_json: bool) -> Iterator[None]:
    """Under `--json`, whatever the user's code prints goes to standard error."""
    with contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext():
        yield


def show(view: Any) -> None:
    from rich.console import Console

    if sys.stdout.isatty():
        Console(highlight=False).print(view)
        return
    console = Console(highlight=False, width=10_000)  # A file or a pipe has no width, and paths must stay whole.
    with console.capture() as captured:
        console.print(view)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
