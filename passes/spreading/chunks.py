"""Views that cut an axis into chunks, and join them again."""

from __future__ import annotations

from mlcc.ir import Builder, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index


def in_chunks(b: Builder, x: Node, axis: int, chunk: int, fill: sc.Number) -> Node:
    """The axis as two, the chunks and the places in each, with `fill` past its end."""
    length = x.shape[axis]

    def source(*index: Index) -> tuple[Index, ...]:
        return *index[:axis], index[axis] * chunk + index[axis + 1], *index[axis + 2 :]

    shape = *x.shape[:axis], ix.ceil_divide(length, chunk), chunk, *x.shape[axis + 1 :]
    past_end = not ix.divides(chunk, length)
    return b.view(x, shape, source, lambda *index: [length - 1 - source(*index)[axis]] if past_end else [], fill)


def joined(b: Builder, chunks: Node, axis: int, length: Dim) -> Node:
    """Undoes `in_chunks`."""
    chunk = chunks.shape[axis + 1]
    shape = *chunks.shape[:axis], length, *chunks.shape[axis + 2 :]
    return b.view(chunks, shape, lambda *at: (*at[:axis], at[axis] // chunk, at[axis] % chunk, *at[axis + 1 :]))
