"""Operators that rearrange elements. All but concatenation are views."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from mlcc.importer.agreement import assume_equal, may_be_zero
from mlcc.importer.limits import check_node_count
from mlcc.importer.lowering import Float, Ints, Lowering, one_of, require
from mlcc.importer.operators import computed_movement as computed
from mlcc.importer.registry import operator
from mlcc.importer.symbolic import indicator
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis
from mlcc.ir.index import Dim, Index


@operator("Reshape")
def reshape(b: Lowering, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    dims = computed.reshape_dims(b, x, shape, bool(allowzero)) if b.is_computed(shape) else b.dims(shape)
    if not allowzero:
        require(0 not in dims[x.rank :], f"the shape {dims} copies a dimension that the input does not have")
        dims = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
    require(dims.count(-1) <= 1 and all(ix.upper(dim) >= -1 for dim in dims), f"the shape {dims} is not valid")
    if -1 in dims:
        dims[dims.index(-1)] = x.type.elements // -ix.product(dims)
    return b.reshape(x, dims)


@operator("Flatten")
def flatten(b: Lowering, x: Node, *, axis: int = 1) -> Node:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range")
    return b.reshape(x, (ix.product(x.shape[:axis]), ix.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(b: Lowering, x: Node, axes: Ints | None = None) -> Node:
    listed = [] if axes is None else b.axes(axes, x.rank)
    if not listed:
        listed = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    require(all(may_be_zero(x.shape[axis] - 1) for axis in listed), f"the axes {listed} do not all have size 1")
    return b.squeeze(b.with_shape(x, [1 if axis in listed else dim for axis, dim in enumerate(x.shape)]), listed)


@operator("Unsqueeze")
def unsqueeze(b: Lowering, x: Node, axes: Ints) -> Node:
    return b.unsqueeze(x, b.ints(axes))


@operator("Transpose")
def transpose(b: Lowering, x: Node, *, perm: Sequence[int] | None = None) -> Node:
    return b.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(b: Lowering, x: Node, shape: Node) -> Node:
    return b.broadcast(x, computed.expand_dims(b, x, shape) if b.is_computed(shape) else b.shape(shape))


@operator("Tile")
def tile(b: Lowering, x: Node, repeats: Node) -> Node:
    times = b.shape(repeats)
    require(len(times) == x.rank, "there must be one repeat count for each axis")
    shape = [extent * count for extent, count in zip(x.shape, times, strict=True)]
    return b.view(x, shape, lambda *index: (position % extent for position, extent in zip(index, x.shape, strict=True)))


@operator("Concat")
def concat(b: Lowering, *parts: Node, axis: int) -> Node:
    # Exporters write an empty cache as a tensor of shape [0], whatever the rank of the other parts.
    kept = [part for part in parts if part.shape != (0,)] or parts
    return b.concat(kept, normalise_axis(axis, kept[0].rank))


@operator("Split")
def split(b: Lowering, x: Node, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Node]:
    extent, count = x.shape[normalise_axis(axis, x.rank)], len(b.wanted)
    if split is not None and (split.type.elements if isinstance(split, Node) else len(split)) != 0:
        parts = cut_whole(b, x, axis, split)
        require(len(parts) == count, f"there are {len(parts)} lengths for {count} outputs")
        return parts

    require(num_outputs in (0, count), f"num_outputs is {num_outputs} but the node has {count} outputs")
    most = ix.ceil_divide(extent, count)
    return cut(b, x, axis, [ix.maximum(ix.minimum(most, extent - most * part), 0) for part in range(count)])


def cut_whole(b: Lowering, x: Node, axis: int, operand: Ints) -> list[Node]:
    """Slices of the given lengths, which must cover the axis."""
    extent = x.shape[axis]
    lengths = [b.measured(each, extent) for each in b.elements(operand)] if b.is_computed(operand) else b.shape(operand)
    require(may_be_zero(ix.total(lengths) - extent), f"the lengths {lengths} do not add up to the dimension {extent}")
    assume_equal(b, ix.total(lengths), extent)
    return cut(b, x, axis, lengths)


def cut(b: Lowering, x: Node, axis: int, lengths: Sequence[Dim]) -> list[Node]:
    """Consecutive slices."""
    check_node_count(len(lengths))
    starts = itertools.accumulate(lengths, initial=0)
    return [b.slice(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@operator("Slice")
def slice_of(
    b: Lowering, x: Node, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Node | None = None
) -> Node:
    firsts = _operands(b, starts)
    lasts, strides = _operands(b, ends), [1] * len(firsts) if steps is None else _operands(b, steps)
    listed = b.axes(range(len(firsts)) if axes is None else axes, x.rank)
    require(len(firsts) == len(lasts) == len(listed) == len(strides), "starts, ends, axes and steps differ in length")
    require(0 not in strides, "a step is 0")

    for axis, first, last, step in zip(listed, firsts, lasts, strides, strict=True):
        if isinstance(first, Node) or isinstance(last, Node) or not isinstance(step, int):
            x = computed.slice_axis(b, x, axis, _as_tensors(b, first, last, step))
            continue

        extent = x.shape[axis]
        direction = _forwards if step > 0 else _backwards
        start, distance = direction(_wrapped(first, extent), _wrapped(last, extent), extent)
        step = max(-ix.upper(extent) - 1, min(step, ix.upper(extent) + 1))  # A huge step would overflow an index.
        x = b.slice(x, axis, start, ix.maximum(ix.ceil_divide(distance, abs(step)), 0), step)
    return x


def _operands(b: Lowering, operand: Ints) -> Sequence[Dim | Node]:
    """Each element as a size if the host knows it, and otherwise as a scalar tensor."""
    if not b.is_computed(operand):
        return b.dims(operand)
    return [element if (dim := b.measurer.known(element)) is None else dim for element in b.elements(operand)]


def _as_tensors(b: Lowering, *operands: Dim | Node) -> list[Node]:
    return [operand if isinstance(operand, Node) else b.from_dims([operand], []) for operand in operands]


def _wrapped(bound: Dim, extent: Dim) -> Dim:
    """A negative bound of a slice counts from the end."""
    return bound + indicator(-1 - bound) * extent


def _forwards(first: Dim, last: Dim, extent: Dim) -> tuple[Dim, Dim]:
    """Where a slice starts, and how far it reaches, which is negative if it is empty."""
    # This is min(last, extent) - max(first, 0). As one minimum it mentions the extent once if the bounds are fixed.
    distance = functools.reduce(ix.minimum, (last - first, extent - first, last, extent))
    return ix.minimum(ix.maximum(first, 0), ix.upper(extent)), distance


def _backwards(first: Dim, last: Dim, extent: Dim) -> tuple[Dim, Dim]:
    """The same for a negative step."""
    start = ix.minimum(ix.maximum(first, 0), extent - 1)
    return start, start - ix.minimum(ix.maximum(last, -1), extent - 1)


@operator("Pad")
def pad(
    b: Lowering, x: Node, pads: Ints, value: Float | None = None, axes: Node | None = None, *, mode: str = "constant"
) -> Node:
    one_of(mode, "mode", "constant", "reflect", "edge", "wrap")
    listed, amounts = b.axes(range(x.rank) if axes is None else axes, x.rank), _operands(b, pads)
    require(len(amounts) == 2 * len(listed), f"there are {len(amounts)} pads for {len(listed)} axes")
    if value is None or (isinstance(value, Node) and value.type.elements == 0):
        value = 0

    pairs: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, before, after in zip(listed, amounts[: len(listed)], amounts[len(listed) :], strict=True):
        if isinstance(before, Node) or isinstance(after, Node):
            scalar = b.reshape(b.operand(value, x.dtype), ())
            x = computed.pad_axis(b, x, axis, _as_tensors(b, before, after), mode, scalar)
        else:
            pairs[axis] = before, after

    if mode != "constant":
        return _pad_from_inside(b, x, pairs, mode)
    if (fill := b.number(value)) is not None:
        return b.pad(x, pairs, fill)
    inside = b.pad(b.full(x.shape, True, DType.BOOL), pairs, False)
    return b.map(sc.where, inside, b.pad(x, pairs), b.reshape(b.operand(value, x.dtype), ()))


def _pad_from_inside(b: Lowering, x: Node, pads: Sequence[tuple[Dim, Dim]], mode: str) -> Node:
    x = b.pad(x, [(ix.minimum(before, 0), ix.minimum(after, 0)) for before, after in pads])
    pads = [(ix.maximum(before, 0), ix.maximum(after, 0)) for before, after in pads]

    def source(index: Index, extent: Dim, before: Dim, after: Dim) -> Index:
        place, last = index - before, extent - 1
        if before == 0 and after == 0:
            return place
        require(extent != 0, f"an empty axis cannot be padded in {mode} mode")
        if mode == "edge":
            return ix.minimum(ix.maximum(place, 0), last)
        if mode == "wrap":
            return place % extent
        reflects_once = ix.never_negative(last - before) and ix.never_negative(last - after)
        place = ix.maximum(place, -place) if reflects_once else place % (2 * last)
        return ix.minimum(place, 2 * last - place)

    shape = [before + extent + after for extent, (before, after) in zip(x.shape, pads, strict=True)]
    return b.view(x, shape, lambda *index: (source(at, x.shape[axis], *pads[axis]) for axis, at in enumerate(index)))


@operator("DepthToSpace")
def depth_to_space(b: Lowering, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    one_of(mode, "mode", "DCR", "CRD")
    batch, channels, height, width = x.shape
    require(blocksize > 0 and ix.divides(blocksize**2, channels), "the blocks do not divide the channels")
    depth = channels // blocksize**2

    def source(image: Index, channel: Index, row: Index, column: Index) -> tuple[Index, ...]:
        within = row % blocksize * blocksize + column % blocksize
        packed = within * depth + channel if mode == "DCR" else channel * blocksize**2 + within
        return image, packed, row // blocksize, column // blocksize

    return b.view(x, (batch, depth, height * blocksize, width * blocksize), source)


@operator("SpaceToDepth")
def space_to_depth(b: Lowering, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    one_of(mode, "mode", "DCR", "CRD")
    batch, channels, height, width = x.shape
    require(blocksize > 0, "the block size must be positive")
    rows, columns = height // blocksize, width // blocksize
    blocks = b.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    packed = b.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(packed, (batch, channels * blocksize**2, rows, columns))


@operator("Trilu")
def triangle(b: Lowering, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    require(x.rank >= 2, "the input must be a matrix or a stack of them")
    sign = 1 if upper else -1
    if k is not None and b.is_data(k):
        diagonal = b.generate(x.shape[-2:], lambda row, column: sc.index_value(column - row))
        kept = b.map(lambda own, limit: own >= limit if upper else own <= limit, diagonal, b.reshape(k, ()))
    else:
        offset = 0 if k is None else ix.maximum(-x.shape[-2], ix.minimum(b.dim(k), x.shape[-1]))
        kept = b.generate(x.shape[-2:], lambda row, column: sc.holds([sign * (column - row - offset)]))
    return b.map(lambda keep, value: sc.where(keep, value, 0), kept, x)
