"""Lowers the operators that work on whole rows, unless those are short enough for each element's own formula."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.ir import DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.ops.base import replaced
from mlcc.ir.ops.indexing import addressed
from mlcc.ir.ops.suppression import EDGES
from mlcc.plan.inlining import Inliner
from mlcc.problems import Problem, ScanProblem, ScatterProblem, SearchProblem, SortProblem, Store, SuppressionProblem

_ON_ROWS = ops.Scan | ops.Sort | ops.Search | ops.Scatter | ops.Suppress
_MOST_SEARCHED = 16  # Elements that the operator's own formula may look through, for each one that it computes.


def sequence_problem(inliner: Inliner) -> Problem | None:
    """The group's problem, if its anchor is such an operator."""
    group = inliner.group
    anchor, op = group.anchor, group.anchor.op
    if not isinstance(op, _ON_ROWS) or isinstance(op, ops.Merge) or inliner.fusion.is_loaded(anchor, group):
        return None
    if isinstance(op, ops.Suppress):
        return _suppression(inliner)
    if isinstance(op, ops.Search):
        return _search(inliner)
    if isinstance(op, ops.Scatter):
        return _scatter(inliner, op)

    x = inliner.tensor(anchor.inputs[0])
    if ix.upper(x.shape[op.axis]) <= _MOST_SEARCHED:
        return None

    row, column, index = _rows_and_columns(anchor.shape, [op.axis])
    source = ix.variable("source", x.shape[op.axis])
    term = x[replaced(index, op.axis, source)]
    if isinstance(op, ops.Scan):
        stores = _stores(inliner, index, sc.argument(0, term.dtype))
        return ScanProblem(inliner.slots, stores, inliner.is_exact, row, column, source, term, op.combine)
    stores = _stores(inliner, index, sc.cast(sc.argument(0, DType.INT32), DType.INT64))
    return SortProblem(inliner.slots, stores, inliner.is_exact, row, column, source, term, op.descending)


def _rows_and_columns(shape: ix.Shape, along: Sequence[int]) -> tuple[Index, Index, tuple[Index, ...]]:
    """A variable for the axes that are not in `along`, one for those that are, and the index that they stand for."""
    row_shape = [extent for axis, extent in enumerate(shape) if axis not in along]
    column_shape = [shape[axis] for axis in along]
    row, column = ix.variable("row", ix.product(row_shape)), ix.variable("column", ix.product(column_shape))
    rows, columns = iter(ix.unflatten(row, row_shape)), iter(ix.unflatten(column, column_shape))
    return row, column, tuple(next(columns if axis in along else rows) for axis in range(len(shape)))


def _stores(inliner: Inliner, index: tuple[Index, ...], element: sc.Scalar) -> tuple[Store, ...]:
    """The group's stores, given the anchor's element at `index`."""
    inliner.provide(inliner.group.anchor, index, element)
    return inliner.stores(index)


def _scatter(inliner: Inliner, op: ops.Scatter) -> Problem | None:
    data, updates, *indices = map(inliner.tensor, inliner.group.anchor.inputs)
    searched = [1 if axis in op.axes else extent for axis, extent in enumerate(updates.shape)]
    if ix.upper(ix.product(searched)) <= _MOST_SEARCHED or 0 in updates.shape:
        return None

    indexed = [axis for axis, followed in enumerate(op.axes) if followed is None]
    row, column, index = _rows_and_columns(data.shape, indexed)
    source = ix.variable("source", ix.product(searched))
    followed = {axis: coordinate for axis, coordinate in zip(op.axes, index, strict=True) if axis is not None}
    covered = [updates.shape[axis] - 1 - coordinate for axis, coordinate in followed.items()]

    def position(number: Index) -> list[Index]:
        return [followed.get(axis, coordinate) for axis, coordinate in enumerate(ix.unflatten(number, searched))]

    def target() -> sc.Scalar:
        place = addressed(op.axes, data.shape, indices, position(source))
        flat = ix.flatten([place[axis] for axis in indexed], [data.shape[axis] for axis in indexed])
        return sc.index_value(flat, DType.INT32)

    if op.combine:
        term = updates[position(source)]
        element = sc.call(op.combine, data[index], sc.argument(0, term.dtype))
    else:  # The last update wins, so the kernel finds its number.
        term = sc.index_value(source, DType.INT32)
        last = sc.argument(0, DType.INT32)
        chosen = position(sc.lookup(sc.call("maximum", last, 0), ix.product(searched)))
        update = sc.guard([*covered, ix.product(searched) - 1], lambda: updates[chosen], data[index])
        element = sc.where(last < 0, data[index], update)

    targets = sc.guard(covered, target, sc.literal(-1, DType.INT32))
    stores = _stores(inliner, index, element)
    return ScatterProblem(
        inliner.slots, stores, inliner.is_exact, row, column, source, term, op.combine or "maximum", targets
    )


def _search(inliner: Inliner) -> Problem | None:
    anchor = inliner.group.anchor
    rows, queries = map(inliner.tensor, anchor.inputs)
    if ix.upper(rows.shape[-1]) <= _MOST_SEARCHED:
        return None

    row, column, index = _rows_and_columns(anchor.shape, [anchor.rank - 1])
    source = ix.variable("source", rows.shape[-1])
    term, query = rows[*index[:-1], source], queries[index]
    stores = _stores(inliner, index, sc.argument(0, DType.INT32))
    return SearchProblem(inliner.slots, stores, inliner.is_exact, row, column, source, term, query)


def _suppression(inliner: Inliner) -> Problem:
    anchor = inliner.group.anchor
    boxes, scores, threshold, limit = map(inliner.tensor, anchor.inputs)
    row, column, index = _rows_and_columns(anchor.shape, [2])
    source = ix.variable("source", scores.shape[2])
    batch, label, _ = index

    score = scores[batch, label, source]
    edges = tuple(boxes[batch, source, edge] for edge in range(EDGES))
    most = sc.call("minimum", sc.call("maximum", limit[()], 0), ix.upper(anchor.shape[2]))
    settings = threshold[()], sc.cast(most, DType.INT32)
    stores = _stores(inliner, index, sc.argument(0, DType.INT32))
    is_exact = True  # The last bit of a quotient decides whether a box is kept.
    return SuppressionProblem(inliner.slots, stores, is_exact, row, column, source, score, edges, *settings)
