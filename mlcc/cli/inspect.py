"""`mlcc inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command


@click.command("inspect", cls=Command)
@click.argument("path", metavar="MODEL.onnx|DIR", type=parameters.PATH)
@parameters.compile_flags
@parameters.records
@parameters.as_json
@click.option("--html", metavar="FILE", type=parameters.PATH, help="Write the report as one offline page.")
@click.option(
    "--ir", "stage", metavar="[PASS]", is_flag=False, flag_value="fusion",
    help="Print the graph after a pass: import, a pass's name, or all. [default: the final graph]",
)  # fmt: skip
@click.option("--mutants", is_flag=True, help="List the mutants of an ONNX file, with their regions and costs.")
def command(
    path: Path, target: str, precision: str | None, as_json: bool, html: Path | None, stage: str | None, mutants: bool,
    records: tuple[Path, ...], **flags: Any,
) -> None:  # fmt: skip
    """Show what the compiler does to a model, and where the time goes.

    For an ONNX file it also shows what would stop it compiling. It needs neither a GPU nor nvcc.
    """
    from mlcc.files import check_distinct
    from mlcc.flags import Flags, parse_options
    from mlcc.report.inspection import inspect, show
    from mlcc.report.mutants import show_mutants
    from mlcc.targets.backend import find_backend

    check_distinct(html, path, *records)
    options = parse_options(precision or find_backend(target).default_precision, cast(Flags, flags))
    if mutants and (html or stage):
        raise click.UsageError("--mutants cannot be combined with --html or --ir")

    if mutants:
        show_mutants(path, options, target, records, as_json=as_json)
    else:
        is_named = click.get_current_context().get_parameter_source("target") is not click.core.ParameterSource.DEFAULT
        show(inspect(path, options, target if is_named else None, records), as_json=as_json, html=html, stage=stage)
