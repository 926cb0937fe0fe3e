"""Unique. Sorting brings equal elements together, and each such group is one element of the result."""

from __future__ import annotations

from mlcc.importer.lowering import Lowering, one_of
from mlcc.importer.operators.compaction import measured_total, owners, running_total
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis
from mlcc.ir.ops.reductions import precedes


@operator("Unique")
def unique(b: Lowering, x: Node, *, axis: int | None = None, sorted: int = 1) -> list[Node]:
    one_of(sorted, "sorted", 0, 1)
    if axis is None:
        x, axis = b.reshape(x, [x.type.elements]), 0
    keys = _keys_of_slices(b, x, normalise_axis(axis, x.rank))
    (length,) = keys.shape

    in_order, order = _sort_rows(b, keys)
    groups = running_total(b, _starts_group(b, in_order))  # Numbered from 1, in sorted order.
    starts = b.add(ops.Search(), in_order, keys)  # For each element, where its group starts in sorted order.
    if sorted:
        own_starts = owners(b, groups, measured_total(b, groups, length))
        firsts, numbers = b.take(order, own_starts, 0), b.take(groups, starts, 0)
    else:
        earliest = b.take(order, starts, 0)
        seen = running_total(b, b.call("equal", earliest, b.arange(length)))
        firsts, numbers = owners(b, seen, measured_total(b, seen, length)), b.take(seen, earliest, 0)
        own_starts = b.take(starts, firsts, 0)

    ends = b.add(ops.Search(), groups, b.map(lambda group: group + 1, b.take(groups, own_starts, 0)))
    inverse, counts = b.map(lambda number: number - 1, numbers), b.call("subtract", ends, own_starts)
    return [b.take(x, firsts, axis), *(b.cast(result, DType.INT64) for result in (firsts, inverse, counts))]


def _sort_rows(b: Lowering, x: Node) -> tuple[Node, Node]:
    """The last axis in ascending order, and the position that each element had."""
    order = b.add(ops.Sort(x.rank - 1, x.shape[-1], False), x)
    return b.take_along(x, order, -1), order


def _starts_group(b: Lowering, in_order: Node) -> Node:
    previous = b.view(in_order, in_order.shape, lambda place: [ix.maximum(place - 1, 0)])
    is_first = b.generate(in_order.shape, lambda place: sc.holds([-place]))
    return b.map(lambda first, before, own: first | precedes(before, own), is_first, previous, in_order)


def _keys_of_slices(b: Lowering, x: Node, axis: int) -> Node:
    """A vector that orders as the slices along the axis do, element by element.

    Each round replaces every column by its ranks, and joins the ranks of two columns into one number.
    """
    length = x.shape[axis]
    width = ix.product(extent for other, extent in enumerate(x.shape) if other != axis)
    columns = b.reshape(b.move_axis(x, axis, -1), (width, length))
    base = sc.index_value(length)

    while ix.upper(columns.shape[0]) > 1:
        ranks = b.cast(b.add(ops.Search(), _sort_rows(b, columns)[0], columns), DType.INT64)
        pairs = ix.ceil_divide(ranks.shape[0], 2)
        ranks = b.pad(ranks, [(0, 2 * pairs - ranks.shape[0]), (0, 0)])
        major, minor = (b.slice(ranks, 0, start, pairs, 2) for start in (0, 1))
        columns = b.map(lambda high, low: high * base + low, major, minor)

    return b.pick(b.pad(columns, [(0, 1 - columns.shape[0]), (0, 0)]), 0, 0)  # Empty slices are all equal.
