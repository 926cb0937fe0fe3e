"""Sorts rows that are too long for one block, whose work would be quadratic, by sorting runs and merging them."""

from __future__ import annotations

import math

from mlcc.importer.lowering import Lowering
from mlcc.importer.operators.compaction import in_chunks, joined
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.primitives import identity_of

_FIRST_RUN = 4096  # Elements of any type that a block sorts in one go.


def sort_rows(b: Lowering, x: Node) -> tuple[Node, Node]:
    """The last axis in `Sort`'s ascending order, and the position that each element had."""
    length, run = x.shape[-1], _FIRST_RUN
    if ix.upper(length) <= run:
        order = b.add(ops.Sort(x.rank - 1, length, False), x)
        return b.take_along(x, order, -1), order

    runs = in_chunks(b, x, run, _last_value(x.dtype))
    order = _in_whole_row(b, b.add(ops.Sort(x.rank, runs.shape[-1], False), runs), run, length)
    x = b.take_along(x, order, -1)
    while run < ix.upper(length):
        source = _in_whole_row(b, _merged(b, x, run), 2 * run, length)
        x, order = b.take_along(x, source, -1), b.take_along(order, source, -1)
        run *= 2
    return x, b.cast(order, DType.INT64)


def _last_value(dtype: DType) -> sc.Number:
    """Padding that stays at the end, since ties keep their order."""
    return math.nan if dtype.is_float else identity_of("minimum", dtype)


def _in_whole_row(b: Lowering, positions: Node, run: int, length: ix.Dim) -> Node:
    """Positions within runs, as positions in the row that the runs were cut from."""
    numbers = b.arange(positions.shape[-2], -2, positions.rank, DType.INT32)
    whole = b.map(lambda position, number: sc.cast(position, DType.INT32) + number * run, positions, numbers)
    return joined(b, whole, run, length)


def _merged(b: Lowering, x: Node, run: int) -> Node:
    """For each pair of sorted runs, the position within it that each element of their merger comes from."""
    left, right = (in_chunks(b, x, run, _last_value(x.dtype), start, 2 * run) for start in (0, run))
    own = b.arange(left.shape[-1], -1, left.rank, DType.INT32)
    destinations = b.call("add", b.add(ops.Search(), right, left), own)

    shape = *left.shape[:-1], ix.minimum(2 * run, x.shape[-1])
    places = b.generate(shape, lambda *index: sc.index_value(index[-1], DType.INT32))
    from_left = b.add(ops.Search(), destinations, places)

    def source(place: sc.Scalar, earlier: sc.Scalar, next_destination: sc.Scalar) -> sc.Scalar:
        return sc.where(sc.call("equal", next_destination, place), earlier, run + place - earlier)

    return b.map(source, places, from_left, b.take_along(destinations, from_left, -1))
