"""Folds constant scales and shifts by channel into the layer before them."""

from __future__ import annotations

from functools import partial

from mlcc.ir import Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import scalar as sc
from mlcc.passes.common.algebra import with_replaced
from mlcc.passes.common.formulas import elementwise
from mlcc.passes.common.products import Layer, affine_steps
from mlcc.passes.common.sensitivity import find_sensitivity


def fold_scales(graph: Graph) -> Graph:
    """Afterwards, a convolution by constant weights holds its own bias, and a matrix product is followed by one sum.

    Weights that have other readers are not scaled, since they would then be stored twice. Nor are those that
    would leave their range, or whose product is strict: `x / 41` and `x * (1 / 41)` may have different floors.
    """
    return rewrite(graph, partial(_fold, find_sensitivity(graph).strict))


def _fold(strict: set[Node], rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, ops.Elementwise):
        return None
    for position, product in enumerate(node.inputs):
        layer = Layer.of(product)
        if layer is None or rewriter.is_shared(product) or product.shape != node.shape:
            continue

        may_scale = not rewriter.is_shared(product.inputs[1]) and rewriter.original.inputs[position] not in strict
        steps = [(reached, affine) for reached, affine in affine_steps(node, position) if may_scale or affine.is_shift]
        if not steps:
            continue

        reached, affine = steps[-1]
        is_plain_bias = isinstance(product.op, ops.MatMul) and len(steps) == 1 and affine.is_shift
        if not is_plain_bias and (folded := layer.followed_by(affine)):
            rewriter.absorb(product)
            result = folded.build(rewriter, product.inputs[0])
            expression = with_replaced(node.op.expression, reached, sc.argument(len(node.inputs), product.dtype))
            return elementwise(rewriter, expression, (*node.inputs, result), node.type)
    return None
