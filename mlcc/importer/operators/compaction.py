"""Operators that keep the elements which a mask selects.

A running count of the mask gives the result's length, and each element of the result searches it for its source.
"""

from __future__ import annotations

import numpy as np

from mlcc.importer.agreement import assume_at_most
from mlcc.importer.lowering import Lowering, require
from mlcc.importer.masks import Mask, mask_of
from mlcc.importer.operators.indexing import gather
from mlcc.importer.registry import operator
from mlcc.importer.symbolic import choice
from mlcc.ir import Array, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis
from mlcc.ir.index import Dim, Index


def running_total(b: Lowering, counts: Node) -> Node:
    """The inclusive sums of a tensor's elements, as an int32 vector."""
    return b.add(ops.Scan("add", 0), b.cast(b.reshape(counts, [counts.type.elements]), DType.INT32))


def measured_total(b: Lowering, running: Node, most: Dim) -> Dim:
    """The last of the running totals, as a size."""
    if ix.upper(most) == 0:
        return 0
    return b.measured(b.take(running, b.constant(-1, DType.INT64), 0), most)


def owners(b: Lowering, running: Node, total: Dim) -> Node:
    """For each of the items that were counted, the position that counted it."""
    ordinals = b.generate([total], lambda item: sc.index_value(item + 1, DType.INT32))
    return b.add(ops.Search(), running, ordinals)


def _true_positions(b: Lowering, mask: Mask) -> Node:
    """The row-major positions at which the mask's source is not zero. Equal masks share them."""
    by_count = {positions.shape[0]: positions for positions in b.masks}
    if (count := b.steps.recall(mask.key)) is not None:
        return by_count[count]

    flat = b.cast(b.reshape(mask.source, [mask.source.type.elements]), DType.BOOL)
    running = running_total(b, flat)
    count = measured_total(b, running, flat.shape[0])
    positions = owners(b, running, count)
    if isinstance(ix.as_atom(count), ix.Size) and count not in by_count:  # The size then stands for this mask alone.
        b.masks[positions] = flat
        b.steps.remember(mask.key, count)
    return positions


def _coordinates(b: Lowering, x: Node) -> Node:
    """`[axis, element]`, for the elements that are not zero."""
    mask, shape = mask_of(x), x.shape or (1,)
    positions = _true_positions(b, mask)
    total = positions.shape[0] * mask.repeats
    if (bound := b.measurer.named_bound()) is not None:  # Another node may have read the size, with no such bound.
        assume_at_most(b, total, bound)

    def coordinate(axis: Index, position: Index, repeat: Index) -> sc.Scalar:
        index = ix.unflatten(position * mask.repeats + repeat, shape)
        return choice(axis, [sc.index_value(at) for at in index], DType.INT64)

    table = b.generate((len(shape), mask.source.type.elements, mask.repeats), coordinate)
    return b.reshape(b.take(table, positions, 1), (len(shape), total))


def _known_mask(b: Lowering, mask: Node) -> Array | None:
    if 0 in mask.shape:
        return np.zeros([ix.upper(extent) for extent in mask.shape], bool)
    if b.is_computed(mask) or not mask.type.is_static:
        return None
    is_fixed = not b.varies(mask) or all(isinstance(element, int) for element in b.dims(mask))
    return b.array(mask) if is_fixed else None


@operator("NonZero")
def non_zero(b: Lowering, x: Node) -> Node:
    match x.op:
        case ops.Generate(expression=sc.Literal(value=value)) if value and x.rank == 1:  # An `arange` before opset 11.
            return b.arange(x.shape[0], 1, 2)
    if (known := _known_mask(b, x)) is not None:
        return b.constant(np.array(np.nonzero(np.atleast_1d(known))), DType.INT64)
    return _coordinates(b, x)


@operator("Compress")
def compress(b: Lowering, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    require(condition.rank == 1, "the condition must be a vector")
    if axis is None:
        x, axis = b.reshape(x, [x.type.elements]), 0
    extent = x.shape[normalise_axis(axis, x.rank)]
    condition = b.slice(condition, 0, 0, ix.minimum(condition.shape[0], extent))
    return gather(b, x, b.pick(non_zero(b, condition), 0, 0), axis=axis)
