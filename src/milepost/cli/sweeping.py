"""`sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.common import JsonOption, OverridesOption, print_json, show, stdout_kept_clean
from milepost.report.ranking import ranking_view


def sweep(
    config: Annotated[Path, typer.Argument(help="A YAML or Python config with a sweep section.", show_default=False)],
    model_dir: Annotated[
        str | None, typer.Option("--model-dir", "--model_dir", metavar="DIR", help="By default, runs/CONFIG-sweep.")
    ] = None,
    overrides: OverridesOption = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="Trials at a time. By default, as many as fit.")
    ] = None,
    cluster: Annotated[str | None, typer.Option(metavar="ray://HOST:PORT", help="Run on this Ray cluster.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Train many settings, go on with the promising ones, and name the winner. A sweep that has begun is resumed."""
    from milepost.sweeping.driver import sweep as run_sweep

    with stdout_kept_clean(as_json):
        folder = model_dir or f"runs/{config.stem}-sweep"
        ranking = run_sweep(config, folder, overrides or (), parallel=parallel, cluster=cluster)
    if as_json:
        print_json(ranking)
    else:
        show(ranking_view(ranking, 30))
