"""Multiplies only the rows that are used, such as the last position's logits."""

from __future__ import annotations

from mlcc.ir import Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir.index import Dim, Index
from mlcc.passes.common import views


def multiply_fewer_rows(graph: Graph) -> Graph:
    """Afterwards, a view that leaves out rows of a product comes before the product, if nothing else needs those."""
    return rewrite(graph, _select_first)


def _select_first(rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(view := node.op, ops.View) or view.conditions or node.rank == 0 or node.inputs[0].rank != 2:
        return None
    (source,), (row, column) = node.inputs, view.indices
    *leading, last = ix.axes_of(node.shape)
    rows, all_rows = ix.product(node.shape[:-1]), source.shape[0]
    takes_whole_rows = column == last and node.shape[-1] == source.shape[1] and not ix.depends_on(row, last)
    are_fewer = rows != all_rows and all(measure(rows) <= measure(all_rows) for measure in (ix.concrete, ix.upper))
    if not takes_whole_rows or not are_fewer or not _is_only_multiplied(rewriter, source):
        return None

    chosen = ix.substitute(row, ix.bind(leading, ix.unflatten(ix.axes_of([rows])[0], node.shape[:-1])))
    result = _selected(rewriter, source, rows, chosen)
    return views.viewed(rewriter, views.reshaping(result.shape, node.shape), result)


def _is_only_multiplied(rewriter: Rewriter, x: Node) -> bool:
    """Whether it is a product, or the epilogue of one, that has no other reader."""
    if rewriter.is_shared(x):
        return False
    is_epilogue = isinstance(x.op, ops.Elementwise) and any(_is_only_multiplied(rewriter, y) for y in x.inputs)
    return is_epilogue or isinstance(x.op, ops.MatMul)


def _selected(rewriter: Rewriter, x: Node, rows: Dim, chosen: Index) -> Node:
    if x.shape[0] == 1:
        return x
    if not _is_only_multiplied(rewriter, x):
        return _rows_of(rewriter, x, rows, chosen)

    if isinstance(x.op, ops.MatMul):
        inputs = [_rows_of(rewriter, x.inputs[0], rows, chosen), x.inputs[1]]
    else:
        inputs = [_selected(rewriter, operand, rows, chosen) for operand in x.inputs]
    rewriter.origins = x.origins
    return rewriter.add(x.op, *inputs, dtype=x.dtype)


def _rows_of(rewriter: Rewriter, x: Node, rows: Dim, chosen: Index) -> Node:
    shape = rows, x.shape[1]
    return views.viewed(rewriter, ops.View(shape, (chosen, ix.axes_of(shape)[1])), x)
