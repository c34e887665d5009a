"""`convert`."""

from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.common import OverridesOption
from milepost.errors import ConfigError
from milepost.notices import write_out


def convert(
    config: Annotated[
        Path,
        typer.Argument(
            metavar="FOREIGN_CONFIG", help="A pipeline.config, or PaddleDetection's YAML.", show_default=False
        ),
    ],
    overrides: OverridesOption = None,
) -> None:
    """Print another tool's config as Milepost YAML, with all that is substituted or ignored."""
    from milepost.config.foreign import conversion

    if (tool := conversion.tool_of(config)) is None:
        raise ConfigError(f"{config} is neither a TF Object Detection pipeline config nor a PaddleDetection config")
    write_out(conversion.convert(config, tool, overrides or ()).text(), end="")
