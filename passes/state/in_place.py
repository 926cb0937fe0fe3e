"""Finds how an output can be had by writing a little into the memory of the input that it replaces.

It follows the output back through concatenations, scatters and transposes, and tracks the place in the state that each
tensor on the way occupies. The way must end at the input itself, lying where it already is.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlcc.ir import Builder, Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index, Shape
from mlcc.ir.ops.base import replaced


@dataclass(frozen=True)
class Region:
    """Where a tensor lies in the state. Each axis of the state follows one of the tensor's, or none, from `corner`."""

    axes: tuple[int | None, ...]
    corner: Shape

    @staticmethod
    def whole(rank: int) -> Region:
        return Region(tuple(range(rank)), (0,) * rank)

    def indices(self, shape: Shape) -> tuple[Index, ...]:
        """The place of the tensor's element at `axes_of(shape)`."""
        own = ix.axes_of(shape)
        return tuple(at if axis is None else at + own[axis] for axis, at in zip(self.axes, self.corner, strict=True))

    def extents(self, shape: Shape) -> Shape:
        return tuple(1 if axis is None else shape[axis] for axis in self.axes)

    def shifted(self, axis: int, distance: Dim) -> Region | None:
        if axis not in self.axes:
            return None
        moved = self.axes.index(axis)
        return Region(self.axes, replaced(self.corner, moved, self.corner[moved] + distance))

    def before(self, view: ops.View, source: Shape) -> Region | None:
        """That of the view's source, if the view only reorders axes, or adds or drops some of size 1."""
        own = ix.axes_of(view.shape)
        sources = {own.index(at): axis for axis, at in enumerate(view.indices) if at != 0 and at in own}
        is_whole = ix.product(view.shape) == ix.product(source) == ix.product(source[x] for x in sources.values())
        if view.conditions or not is_whole or any(view.shape[to] != source[axis] for to, axis in sources.items()):
            return None
        return Region(tuple(None if axis is None else sources.get(axis) for axis in self.axes), self.corner)

    def laid_out(self, b: Builder, x: Node) -> Node:
        """`x` with the state's axes."""
        return b.view(
            x,
            self.extents(x.shape),
            lambda *at: (at[self.axes.index(axis)] if axis in self.axes else 0 for axis in range(x.rank)),
        )


@dataclass(frozen=True)
class Write:
    """`node` is what lies in `region` once the new parts of a concatenation, or a scatter's updates, are written."""

    node: Node
    region: Region
    parts: tuple[tuple[Node, Region], ...] = ()

    @property
    def is_indexed(self) -> bool:
        return isinstance(self.node.op, ops.Scatter)


def find_writes(graph: Graph, old: Node, new: Node) -> list[Write] | None:
    """The writes that turn `old` into `new`, or None if there are none that spare what the graph still reads."""
    return _Tracer(graph, old).trace(new, Region.whole(new.rank))


class _Tracer:
    def __init__(self, graph: Graph, old: Node) -> None:
        self._graph, self._old = graph, old

    def trace(self, node: Node, region: Region) -> list[Write] | None:
        if self._is_old(node, region):
            return []
        match node.op:
            case ops.View() as view if earlier := region.before(view, node.inputs[0].shape):
                return self.trace(node.inputs[0], earlier)
            case ops.Concat(axis=axis):
                return self._trace_concat(node, axis, region)
            case ops.Scatter(combine=None) if self._may_overwrite(node, region):
                writes = self.trace(node.inputs[0], region)
                return None if writes is None else [*writes, Write(node, region)]
        return None

    def _is_old(self, node: Node, region: Region) -> bool:
        """Whether it is the input where that lies. Zeros past its end are there already."""
        view: ops.View | None = ops.View(node.shape, ix.axes_of(node.shape))
        shape = node.shape
        while view and isinstance(node.op, ops.View):
            view, node = view.after(node.op), node.inputs[0]
        if not view or node is not self._old:
            return False

        place = region.indices(shape)
        inside = sc.open_conditions(extent - 1 - at for at, extent in zip(place, node.shape, strict=True))
        is_padded = view.conditions == inside and view.fill is sc.literal(0, node.dtype)
        return view.indices == place and (not view.conditions or is_padded)

    def _trace_concat(self, node: Node, axis: int, region: Region) -> list[Write] | None:
        writes: list[Write] = []
        fresh: list[tuple[Node, Region]] = []
        start: Dim = 0
        for part in node.inputs:
            if (own := region.shifted(axis, start)) is None:
                return None
            if (earlier := self.trace(part, own)) is not None:
                writes += earlier
            elif any(ix.never_negative(at - end) for at, end in zip(own.corner, self._old.shape, strict=True)):
                fresh.append((part, own))
            else:
                return None
            start += part.shape[axis]
        return [*writes, Write(node, region, tuple(fresh))]

    def _may_overwrite(self, scatter: Node, region: Region) -> bool:
        """Only if it spans the state, and nothing else reads any earlier value of that."""
        if region.corner != (0,) * scatter.rank or self._old.rank != scatter.rank:
            return False
        node = scatter
        while node is not self._old:
            if not node.inputs or self._graph.only_user(node.inputs[0]) is not node:
                return False
            node = node.inputs[0]
        return True
