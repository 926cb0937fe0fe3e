"""Reductions, running sums, softmax and selection by rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from mlcc.importer.agreement import assume_at_most
from mlcc.importer.lowering import Ints, Lowering, require
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis

Reducer = Callable[[Lowering, Node, Sequence[int]], Node]


def _as_float(b: Lowering, x: Node) -> Node:
    return x if x.dtype.is_float else b.cast(x, DType.FLOAT64)


def sum_of_squares(b: Lowering, x: Node, axes: Sequence[int]) -> Node:
    return b.reduce("add", b.wide(lambda value: value * value, x), axes)


def _log_sum_exp(b: Lowering, x: Node, axes: Sequence[int]) -> Node:
    x = _as_float(b, x)
    shift = b.map(lambda top: sc.where(sc.call("abs", top) < math.inf, top, 0), b.reduce("maximum", x, axes))
    powers = b.wide(lambda value, top: sc.call("exp", value - top), x, shift)
    return b.map(lambda total, top: sc.call("log", total) + top, b.reduce("add", powers, axes), shift)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda b, x, axes: b.reduce("add", b.call("abs", x), axes),
    "ReduceL2": lambda b, x, axes: b.call("sqrt", sum_of_squares(b, _as_float(b, x), axes)),
    "ReduceLogSum": lambda b, x, axes: b.call("log", b.reduce("add", _as_float(b, x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda b, x, axes: b.reduce("maximum", x, axes),
    "ReduceMean": Lowering.mean,
    "ReduceMin": lambda b, x, axes: b.reduce("minimum", x, axes),
    "ReduceProd": lambda b, x, axes: b.reduce("multiply", x, axes),
    "ReduceSum": lambda b, x, axes: b.reduce("add", x, axes),
    "ReduceSumSquare": sum_of_squares,
}


def _reduce(
    reducer: Reducer, b: Lowering, x: Node, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Node:
    listed = sorted({normalise_axis(axis, x.rank) for axis in b.ints(axes)})
    if not listed and not noop_with_empty_axes:
        listed = list(range(x.rank))
    if not listed:  # Squares and logarithms still apply, so reduce over an axis of size 1.
        return b.squeeze(b.cast(reducer(b, b.unsqueeze(x, [0]), [0]), x.dtype), [0])
    result = b.cast(reducer(b, x, listed), x.dtype)
    return result if keepdims else b.squeeze(result, listed)


for _op_type, _reducer in _REDUCERS.items():
    operator(_op_type)(partial(_reduce, _reducer))


def position_of_extreme(b: Lowering, combine: str, x: Node, axis: int, last: bool = False) -> Node:
    """The first or last position of the `maximum` or `minimum`. As in NumPy, a NaN is both."""
    extent = sc.index_value(x.shape[axis], DType.INT32)

    def candidate(value: sc.Scalar, best: sc.Scalar, position: sc.Scalar) -> sc.Scalar:
        found = sc.call("equal", value, best)
        if value.dtype.is_float:
            found |= sc.call("is_nan", value)
        return sc.where(found, position, 0 if last else extent - 1)

    candidates = b.map(candidate, x, b.reduce(combine, x, [axis]), b.arange(x.shape[axis], axis, x.rank, DType.INT32))
    return b.cast(b.reduce("maximum" if last else "minimum", candidates, [axis]), DType.INT64)


def _arg(combine: str, b: Lowering, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    axis = normalise_axis(axis, x.rank)
    require(x.shape[axis] != 0, "the axis is empty")
    position = position_of_extreme(b, combine, x, axis, bool(select_last_index))
    return position if keepdims else b.squeeze(position, [axis])


operator("ArgMax")(partial(_arg, "maximum"))
operator("ArgMin")(partial(_arg, "minimum"))


@operator("TopK")
def top_k(b: Lowering, x: Node, k: Node | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    axis = normalise_axis(axis, x.rank)
    count = b.measured(k, x.shape[axis]) if isinstance(k, Node) and b.is_computed(k) else b.dim(k)
    require(ix.upper(count) >= 0 and ix.upper(x.shape[axis] - count) >= 0, f"k is {count}, which the axis cannot have")
    assume_at_most(b, count, x.shape[axis])
    positions = b.add(ops.Sort(axis, count, bool(largest)), x)
    return [b.take_along(x, positions, axis), positions]


def _running(combine: str, b: Lowering, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    along = normalise_axis(b.integer(axis), x.rank)
    x = b.flip(x, along) if reverse else x
    if exclusive:
        pads = [(1, -1) if position == along else (0, 0) for position in range(x.rank)]
        x = b.pad(x, pads, int(combine == "multiply"))
    result = b.add(ops.Scan(combine, along), x)
    return b.flip(result, along) if reverse else result


operator("CumSum")(partial(_running, "add"))
operator("CumProd")(partial(_running, "multiply"))


def _softmax_axes(b: Lowering, x: Node, axis: int | None) -> Sequence[int]:
    """Before opset 13, the input is seen as a matrix whose rows start at `axis`."""
    if b.opset < 13:
        return range(normalise_axis(min(1, x.rank - 1) if axis is None else axis, x.rank), x.rank)
    return [normalise_axis(-1 if axis is None else axis, x.rank)]


@operator("Softmax")
def softmax(b: Lowering, x: Node, *, axis: int | None = None) -> Node:
    return b.softmax(x, _softmax_axes(b, x, axis))


@operator("LogSoftmax")
def log_softmax(b: Lowering, x: Node, *, axis: int | None = None) -> Node:
    """The largest term of the sum is exactly 1. Leaving it out keeps log-probabilities near 0 accurate."""
    axes = _softmax_axes(b, x, axis)
    shifted = b.wide(lambda value, top: value - top, x, b.reduce("maximum", x, axes))
    ties = b.map(lambda value: sc.cast(sc.call("equal", value, 0), value.dtype), shifted)
    others = b.map(lambda value, tie: sc.call("exp", value) - tie, shifted, ties)
    sums = b.reduce("add", others, axes), b.reduce("add", ties, axes)
    return b.map(lambda value, rest, count: value - sc.call("log1p", count - 1 + rest), shifted, *sums, dtype=x.dtype)


@operator("Hardmax")
def hardmax(b: Lowering, x: Node, *, axis: int | None = None) -> Node:
    first, last = (axes := _softmax_axes(b, x, axis))[0], axes[-1] + 1
    rows = b.reshape(x, (*x.shape[:first], ix.product(x.shape[first:last]), *x.shape[last:]))
    own = b.arange(rows.shape[first], first, rows.rank)
    return b.reshape(b.cast(b.call("equal", position_of_extreme(b, "maximum", rows, first), own), x.dtype), x.shape)
