"""The same graph, for other values or ranges of its sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any

from mlcc.ir import index as ix
from mlcc.ir import ops
from mlcc.ir import scalar as sc
from mlcc.ir.graph import Graph, Node
from mlcc.ir.index import Atom, Dim, Index, Size


def specialise(graph: Graph, values: Mapping[Size, Dim]) -> Graph:
    """Its constants are the very same, and its ports keep their names."""
    changed = with_sizes(values)
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = tuple(copies[operand] for operand in node.inputs)
        is_constant = isinstance(node.op, ops.Constant)
        copies[node] = node if is_constant else Node(changed(node.op), inputs, changed(node.type), node.origins)
    sources, results = ({name: copies[x] for name, x in ports.items()} for ports in (graph.inputs, graph.outputs))
    return Graph(sources, results, tuple(copies.values()))


def with_sizes(values: Mapping[Size, Dim]) -> Callable[[Any], Any]:
    """A function that replaces the sizes in an operator or a type."""

    @cache
    def change(index: Index) -> Index:
        return ix.map_atoms(index, change_atom)

    def change_atom(atom: Atom) -> Index:
        if isinstance(atom, ix.Variable):  # It carries its extent.
            return ix.variable(atom.name, change(atom.extent))
        return values.get(atom, atom.expression) if isinstance(atom, Size) else atom.rebuild(change)

    def with_own_variables(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Reduction):
            return node
        variables = tuple(variable for variable in map(change, node.variables) if variable != 0)
        return sc.Reduction(node.dtype, node.combine, variables, node.body) if variables else node.body

    def changed(value: Any) -> Any:
        if isinstance(value, ix.Expression):
            return change(value)
        if isinstance(value, sc.Scalar):
            return sc.transform(value, with_own_variables, change)
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        if not is_dataclass(value) or isinstance(value, type | ops.Constant):
            return value
        parts = {field.name: changed(getattr(value, field.name)) for field in fields(value)}
        return ops.View.create(**parts) if isinstance(value, ops.View) else replace(value, **parts)

    return changed
