"""Merges products that share their input, such as those for queries, keys and values, into one wider product."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import Graph, Node, Rewriter, TensorType, ops, rewrite
from mlcc.ir import scalar as sc
from mlcc.passes.common import views
from mlcc.passes.common.algebra import arguments_in, with_replaced
from mlcc.passes.common.formulas import compact, elementwise
from mlcc.passes.common.products import Layer, affine_steps

_ALIGNMENT = 8  # In elements. A slice that starts at a multiple of this can feed tensor cores without a copy.


@dataclass(frozen=True)
class _Part:
    """A layer and the function of one argument that follows it, which together give `result`."""

    layer: Layer
    activation: sc.Scalar
    result: Node


def merge_matmuls(graph: Graph) -> Graph:
    """Afterwards, layers with constant weights that share an input and an activation are slices of one layer.

    A layer is left alone if it would lose an epilogue, as the two halves of a gated MLP would, or if it is an output.
    """
    groups: defaultdict[Hashable, list[_Part]] = defaultdict(list)
    for node in graph.nodes:
        if part := _part_of(graph, node):
            layer = part.layer
            kind = (node.op, layer.weights.dtype, layer.weights.shape[:-2] * isinstance(node.op, ops.MatMul))
            ending = (part.activation, node.dtype, part.result.dtype, layer.filters % _ALIGNMENT == 0)
            groups[node.inputs[0], kind, ending].append(part)
    places = {part.result: (parts, at) for parts in groups.values() for at, part in enumerate(parts) if parts[1:]}
    merged: dict[Node, Node] = {}

    def slice_merged(rewriter: Rewriter, node: Node) -> Node | None:
        if rewriter.original not in places:
            return None
        parts, at = places[rewriter.original]
        if parts[0].result not in merged:
            merged[parts[0].result] = _merge(rewriter, parts)
        rewriter.origins = node.origins
        start = sum(part.layer.filters for part in parts[:at])
        return rewriter.slice(merged[parts[0].result], -1, start, parts[at].layer.filters)

    return rewrite(graph, slice_merged) if places else graph


def _part_of(graph: Graph, product: Node) -> _Part | None:
    layer = Layer.of(product)
    if layer is None or (isinstance(product.op, ops.Conv) and product.op.groups != 1):
        return None
    part = _with_epilogue(layer, graph.only_user(product)) or _Part(layer, sc.argument(0, product.dtype), product)
    return None if _has_epilogue(graph, part.result) or _is_output(graph, part.result) else part


def _with_epilogue(layer: Layer, reader: Node | None) -> _Part | None:
    """The part that ends at `reader`, if that only adds a bias and applies an activation."""
    if reader is None or not isinstance(reader.op, ops.Elementwise) or reader.shape != layer.product.shape:
        return None
    position, expression = reader.inputs.index(layer.product), reader.op.expression
    biased: Layer | None = layer
    for reached, affine in affine_steps(reader, position):
        if (affine.scale == 1).all():
            biased = layer.followed_by(affine)
            expression = with_replaced(reader.op.expression, reached, sc.argument(position, layer.product.dtype))
    if biased is None or arguments_in(expression) != (position,):
        return None
    return _Part(biased, compact(expression, reader.inputs)[0], reader)


def _has_epilogue(graph: Graph, node: Node) -> bool:
    """Whether elementwise work on the whole result is all that reads it."""
    reader = graph.only_user(node)
    if reader and isinstance(reader.op, ops.View) and views.inverse(reader.op, node.shape):
        return _has_epilogue(graph, reader)
    return reader is not None and isinstance(reader.op, ops.Elementwise) and reader.shape == node.shape


def _is_output(graph: Graph, node: Node) -> bool:
    """An output has memory of its own, so a slice would have to be copied there."""
    return any(
        one in graph.results for one in (node, *graph.users[node]) if one is node or isinstance(one.op, ops.View)
    )


def _merge(rewriter: Rewriter, parts: Sequence[_Part]) -> Node:
    first, layers = parts[0], [part.layer for part in parts]
    weights = np.concatenate([layer.weights for layer in layers], first.layer.filter_axis)
    wide = first.layer.product.dtype.arithmetic.numpy
    bias = np.concatenate([np.zeros(one.filters, wide) if one.bias is None else one.bias for one in layers])
    rewriter.origins = ()
    rewriter.absorb(*(node for part in parts for node in (part.layer.product, part.result)))
    whole = Layer(first.layer.product, weights, bias if bias.any() else None)
    result = whole.build(rewriter, rewriter.copies[first.layer.product.inputs[0]])
    return elementwise(rewriter, first.activation, [result], TensorType(first.result.dtype, result.shape))
