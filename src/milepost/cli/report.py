"""`report`."""

from typing import Annotated

import typer

from milepost.cli.common import JsonOption, print_json
from milepost.errors import ConfigError
from milepost.notices import write_out


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, or a sweep.", show_default=False)],
    output: Annotated[str | None, typer.Option(metavar="FILE.html", help="Write the page here.")] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Serve the page, and keep it current.")] = False,
    host: Annotated[str | None, typer.Option(help="The address to serve on. By default, 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default, 6116. 0 takes a free one.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show runs on one self-contained web page: curves, checkpoints, restarts and settings."""
    from milepost.report.page import serving, writing

    if serve == (output is not None):
        raise ConfigError("give either --output FILE.html or --serve")
    if output is None:
        if as_json:
            raise ConfigError("--serve and --json cannot be used together")
        serving.serve_report(runs, host=host or serving.HOST, port=serving.PORT if port is None else port)
    elif host is not None or port is not None:
        raise ConfigError("--host and --port need --serve")
    elif as_json:
        print_json({"path": writing.write_report(runs, output)})
    else:
        write_out(writing.write_report(runs, output))
