"""Sequences of tensors. They exist only in the importer: as tuples, or `Packed` if their length is not known."""

from __future__ import annotations

from mlcc.errors import ModelError
from mlcc.importer.limits import check_node_count
from mlcc.importer.lowering import Lowering, Packed, fixed, require
from mlcc.importer.operators.indexing import gather
from mlcc.importer.operators.movement import cut, cut_whole
from mlcc.importer.packing import appended, as_ragged, stack_of
from mlcc.importer.registry import operator
from mlcc.ir import Node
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
def length_of(b: Lowering, items: Tensors | Packed) -> Node:
    return b.from_dims([stack_of(items).shape[0] if isinstance(items, Packed) else len(items)], [])


@operator("SequenceAt", sequences=True)
def item_at(b: Lowering, items: Tensors | Packed, position: Node) -> Node:
    if isinstance(items, Packed):
        return gather(b, stack_of(items), b.reshape(position, ()))
    if not b.is_constant(position) and len({item.type for item in items}) == 1:
        return gather(b, b.stack(items, 0), b.reshape(position, ()))
    return items[_place(b, position, len(items), len(items) - 1)]


@operator("SequenceInsert", sequences=True)
def insert(b: Lowering, items: Tensors | Packed, item: Node, position: Node | None = None) -> Tensors | Packed:
    if isinstance(items, Packed):
        if position is not None and b.dim(position) != stack_of(items).shape[0]:
            raise ModelError("a sequence of unknown length can only be appended to")
        return appended(b, items, item)
    place = _place(b, position or len(items), len(items), len(items))
    return (*items[:place], item, *items[place:])


@operator("SequenceErase", sequences=True)
def erase(b: Lowering, items: Tensors | Packed, position: Node | None = None) -> Tensors:
    if isinstance(items, Packed):
        raise ModelError("nothing can be erased from a sequence of unknown length")
    place = _place(b, position or -1, len(items), len(items) - 1)
    return items[:place] + items[place + 1 :]


@operator("SplitToSequence")
def split(b: Lowering, x: Node, lengths: Node | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors | Packed:
    axis = normalise_axis(axis, x.rank)
    if lengths is not None and lengths.rank:
        return tuple(cut_whole(b, x, axis, lengths))
    if not isinstance(x.shape[axis], int) and b.integer(lengths or 1) == 1:
        stack = b.move_axis(x, axis, 0)
        return Packed(b.unsqueeze(stack, [axis + 1]) if keepdims or lengths else stack)

    extent, most = fixed(x.shape[axis], "a dimension that is split into a sequence"), b.integer(lengths or 1)
    require(most > 0, "the length of the parts must be positive")
    check_node_count(extent // most)
    parts = cut(b, x, axis, [min(most, extent - start) for start in range(0, extent, most)])
    return tuple(parts if keepdims or lengths else (b.squeeze(part, [axis]) for part in parts))


@operator("ConcatFromSequence", sequences=True)
def join(b: Lowering, items: Tensors | Packed, *, axis: int, new_axis: int = 0) -> Node:
    if isinstance(items, Packed):
        if new_axis:
            return b.move_axis(stack_of(items), 0, axis)
        return as_ragged(b, items, normalise_axis(axis, items.tensor.rank - (items.ragged is None))).tensor
    require(items, "the sequence is empty")
    return b.stack(items, axis) if new_axis else b.concat(items, axis)
