"""`mlcc quantize`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command


@click.command("quantize", cls=Command)
@parameters.model
@click.option("-o", "--output", metavar="OUT.onnx", type=parameters.PATH, required=True, help="The file to write.")
@click.option(
    "--format", metavar="F", required=True,
    help="int8 or fp8 for weights and activations; w8, w4 or kmeans4 for weights only.",
)  # fmt: skip
@click.option(
    "--calibration", metavar="DATA", type=parameters.PATH,
    help="Samples of the inputs: an .npz file whose arrays have one more leading axis, or a folder with one a sample.",
)  # fmt: skip
@click.option("--method", metavar="M", help="How ranges are found: minmax, percentile, entropy or mse. [default: mse]")
@click.option(
    "--group", metavar="N",
    help="The weights that share a scale: N along the sum, channel or tensor. [default: 64 at 4 bits, or channel]",
)  # fmt: skip
@click.option(
    "--max-error", metavar="E", type=float,
    help="The relative L2 error that is allowed on DATA. The most sensitive layers stay wider until it holds.",
)  # fmt: skip
@click.option(
    "--bound", metavar="N", type=click.IntRange(min=1), default=4096, show_default=True,
    help="The most that sizes from data can be while calibrating.",
)  # fmt: skip
def command(model: Path, output: Path, format: str, **flags: Any) -> None:
    """Write a quantised copy of a model, as standard ONNX."""
    from mlcc.quantiser.api import quantize
    from mlcc.quantiser.display import print_report

    print_report(quantize(model, output, format, **flags))
