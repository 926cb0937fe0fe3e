"""Rewrites the products that the matrix templates would do badly, or not at all."""

from __future__ import annotations

from functools import partial

import numpy as np

from mlcc.ir import DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import scalar as sc
from mlcc.passes.common.sensitivity import find_sensitivity
from mlcc.passes.fusion.decoding import has_few_queries
from mlcc.passes.fusion.operands import is_matrix_work

_LARGEST_HEAD = 256
_TILE_CHANNELS = 64


def legalise(graph: Graph, *, strict_float32: bool) -> Graph:
    """Afterwards every attention has a fused template, and no grouped convolution wastes most of a tile."""
    strict = set(graph.nodes) if strict_float32 else find_sensitivity(graph).strict
    return rewrite(graph, partial(_legalise, strict))


def _legalise(strict: set[Node], builder: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, ops.Attention | ops.Conv):
        return None
    is_strict = builder.original in strict and node.inputs[0].dtype is DType.FLOAT32
    on_tensor_cores = is_matrix_work(node) and not is_strict
    if isinstance(node.op, ops.Conv):
        return _merge_groups(builder, node, node.op) if on_tensor_cores else None
    heads = [one.shape[-1] for one in node.inputs[:3]]
    fits = all(isinstance(head, int) and head % 8 == 0 and head <= _LARGEST_HEAD for head in heads)
    uniform = len({one.dtype for one in node.inputs[:3]}) == 1
    has_template = fits and (has_few_queries(node) or (on_tensor_cores and uniform))
    return None if has_template else _split_attention(builder, node, node.op)


def _split_attention(builder: Rewriter, node: Node, op: ops.Attention) -> Node:
    queries, keys, values, *extras = node.inputs
    wide = node.dtype.arithmetic
    dots = builder.add(ops.MatMul(), queries, builder.move_axis(keys, -1, -2), dtype=wide)
    weights = builder.softmax(builder.add(ops.Elementwise(op.score), dots, *extras, dtype=wide))

    def finish(weight: sc.Scalar) -> sc.Scalar:
        return sc.where(sc.call("is_nan", weight), 0, weight) if op.zero_nan_weights else weight

    return builder.add(ops.MatMul(), builder.map(finish, weights, dtype=values.dtype), values, dtype=node.dtype)


def _merge_groups(builder: Rewriter, node: Node, op: ops.Conv) -> Node | None:
    """Narrow groups share a tile, with block-diagonal weights. The zeros cost less than the empty tile would."""
    x, weights, *bias = node.inputs
    if weights.array is None:
        return None
    filters, *taps, channels = weights.array.shape
    merged = max(
        count
        for count in range(1, op.groups + 1)
        if op.groups % count == 0 and (count == 1 or count * channels <= _TILE_CHANNELS)
    )
    if merged == 1:
        return None
    spread = np.zeros((filters, *taps, merged, channels), weights.array.dtype)
    spread[np.arange(filters), ..., np.arange(filters) // (filters // op.groups) % merged, :] = weights.array
    wider = builder.constant(spread.reshape(filters, *taps, merged * channels))
    return builder.add(ops.Conv(op.windows, op.groups // merged, sparse=True), x, wider, *bias, dtype=node.dtype)
