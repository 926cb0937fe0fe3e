"""Finds the products whose weights are chosen by data, as those of a mixture of experts are, in any spelling."""

from __future__ import annotations

from itertools import product as pairs

from mlcc.ir import Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir.ops import View
from mlcc.passes.common import views
from mlcc.passes.common.packed import is_packed
from mlcc.plan.constants import Picked, picked_weights

_MOST_MIXED = 16  # Terms of a weighted sum of vectors, which would fill little of a tile's depth.


def pick_weights(graph: Graph) -> Graph:
    """Afterwards, such a product is a batch with one pick for each matrix, which a kernel reads where it lies.

    The short weighted sum that mixes the results is a reduction.
    """
    return rewrite(graph, _rule)


def _rule(b: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, ops.MatMul) or 0 in (*node.shape, *node.inputs[0].shape) or picked_weights(node):
        return None
    left, right = node.inputs
    if _gather_behind(right):
        return _with_picks(b, left, right, node)
    if _gather_behind(left) and (turned := _with_picks(b, _turned(b, right), _turned(b, left), node)):
        return _turned(b, turned)
    return _as_reduction(b, node)


def _turned(b: Rewriter, x: Node) -> Node:
    return views.viewed(b, views.transposition(x.shape, [*range(x.rank - 2), x.rank - 1, x.rank - 2]), x)


def _gather_behind(x: Node) -> Node | None:
    """A gather of whole matrices from a constant."""
    source = x.inputs[0] if isinstance(x.op, View) and not x.op.conditions else x
    if not isinstance(source.op, ops.Gather) or len(source.inputs) != 2 or source.inputs[0].rank < 3:
        return None
    table = source.inputs[0]
    return source if table.array is not None or is_packed(table) else None


def _with_picks(b: Rewriter, left: Node, right: Node, product: Node) -> Node | None:
    """An einsum may have joined an axis of the picks to the depth or the columns. It goes back among the batches."""
    gather = _gather_behind(right)
    if gather is None:
        return None
    batches, (rows, depth), columns = product.shape[:-2], left.shape[-2:], right.shape[-1]
    extents = dict.fromkeys((1, *(extent for extent in gather.inputs[1].shape if isinstance(extent, int))))
    for summed, joined in pairs(extents, extents):
        if not ix.divides(summed, depth) or not ix.divides(joined, columns):
            continue
        leading, inner, width = (*batches, summed, joined), depth // summed, columns // joined
        if not (picked := _split(b, right, gather, leading, inner, width)):
            continue

        shape = ix.product(leading), rows, inner
        number, row, term = ix.axes_of(shape)
        *batch, part, _ = ix.unflatten(number, leading)
        source = views.broadcast_index((*batch, row, part * inner + term), left.shape)
        b.absorb(gather)
        result = b.add(ops.MatMul(), views.viewed(b, View(shape, source), left), picked.build(b), dtype=product.dtype)

        parts = b.reshape(result, (*leading, rows, width))
        total = b.cast(b.reduce("add", parts, [len(batches)]), product.dtype) if summed > 1 else parts
        return b.reshape(b.move_axis(total, -3, -2), (*batches, rows, columns))
    return None


def _split(b: Rewriter, right: Node, gather: Node, leading: ix.Shape, depth: ix.Dim, width: ix.Dim) -> Picked | None:
    """The right operand as a table and picks, if each of the batches `leading` has one whole matrix."""
    table, indices = gather.inputs
    followed = gather.op.axes if isinstance(gather.op, ops.Gather) else ()
    number, term, column = ix.axes_of((ix.product(leading), depth, width))
    *batch, part, piece = ix.unflatten(number, leading)
    place = views.broadcast_index((*batch, part * depth + term, piece * width + column), right.shape)
    place = right.op.locate(place)[0] if isinstance(right.op, View) else place

    pick = views.broadcast_index(place, indices.shape)
    within = [place[axis] for axis in followed if axis is not None]
    if any(ix.depends_on(at, term, column) for at in pick) or any(ix.depends_on(at, number) for at in within):
        return None

    shape = table.shape[followed.index(None)], depth, width
    within.insert(followed.index(None), ix.axes_of(shape)[0])
    matrices = views.viewed(b, View(shape, tuple(within)), table)
    if matrices.array is None and not is_packed(matrices):
        return None
    return Picked(matrices, views.viewed(b, View((ix.product(leading), 1, 1), pick), indices))


def _as_reduction(b: Rewriter, node: Node) -> Node | None:
    left, right = node.inputs
    is_mixture = 1 in node.shape[-2:] and ix.product(node.shape[:-2]) != 1 and ix.upper(left.shape[-1]) <= _MOST_MIXED
    if (
        not is_mixture
        or not node.dtype.is_float
        or any(x.array is not None or x.dtype is not node.dtype for x in node.inputs)
    ):
        return None
    terms = b.map(lambda x, y: x * y, b.unsqueeze(left, [-1]), b.unsqueeze(right, [-3]), dtype=node.dtype.arithmetic)
    return b.cast(b.reshape(b.reduce("add", terms, [-2]), node.shape), node.dtype)
