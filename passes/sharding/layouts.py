"""How a tensor lies on the devices along one axis of the mesh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from typing import TypeAlias

from mlcc.ir import Builder, Node
from mlcc.ir import index as ix
from mlcc.ir.index import Dim, Index, Shape
from mlcc.ir.ops.base import replaced


class Whole(Enum):
    """Each device has a tensor of the whole shape."""

    REPLICATED = "replicated"
    PARTIAL = "partial"  # They add up to its value.


REPLICATED, PARTIAL = Whole.REPLICATED, Whole.PARTIAL


@dataclass(frozen=True)
class Parts:
    """Some adjacent ones of `total` parts."""

    first: int
    count: int
    total: int

    @staticmethod
    def one(number: int, total: int) -> Parts:
        return Parts(number, 1, total)

    def start(self, extent: Dim) -> Dim:
        return Parts(0, self.first, self.total).length(extent)

    def length(self, extent: Dim) -> Dim:
        """By Hermite's identity the parts add up to any extent, and each grows with it, so its bounds are tight."""
        return ix.total((extent + part) // self.total for part in range(self.first, self.first + self.count))

    @property
    def has_last(self) -> bool:
        return self.first + self.count == self.total


@dataclass(frozen=True)
class Split:
    """The values of the digit `index[axis] // weight % extent` are divided. So a head stays whole in a merged axis."""

    axis: int
    weight: Dim
    extent: Dim

    @staticmethod
    def of_axis(shape: Shape, axis: int, parts: int) -> Split:
        """An even one is spelled by its parts, and so is the same however the axis is regrouped."""
        is_even = ix.divides(parts, shape[axis])
        return Split(axis, shape[axis] // parts, parts) if is_even else Split(axis, 1, shape[axis])

    def periods(self, shape: Shape) -> Dim:
        """How often the digit runs through its values."""
        return shape[self.axis] // (self.weight * self.extent)

    def width(self, parts: Parts) -> Dim:
        return parts.length(self.extent) * self.weight

    def to_whole(self, index: Index, parts: Parts, shape: Shape) -> Index:
        """A position in the parts as one in the whole of this shape, less the parts' start."""
        return self._regrouped(index, self.width(parts), self.weight * self.extent, shape)

    def to_part(self, index: Index, parts: Parts, shape: Shape) -> Index:
        return self._regrouped(index, self.weight * self.extent, self.width(parts), shape)

    def _regrouped(self, index: Index, old: Dim, new: Dim, shape: Shape) -> Index:
        return index if self.periods(shape) == 1 else index // old * new + index % old


Layout: TypeAlias = Split | Whole


def shape_of(shape: Shape, layout: Layout, parts: Parts) -> Shape:
    if not isinstance(layout, Split):
        return shape
    return replaced(shape, layout.axis, layout.periods(shape) * layout.width(parts))


def largest_share(layout: Layout, parts: int) -> float:
    """Of the whole tensor, at the usual sizes."""
    if not isinstance(layout, Split):
        return 1
    extent = max(ix.concrete(layout.extent), 1)
    return -(-extent // parts) / extent


def take(b: Builder, x: Node, layout: Layout, parts: Parts) -> Node:
    """Some parts of a whole tensor. The last part is never empty, so as a partial sum that one has it all."""
    if not isinstance(layout, Split):
        return x if layout is REPLICATED or parts.has_last else b.full(x.shape, 0, x.dtype)
    shape, start = shape_of(x.shape, layout, parts), parts.start(layout.extent) * layout.weight
    if 0 in shape:
        return b.full(shape, 0, x.dtype)
    return b.view(
        x, shape, lambda *at: replaced(at, layout.axis, start + layout.to_whole(at[layout.axis], parts, x.shape))
    )


def join(b: Builder, pieces: Sequence[Node], layout: Layout, whole: Shape, parts: Parts) -> Node:
    """The adjacent pieces that make up the parts, as one. Of `whole`, only the split's own axis counts."""
    if not isinstance(layout, Split):
        return reduce(lambda left, right: b.call("add", left, right), pieces)
    axis, periods = layout.axis, layout.periods(whole)
    length = whole[axis] if parts.count == parts.total else periods * layout.width(parts)
    shape = replaced(pieces[0].shape, axis, length)
    if 0 in shape:
        return b.full(shape, 0, pieces[0].dtype)

    filled = [piece for piece in pieces if piece.shape[axis] != 0]
    if periods == 1:
        return b.view(b.concat(filled, axis), shape, lambda *at: at)
    rows = [b.reshape(x, (*shape[:axis], periods, x.shape[axis] // periods, *shape[axis + 1 :])) for x in filled]
    width = length // periods
    return b.view(
        b.concat(rows, axis + 1), shape, lambda *at: (*at[:axis], at[axis] // width, at[axis] % width, *at[axis + 1 :])
    )
