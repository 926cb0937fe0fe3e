"""Arguments and flags that several commands take."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from mlcc.options import Options, Precision, Split

Function = TypeVar("Function", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)  # Whoever opens it says what is wrong with it.

model = click.argument("model", metavar="MODEL.onnx", type=PATH)
folder = click.argument("folder", metavar="DIR", type=PATH)
inputs = click.option("--inputs", metavar="IN.npz", type=PATH, help="Input arrays by name. [default: seeded ones]")
emulate = click.option("--emulate", is_flag=True, help="Run on the emulator even if there is a GPU.")
member = click.option("-t", "--target", metavar="TARGET", help="One of the build's several targets, or gpu or cpu.")
records = click.option(
    "--records", metavar="FILE", type=PATH, multiple=True, help="Use the schedules that mlcc tune found. Repeatable."
)
plugins = click.option(
    "--plugin",
    "plugins",
    metavar="FILE.py",
    type=PATH,
    multiple=True,
    help="Run this file for its operators. Repeatable.",
)
wrt = click.option(
    "--wrt", metavar="PATTERN", multiple=True,
    help="The inputs and initializers to differentiate by, as a glob. Repeatable. [default: all trainable weights]",
)  # fmt: skip
memory = click.option(
    "--memory", metavar="BYTES",
    help="The most that the weights and the arena may take on a device, such as 8GiB. It recomputes and swaps.",
)  # fmt: skip
devices = click.option("--devices", metavar="N", type=int, default=1, help="Shard the model over this many.")
split = click.option(
    "--split", type=click.Choice([split.value for split in Split], case_sensitive=False), default=Split.AUTO.value,
    show_default=True, help="What the devices divide: the batch, each layer's tensors, or the layers.",
)  # fmt: skip
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")

# Each reaches its command as the keyword of `mlcc.compile` with the same name. A new one is a line here and a
# key of `mlcc.flags.Flags`.
_COMPILE_FLAGS = (
    click.option(
        "-t", "--target", metavar="TARGET", default="sm_90", show_default=True,
        help="sm_75, sm_80, sm_86, sm_87, sm_89, sm_90, sm_100, sm_103, sm_120, sm_121, or native to ask this "
        "machine's GPU; x86-64-v3, x86-64-v4, aarch64, or cpu for this machine's processor. compile takes several, "
        "as in sm_80,sm_90,cpu.",
    ),
    click.option(
        "--precision", type=click.Choice([precision.value for precision in Precision], case_sensitive=False),
        show_default="tf32 for a GPU, fp32 for a CPU",
        help="fp32 is strict, tf32 puts float32 products on tensor cores, fp16 and bf16 are mixed precision.",
    ),
    click.option(
        "--dim", "dims", metavar="NAME=N", multiple=True,
        help="Fix a named dimension, or keep it variable with NAME=MIN:USUAL:MAX. Repeatable.",
    ),
    click.option("--shape", "shapes", metavar="INPUT=1x3x224x224", multiple=True, help="Fix an input. Repeatable."),
    click.option(
        "--bound", "bounds", metavar="[TENSOR=]N", multiple=True,
        help="Cap the sizes and trip counts that depend on data: those of one tensor, or all. Repeatable.",
    ),
    click.option(
        "--from", "from_tensors", metavar="TENSOR", multiple=True,
        help="Make this tensor an input, and drop what computes it. Repeatable.",
    ),
    click.option(
        "--to", "to_tensors", metavar="TENSOR", multiple=True,
        help="Make this tensor an output, in place of the file's own. Repeatable.",
    ),
    click.option(
        "--state", metavar="INPUT=OUTPUT", multiple=True,
        help="Keep these in the context from run to run, as in 'past_key_values.*=present.*'. Repeatable.",
    ),
    click.option(
        "-O", "level", metavar="LEVEL", type=click.IntRange(0, 3), default=Options.level, show_default=True,
        help="-O0 makes one plain kernel per node; -O1 folds and fuses, -O2 adds a short search, -O3 a long one.",
    ),
    click.option("--freeze-initializers", is_flag=True, help="Treat inputs that have default values as constants."),
    click.option(
        "--keep-fp32", metavar="PATTERN", multiple=True,
        help="Keep in float32 the ONNX nodes whose names contain this, or match it as a glob. Repeatable.",
    ),
    click.option("--force-mutant", metavar="NAME", help="Apply a mutant from inspect --mutants, whatever it costs."),
    click.option(
        "--megakernel/--no-megakernel", default=None,
        help="Run the whole model as one persistent kernel. [default: only if tuning found that faster]",
    ),
    click.option(
        "--fuse-layers/--no-fuse-layers", default=None,
        help="Fuse kernels across layers wherever that can be done. [default: only where tuning found that faster]",
    ),
    click.option("--gradient-of", metavar="OUTPUT", help="Add an output NAME.grad for each tensor of --wrt."),
    wrt,
    memory,
    devices,
    split,
    plugins,
    click.option(
        "--library", "libraries", metavar="NAME", multiple=True,
        help="Let tuning choose a vendor's matrix products: blas on a CPU, or cublas on a GPU. Repeatable.",
    ),
    click.option("--refittable", is_flag=True, help="Assume nothing of the weights, so that refit takes any values."),
)  # fmt: skip


def compile_flags(function: Function) -> Function:
    """Adds the flags that decide what the compiler writes."""
    for flag in reversed(_COMPILE_FLAGS):
        function = flag(function)
    return function
