"""Refuses a plan that no device could hold, or that its kernels could not count their way through."""

from __future__ import annotations

from mlcc.errors import ModelError
from mlcc.ir import index as ix
from mlcc.ir.types import MAX_STORED_BYTES
from mlcc.plan.kernels import Kernel, Plan
from mlcc.problems import extent_of

# Tiled kernels take their positions along each axis as C ints, and a last tile may hang over the end.
MAX_TILED_EXTENT = 2**31 - 2**16

_HINT = "lower the maximum of a --dim, or divide the work among several runs"


def check_limits(plan: Plan) -> None:
    for kernel in plan.kernels:
        if (size := max(buffer.most_bytes for buffer in kernel.buffers)) > MAX_STORED_BYTES:
            needed = f"at most {MAX_STORED_BYTES:,} bytes"
            message = f"{_name_of(kernel)} uses a tensor that is too large for a GPU's memory"
            raise ModelError(message, found=f"up to {size:,} bytes", needed=needed, hint=_HINT)

        # A problem that is only its formulas has no inner loop, and counts in 64 bits when it must.
        inner = kernel.problem.inner_variables()
        for variable in (*kernel.problem.variables(), *inner) if inner else ():
            if (extent := ix.upper(extent_of(variable))) > MAX_TILED_EXTENT:
                found, needed = f"up to {extent:,} along its {variable} axis", f"at most {MAX_TILED_EXTENT:,}"
                raise ModelError(f"{_name_of(kernel)} is too large", found=found, needed=needed, hint=_HINT)


def _name_of(kernel: Kernel) -> str:
    return f"the kernel for {kernel.origins[0]!r}" if kernel.origins else f"the kernel {kernel.name}"
