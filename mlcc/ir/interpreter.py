"""Runs a graph with NumPy. It defines what a graph means; it is never what a user's model runs on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.graph import Graph, Node
from mlcc.ir.ops import Input
from mlcc.ir.types import Array


def evaluate_node(node: Node, inputs: Sequence[Array], sizes: Sizes | None = None) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(node.op.reference(inputs, sizes or {})).astype(node.dtype.numpy, copy=False)


def sizes_of(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, int]:
    """The run-time dimensions that the fed arrays imply."""
    sizes = {}
    for name, array in feeds.items():
        for dim, extent in zip(graph.inputs[name].shape, array.shape, strict=True):
            if isinstance(size := ix.as_atom(dim), ix.Size):
                sizes[size.name] = extent
    return sizes


def interpret(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Every output, by name. Unlike a kernel, it rounds each node's result to that node's type."""
    sizes = sizes_of(graph, feeds)
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        if isinstance(node.op, Input) and node.op.label in feeds:
            values[node] = feeds[node.op.label]
        else:
            values[node] = evaluate_node(node, [values[operand] for operand in node.inputs], sizes)
        for operand in dict.fromkeys(node.inputs):
            if graph.users[operand][-1] is node and operand not in graph.results:
                del values[operand]
    return {name: values[node] for name, node in graph.outputs.items()}
