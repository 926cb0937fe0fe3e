"""Applies the rules that nearly always pay, without asking for costs: those that merge layers with one input.

This file only chooses the layers, such as those for queries, keys and values. The shipped rules do the merging.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import Builder, Graph, Node, ops
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import concrete_shape
from mlcc.ir.graph import merged_origins
from mlcc.passes.common import views
from mlcc.passes.common.algebra import arguments_in, with_replaced
from mlcc.passes.common.formulas import compact
from mlcc.passes.common.packed import encoding_of
from mlcc.passes.common.products import Layer, affine_steps
from mlcc.passes.search.moves import Rewrite
from mlcc.passes.substitution.bridge import Bridge
from mlcc.passes.substitution.editing import Edit
from mlcc.passes.substitution.operators import Activation, Sliding

_ALIGNMENT = 8  # In elements. A slice that starts at a multiple of this can feed tensor cores without a copy.


@dataclass(frozen=True)
class _Branch:
    """A layer and the function of one argument that follows it, which together give `result`."""

    layer: Layer
    activation: sc.Scalar
    result: Node


def substitute_greedily(graph: Graph) -> tuple[Graph, list[Rewrite]]:
    """Afterwards, layers with constant weights that share an input and an activation are slices of one layer.

    A layer is left alone if it would lose an epilogue, as the two halves of a gated MLP would, or if it is an output.
    Those are for the search to decide. The list has each application of a rule.
    """
    groups: defaultdict[Hashable, list[_Branch]] = defaultdict(list)
    for node in graph.nodes:
        if branch := _branch_of(graph, node):
            groups[_merge_key(branch)].append(branch)

    edit = Edit(Bridge(graph))
    rewrites: list[Rewrite] = []
    for branches in groups.values():
        if len(branches) > 1:
            biased = any(branch.layer.bias is not None for branch in branches)
            _merge(edit, [_steps(edit, branch, biased) for branch in branches], rewrites)
    return edit.finish() if rewrites else graph, rewrites


def _merge_key(branch: _Branch) -> Hashable:
    """Equal for layers that can become one."""
    product, weights = branch.layer.product, branch.layer.weights
    batch = weights.shape[:-2] if isinstance(product.op, ops.MatMul) else ()
    is_aligned = branch.layer.filters % _ALIGNMENT == 0
    storage = weights.dtype, encoding_of(product.inputs[1])
    return product.inputs[0], product.op, storage, batch, branch.activation, branch.result.dtype, is_aligned


def _merge(edit: Edit, layers: Sequence[list[Node]], rewrites: list[Rewrite]) -> list[Node]:
    """Merges two halves of the layers step by step: products, then biases, then activations. Returns the new steps."""
    if len(layers) == 1:
        return layers[0]
    middle = (len(layers) + 1) // 2
    steps = []
    for pair in zip(_merge(edit, layers[:middle], rewrites), _merge(edit, layers[middle:], rewrites), strict=False):
        if (merged := edit.merge(*pair)) is None:
            break
        rule, node = merged
        rewrites.append(Rewrite("substitution", rule.name, merged_origins(pair)))
        steps.append(node)
    return steps


def _steps(edit: Edit, branch: _Branch, biased: bool) -> list[Node]:
    """Respells a branch with one node for each step. If it must be `biased` and is not, its bias is zero."""
    layer, product = branch.layer, branch.layer.product
    origins = branch.result.origins
    if isinstance(product.op, ops.Conv):
        steps = [edit.build("conv", tuple(map(Sliding.of, product.op.windows)), product.inputs[:2], product.origins)]
    else:
        steps = [edit.build("matmul", None, product.inputs, product.origins)]

    if biased:
        bias = np.zeros(layer.filters, product.dtype.arithmetic.numpy) if layer.bias is None else layer.bias
        vector = Builder().constant(bias.reshape(*[1] * (product.rank - 1), -1))
        steps.append(edit.build("bias", None, (steps[-1], vector), origins))
    if not isinstance(branch.activation, sc.Argument) or branch.result.dtype is not product.dtype:
        steps.append(edit.build("activate", Activation(branch.activation, branch.result.dtype), steps[-1:], origins))

    edit.replace(branch.result, steps[-1])
    return steps


def _branch_of(graph: Graph, product: Node) -> _Branch | None:
    layer = Layer.of(product) or _packed_layer(product)
    if layer is None or (isinstance(product.op, ops.Conv) and product.op.groups != 1):
        return None
    if any(operand.dtype is not product.dtype or 0 in operand.shape for operand in product.inputs[:2]):
        return None
    branch = _with_epilogue(layer, graph.only_user(product)) or _Branch(layer, sc.argument(0, product.dtype), product)
    return None if _has_epilogue(graph, branch.result) or _is_output(graph, branch.result) else branch


def _packed_layer(product: Node) -> Layer | None:
    """Merging changes no weight, so zeros of the same shape stand in for them."""
    if not isinstance(product.op, ops.MatMul) or encoding_of(weights := product.inputs[1]) is None:
        return None
    return Layer(product, np.broadcast_to(np.zeros((), weights.dtype.numpy), concrete_shape(weights.shape, {})), None)


def _with_epilogue(layer: Layer, reader: Node | None) -> _Branch | None:
    """The branch that ends at `reader`, if that only adds a bias and applies an activation."""
    if reader is None or not isinstance(reader.op, ops.Elementwise) or reader.shape != layer.product.shape:
        return None
    position, expression = reader.inputs.index(layer.product), reader.op.expression
    biased: Layer | None = layer
    for reached, affine in affine_steps(reader, position):
        if affine.is_shift:
            biased = layer.followed_by(affine)
            expression = with_replaced(reader.op.expression, reached, sc.argument(position, layer.product.dtype))
    if biased is None or arguments_in(expression) != (position,):
        return None
    return _Branch(biased, compact(expression, reader.inputs)[0], reader)


def _has_epilogue(graph: Graph, node: Node) -> bool:
    """Whether elementwise work on the whole result is all that reads it."""
    reader = graph.only_user(node)
    if reader and isinstance(reader.op, ops.View) and views.inverse(reader.op, node.shape):
        return _has_epilogue(graph, reader)
    return reader is not None and isinstance(reader.op, ops.Elementwise) and reader.shape == node.shape


def _is_output(graph: Graph, node: Node) -> bool:
    """An output has memory of its own, so a slice would have to be copied there."""
    viewers = (user for user in graph.users[node] if isinstance(user.op, ops.View))
    return not graph.results.isdisjoint((node, *viewers))
