"""Sorts and selects in rows that are too long for one block."""

from __future__ import annotations

import math

from mlcc.ir import Builder, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops.base import replaced
from mlcc.ir.primitives import identity_of
from mlcc.passes.spreading.chunks import in_chunks, joined

_LEAST_SHRINKING = 4  # A round of selection must keep no more than this share of a chunk.


def sort_in_chunks(b: Builder, op: ops.Sort, x: Node, chunk: int) -> Node:
    """Every step is stable and keeps the chunks in their order, so ties fall as they do in one sort."""
    selects = ix.upper(op.count) * _LEAST_SHRINKING <= chunk
    return _tournament(b, op, x, chunk) if selects else _merge_sort(b, op, x, chunk)


def _tournament(b: Builder, op: ops.Sort, x: Node, chunk: int) -> Node:
    """The first few of all are among the first few of each chunk."""
    if ix.upper(x.shape[op.axis]) <= chunk:
        return b.add(op, x)
    length = ix.ceil_divide(x.shape[op.axis], chunk) * ix.upper(op.count)
    winners, positions = _sorted_chunks(b, op, x, chunk, ix.upper(op.count), length)
    return b.cast(b.take_along(positions, _tournament(b, op, winners, chunk), op.axis), DType.INT64)


def _merge_sort(b: Builder, op: ops.Sort, x: Node, run: int) -> Node:
    length = x.shape[op.axis]
    x, positions = _sorted_chunks(b, op, x, run, run, length)
    while run < ix.upper(length):
        count = op.count if 2 * run >= ix.upper(length) else length
        order = b.add(ops.Merge(op.axis, count, op.descending, run), x)
        x, positions = b.take_along(x, order, op.axis), b.take_along(positions, order, op.axis)
        run *= 2
    return b.cast(positions, DType.INT64)


def _sorted_chunks(b: Builder, op: ops.Sort, x: Node, chunk: int, count: int, length: ix.Dim) -> tuple[Node, Node]:
    """The first `count` of each chunk, one chunk after another, and their positions in the row."""
    chunks = in_chunks(b, x, op.axis, chunk, _last_value(x.dtype, op.descending))
    order = b.add(ops.Sort(op.axis + 1, count, op.descending), chunks)

    shape = replaced((1,) * chunks.rank, op.axis, chunks.shape[op.axis])
    starts = b.generate(shape, lambda *index: sc.index_value(index[op.axis] * chunk, DType.INT32))
    positions = b.map(lambda position, start: sc.cast(position, DType.INT32) + start, order, starts)
    return joined(b, b.take_along(chunks, order, op.axis + 1), op.axis, length), joined(b, positions, op.axis, length)


def _last_value(dtype: DType, descending: bool) -> sc.Number:
    """Padding that stays at the end, since ties keep their order."""
    if descending:
        return identity_of("maximum", dtype)
    return math.nan if dtype.is_float else identity_of("minimum", dtype)
