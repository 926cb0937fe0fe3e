"""Folds batch normalisation into the weights before it."""

from __future__ import annotations

import numpy as np

from mlcc.ir import Array, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, grid
from mlcc.passes.common import views
from mlcc.passes.common.products import Affine, Layer, affine_steps
from mlcc.passes.common.scaling import dead_channels

_LARGEST_CHANNEL_MAP = 1 << 24


def fold_batch_norms(graph: Graph) -> Graph:
    """Afterwards, there is no `BatchNorm`.

    One that alone reads a convolution or a product by constant weights, perhaps through a bias and a view, is part
    of new weights, if those stay in range. Any other is a multiply and an add.
    """

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.BatchNorm):
            return None
        return _folded(rewriter, node, node.op.epsilon) or _spelled_out(rewriter, node, node.op.epsilon)

    return rewrite(graph, rule)


def _folded(rewriter: Rewriter, node: Node, epsilon: float) -> Node | None:
    statistics = [operand.array.astype(np.float64) for operand in node.inputs[1:] if operand.array is not None]
    if len(statistics) != 4:
        return None
    gain, shift, mean, variance = statistics
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + epsilon)
        affine: Affine | None = Affine(scale, shift - mean * scale)

    x, dead = node.inputs[0], dead_channels(gain)
    passed: list[Node] = []
    while affine and not rewriter.is_shared(x) and x.dtype is node.dtype:
        if layer := Layer.of(x):
            return _rebuilt(rewriter, layer.followed_by(affine, dead), passed)
        passed.append(x)
        if isinstance(x.op, ops.View):
            if (channels := _channels_after(x.op, x.inputs[0].shape)) is None:
                return None
            x, dead = x.inputs[0], dead[channels]
            affine = Affine(affine.scale[channels], affine.shift[channels])
        else:
            x, affine = _before_bias(affine, x)
    return None


def _rebuilt(rewriter: Rewriter, layer: Layer | None, passed: list[Node]) -> Node | None:
    if layer is None:
        return None
    rewriter.absorb(layer.product, *reversed(passed))
    result = layer.build(rewriter, layer.product.inputs[0])
    for node in reversed(passed):
        if isinstance(node.op, ops.View):
            result = views.viewed(rewriter, node.op, result)
    return result


def _before_bias(affine: Affine, node: Node) -> tuple[Node, Affine | None]:
    """The input of a node that only scales and shifts by channel, and the map from there on."""
    for position, operand in enumerate(node.inputs):
        if isinstance(node.op, ops.Elementwise) and operand.array is None and operand.shape == node.shape:
            for reached, earlier in affine_steps(node, position):
                if reached is node.op.expression:
                    return operand, earlier.then(affine)
    return node, None


def _channels_after(view: ops.View, source: ix.Shape) -> Array | None:
    """The channel of the view that each of the source's lands in, if it lands in only one.

    That is so for the view that interleaves the phases of a transposed convolution.
    """
    if view.conditions or not source or not isinstance(filters := source[-1], int):
        return None
    axes, used = ix.axes_of(view.shape), set(ix.leaves(view.indices[-1]))
    extents = [*map(ix.upper, views.used_extents(view.shape, used)[:-1]), ix.upper(view.shape[-1])]
    if any(isinstance(leaf, ix.Size) for leaf in used) or not 0 < np.prod(extents) <= _LARGEST_CHANNEL_MAP:
        return None
    evaluator = Evaluator(variables=grid(axes, extents))
    read, written = np.broadcast_arrays(evaluator.index(view.indices[-1]), evaluator.index(axes[-1]))
    channel = np.zeros(filters, np.int64)
    channel[read] = written
    return channel if (channel[read] == written).all() else None


def _spelled_out(rewriter: Rewriter, node: Node, epsilon: float) -> Node:
    x, *statistics = node.inputs
    wide = x.dtype.arithmetic
    gain, shift, mean, variance = (rewriter.cast(statistic, wide) for statistic in statistics)
    scale = rewriter.map(lambda gain, variance: gain / sc.call("sqrt", variance + epsilon), gain, variance)
    shift = rewriter.map(lambda shift, mean, scale: shift - mean * scale, shift, mean, scale)
    return rewriter.map(lambda x, scale, shift: x * scale + shift, x, scale, shift, dtype=node.dtype)
