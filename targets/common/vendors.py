"""What a vendor's matrix product can take."""

from __future__ import annotations

from mlcc.ir import index as ix
from mlcc.ir.index import Index
from mlcc.problems import Gemm, Operand, Strided, Weights, extent_of


def plain_matrices(problem: Gemm) -> tuple[Strided, ...]:
    """The two operands, if each is a matrix in memory whose lines do not overlap. Otherwise nothing."""
    if not problem.is_plain or problem.windows or problem.moments or problem.is_grouped:
        return ()
    left, right = _layout(problem, problem.left, problem.row), _layout(problem, problem.right, problem.column)
    return (left, right) if left and right else ()


def _layout(problem: Gemm, operand: Operand, outer: Index) -> Strided | None:
    layout, depth = operand.layout, extent_of(problem.depth)
    if isinstance(layout, Weights) and not layout.shared:
        start = problem.batch * extent_of(outer) * depth if layout.batched else 0
        return Strided(layout.buffer, start, depth, 1)
    if not isinstance(layout, Strided):
        return None
    line = extent_of(outer) if layout.is_transposed else depth
    return layout if ix.never_negative(layout.pitch - line) else None
