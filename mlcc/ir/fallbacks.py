"""A fast value, with a slow sum that replaces it where it is NaN.

This is an ordinary `where`, so anything can evaluate it. Kernels know its form, and branch around the sum.
"""

from __future__ import annotations

from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Call, Reduction, Scalar


def with_fallback(fast: Scalar, slow: Scalar) -> Scalar:
    return sc.where(sc.call("is_nan", fast), slow, fast)


def split_fallback(node: Scalar) -> tuple[Scalar, Reduction] | None:
    """The fast value and the slow one, if the node chooses between such."""
    match node:
        case Call(name="where", arguments=(Call(name="is_nan", arguments=(tested,)), Reduction() as slow, fast)):
            return (fast, slow) if tested is fast else None
    return None


def without_fallbacks(root: Scalar) -> Scalar:
    """What is computed as long as there is no NaN."""
    if not any(map(split_fallback, sc.walk(root))):
        return root
    return sc.transform(root, lambda node: (split_fallback(node) or (node,))[0])
