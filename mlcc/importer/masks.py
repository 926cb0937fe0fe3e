"""Recognises one mask under the spellings that exporters give it, so that all of them share one size."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim

_DEEPEST = 6  # Nodes that two masks are compared through. Below that they must be the same node.


class Mask(NamedTuple):
    """In row-major order, a tensor is zero where `source` is, with each element of that `repeats` times over."""

    source: Node
    repeats: Dim = 1

    @property
    def key(self) -> Hashable:
        """Equal for sources that are computed alike."""
        return Mask, _structure(self.source, _DEEPEST)


def mask_of(x: Node) -> Mask:
    """Looks through reshapes, broadcasts along the last axes, and casts to and from bool."""
    repeats: Dim = 1
    while (times := 1 if _is_cast(x) and DType.BOOL in (x.dtype, x.inputs[0].dtype) else _repeats(x)) is not None:
        x, repeats = x.inputs[0], repeats * times
    return Mask(x, repeats)


def counted_mask(total: Node) -> Mask | None:
    """The mask, if the node is the number of its true elements."""
    match total:
        case Node(op=ops.Reduce(combine="add"), inputs=(ones,)) if total.type.elements == 1:
            never_wraps = ones.dtype in (DType.INT32, DType.INT64)
            return mask_of(ones) if never_wraps and _is_cast(ones) and ones.inputs[0].dtype is DType.BOOL else None
    return None


def _is_cast(x: Node) -> bool:
    if not isinstance(x.op, ops.Elementwise) or len(x.inputs) > 1:
        return False
    return x.op.expression is sc.cast(sc.argument(0, x.inputs[0].dtype), x.dtype)


def _repeats(x: Node) -> Dim | None:
    """How many times in a row a view has each element of its input, if that is all it does."""
    if not isinstance(x.op, ops.View) or x.op.conditions:
        return None
    source, axes = x.inputs[0], ix.axes_of(x.shape)
    position = ix.flatten(x.op.indices, source.shape)
    for rank in reversed(range(x.rank + 1)):
        leading = x.shape[:rank]
        if ix.product(leading) == source.type.elements and ix.flatten(axes[:rank], leading) == position:
            return ix.product(x.shape[rank:])
    return None


def _structure(x: Node, depth: int) -> Hashable:
    if isinstance(x.op, ops.Constant) and x.op.array.size == 1:
        return x.op.digest
    if isinstance(x.op, ops.Stored) or not depth:
        return x
    return x.op, x.type, *(_structure(operand, depth - 1) for operand in x.inputs)
