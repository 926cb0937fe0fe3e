"""Dead code elimination."""

from __future__ import annotations

from mlcc.ir import Graph


def drop_dead_nodes(graph: Graph) -> Graph:
    """Afterwards, every node is a graph input or contributes to an output."""
    needed = {*graph.outputs.values(), *graph.inputs.values()}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.inputs)
    if len(needed) == len(graph.nodes):
        return graph
    return Graph(graph.inputs, graph.outputs, tuple(node for node in graph.nodes if node in needed))
