"""Merges chains and diamonds of elementwise nodes."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlcc.ir import Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import scalar as sc
from mlcc.passes.common import views
from mlcc.passes.common.algebra import calls_in, is_cheap, quantises
from mlcc.passes.common.formulas import OperandTable, elementwise
from mlcc.passes.common.products import PRODUCTS, multiplies_codes

_MOST_OPERATIONS = 64
_MOST_INPUTS = 12
_MOST_REPEATED_OPERATIONS = 4  # Of an operand that broadcasts, and so is computed again for each element.


@dataclass
class _MergeSet:
    """Nodes that become one, last first, with their formulas. Only the last one is read from outside."""

    members: dict[Node, sc.Scalar] = field(default_factory=dict)
    inputs: set[Node] = field(default_factory=set)
    operations: int = 0

    @property
    def last(self) -> Node:
        return next(iter(self.members))

    def add(self, node: Node, expression: sc.Scalar) -> None:
        self.members[node] = expression
        self.inputs = (self.inputs - {node}) | set(node.inputs)
        self.operations += len(calls_in(expression))

    def has_room_for(self, node: Node, expression: sc.Scalar) -> bool:
        few_inputs = len(self.inputs.union(node.inputs)) - 1 <= _MOST_INPUTS
        return few_inputs and self.operations + len(calls_in(expression)) <= _MOST_OPERATIONS


def merge_elementwise(graph: Graph) -> Graph:
    """Afterwards, an elementwise result that only one elementwise node needs is part of that node's formula.

    The exceptions are formulas that would grow too long, a small operand that is dear to compute, and a value that a
    later kernel reads, if it is less to store than what it is made from.
    """
    groups = _find_groups(graph)

    def merge(rewriter: Rewriter, node: Node) -> Node | None:
        group = groups.get(rewriter.original)
        if group is None or len(group.members) == 1 or group.last is not rewriter.original:
            return None

        operands = OperandTable()
        values: dict[Node, sc.Scalar] = {}
        for member, expression in reversed(group.members.items()):
            arguments = [values.get(operand) or operands[rewriter.copies[operand]] for operand in member.inputs]
            values[member] = sc.apply(expression, arguments)
        rewriter.absorb(*values)
        return elementwise(rewriter, values[rewriter.original], operands.nodes, node.type)

    return rewrite(graph, merge) if any(len(group.members) > 1 for group in groups.values()) else graph


def _find_groups(graph: Graph) -> dict[Node, _MergeSet]:
    """From the outputs back, a node joins the group that all of its readers are in."""
    depths: dict[Node, int] = {}  # The most products on any path to each node.
    for node in graph.nodes:
        depths[node] = max((depths[operand] for operand in node.inputs), default=0) + isinstance(node.op, PRODUCTS)

    groups: dict[Node, _MergeSet] = {}
    for node in reversed(graph.nodes):
        if not isinstance(node.op, ops.Elementwise):
            continue
        expression, readers = node.op.expression, graph.users[node]
        group = groups.get(readers[0]) if readers and node not in graph.results else None
        if (
            group is None
            or any(groups.get(reader) is not group for reader in readers)
            or not group.has_room_for(node, expression)
            or (_narrows(node, expression) and depths[node] < depths[group.last])
            or (quantises(expression) and graph.is_only_pooled(group.last))
            or (node.shape != group.last.shape and not _may_repeat(node, expression))
        ):
            group = _MergeSet()
        group.add(node, expression)
        groups[node] = group
    return groups


def _narrows(node: Node, expression: sc.Scalar) -> bool:
    """Whether it makes codes, or floats that mixed precision can narrow from sums that it cannot."""
    return quantises(expression) or any(map(multiplies_codes, node.inputs))


def _may_repeat(node: Node, expression: sc.Scalar) -> bool:
    """Whether it is trivial, and has no better place with what it is computed from."""
    has_a_place = any(isinstance(operand.op, ops.Elementwise) or _is_product(operand) for operand in node.inputs)
    return not has_a_place and is_cheap(expression) and len(calls_in(expression)) <= _MOST_REPEATED_OPERATIONS


def _is_product(node: Node) -> bool:
    """Whether it is the whole of a product's result, in any order."""
    if isinstance(node.op, ops.View) and views.inverse(node.op, node.inputs[0].shape):
        node = node.inputs[0]
    return isinstance(node.op, PRODUCTS)
