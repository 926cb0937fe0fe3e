"""Rewrites the products that the backend's templates would do badly, or not at all."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from mlcc.ir import Builder, Graph, Node, Rewriter, ops, rewrite
from mlcc.targets.backend import Backend


def legalise(graph: Graph, backend: Backend, strict: Container[Node]) -> Graph:
    """Afterwards every attention has a template, and no grouped convolution wastes most of a tile.

    The `strict` products may not round float32 operands.
    """

    def rule(builder: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Attention | ops.Conv):
            return None
        offer = backend.absorption(node, exact=builder.original in strict)
        if isinstance(node.op, ops.Conv):
            return _merge_groups(builder, node, node.op, offer.tile_depth) if offer else None
        return None if offer else builder.unfused_attention(node.op, node.inputs, node.dtype)

    return _with_copies(rewrite(graph, rule))


def _with_copies(graph: Graph) -> Graph:
    """A plugin's kernel writes to one place, so any further output of its result is a copy."""
    builder, outputs = Builder(), dict(graph.outputs)
    first_names = {node: name for name, node in reversed(outputs.items())}
    for name, node in graph.outputs.items():
        if isinstance(node.op, ops.Custom) and name != first_names[node]:
            outputs[name] = builder.map(lambda value: value, node, dtype=node.dtype)
    return Graph(graph.inputs, outputs, (*graph.nodes, *builder.nodes)) if builder.nodes else graph


def _merge_groups(builder: Rewriter, node: Node, op: ops.Conv, tile_depth: int) -> Node | None:
    """Narrow groups share a tile, with block-diagonal weights. The zeros cost less than the empty tile would."""
    x, weights, *bias = node.inputs
    if weights.array is None:
        return None
    filters, *taps, channels = weights.array.shape
    divisors = (count for count in range(1, op.groups + 1) if op.groups % count == 0)
    merged = max((count for count in divisors if count * channels <= tile_depth), default=1)
    if merged == 1:
        return None

    block_of_filter = np.arange(filters) // (filters // op.groups) % merged
    spread = np.zeros((filters, *taps, merged, channels), weights.array.dtype)
    spread[np.arange(filters), ..., block_of_filter, :] = weights.array
    wider = builder.constant(spread.reshape(filters, *taps, merged * channels))
    return builder.add(ops.Conv(op.windows, op.groups // merged, sparse=True), x, wider, *bias, dtype=node.dtype)
