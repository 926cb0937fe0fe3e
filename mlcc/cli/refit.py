"""`mlcc refit`."""

from __future__ import annotations

from pathlib import Path

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command


@click.command("refit", cls=Command)
@parameters.folder
@parameters.model
@click.option("-o", "--output", metavar="DIR", type=parameters.PATH, help="Where to write. [default: DIR itself]")
@parameters.plugins
def command(folder: Path, model: Path, output: Path | None, plugins: tuple[Path, ...]) -> None:
    """Put a new checkpoint of the same graph into a build.

    It keeps the build's kernels, and needs no compiler.
    """
    from mlcc.api import refit
    from mlcc.description.stored import read_manifest
    from mlcc.report.tables import print_compiled

    result = refit(folder, model, output, plugins=plugins)
    print_compiled(result, read_manifest(result))
