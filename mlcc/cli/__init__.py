"""The command line. Each command imports what it needs only when it runs, which keeps `mlcc --help` instant."""

from __future__ import annotations

import click

from mlcc import __version__
from mlcc.cli import bench, compile, generate, inspect, quantize, refit, run, train, tune, verify
from mlcc.cli.command import debug_flag


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}, params=[debug_flag()])
@click.version_option(__version__, prog_name="mlcc")
def main() -> None:
    """Compile ONNX models into self-contained libraries, for NVIDIA GPUs and for CPUs.

    \b
    Exit status: 0 success, 1 a failed check, 2 bad usage or input, 3 toolchain or GPU trouble.
    """


for module in (compile, refit, run, generate, verify, bench, tune, quantize, train, inspect):
    main.add_command(module.command)
