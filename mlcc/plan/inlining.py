"""Turns a group's nodes into scalar expressions of loads, by substituting each element formula into its readers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.fallbacks import with_fallback
from mlcc.ir.index import Index
from mlcc.plan.groups import Fusion, Group, Piece
from mlcc.plan.kernels import Buffer, Home
from mlcc.plan.storage import Memory, Storage, weight_storage
from mlcc.problems import ACCUMULATOR, Access, Slot, Store, accumulator


class Inliner:
    """Builds one kernel's expressions, and numbers its buffers in the order in which they are first used.

    Those that stay `on_chip`, between the links of a chain, are numbered from -1 down.
    """

    def __init__(self, fusion: Fusion, memory: Memory, group: Group, on_chip: Sequence[Buffer] = ()) -> None:
        self.fusion, self.memory, self.group, self.on_chip = fusion, memory, group, on_chip
        self._packed_filters: dict[Node, Storage] = {}
        self.buffers: dict[Buffer, Slot] = {}
        self.computed: dict[Node, None] = {}
        self._elements: dict[tuple[Node, tuple[Index, ...]], sc.Scalar] = {}

    @property
    def slots(self) -> tuple[Slot, ...]:
        return *self.buffers.values(), *(Slot(buffer.dtype, Access.WRITE) for buffer in reversed(self.on_chip))

    def move_on(self, group: Group) -> None:
        """To a chain's next link, which loads what this one has computed."""
        self.group = group
        self._elements.clear()

    @property
    def is_exact(self) -> bool:
        """Whether anything that has been inlined so far forbids approximations."""
        return any(node in self.fusion.exact for node in (*self.group.places, *self.computed))

    def slot(self, buffer: Buffer, access: Access = Access.READ) -> int:
        if buffer in self.on_chip:
            return -1 - self.on_chip.index(buffer)
        if buffer not in self.buffers or access is Access.WRITE:  # A state's new entries may follow from its old ones.
            self.buffers[buffer] = Slot(buffer.dtype, Access.WEIGHT if buffer.home is Home.WEIGHT else access)
        return list(self.buffers).index(buffer)

    def load(self, storage: Storage, index: Sequence[Index]) -> sc.Scalar:
        return sc.load(storage.buffer.dtype, self.slot(storage.buffer), storage.offset(index))

    def tensor(self, node: Node) -> ops.Tensor:
        return ops.Tensor(node.type, partial(self.element, node))

    def element(self, node: Node, index: tuple[Index, ...]) -> sc.Scalar:
        if (node, index) not in self._elements:
            self._elements[node, index] = self._compute(node, index)
        return self._elements[node, index]

    def provide(self, node: Node, index: tuple[Index, ...], element: sc.Scalar) -> None:
        """Uses `element` in place of the node's own formula."""
        self.computed[node] = None
        self._elements[node, index] = element

    def _compute(self, node: Node, index: tuple[Index, ...]) -> sc.Scalar:
        if 0 in node.shape:
            return sc.literal(0, node.dtype)
        if self.fusion.is_loaded(node, self.group):
            return self.load(self.memory.source(node), index)

        self.computed[node] = None
        inputs = [self.tensor(operand) for operand in node.inputs]
        if self.group.absorption and node in self.group.products:
            # Small integers may have been multiplied as floats.
            total = sc.cast(
                accumulator(self.group.products.index(node), self.group.absorption.format.sum_dtype), node.dtype
            )
            if not isinstance(node.op, ops.Conv):
                return total
            total = self._sparse_sum(node.op, index) if node.op.sparse and node.dtype.is_float else total
            return total + inputs[2][index[-1:]] if inputs[2:] else total
        if isinstance(node.op, ops.Conv):
            inputs[1] = self.filters(node.inputs[1])
        return node.op.element(inputs, index)

    def filters(self, weights: Node) -> ops.Tensor:
        """A convolution's formula runs its vectors along the filters, so constant ones are stored with those last."""
        if weights.array is None:
            return self.tensor(weights)
        if weights not in self._packed_filters:
            self._packed_filters[weights] = weight_storage(weights.array.transpose(*range(1, weights.rank), 0))
        packed = self._packed_filters[weights]
        return ops.Tensor(weights.type, lambda at: self.load(packed, (*at[1:], at[0])))

    def _sparse_sum(self, op: ops.Conv, index: tuple[Index, ...]) -> sc.Scalar:
        """Tensor cores multiply by the zeros too. That only matters if it makes a NaN, so those are summed again."""
        x, weights = self.group.operands[:2]
        return with_fallback(ACCUMULATOR, op.element([self.tensor(x), self.filters(weights)], index))

    def stores(self, position: Sequence[Index]) -> tuple[Store, ...]:
        """What the group writes in the step at `position` of its shape."""
        bindings = ix.bind(ix.axes_of(self.group.shape), position)
        wholes = [Piece(node, node, (0,) * node.rank) for node in self.group.places if self._writes_whole(node)]

        stores = []
        for piece in (*wholes, *self.group.pieces):
            place = tuple(ix.substitute(index, bindings) for index in self.group.places[piece.node])
            value = self.element(piece.node, place)
            index = self._destination(piece, place)
            for storage in self.memory.destinations(piece.whole):
                stores.append(Store(self.slot(storage.buffer, Access.WRITE), storage.offset(index), value))
        return tuple(stores)

    def _destination(self, piece: Piece, place: tuple[Index, ...]) -> Sequence[Index]:
        if isinstance(piece.whole.op, ops.Update):
            self.computed[piece.whole] = None
            return piece.whole.op.destination([*map(self.tensor, piece.whole.inputs)], place)
        return [start + offset for start, offset in zip(piece.corner, place, strict=True)]

    def _writes_whole(self, node: Node) -> bool:
        is_copy = isinstance(node.op, ops.Stored) and not self.group.pieces
        return is_copy or self.fusion.stored.get(node) is self.group
