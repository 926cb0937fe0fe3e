"""Operators whose results follow from attributes and shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlcc.importer.intervals import interval_of
from mlcc.importer.lowering import Lowering, require
from mlcc.importer.registry import operator
from mlcc.importer.tensors import dtype_of
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc


@operator("Constant")
def constant(
    b: Lowering,
    *,
    value: Node | None = None,
    sparse_value: Node | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Node:
    given = [tensor for tensor in (value, sparse_value) if tensor is not None]
    given += [b.constant(floats, DType.FLOAT32) for floats in (value_float, value_floats) if floats is not None]
    given += [b.constant(ints, DType.INT64) for ints in (value_int, value_ints) if ints is not None]
    require(len(given) == 1, "a constant needs exactly one value")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(b: Lowering, shape: Node, *, value: Node | None = None) -> Node:
    if value is None:
        return b.full(b.shape(shape), 0, DType.FLOAT32)
    return b.full(b.shape(shape), b.array(value).item(), value.dtype)


@operator("Shape", narrow=True)
def shape_of(b: Lowering, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    dims = x.shape[start:end]
    return b.from_dims(dims, [len(dims)])


@operator("Size", narrow=True)
def size_of(b: Lowering, x: Node) -> Node:
    return b.from_dims([x.type.elements], [])


@operator("Range")
def range_of(b: Lowering, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    dtype, operands = start.dtype, (start, limit, delta)
    if any(b.is_computed(operand) or (dtype.is_float and b.varies(operand)) for operand in operands):
        return _computed_range(b, *(b.reshape(operand, ()) for operand in operands))
    if dtype.is_float:
        first, last, spacing = (b.array(operand).item() for operand in (start, limit, delta))
        require(spacing != 0, "the step is 0")
        quotient = (sc.literal(last, dtype) - first) / spacing  # Rounded as the file's own type rounds it.
        length = max(math.ceil(quotient.value), 0) if isinstance(quotient, sc.Literal) else 0
        return b.generate([length], lambda i: sc.index_value(i, dtype) * spacing + first, dtype)
    begin, end, step = (b.dim(operand) for operand in (start, limit, delta))
    require(ix.never_negative(step - 1) or ix.never_negative(-step - 1), "the step is 0, or may be")
    count = ix.maximum(
        ix.ceil_divide(end - begin, step) if ix.upper(step) > 0 else ix.ceil_divide(begin - end, -step), 0
    )
    if isinstance(begin, int) and isinstance(step, int) and abs(begin) + abs(step) * ix.upper(count) >= 2**31:
        return b.generate([count], lambda i: sc.index_value(i, dtype) * step + begin, dtype)  # Too big for an index.
    return b.generate([count], lambda i: sc.index_value(begin + i * step, dtype), dtype)


def _computed_range(b: Lowering, start: Node, limit: Node, delta: Node) -> Node:
    """Only the length has to be known to the host."""
    spacing = b.number(delta)
    require(spacing != 0, "the step is 0")

    def length(first: sc.Scalar, last: sc.Scalar, step: sc.Scalar) -> sc.Scalar:
        if first.dtype.is_float:
            return sc.cast(sc.call("ceil", (last - first) / step), DType.INT64)
        distance, step = sc.cast(last, DType.INT64) - sc.cast(first, DType.INT64), sc.cast(step, DType.INT64)
        return (distance + step - sc.call("sign", step)) / step

    # The plain form keeps its limit recognisable, so that other shapes made from it get the same size.
    is_plain = spacing == 1 and b.number(start) == 0 and limit.dtype.is_integer
    count = b.cast(limit, DType.INT64) if is_plain else b.map(length, start, limit, delta)
    if interval_of(count).low < 0:
        count = b.map(lambda number: sc.call("maximum", number, 0), count)

    steps = b.arange(b.measurer.bounded(count), dtype=start.dtype)
    return steps if is_plain else b.map(lambda i, first, step: i * step + first, steps, start, delta, dtype=start.dtype)


@operator("EyeLike")
def eye_like(b: Lowering, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    require(x.rank == 2, "the input must be a matrix")
    result = x.dtype if dtype is None else dtype_of(dtype)
    return b.generate(x.shape, lambda row, column: sc.cast(sc.holds(sc.in_range(column - row - k, 1)), result), result)
