"""Splits the depth of a weight's gradient, which has few results to share out and very many terms for each."""

from __future__ import annotations

from mlcc.ir import Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix

_LEAST_PART = 384


def split_deep_products(graph: Graph) -> Graph:
    """Afterwards no product is `deep`: parts of its depth are multiplied apart, and then summed."""

    def rule(b: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.MatMul) or not node.op.deep:
            return None
        left, right = node.inputs
        depth, height, width = right.shape[-2], ix.upper(node.shape[-2]), ix.upper(node.shape[-1])
        least = max(_LEAST_PART, height * width // max(height + width, 1))  # The partial sums stay below the operands.
        counts = range(depth // least, 1, -1) if isinstance(depth, int) else ()
        if (parts := next((count for count in counts if depth % count == 0), 1)) == 1:
            return b.add(ops.MatMul(), left, right, dtype=node.dtype)

        rows = b.move_axis(left, -1, -2), right
        left, right = (b.reshape(x, (*x.shape[:-2], parts, depth // parts, x.shape[-1])) for x in rows)
        return b.squeeze(b.reduce("add", b.add(ops.MatMul(), b.move_axis(left, -1, -2), right), [-3]), [-3])

    return rewrite(graph, rule)
