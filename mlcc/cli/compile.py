"""`mlcc compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command


@click.command("compile", cls=Command)
@parameters.model
@click.option("-o", "--output", metavar="DIR", type=parameters.PATH, help="Where to write. [default: build/NAME]")
@click.option("--name", metavar="NAME", help="Names the library and prefixes its symbols. [default: the file's stem]")
@parameters.compile_flags
@parameters.records
@click.option("--depfile", metavar="FILE", type=parameters.PATH, help="Write the files that were read, for Make.")
def command(model: Path, **keywords: Any) -> None:
    """Compile a model into a shared library with a C header.

    It needs no GPU.
    """
    from mlcc.api import compile
    from mlcc.description.stored import read_manifest
    from mlcc.report.tables import print_compiled

    folder = compile(model, **keywords)
    print_compiled(folder, read_manifest(folder))
