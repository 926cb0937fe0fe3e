"""`mlcc verify`."""

from __future__ import annotations

from pathlib import Path

import click

from mlcc.cli import parameters
from mlcc.cli.command import Command


@click.command("verify", cls=Command)
@parameters.model
@parameters.folder
@parameters.inputs
@parameters.emulate
@parameters.member
@parameters.plugins
@click.option("--per-kernel", is_flag=True, help="Also name the first kernel that diverges or overflows.")
def command(
    model: Path,
    folder: Path,
    inputs: Path | None,
    emulate: bool,
    target: str | None,
    plugins: tuple[Path, ...],
    per_kernel: bool,
) -> None:
    """Check a build's outputs against onnxruntime's, for each of its targets.

    Relative L2 error must be within 1e-4 for fp32, 1e-2 for tf32 and fp16, and 1e-1 for bf16.
    """
    from mlcc.report.checks import conclude, print_kernel_checks, print_outputs
    from mlcc.report.terminal import say
    from mlcc.verify.outputs import targets_to_verify, verify

    for own in (targets := targets_to_verify(folder, target)):
        if len(targets) > 1:
            say(f"{own}:", "bold")
        verification = verify(model, folder, inputs, emulate=emulate, target=own, plugins=plugins)
        print_outputs(verification)
        if per_kernel:
            from mlcc.verify.kernels import check_kernels

            print_kernel_checks(check_kernels(model, verification, plugins), verification)
        conclude(verification, per_kernel=per_kernel)
