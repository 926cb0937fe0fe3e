"""`mlcc train`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command
from mlcc.options import Precision


@click.command("train", cls=Command)
@parameters.model
@click.option("--data", metavar="DATA", type=parameters.PATH, required=True, help="An .npz of the inputs and labels.")
@click.option("-o", "--output", metavar="TRAINED.onnx", type=parameters.PATH, required=True, help="The file to write.")
@click.option("-t", "--target", metavar="TARGET", default="cpu", show_default=True, help="As for compile.")
@click.option("--precision", type=click.Choice([x.value for x in Precision], case_sensitive=False), help="Likewise.")
@click.option("--loss", metavar="L", help="cross-entropy, mse, or a scalar output. [default: cross-entropy]")
@click.option("--optimizer", metavar="sgd|adam", help="SGD with momentum, or AdamW. [default: adam]")
@click.option("--rate", metavar="R", type=float, help="The learning rate. [default: 0.001]")
@click.option("--momentum", metavar="M", type=float, help="[default: 0.9]")
@click.option("--weight-decay", metavar="D", type=float, help="[default: 0.01 for adam, 0 for sgd]")
@click.option("--clip", metavar="NORM", type=float, help="The most that the norm of all gradients may be.")
@click.option("--epochs", metavar="N", type=int, help="[default: 1]")
@click.option("--batch", metavar="N", type=int, help="The rows of one update. [default: 32]")
@click.option("--micro-batch", metavar="N", type=int, help="Sum a batch's gradients over runs of this many rows.")
@click.option("--seed", metavar="N", type=int, help="For the order of the rows, and dropout. [default: 0]")
@click.option("--keep-build", "folder", metavar="DIR", type=parameters.PATH, help="Keep the step's library here.")
@parameters.wrt
@parameters.memory
@parameters.devices
@parameters.split
@parameters.plugins
def command(model: Path, data: Path, output: Path, **flags: Any) -> None:
    """Train a model, and write it with its new weights.

    After Ctrl-C or a kill, the same command goes on from its last checkpoint.
    """
    from mlcc.report.terminal import say
    from mlcc.training import train

    losses = train(model, data, output, **{name: value for name, value in flags.items() if value is not None})
    say(f"{output}: the last epoch's loss was {losses[-1]:.4g}" if losses else f"{output}: no step was left to take")
