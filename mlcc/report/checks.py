"""What `mlcc verify` prints."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlcc.errors import CheckError
from mlcc.options import Precision
from mlcc.report.terminal import print_table, say
from mlcc.report.units import counted, format_names, format_type
from mlcc.runtime.cpu import CPU_TARGETS
from mlcc.verify.comparison import Comparison
from mlcc.verify.outputs import Verification
from mlcc.verify.remedies import patterns_to_keep

if TYPE_CHECKING:
    from mlcc.verify.kernels import KernelCheck


def print_outputs(verification: Verification) -> None:
    """A row for each output."""
    rows = []
    for name, comparison in verification.comparisons.items():
        array = verification.outputs[name]
        bound = f"{comparison.bound:.0e}" if comparison.bound else "equal"
        result = "ok" if comparison.passed else f"FAILED: {comparison.fault}"
        rows.append((name, format_type(array.dtype, array.shape), _error(comparison), bound, result))

    print_table(["output", "type", ">error", ">bound", "result"], rows)
    for sizes in verification.also_passed:
        say(f"ok at {sizes}")


def print_kernel_checks(checks: Sequence[KernelCheck], verification: Verification) -> None:
    """A row for each tensor between kernels, then the first one that is wrong."""
    rows = map(_kernel_row, checks)
    print_table([">#", "kernel", "writes", ">largest", ">error", "result", "ONNX nodes"], rows, "Kernels", wordy=1)
    say()

    if failed := [check for check in checks if not check.passed]:
        _explain(failed[0], checks, is_rounded=verification.manifest["precision"] != Precision.FP32)
    elif verification.failures:
        say("Every kernel agrees with the optimised graph, so the difference arises before the kernels are made.")
        say("  try:    compiling again, in case the file has changed; then -O0 and --precision fp32, to bisect")
    else:
        say("Every kernel agrees with the optimised graph.")


def conclude(verification: Verification, *, per_kernel: bool) -> None:
    """Says that the outputs match, or raises the `CheckError` that says which do not."""
    device = "CPU" if verification.manifest["target"] in CPU_TARGETS else "GPU"
    how = f"{verification.manifest['precision']}, on the {'emulator' if verification.emulated else device}"
    if verification.sizes and verification.failures:
        how += f", at {verification.sizes}"

    total = counted(len(verification.comparisons), "output")
    if failures := verification.failures:
        raise CheckError(
            f"{len(failures)} of {total} failed the comparison with {verification.source} ({how})",
            found=f"{failures[0]!r}: {verification.comparisons[failures[0]].fault}",
            hint="" if per_kernel else "mlcc verify --per-kernel names the first kernel that goes wrong",
        )
    say(f"passed: {total} within bounds of {verification.source}'s ({how})", "green")


def _kernel_row(check: KernelCheck) -> tuple[object, ...]:
    result = "ok" if check.passed else "OVERFLOWS" if check.overflows else "DIVERGES"
    figures = f"{check.largest:.3g}", _error(check.comparison)
    return check.launch, check.kernel.name, check.node.type, *figures, result, _last_names(check)


def _explain(first: KernelCheck, checks: Sequence[KernelCheck], *, is_rounded: bool) -> None:
    verb = "overflows" if first.overflows else "diverges"
    say(f"The first kernel that {verb} is #{first.launch}, {first.kernel.name}.", "bold red")
    say(f"  nodes:  {', '.join(first.kernel.origins)}")
    if first.overflows:
        say(f"  found:  values up to {first.largest:.6g}, and {first.node.dtype} ends at {first.limit:.6g}")
    else:
        say(f"  found:  {first.comparison.fault}")

    if is_rounded and (patterns := patterns_to_keep(first, checks)):
        say("  try:    " + " ".join(f"--keep-fp32 {shlex.quote(pattern)}" for pattern in patterns))


def _last_names(check: KernelCheck) -> str:
    """The node that makes the tensor, and how many others the kernel has."""
    return format_names(list(dict.fromkeys([*check.node.origins[-1:], *reversed(check.kernel.origins)])), 1)


def _error(comparison: Comparison) -> str:
    return "-" if comparison.error is None else f"{comparison.error:.1e}"
