"""`status`, `verify` and `diff`."""

import dataclasses
import functools
import sys
import time
from typing import Annotated, Any

import typer

from milepost.cli.common import (
    ConfigOption,
    JsonOption,
    OverridesOption,
    RunArgument,
    print_json,
    show,
    stdout_kept_clean,
)
from milepost.errors import ConfigError
from milepost.notices import write_out
from milepost.report.ranking import ranking_view
from milepost.report.tables import status_view, verification_view
from milepost.run.directory import Run
from milepost.run.ranking import status as status_of

_ROWS = 30
_WATCH_SECS = 1.0


def status(
    run_dirs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="A run, several runs, or a sweep.", show_default=False)
    ],
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it current until the run is finished and scored.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help=f"Every row, and not just {_ROWS}.")] = False,
    name: Annotated[str | None, typer.Option(help="The evaluation that ranks several runs.")] = None,
    metric: Annotated[str | None, typer.Option(help="The metric that ranks them.")] = None,
    mode: Annotated[str | None, typer.Option(metavar="min|max", help="Its better direction.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's checkpoints against its evaluations. Several runs, or a sweep's trials, are ranked."""
    runs, rows = list(map(Run, run_dirs)), None if everything else _ROWS
    rule: dict[str, Any] = {"name": name, "metric": metric, "mode": mode}
    read = functools.partial(status_of, runs if len(runs) > 1 or any(rule.values()) else runs[0], **rule)
    if watch and as_json:
        raise ConfigError("--watch and --json cannot be used together")
    if as_json:
        print_json(read())
        return
    shown = None
    while True:
        now = read()
        if now != shown:
            if watch and sys.stdout.isatty():
                print("\x1b[H\x1b[2J", end="")
            show((status_view if "checkpoints" in now else ranking_view)(shown := now, rows))
            sys.stdout.flush()
        states = {row["state"] for row in now.get("runs", [now])} - ({"failed", "stopped"} if "runs" in now else set())
        if not watch or (states <= {"finished"} and not now.get("backlog") and not now.get("roles")):
            return
        time.sleep(_WATCH_SECS)


def verify(
    run_dir: RunArgument,
    config: ConfigOption = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Also train from each checkpoint to the next, and compare.")
    ] = False,
    overrides: OverridesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Prove that every checkpoint and export is the model that was trained. Exits 1 if one is not."""
    run = Run(run_dir)
    run.require()

    from milepost.api.verify import verify as verify_run
    from milepost.config.experiment import estimator_of
    from milepost.config.load import experiment_of

    with stdout_kept_clean(as_json):
        experiment = experiment_of(run, config, overrides or (), training=replay)
        found = verify_run(estimator_of(experiment), experiment.train_spec, experiment.eval_specs, replay=replay)
    if as_json:
        print_json({"ok": found.ok, **dataclasses.asdict(found)})
    else:
        show(verification_view(found))
    raise typer.Exit(0 if found.ok else 1)


def diff(
    a: Annotated[
        str, typer.Argument(help="A checkpoint, export, run, or safetensors or .pt file.", show_default=False)
    ],
    b: Annotated[str, typer.Argument(help="Another.", show_default=False)],
    tolerance: Annotated[float, typer.Option(min=0, help="The largest difference that counts as none.")] = 0.0,
    weights: Annotated[str, typer.Option(metavar="raw|ema", help="Which of a checkpoint's two sets.")] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Compare two sets of weights, worst tensor first. Exits 1 if they differ."""
    from milepost.state.diff import diff as compare

    found = compare(a, b, tolerance=tolerance, weights=weights)
    if as_json:
        print_json({"equal": not found, **dataclasses.asdict(found)})
    else:
        write_out(found)
    raise typer.Exit(1 if found else 0)
