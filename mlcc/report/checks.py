"""What `mlcc verify` prints."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlcc.errors import CheckError
from mlcc.report.terminal import print_table, say
from mlcc.report.units import counted, format_names, format_type
from mlcc.verify.comparison import Comparison
from mlcc.verify.outputs import Verdict

if TYPE_CHECKING:
    from mlcc.verify.kernels import KernelCheck


def print_outputs(verdict: Verdict) -> None:
    """A row for each output."""
    rows = [
        (name, format_type(array.dtype, array.shape), _error(one), f"{one.bound:.0e}" if one.bound else "equal",
         "ok" if one.passed else f"FAILED: {one.fault}")
        for (name, one), array in zip(verdict.comparisons.items(), verdict.outputs.values(), strict=True)
    ]  # fmt: skip
    print_table(["output", "type", ">error", ">bound", "result"], rows)
    for sizes in verdict.also_passed:
        say(f"ok at {sizes}")


def print_kernel_checks(checks: Sequence[KernelCheck], verdict: Verdict) -> None:
    """A row for each tensor between kernels, then the first one that is wrong."""
    rows = [
        (one.launch, one.kernel.name, one.node.type, f"{one.largest:.3g}", _error(one.comparison),
         "ok" if one.passed else "OVERFLOWS" if one.overflows else "DIVERGES", _last_names(one))
        for one in checks
    ]  # fmt: skip
    print_table([">#", "kernel", "writes", ">largest", ">error", "result", "ONNX nodes"], rows, "Kernels", wordy=1)
    say()
    if first := next((one for one in checks if not one.passed), None):
        _explain(first, checks)
    elif verdict.failures:
        say("Every kernel agrees with the optimised graph, so the difference arises before the kernels are made.")
        say("  try:    compiling again, in case the file has changed; then -O0 and --precision fp32, to bisect")
    else:
        say("Every kernel agrees with the optimised graph.")


def conclude(verdict: Verdict, *, per_kernel: bool) -> None:
    """Says that the outputs match, or raises the `CheckError` that says which do not."""
    how = f"{verdict.manifest['precision']}, on the {'emulator' if verdict.emulated else 'GPU'}"
    if verdict.sizes and verdict.failures:
        how += f", at {verdict.sizes}"
    total = counted(len(verdict.comparisons), "output")
    if failures := verdict.failures:
        raise CheckError(
            f"{len(failures)} of {total} failed the comparison with onnxruntime ({how})",
            found=f"{failures[0]!r}: {verdict.comparisons[failures[0]].fault}",
            hint="" if per_kernel else "mlcc verify --per-kernel names the first kernel that goes wrong",
        )
    say(f"passed: {total} within bounds of onnxruntime's ({how})", "green")


def _explain(first: KernelCheck, checks: Sequence[KernelCheck]) -> None:
    verb = "overflows" if first.overflows else "diverges"
    say(f"The first kernel that {verb} is #{first.launch}, {first.kernel.name}.", "bold red")
    say(f"  nodes:  {', '.join(first.kernel.origins)}")
    if first.overflows:
        say(f"  found:  values up to {first.largest:.6g}, and {first.node.dtype} ends at {first.limit:.6g}")
    else:
        say(f"  found:  {first.comparison.fault}")
    # Overflow is judged by the right values, so one run finds every tensor that has it.
    culprits = [one for one in checks if one.overflows] if first.overflows else [first]
    if names := dict.fromkeys(name for one in culprits for name in one.remedy):
        say("  try:    " + " ".join(f"--keep-fp32 {shlex.quote(name)}" for name in names))


def _last_names(check: KernelCheck) -> str:
    """The node that makes the tensor, and how many others the kernel has."""
    return format_names(list(dict.fromkeys([*check.node.origins[-1:], *reversed(check.kernel.origins)])), 1)


def _error(comparison: Comparison) -> str:
    return "-" if comparison.error is None else f"{comparison.error:.1e}"
