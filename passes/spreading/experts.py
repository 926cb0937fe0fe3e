"""Sorts tokens by their experts, so that a product with picked weights becomes a grouped GEMM.

Each expert's tokens fill whole tiles of rows, and the product has one pick for each tile. So an expert's weights are
read once for a tile, and not once for a token. There are tiles enough for the most uneven routing.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.ir import DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops import View
from mlcc.passes.common import views
from mlcc.passes.search.costs import Cost
from mlcc.passes.spreading.choosing import Cutting, PieceOf, cut_where_it_pays
from mlcc.plan.constants import Picked, picked_weights
from mlcc.targets.backend import Backend

_TILE_ROWS = (4, 8, 16, 32, 64, 128)
_DEEPEST_EPILOGUE = 8  # Nodes between two of an expert's products.


def group_by_expert(graph: Graph, cost: Cost, backend: Backend) -> Graph:
    """Afterwards, a product reads an expert again for each token only where there are too few tokens to sort."""
    return cut_where_it_pays(graph, Cutting(_tile_heights, _in_tiles, _picks_of), cost, backend)


def _picks_of(node: Node) -> Node | None:
    picked = picked_weights(node)
    return picked.picks if picked else None


def _tile_heights(node: Node) -> Sequence[int]:
    if not (picked := picked_weights(node)) or node.shape[1] != 1:
        return ()
    tokens_each = ix.upper(node.shape[0]) / picked.matrices
    return [rows for rows in _TILE_ROWS if rows <= 8 * tokens_each][-4:] if tokens_each > 1 else ()


def _in_tiles(graph: Graph, rows_of: PieceOf) -> Graph:
    routings: dict[tuple[Node, int, int], _Routing] = {}

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        picked, rows = picked_weights(node), rows_of(rewriter.original)
        if not picked or not rows:
            return None
        key = picked.picks, picked.matrices, rows
        routings[key] = routings.get(key) or _Routing(rewriter, *key)
        return routings[key].multiply(node, picked.table)

    return rewrite(graph, rule)


class _Routing:
    """A counting sort. A token's place is its expert's first row, and the number of that expert's tokens before it."""

    def __init__(self, b: Rewriter, picks: Node, experts: int, rows: int) -> None:
        self._b, self._rows, tokens = b, rows, picks.shape[0]
        self._tiles = ix.minimum(tokens, (tokens + experts * (rows - 1)) // rows)
        self._results: dict[Node, Node] = {}  # For a product in the tokens' order, the same in tiles.
        self._tiled: dict[tuple[Node, View], Node] = {}

        keys = b.take(self._range(experts), b.reshape(picks, [tokens]), 0)
        numbers = b.unsqueeze(self._range(experts), [1])
        matches = b.map(lambda key, expert: sc.cast(sc.call("equal", key, expert), DType.INT32), keys, numbers)
        seen = b.add(ops.Scan("add", 1), matches)
        counts = b.take(seen, b.constant(-1, DType.INT32), 1)
        own_tiles = b.map(lambda count: (count + (rows - 1)) / rows, counts)
        ends = b.add(ops.Scan("add", 0), own_tiles)
        firsts = b.map(lambda end, own: (end - own) * rows, ends, own_tiles)

        ranks = b.add(ops.Gather((tokens,), (None, 0)), seen, keys)
        self._places = b.map(lambda first, rank: first + rank - 1, b.take(firsts, keys, 0), ranks)
        spare = b.full([self._tiles * rows], 0, DType.INT32)  # A row that no token takes repeats the first token.
        self._order = b.add(ops.Scatter((None,)), spare, self._range(tokens), self._places)
        owners = b.add(ops.Search(), ends, b.map(lambda tile: tile + 1, self._range(self._tiles)))
        self._picks = b.reshape(owners, (self._tiles, 1, 1))

    def multiply(self, product: Node, table: Node) -> Node:
        b, (tokens, _, depth), width = self._b, product.inputs[0].shape, product.shape[-1]
        left = self._in_tiles(product.inputs[0], views.reshaping(product.inputs[0].shape, (tokens, depth)))
        left = b.reshape(b.broadcast(left, (self._tiles * self._rows, depth)), (self._tiles, self._rows, depth))
        tiled = b.add(ops.MatMul(), left, Picked(table, self._picks).build(b), dtype=product.dtype)

        tiled = b.reshape(tiled, (self._tiles * self._rows, width))
        result = b.take(tiled, self._places, 0)
        self._results[result] = tiled
        return b.reshape(result, product.shape)

    def _range(self, length: ix.Dim) -> Node:
        return self._b.generate([length], lambda place: sc.index_value(place, DType.INT32))

    def _in_tiles(self, x: Node, rows: View) -> Node:
        """A view of `x` that has a row for each token, in the order of the tiles."""
        if (x, rows) not in self._tiled:
            self._tiled[x, rows] = self._reordered(x, rows)
        return self._tiled[x, rows]

    def _reordered(self, x: Node, rows: View) -> Node:
        """What lies between an expert's products never goes back to the tokens' order."""
        b, token = self._b, ix.axes_of(rows.shape)[0]
        if isinstance(x.op, View) and not x.op.conditions and (composed := views.composed(rows, x.op)):
            return self._in_tiles(x.inputs[0], composed)
        if isinstance(x.op, ops.Elementwise) and self._follows_product(x, _DEEPEST_EPILOGUE):
            operands = (self._in_tiles(operand, views.for_operand(rows, operand.shape)) for operand in x.inputs)
            return b.add(x.op, *operands, dtype=x.dtype)
        if x in self._results and rows.indices[0] == token and not ix.depends_on(rows.indices[1], token):
            shape = self._tiles * self._rows, rows.shape[1]
            return views.viewed(b, View(shape, (ix.axes_of(shape)[0], rows.indices[1])), self._results[x])

        matrix = views.viewed(b, rows, x)
        return matrix if token == 0 else b.take(matrix, self._order, 0)

    def _follows_product(self, x: Node, depth: int) -> bool:
        operands = x.inputs if depth and isinstance(x.op, View | ops.Elementwise) else ()
        return x in self._results or any(self._follows_product(operand, depth - 1) for operand in operands)
