"""Sequences of tensors whose length and positions are known. They exist only in the importer, as tuples."""

from __future__ import annotations

from mlcc.importer.limits import check_node_count
from mlcc.importer.lowering import Lowering, fixed, require
from mlcc.importer.operators.movement import cut
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node
from mlcc.ir.builder import normalise_axis

Tensors = tuple[Node, ...]


def _place(b: Lowering, position: Node | int, length: int, last: int) -> int:
    place = b.integer(position)
    require(-length <= place <= last, f"position {place} is out of range for a sequence of {length}")
    return place + length if place < 0 else place


@operator("SequenceConstruct")
def construct(b: Lowering, *items: Node) -> Tensors:
    return items


@operator("SequenceEmpty")
def empty(b: Lowering, *, dtype: int = 1) -> Tensors:
    return ()


@operator("SequenceLength", sequences=True)
def length_of(b: Lowering, items: Tensors) -> Node:
    return b.constant(len(items), DType.INT64)


@operator("SequenceAt", sequences=True)
def item_at(b: Lowering, items: Tensors, position: Node) -> Node:
    return items[_place(b, position, len(items), len(items) - 1)]


@operator("SequenceInsert", sequences=True)
def insert(b: Lowering, items: Tensors, item: Node, position: Node | None = None) -> Tensors:
    place = _place(b, position or len(items), len(items), len(items))
    return (*items[:place], item, *items[place:])


@operator("SequenceErase", sequences=True)
def erase(b: Lowering, items: Tensors, position: Node | None = None) -> Tensors:
    place = _place(b, position or -1, len(items), len(items) - 1)
    return items[:place] + items[place + 1 :]


@operator("SplitToSequence")
def split(b: Lowering, x: Node, lengths: Node | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    axis = normalise_axis(axis, x.rank)
    if lengths is not None and lengths.rank:
        require(sum(b.shape(lengths)) == x.shape[axis], "the lengths do not add up to the dimension")
        return tuple(cut(b, x, axis, b.shape(lengths)))
    extent, most = fixed(x.shape[axis], "a dimension that is split into a sequence"), b.integer(lengths or 1)
    require(most > 0, "the length of the parts must be positive")
    check_node_count(extent // most)
    parts = cut(b, x, axis, [min(most, extent - start) for start in range(0, extent, most)])
    return tuple(parts if keepdims or lengths else (b.squeeze(part, [axis]) for part in parts))


@operator("ConcatFromSequence", sequences=True)
def join(b: Lowering, items: Tensors, *, axis: int, new_axis: int = 0) -> Node:
    require(items, "the sequence is empty")
    return b.stack(items, axis) if new_axis else b.concat(items, axis)
