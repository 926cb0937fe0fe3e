"""`mlcc bench`."""

from __future__ import annotations

from pathlib import Path

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command


@click.command("bench", cls=Command)
@parameters.folder
@parameters.inputs
@parameters.member
@click.option("--iterations", metavar="N", type=click.IntRange(1), default=200, show_default=True, help="Timed runs.")
@click.option("--profile", is_flag=True, help="Also time each kernel, and store that in DIR for `mlcc inspect`.")
@parameters.as_json
def command(
    folder: Path, inputs: Path | None, target: str | None, iterations: int, profile: bool, as_json: bool
) -> None:
    """Measure latency and throughput.

    With a GPU's build and no GPU it refuses, since the emulator is never a source of timings.
    """
    from mlcc.report.benchmark import measure, print_benchmark

    print_benchmark(measure(folder, inputs, iterations, profile=profile, target=target), as_json=as_json)
