"""Gives a graph its storage types for costing alone: without converting weights, and as if a window had no cuts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mlcc.ir import DType, Graph, Node, Rewriter, ops
from mlcc.passes.dce import drop_dead_nodes
from mlcc.passes.mixed_precision import LARGE_TABLE
from mlcc.passes.search.windows import ACTIVATION

_WEIGHTS = "mlcc.weights."
_FACTOR = "mlcc.factor."


def typed_for_costing(graph: Graph, precision: Callable[[Graph], Graph]) -> Graph:
    """A graph with the kernels of `precision(graph)`, whose large weights are zeros that take no memory.

    Mixed precision leaves a graph's ports wide, but a window's ports are in truth activations. So while it runs,
    such an input is the result of a product and such an output is copied once more. Weights are inputs meanwhile,
    and an embedding table, which is stored as an activation is, is a product too.
    """
    return _without_stand_ins(precision(_with_stand_ins(graph)))


def _with_stand_ins(graph: Graph) -> Graph:
    def stand_in(rewriter: Rewriter, node: Node) -> Node | None:
        if node.dtype is not DType.FLOAT32 or node.rank < 2:
            return None
        if isinstance(node.op, ops.Input) and node.op.label.startswith(ACTIVATION):
            return _product_like(rewriter, node, node.op.label)
        if node.array is None or node in graph.results:
            return None
        if all(isinstance(one.op, ops.MatMul | ops.Conv) for one in graph.users[node]):
            return rewriter.input(f"{_WEIGHTS}{len(rewriter.inputs)}", node.dtype, node.shape)
        if node.array.size >= LARGE_TABLE and all(isinstance(one.op, ops.Gather) for one in graph.users[node]):
            return _product_like(rewriter, node, _WEIGHTS)
        return None

    rewriter = Rewriter(graph)
    result = rewriter.run(stand_in)
    rewriter.origins = ()
    exits = {
        name: rewriter.map(lambda value: value, node, dtype=node.dtype)
        for name, node in result.outputs.items()
        if name.startswith(ACTIVATION)
    }
    return Graph({**graph.inputs, **rewriter.inputs}, {**result.outputs, **exits}, (*result.nodes, *exits.values()))


def _product_like(rewriter: Rewriter, node: Node, label: str) -> Node:
    *batch, rows, columns = node.shape
    left = rewriter.input(f"{_FACTOR}{len(rewriter.inputs)}", node.dtype, (*batch, rows, 1))
    right = rewriter.input(f"{_FACTOR}{len(rewriter.inputs)}", node.dtype, (*batch, 1, columns))
    rewriter.origins = (label,)
    return rewriter.add(ops.MatMul(), left, right)


def _label(node: Node) -> str:
    """What a stand-in stands for."""
    if isinstance(node.op, ops.MatMul):
        return node.origins[0] if node.origins else ""
    if isinstance(node.op, ops.Elementwise) and node.op.is_copy and isinstance(node.inputs[0].op, ops.Input):
        node = node.inputs[0]
    return node.op.label if isinstance(node.op, ops.Input) else ""


def _without_stand_ins(graph: Graph) -> Graph:
    def restore(rewriter: Rewriter, node: Node) -> Node | None:
        label = _label(rewriter.original)
        if label.startswith(_WEIGHTS):
            shape = [extent for extent in node.shape if isinstance(extent, int)]
            return rewriter.constant(np.broadcast_to(np.zeros((), node.dtype.numpy), shape))
        if isinstance(node.op, ops.MatMul) and label.startswith(ACTIVATION):
            return rewriter.input(label, node.dtype, node.shape)
        return None

    rewriter = Rewriter(graph)
    result = rewriter.run(restore)
    inputs = {name: node for name, node in graph.inputs.items() if not name.startswith((_WEIGHTS, _FACTOR))}
    outputs = {name: node.inputs[0] if name.startswith(ACTIVATION) else node for name, node in result.outputs.items()}
    return drop_dead_nodes(Graph({**inputs, **rewriter.inputs}, outputs, result.nodes))
