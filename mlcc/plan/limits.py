"""Refuses a plan that no GPU could hold, or that its kernels could not count their way through."""

from __future__ import annotations

from collections.abc import Iterator

from mlcc.errors import ModelError
from mlcc.ir import index as ix
from mlcc.ir.types import MAX_STORED_BYTES
from mlcc.plan.kernels import Kernel, Plan
from mlcc.plan.problems import (
    AttentionProblem,
    DecodeAttention,
    Problem,
    Product,
    SequenceProblem,
    extent_of,
)

# Tiled kernels take their positions along each axis as C ints, and a last tile may hang over the end.
MAX_TILED_EXTENT = 2**31 - 2**16

_HINT = "lower the maximum of a --dim, or divide the work among several runs"


def check_limits(plan: Plan) -> None:
    for kernel in plan.kernels:
        if (size := max(buffer.most_bytes for buffer in kernel.buffers)) > MAX_STORED_BYTES:
            needed = f"at most {MAX_STORED_BYTES:,} bytes"
            message = f"{_name_of(kernel)} uses a tensor that is too large for a GPU's memory"
            raise ModelError(message, found=f"up to {size:,} bytes", needed=needed, hint=_HINT)

        for label, variable in _tiled_axes(kernel.problem):
            if (extent := ix.upper(extent_of(variable))) > MAX_TILED_EXTENT:
                found, needed = f"up to {extent:,} {label}", f"at most {MAX_TILED_EXTENT:,}"
                raise ModelError(f"{_name_of(kernel)} is too large", found=found, needed=needed, hint=_HINT)


def _name_of(kernel: Kernel) -> str:
    return f"the kernel for {kernel.origins[0]!r}" if kernel.origins else f"the kernel {kernel.name}"


def _tiled_axes(problem: Problem) -> Iterator[tuple[str, ix.Index]]:
    """Loop nests and row nests have none: they count in 64 bits when they must."""
    match problem:
        case Product():
            yield from (("matrices", problem.batch), ("rows", problem.row), ("columns", problem.column))
            yield "terms in each sum", problem.depth
        case AttentionProblem() | DecodeAttention():
            yield from (("heads", problem.batch), ("queries", problem.query), ("keys", problem.key))
        case SequenceProblem():
            yield from (("rows", problem.row), ("results in a row", problem.column))
            yield "elements in a row", problem.source
