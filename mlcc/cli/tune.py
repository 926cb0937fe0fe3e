"""`mlcc tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command


@click.command("tune", cls=Command)
@parameters.model
@parameters.compile_flags
@click.option(
    "--budget", metavar="SECONDS", type=click.IntRange(min=1), default=60, show_default=True,
    help="How long it may take in all. It ends sooner if nothing is left to try.",
)  # fmt: skip
@click.option(
    "--records", metavar="FILE", type=parameters.PATH,
    help="The file to add to, and to resume from. [default: MODEL.tuning.jsonl]",
)  # fmt: skip
@click.option("--cluster", metavar="ADDRESS", help="Measure on the workers of this Dask scheduler.")
def command(
    model: Path,
    target: str,
    precision: str | None,
    budget: int,
    records: Path | None,
    cluster: str | None,
    **flags: Any,
) -> None:
    """Find each kernel's fastest schedule, for compile --records.

    Without the target's device it ranks the schedules by its cost model, and marks its records as predicted.
    """
    from mlcc.flags import Flags, parse_options
    from mlcc.ir.replaceable import replaceable_weights
    from mlcc.targets.backend import find_backend
    from mlcc.tuning.command import tune_file
    from mlcc.tuning.display import print_summary

    path = records or model.parent / f"{model.stem}.tuning.jsonl"
    options = parse_options(precision or find_backend(target).default_precision, cast(Flags, flags))
    backend = find_backend(target).with_libraries(options.libraries)
    with replaceable_weights(options.refittable):
        print_summary(tune_file(model, options, backend, path, budget, cluster), path)
