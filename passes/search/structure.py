"""Recognises graphs that differ only in their names, the order of their nodes and the values of their weights."""

from __future__ import annotations

from collections.abc import Hashable

from mlcc.ir import Graph, Node, ops


def structure(graph: Graph) -> Hashable:
    """A key that is equal for graphs that compile to the same kernels. It reads no constant."""
    numbers = numbering(graph)
    operators = (None if isinstance(node.op, ops.Constant) else node.op for node in numbers)
    nodes = tuple((op, node.type, *map(numbers.get, node.inputs)) for op, node in zip(operators, numbers, strict=True))
    return nodes, tuple((name, numbers[node]) for name, node in graph.outputs.items())


def numbering(graph: Graph) -> dict[Node, int]:
    """Numbers the nodes as a walk back from the outputs meets them, whatever order they were built in."""
    numbers: dict[Node, int] = {}
    pending = list(graph.outputs.values())
    while pending:
        if (node := pending.pop()) not in numbers:
            numbers[node] = len(numbers)
            pending += node.inputs
    return numbers
