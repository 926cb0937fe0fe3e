"""Spreads a few long rows over a whole device. One block works on each chunk, and a small kernel joins the results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from mlcc.ir import Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.primitives import identity_of
from mlcc.passes.common.quadratics import Quadratic
from mlcc.passes.search.costs import Cost
from mlcc.passes.spreading.choosing import Cutting, PieceOf, cut_where_it_pays
from mlcc.passes.spreading.chunks import in_chunks, joined
from mlcc.passes.spreading.sorts import sort_in_chunks
from mlcc.targets.backend import Backend

_CHUNKS = {ops.Reduce: (256, 1024, 4096), ops.Scan: (1024, 4096), ops.Sort: (1024, 2048, 4096, 8192, 16384)}
_SHORTEST_ROW = {ops.Reduce: 8192, ops.Scan: 8192, ops.Sort: 2048}


def spread_long_rows(graph: Graph, cost: Cost, backend: Backend) -> Graph:
    """Afterwards, no reduction, scan or sort takes much longer than it would in chunks."""
    return cut_where_it_pays(graph, Cutting(partial(_chunk_lengths, backend), _in_pieces), cost, backend)


def _chunk_lengths(backend: Backend, node: Node) -> Sequence[int]:
    op = node.op
    if type(op) not in _CHUNKS or not isinstance(op, ops.Reduce | ops.Scan | ops.Sort) or 0 in node.inputs[0].shape:
        return ()
    shape = node.inputs[0].shape
    axes = _longest_run(op.axes, shape) if isinstance(op, ops.Reduce) else (op.axis,)
    along = op.axes if isinstance(op, ops.Reduce) else axes
    rows = ix.concrete(ix.product(extent for axis, extent in enumerate(shape) if axis not in along))
    if rows >= backend.parallel_rows or ix.upper(ix.product(shape[axis] for axis in along)) < _SHORTEST_ROW[type(op)]:
        return ()
    return [chunk for chunk in _CHUNKS[type(op)] if chunk < ix.upper(ix.product(shape[axis] for axis in axes))]


def _longest_run(axes: Sequence[int], shape: ix.Shape) -> tuple[int, ...]:
    """Of the runs of neighbours among the axes, the one with the most elements."""
    runs = (tuple(axis for _, axis in run) for _, run in groupby(enumerate(axes), lambda pair: pair[1] - pair[0]))
    return max(runs, key=lambda run: ix.upper(ix.product(shape[axis] for axis in run)), default=())


def _in_pieces(graph: Graph, chunk_of: PieceOf) -> Graph:
    reducer = _Reducer()

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if (chunk := chunk_of(rewriter.original)) is None:
            return None
        match node.op:
            case ops.Sort():
                return sort_in_chunks(rewriter, node.op, node.inputs[0], chunk)
            case ops.Scan():
                return _scan_in_chunks(rewriter, node, node.op, chunk)
            case ops.Reduce():
                return reducer.in_chunks(rewriter, node, node.op, chunk)
        return None

    return rewrite(graph, rule)


def _scan_in_chunks(b: Rewriter, node: Node, op: ops.Scan, chunk: int) -> Node:
    """Each chunk is scanned on its own, and then takes in the total of those before it."""
    nothing, wide = identity_of(op.combine, node.dtype), node.dtype.arithmetic
    chunks = in_chunks(b, node.inputs[0], op.axis, chunk, nothing)
    totals = b.reduce(op.combine, chunks, [op.axis + 1])
    shifted = b.pad(totals, [(1, -1) if axis == op.axis else (0, 0) for axis in range(totals.rank)], nothing)

    before, within = b.add(op, shifted), b.add(ops.Scan(op.combine, op.axis + 1), chunks, dtype=wide)
    whole = b.map(partial(sc.call, op.combine), before, within, dtype=node.dtype)
    return joined(b, whole, op.axis, node.shape[op.axis])


class _Reducer:
    """A mean and the variance about it come from the same chunks, so that a norm reads its input once for both."""

    def __init__(self) -> None:
        self._chunks: dict[tuple[Node, ops.Reduce, int], tuple[Node, Node]] = {}

    def in_chunks(self, b: Rewriter, node: Node, op: ops.Reduce, wish: int) -> Node:
        (term,) = node.inputs
        run = _longest_run(op.axes, term.shape)
        length = ix.product(term.shape[axis] for axis in run)
        even = next((chunk for chunk in range(wish, wish // 2, -1) if ix.divides(chunk, length)), None)

        quadratic = Quadratic.of(term, run)
        if even and op.combine == "add" and quadratic.others and quadratic.leading is not None:
            parts = self._from_moments(b, quadratic, op, run, even)
        else:
            _, parts = self._reduced(b, term, op, run, even or wish)

        axes = [axis + (2 - len(run)) * (axis > run[0]) for axis in op.axes if axis not in run[1:]]
        return b.reshape(b.add(ops.Reduce(op.combine, tuple(axes)), parts, dtype=node.dtype), node.shape)

    def _reduced(self, b: Rewriter, x: Node, op: ops.Reduce, run: Sequence[int], chunk: int) -> tuple[Node, Node]:
        """The run of axes as chunks, and the result of each."""
        if (x, op, chunk) not in self._chunks:
            merged = b.reshape(x, _with_run_as(x.shape, run, ix.product(x.shape[axis] for axis in run)))
            chunks = in_chunks(b, merged, run[0], chunk, identity_of(op.combine, x.dtype))
            self._chunks[x, op, chunk] = chunks, b.reduce(op.combine, chunks, [run[0] + 1])
        return self._chunks[x, op, chunk]

    def _from_moments(self, b: Rewriter, quadratic: Quadratic, op: ops.Reduce, run: Sequence[int], chunk: int) -> Node:
        chunks, sums = self._reduced(b, quadratic.x, op, run, chunk)
        squares = b.map(lambda x, total: (x - total * (1 / chunk)) * (x - total * (1 / chunk)), chunks, sums)
        others = (b.reshape(other, _with_run_as(other.shape, run, 1, 1)) for other in quadratic.others)

        def total(own_sum: sc.Scalar, own_squares: sc.Scalar, *rest: sc.Scalar) -> sc.Scalar:
            return quadratic.total(sc.literal(chunk, sums.dtype), own_sum * (1 / chunk), own_squares, rest)

        return b.map(total, sums, b.reduce("add", squares, [run[0] + 1]), *others, dtype=sums.dtype)


def _with_run_as(shape: ix.Shape, run: Sequence[int], *extents: ix.Dim) -> ix.Shape:
    return *shape[: run[0]], *extents, *shape[run[-1] + 1 :]
