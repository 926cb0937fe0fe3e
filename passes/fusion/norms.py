"""Folds a norm into the products around it, so that it needs no kernel.

The product before leaves the moments of its rows, from which the norm's sums follow. A product after multiplies the
rows as they are, by weights that have the norm's scale, and its epilogue applies the rest:

    (r (x - m) g + b) W  =  r (x (g W)) - r m (g W) + b W

The first two terms cancel if the mean `m` is large. So `g W` is summed from the very weights that are multiplied, and
`x` must be stored as a half anyway, whose own rounding is far coarser than that of the sums.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from itertools import product as pairs

import numpy as np

from mlcc.ir import Array, DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator
from mlcc.ir.types import widen
from mlcc.passes.common.algebra import arguments_in
from mlcc.passes.common.formulas import OperandTable, elementwise
from mlcc.passes.common.quadratics import Quadratic
from mlcc.passes.common.scaling import may_store
from mlcc.plan.groups import Crossing

_FEWEST_ROWS = 17  # A GEMV computes the whole norm itself.
_MOST_STRIPS = 64  # Every reader goes through them for each of its rows.
_WHOLE_VECTOR = 8  # Columns.
_DEEPEST_EPILOGUE = 4  # Nodes.


@dataclass(frozen=True)
class _Term:
    """`by_row * by_column`, times `x` if it `has_x`."""

    has_x: bool
    by_row: sc.Scalar
    by_column: Array

    def __mul__(self, other: _Term) -> _Term:
        return _Term(self.has_x or other.has_x, self.by_row * other.by_row, self.by_column * other.by_column)


def fold_norms(graph: Graph, crosses: Crossing) -> Graph:
    """Afterwards, a norm between products by constants has no reduction that needs a kernel."""
    sums = {
        node: Quadratic.of(node.inputs[0], [1]).x
        for node in graph.nodes
        if node.op == ops.Reduce("add", (1,)) and node.rank == 2 and crosses(node)
    }
    readers = {x: _products_after(graph, x, sums) for x in dict.fromkeys(sums.values()) if _follows_product(x)}
    folded = {product: x for x, products in readers.items() for product in products}
    moments = cache(lambda b, x: b.add(ops.Moments(), x))

    def rule(b: Rewriter, node: Node) -> Node | None:
        if b.original in folded:
            return _multiply_raw_rows(b, node, b.copies[folded[b.original]])
        if b.original in sums and readers.get(x := sums[b.original]):
            quadratic = Quadratic.of(node.inputs[0], [1])
            return _from_moments(b, node, quadratic, moments(b, quadratic.x)) if quadratic.x is b.copies[x] else None
        return None

    return rewrite(graph, rule)


# ---- Which norms ----


def _follows_product(x: Node) -> bool:
    rows, columns = x.shape
    fits = ix.divides(ops.Moments.STRIP, columns) and ix.upper(columns) <= _MOST_STRIPS * ops.Moments.STRIP
    return fits and x.dtype.is_half and ix.upper(rows) >= _FEWEST_ROWS and _is_epilogue(x, _DEEPEST_EPILOGUE)


def _is_epilogue(x: Node, depth: int) -> bool:
    operands = x.inputs if depth and isinstance(x.op, ops.Elementwise) else ()
    return _has_weights(x) or any(_is_epilogue(other, depth - 1) for other in operands if other.shape == x.shape)


def _has_weights(node: Node) -> bool:
    return isinstance(node.op, ops.MatMul) and node.inputs[1].array is not None and node.inputs[1].dtype.is_half


def _products_after(graph: Graph, x: Node, sums: dict[Node, Node]) -> list[Node]:
    """Those that read the normalised rows. None, if one of them needs those in memory after all."""
    normalised: dict[Node, None] = {}
    pending = [node for node, source in sums.items() if source is x]
    while pending:
        for user in graph.users[pending.pop()]:
            is_own = isinstance(user.op, ops.Elementwise) and user not in normalised
            if is_own and all(y is x or y in normalised or y.shape != x.shape for y in user.inputs):
                normalised[user] = None
                pending.append(user)

    readers = [
        (y, user)
        for y in normalised
        for user in graph.users[y]
        if not isinstance(user.op, ops.Elementwise | ops.Reduce)
    ]
    can_fold = (user.inputs[0] is y and _can_fold(graph, user, x) for y, user in readers)
    return [user for _, user in readers] if all(can_fold) and graph.results.isdisjoint(normalised) else []


def _can_fold(graph: Graph, product: Node, x: Node) -> bool:
    if (
        not _has_weights(product)
        or not ix.divides(_WHOLE_VECTOR, product.shape[1])
        or product.inputs[1].dtype is not x.dtype
    ):
        return False
    scales = [term.by_column for term in _expand(product.inputs[0], x, OperandTable()) or () if term.has_x]
    return len(scales) == 1 and graph.only_user(product.inputs[1]) is product and may_store(_scaled(product, scales[0]))


# ---- Rewriting ----


def _from_moments(b: Rewriter, node: Node, quadratic: Quadratic, moments: Node) -> Node:
    _, strips, rows = moments.shape
    means, squares = (b.view(moments, (rows, strips), lambda row, strip, at=at: (at, strip, row)) for at in (0, 1))

    def total(mean: sc.Scalar, own_squares: sc.Scalar, *others: sc.Scalar) -> sc.Scalar:
        return quadratic.total(sc.literal(ops.Moments.STRIP, DType.FLOAT32), mean, own_squares, others)

    terms = b.map(total, means, squares, *quadratic.others, dtype=DType.FLOAT32)
    return b.add(ops.Reduce("add", (1,), in_line=True), terms, dtype=node.dtype)


def _multiply_raw_rows(b: Rewriter, product: Node, x: Node) -> Node | None:
    operands = OperandTable()
    if not (terms := _expand(product.inputs[0], x, operands)):
        return None
    (main,) = (term for term in terms if term.has_x)
    weights, scaled = widen(np.asarray(product.inputs[1].array)), _scaled(product, main.by_column).astype(x.dtype.numpy)
    b.absorb(product.inputs[0])

    result = main.by_row * operands[b.add(ops.MatMul(), x, b.constant(scaled), dtype=DType.FLOAT32)]
    for term in (term for term in terms if not term.has_x):
        is_mean = np.array_equal(term.by_column, main.by_column)
        sums = widen(scaled).sum(0, np.float64) if is_mean else np.broadcast_to(term.by_column, len(weights)) @ weights
        result += term.by_row * operands[b.constant(sums[None], DType.FLOAT32)]
    return elementwise(b, result, operands.nodes, product.type)


def _scaled(product: Node, scale: Array) -> Array:
    return np.asarray(widen(np.asarray(product.inputs[1].array)) * scale.astype(np.float32)[:, None])


def _expand(y: Node, x: Node, operands: OperandTable) -> list[_Term] | None:
    """`y` as a sum of terms, if it is linear in `x`, with factors that follow only the row or only the column."""
    one = _Term(False, sc.literal(1, DType.FLOAT32), np.ones(1))
    if y is x:
        return [_Term(True, one.by_row, one.by_column)]
    if y.shape[1] == 1 and y.dtype.arithmetic is DType.FLOAT32:
        return [_Term(False, operands[y], one.by_column)]
    if not isinstance(y.op, ops.Elementwise):
        return None

    vectors = {place: widen(z.array[0]) for place, z in enumerate(y.inputs) if z.array is not None and z.shape[0] == 1}
    by_row = {place for place, z in enumerate(y.inputs) if z.shape[1] == 1}

    def expanded(value: sc.Scalar) -> list[_Term] | None:
        used = set(arguments_in(value))
        if used <= by_row:
            return [_Term(False, sc.apply(value, [operands[z] for z in y.inputs]), one.by_column)]
        if used <= set(vectors) and not value.leaves:
            arguments = [vectors.get(place, one.by_column) for place in range(len(y.inputs))]
            return [_Term(False, one.by_row, Evaluator(arguments=arguments).scalar(value).astype(np.float64))]
        if isinstance(value, sc.Argument):
            return _expand(y.inputs[value.position], x, operands)
        parts = list(map(expanded, value.operands))
        return _combined(value.name, parts[0], parts[1]) if isinstance(value, sc.Call) and len(parts) == 2 else None

    return expanded(y.op.expression)


def _combined(primitive: str, left: list[_Term] | None, right: list[_Term] | None) -> list[_Term] | None:
    if not left or not right:
        return None
    if primitive == "multiply" and not any(first.has_x and second.has_x for first, second in pairs(left, right)):
        return [first * second for first, second in pairs(left, right)]
    if primitive == "subtract":
        return [*left, *(_Term(term.has_x, -term.by_row, term.by_column) for term in right)]
    return [*left, *right] if primitive == "add" else None
