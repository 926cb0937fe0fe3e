"""Sequences that a branch or a loop builds. Their lengths are not known, so each is held as one tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering, Packed
from mlcc.ir import Node
from mlcc.ir.index import Dim, Shape
from mlcc.ir.ops.base import replaced


class RaggedItem(ModelError):
    """An item does not fit a stack of others, whose shape is `expected`, but would in a sequence ragged on `axis`."""

    expected: Shape
    axis: int


def packed_axis(sequence: Packed) -> int:
    return sequence.ragged or 0


def pack(b: Lowering, items: Sequence[Node], is_unstable: Callable[[Dim], bool]) -> Packed:
    """There must be some items. An axis whose size `is_unstable` may be different in the next one."""
    columns = enumerate(zip(*(item.shape for item in items), strict=False))
    ragged = next((axis for axis, dims in columns if len(set(dims)) > 1 or is_unstable(dims[0])), None)
    return Packed(b.stack(items, 0)) if ragged is None else Packed(b.concat(items, ragged), ragged)


def pack_like(b: Lowering, sequence: Sequence[Node] | Packed, example: Packed) -> Packed:
    if isinstance(sequence, Packed):
        return sequence if example.ragged is None else as_ragged(b, sequence, example.ragged)

    shape = replaced(example.tensor.shape, packed_axis(example), 0)
    packed = Packed(b.full(shape, 0, example.tensor.dtype), example.ragged)
    for item in sequence:
        packed = appended(b, packed, item)
    return packed


def as_ragged(b: Lowering, sequence: Packed, axis: int) -> Packed:
    """The items concatenated along the axis."""
    if sequence.ragged is not None:
        if sequence.ragged != axis:
            raise ModelError(f"a sequence's items differ along axis {sequence.ragged}, so they join only along that")
        return sequence

    count, *item = sequence.tensor.shape
    beside = b.move_axis(sequence.tensor, 0, axis)
    return Packed(b.reshape(beside, replaced(item, axis, count * item[axis])), axis)


def appended(b: Lowering, sequence: Packed, item: Node) -> Packed:
    if sequence.ragged is not None:
        return Packed(b.concat([sequence.tensor, item], sequence.ragged), sequence.ragged)

    expected = sequence.tensor.shape[1:]
    if item.shape != expected:
        error = RaggedItem("the items of a sequence differ in shape", found=f"{list(expected)} and {item.type}")
        differing = (axis for axis, pair in enumerate(zip(expected, item.shape, strict=False)) if pair[0] != pair[1])
        error.expected, error.axis = expected, next(differing, 0)
        raise error
    return Packed(b.concat([sequence.tensor, b.unsqueeze(item, [0])], 0))


def stack_of(sequence: Packed) -> Node:
    """The items along a first axis."""
    if sequence.ragged is not None:
        message = "a sequence of unknown length, whose items differ in size, can only be concatenated"
        raise ModelError(message, hint="pad the items to one size in the exported code")
    return sequence.tensor
