"""Replaces nodes by others that were built outside the graph, on any of its nodes."""

from __future__ import annotations

from collections.abc import Callable

from mlcc.ir import Graph, Node
from mlcc.passes.dce import drop_dead_nodes


def with_aliases(graph: Graph, alias_of: Callable[[Node], Node | None]) -> Graph | None:
    """The graph with each node's alias in its place, or None if that makes a cycle. An alias may have one in turn.

    Nodes keep their order, unless an earlier reader now needs one.
    """
    copies: dict[Node, Node] = {}
    entered: set[Node] = set()
    pending = list(reversed(graph.nodes))
    while pending:
        node = pending.pop()
        if node in copies:
            continue

        alias = alias_of(node)
        missing = [needed for needed in ((alias,) if alias else node.inputs) if needed not in copies]
        if missing:
            if node in entered:
                return None
            entered.add(node)
            pending += [node, *reversed(missing)]
        elif alias:
            copies[node] = copies[alias]
        else:
            inputs = tuple(copies[operand] for operand in node.inputs)
            copies[node] = node if inputs == node.inputs else Node(node.op, inputs, node.type, node.origins)

    outputs = {name: copies[node] for name, node in graph.outputs.items()}
    return drop_dead_nodes(Graph(graph.inputs, outputs, tuple(dict.fromkeys(copies.values()))))
