"""Gathers and scatters."""

from __future__ import annotations

from mlcc.errors import ShapeError
from mlcc.importer.agreement import may_be_zero
from mlcc.importer.lowering import Lowering, fixed, one_of, require
from mlcc.importer.operators.expert_loops import as_one_product
from mlcc.importer.operators.masked_assignment import as_where
from mlcc.importer.registry import operator
from mlcc.importer.symbolic import indicator
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis
from mlcc.ir.ops.base import replaced
from mlcc.ir.ops.indexing import Axes

_COMBINE = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}


@operator("Gather")
def gather(b: Lowering, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = normalise_axis(axis, x.rank)
    extent = x.shape[axis]
    if indices.array is not None and indices.array.size:
        low, high = int(indices.array.min()), int(indices.array.max())
        if high >= ix.upper(extent) or low < -ix.upper(extent):
            raise ShapeError(f"a constant index is out of range for a dimension of {extent}", found=f"{low} to {high}")
    if indices.type.elements == 1 and not b.is_data(indices) and (known := b.values.try_dims(indices)):
        position = known[0] + indicator(-1 - known[0]) * extent
        if all(map(ix.never_negative, sc.in_range(position, extent))):
            return b.unsqueeze(b.pick(x, axis, position), range(axis, axis + indices.rank))
    return b.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(b: Lowering, x: Node, indices: Node, *, axis: int = 0) -> Node:
    require(indices.rank == x.rank, "the data and the indices must have the same rank")
    return b.take_along(x, indices, axis)


def _coordinates(b: Lowering, indices: Node, rank: int) -> list[Node]:
    """One index tensor for each place along the last axis, with trailing axes up to `rank`."""
    trailing = range(indices.rank - 1, rank)
    depth = fixed(indices.shape[-1], "the last dimension of the indices")
    return [b.unsqueeze(b.pick(indices, -1, place), trailing) for place in range(depth)]


@operator("GatherND")
def gather_nd(b: Lowering, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    require(0 <= batch_dims < indices.rank, "batch_dims must be below the rank of the indices")
    depth = fixed(indices.shape[-1], "the last dimension of the indices")
    require(batch_dims + depth <= x.rank, "the indices address more axes than the data has")
    shape = (*indices.shape[:-1], *x.shape[batch_dims + depth :])
    axes = (*range(batch_dims), *[None] * depth, *range(indices.rank - 1, len(shape)))
    return b.add(ops.Gather(shape, axes), x, *_coordinates(b, indices, len(shape)))


def _scatter(b: Lowering, axes: Axes, reduction: str, x: Node, updates: Node, *indices: Node) -> Node:
    one_of(reduction, "reduction", *_COMBINE)
    scatter = ops.Scatter(axes, _COMBINE[reduction])
    if reduction != "mean":
        without_count = as_where(b, scatter, x, updates, indices) or as_one_product(b, scatter, x, (updates, *indices))
        return without_count or b.add(scatter, x, updates, *indices)
    wide = x.dtype.arithmetic if x.dtype.is_float else DType.UINT64 if x.dtype is DType.UINT64 else DType.INT64
    totals = b.add(scatter, b.cast(x, wide), b.cast(updates, wide), *indices)
    counts = b.add(scatter, b.full(x.shape, 1, wide), b.full(updates.shape, 1, wide), *indices)

    def mean(total: sc.Scalar, count: sc.Scalar) -> sc.Scalar:
        """Integers round down."""
        return total / count if wide.is_float else total / count - sc.cast(sc.call("remainder", total, count) < 0, wide)

    return b.cast(b.map(mean, totals, counts), x.dtype)


def _with_shape(b: Lowering, updates: Node, shape: ix.Shape, problem: str) -> Node:
    """Sizes that vary may still agree at run time."""
    pairs = zip(updates.shape, shape, strict=False)
    require(updates.rank == len(shape) and all(may_be_zero(own - wanted) for own, wanted in pairs), problem)
    return b.with_shape(updates, shape)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    b: Lowering, x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    updates = _with_shape(b, updates, indices.shape, "the indices and the updates must have the same shape")
    axes = tuple(None if position == normalise_axis(axis, x.rank) else position for position in range(x.rank))
    return _scatter(b, axes, reduction, x, updates, indices)


@operator("ScatterND")
def scatter_nd(b: Lowering, x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    require(indices.rank > 0, "the indices need at least one axis")
    depth = fixed(indices.shape[-1], "the last dimension of the indices")
    updates = _with_shape(b, updates, (*indices.shape[:-1], *x.shape[depth:]), "the shape of the updates does not fit")
    axes = (*[None] * depth, *range(indices.rank - 1, updates.rank))
    return _scatter(b, axes, reduction, x, updates, *_coordinates(b, indices, updates.rank))


@operator("TensorScatter")
def update_cache(
    b: Lowering, cache: Node, update: Node, write_indices: Node | None = None, *, axis: int = -2, mode: str = "linear"
) -> Node:
    """State is updated in place. Any other result is all written, so each element looks up whether it is new."""
    one_of(mode, "mode", "linear", "circular")
    axis = normalise_axis(axis, cache.rank)
    capacity, length = (sc.index_value(operand.shape[axis]) for operand in (cache, update))
    is_in_place = b.is_state(cache)
    place = b.arange((update if is_in_place else cache).shape[axis], axis, cache.rank)
    if write_indices is not None:
        place = b.call("add" if is_in_place else "subtract", place, b.along(write_indices, 0, cache.rank))
    if mode == "circular":
        place = b.map(lambda at: sc.call("remainder", sc.call("remainder", at, capacity) + capacity, capacity), place)
    if is_in_place:
        axes = tuple(None if other == axis else other for other in range(cache.rank))
        return b.add(
            ops.Scatter(axes), b.with_shape(cache, replaced(update.shape, axis, cache.shape[axis])), update, place
        )

    written = b.take_along(update, b.broadcast(place, cache.shape), axis)
    return b.map(lambda at, new, old: sc.where((at >= 0) & (at < length), new, old), place, written, cache)


@operator("OneHot")
def one_hot(b: Lowering, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    require(values.shape == (2,), "there must be two values")
    classes, axis = b.shape([b.dim(depth)])[0], normalise_axis(axis, indices.rank + 1)

    def formula(index: sc.Scalar, own: sc.Scalar, off: sc.Scalar, on: sc.Scalar) -> sc.Scalar:
        index = sc.cast(index, DType.INT64)
        return sc.where(sc.call("equal", sc.where(index < 0, index + sc.index_value(classes), index), own), on, off)

    operands = b.unsqueeze(indices, [axis]), b.arange(classes, axis, indices.rank + 1)
    return b.map(formula, *operands, b.pick(values, 0, 0), b.pick(values, 0, 1), dtype=values.dtype)


@operator("ReverseSequence")
def reverse_sequence(b: Lowering, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    require(x.rank >= 2 and {batch_axis, time_axis} == {0, 1}, "the batch and time axes must be 0 and 1")
    time = b.arange(x.shape[time_axis], time_axis, x.rank)
    lengths = b.along(b.cast(lengths, DType.INT64), batch_axis, x.rank)
    source = b.map(lambda step, length: sc.where(step < length, length - 1 - step, step), time, lengths)
    return b.take_along(x, b.broadcast(source, x.shape), time_axis)
