"""Turns `x[mask] = f(x[mask])` back into `where(mask, f(x), x)`, which needs no count of the mask.

A tensor that was gathered through a mask has a *row* for each true element. If each row of a scatter's operands follows
from that element's position alone, the same nodes can be built with a row for every element, true or not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mlcc.importer.lowering import Lowering
from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index, Shape
from mlcc.ir.ops.base import replaced
from mlcc.ir.ops.indexing import addressed

DEEPEST = 128  # Nodes between the mask and the scatter.


class NeedsCount(Exception):
    """The scatter cannot be done without compacting."""


def as_where(b: Lowering, scatter: ops.Scatter, x: Node, updates: Node, indices: Sequence[Node]) -> Node | None:
    """The scatter's result, if it updates the elements of `x` that a mask selects, each on its own."""
    masks = {positions.shape[0]: mask for positions, mask in b.masks.items()}
    count = next((count for count in masks if rows_in(updates.shape, count)), None)
    if count is None:
        return None

    rebuilder = Rebuilder(b, count, masks[count])
    try:
        dense = rebuilder.dense(updates)
        inverse = _inverse(scatter, x, dense.shape, [rebuilder.dense(index) for index in indices])
    except NeedsCount:
        return None

    def update(is_chosen: sc.Scalar, old: sc.Scalar, new: sc.Scalar) -> sc.Scalar:
        return sc.where(is_chosen, sc.call(scatter.combine, old, new) if scatter.combine else new, old)

    chosen = b.apply_view(inverse, rebuilder.spread_mask(updates.shape))
    return b.map(update, chosen, x, b.apply_view(inverse, dense), dtype=x.dtype)


def rows_in(shape: Shape, count: Dim) -> list[int]:
    """The axes whose extents depend on the count."""
    return [axis for axis, extent in enumerate(shape) if ix.depends_on(extent, count)]


class Rebuilder:
    def __init__(self, b: Lowering, count: Dim, mask: Node) -> None:
        self._b, self._count, self._mask = b, count, mask
        self._row = ix.variable("row", count)
        self._dense: dict[Node, Node] = {}

    def dense(self, node: Node, depth: int = DEEPEST) -> Node:
        """The node with a row for every element of the mask."""
        if not rows_in(node.shape, self._count):
            return node
        if node not in self._dense:
            self._dense[node] = self._rebuilt(node, depth)
        return self._dense[node]

    def spread_mask(self, shape: Shape) -> Node:
        """Which elements of the dense form of a tensor with this shape belong to the tensor itself."""
        axis, width = self._layout(shape)
        return self._b.view(self._mask, self._dense_shape(shape), lambda *index: [index[axis] // width])

    def _layout(self, shape: Shape) -> tuple[int, Dim]:
        """The one axis that rows lie along, and how many places of it each takes."""
        axis, *others = rows_in(shape, self._count)
        width = ix.substitute(shape[axis], ix.bind([self._count], [1]))
        if others or width == 0 or width * self._count != shape[axis]:
            raise NeedsCount
        return axis, width

    def _dense_shape(self, shape: Shape) -> Shape:
        axis, width = self._layout(shape)
        return replaced(shape, axis, self._mask.shape[0] * width)

    def _rebuilt(self, node: Node, depth: int) -> Node:
        b, shape = self._b, self._dense_shape(node.shape)
        if node in b.masks:
            return b.arange(shape[0], dtype=node.dtype)
        if not depth:
            raise NeedsCount
        op = self._dense_operator(node, shape)
        return b.add(op, *(self.dense(operand, depth - 1) for operand in node.inputs), dtype=node.dtype)

    def _dense_operator(self, node: Node, shape: Shape) -> ops.Op:
        """Products are left out: they are worth the count, to spare them the rows that are not selected."""
        axis, _ = self._layout(node.shape)
        match node.op:
            case ops.Elementwise() | ops.Reduce():
                return node.op
            case ops.Concat(axis=along) | ops.Scan(axis=along) | ops.Sort(axis=along) if along != axis:
                return node.op
            case ops.Generate(expression=formula) if not formula.depends_on(ix.axes_of(node.shape)[axis]):
                return replace(node.op, shape=shape)
            case ops.Gather(axes=axes) if self._gathers_within_rows(node, axes, axis):
                return replace(node.op, shape=shape)
            case ops.View():
                return self._dense_view(node.op, node.inputs[0], shape)
        raise NeedsCount

    def _gathers_within_rows(self, node: Node, axes: Sequence[int | None], axis: int) -> bool:
        data = node.inputs[0].shape
        followers = [own for own, followed in enumerate(axes) if followed == axis]
        return followers == rows_in(data, self._count) and all(data[own] == node.shape[axis] for own in followers)

    def _dense_view(self, view: ops.View, x: Node, shape: Shape) -> ops.View:
        """Each row must read the same row of `x`, and in the same way as every other."""
        axis, width = self._layout(view.shape)
        within, axes = ix.variable("within", width), ix.axes_of(shape)
        source, conditions = view.locate(replaced(axes, axis, self._row * width + within))

        strides: list[Dim] = [0] * x.rank
        if rows_in(x.shape, self._count):
            source_axis, source_width = self._layout(x.shape)
            strides[source_axis] = source_width
        offsets = [index - self._row * stride for index, stride in zip(source, strides, strict=True)]
        if any(ix.depends_on(index, self._row) for index in (*offsets, *conditions)):
            raise NeedsCount

        place = partial(ix.substitute, bindings=ix.bind([within], [axes[axis] % width]))
        indices = (
            place(offset) + axes[axis] // width * stride for offset, stride in zip(offsets, strides, strict=True)
        )
        return ops.View.create(shape, indices, map(place, conditions), view.fill)


def _inverse(scatter: ops.Scatter, x: Node, shape: Shape, indices: Sequence[Node]) -> ops.View:
    """The view of updates with this shape that has each where it lands, if exactly one lands on each element."""
    target = addressed(scatter.axes, x.shape, list(map(as_formula, indices)), ix.axes_of(shape))
    if any(isinstance(leaf, sc.Lookup) for index in target for leaf in ix.leaves(index)):
        raise NeedsCount

    view = ops.View(shape, target)
    if view.is_reshape_of(x.shape):
        return ops.View(x.shape, ix.unflatten(ix.flatten(ix.axes_of(x.shape), x.shape), shape))
    if (inverse := view.inverse(x.shape)) is None:
        raise NeedsCount
    return inverse


def as_formula(node: Node) -> ops.Tensor:
    """An index tensor that only moves ranges about."""

    def element(index: tuple[Index, ...]) -> sc.Scalar:
        inputs = [as_formula(operand) for operand in node.inputs]
        match node.op:
            case ops.Constant(array=array) if np.array_equal(array.ravel(), np.arange(array.size)):
                return sc.index_value(ix.flatten(index, node.shape), node.dtype)
            case ops.Gather(axes=axes):  # Its own formula would also allow for empty data.
                return inputs[0][addressed(axes, inputs[0].shape, inputs[1:], index)]
            case ops.View() | ops.Concat() | ops.Generate() | ops.Elementwise(is_copy=True):
                return node.op.element(inputs, index)
        raise NeedsCount

    return ops.Tensor(node.type, element)
