"""`compare`."""

from typing import Annotated

import typer

from milepost.cli.common import JsonOption, print_json, show


def compare(
    what: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN STEP STEP | RUN RUN | RUN STEP RUN STEP",
            help="A step is a number, best or latest. Without steps, each run's best is taken.",
            show_default=False,
        ),
    ],
    name: Annotated[str | None, typer.Option(help="The evaluation. By default, the one that picks the best.")] = None,
    metric: Annotated[str | None, typer.Option(help="Only this metric.")] = None,
    examples: Annotated[int, typer.Option(min=0, help="How many changed examples to list each way.")] = 10,
    as_json: JsonOption = False,
) -> None:
    """Say whether one checkpoint really beats another: paired differences, and the examples that changed."""
    from milepost.report.comparison import comparison_view
    from milepost.run.statistics import comparison

    found = comparison.compare(*what, name=name, metric=metric, examples=examples)
    if as_json:
        print_json(found)
    else:
        show(comparison_view(found))
