"""`mlcc run`."""

from __future__ import annotations

from pathlib import Path

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command


@click.command("run", cls=Command)
@parameters.folder
@parameters.inputs
@click.option("--outputs", metavar="OUT.npz", type=parameters.PATH, help="Write the outputs here, by name.")
@parameters.emulate
@parameters.member
@parameters.as_json
def command(
    folder: Path, inputs: Path | None, outputs: Path | None, emulate: bool, target: str | None, as_json: bool
) -> None:
    """Run a build once.

    With no GPU, a GPU's build runs on the emulator, and says so.
    """
    from mlcc.files import check_distinct, write_arrays
    from mlcc.report.runs import print_run
    from mlcc.runtime.ranks.environment import is_first_rank
    from mlcc.verify.inputs import feeds_for
    from mlcc.verify.running import run_build

    check_distinct(outputs, inputs)
    run = run_build(folder, feeds_for(folder, inputs), emulate=emulate, target=target)
    if outputs and is_first_rank():
        write_arrays(outputs, run.outputs)
    print_run(run, as_json=as_json)
