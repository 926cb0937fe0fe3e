"""Graphs and expressions as stable, diffable text."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import fields, is_dataclass

from mlcc.ir import scalar as sc
from mlcc.ir.graph import Graph, Node
from mlcc.ir.ops import Constant, Input

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "less_equal": "<=", "equal": "=="}


def format_scalar(root: sc.Scalar) -> str:
    """One line. A subexpression that is used twice gets a name, so the text grows as the expression does."""
    nodes = list(sc.walk(root))
    uses = Counter(operand for node in nodes for operand in node.operands)
    text: dict[sc.Scalar, str] = {}
    definitions: list[str] = []
    for node in nodes:
        text[node] = _format_one(node, [text[operand] for operand in node.operands])
        if uses[node] > 1 and node.operands:
            definitions.append(f"t{len(definitions)} = {text[node]}; ")
            text[node] = f"t{len(definitions) - 1}"
    return "".join(definitions) + text[root]


def _format_one(node: sc.Scalar, operands: list[str]) -> str:
    match node:
        case sc.Literal():
            return f"{node.value:.9g}" if node.dtype.is_float else str(node.value)
        case sc.Argument():
            return f"x{node.position}"
        case sc.IndexValue():
            return f"{node.dtype}({node.index})"
        case sc.Holds():
            return f"({_format_conditions(node.conditions)})"
        case sc.Load():
            return f"b{node.buffer}[{node.offset}{' if ' + _format_conditions(node.mask) if node.mask else ''}]"
        case sc.Reduction():
            ranges = ", ".join(
                f"{variable} < {extent}" for variable, extent in zip(node.variables, node.extents, strict=True)
            )
            return f"{node.combine}[{ranges}]({operands[0]})"
        case sc.Call() if node.name in _INFIX:
            return f"({operands[0]} {_INFIX[node.name]} {operands[1]})"
        case sc.Call():
            return f"{node.dtype if node.name == 'cast' else node.name}({', '.join(operands)})"
    raise TypeError(node)


def _format_conditions(conditions: sc.Conditions) -> str:
    return " and ".join(f"{condition} >= 0" for condition in conditions)


def format_value(value: object) -> str:
    """An attribute. Fields of a dataclass that have their default are left out."""
    if isinstance(value, sc.Scalar):
        return format_scalar(value)
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if is_dataclass(value) and type(value).__name__ not in ("Expression", "TensorType"):
        pairs = ((field, getattr(value, field.name)) for field in fields(value))
        settings = (f"{field.name}: {format_value(setting)}" for field, setting in pairs if setting != field.default)
        return "{" + ", ".join(settings) + "}"
    return str(value)


def format_operator(node: Node) -> str:
    match node.op:
        case Input(label=label):
            return f"Input {json.dumps(label)}"
        case Constant(array=array):
            return f"Constant {array.ravel().tolist()}" if array.size <= 4 else "Constant"
    return f"{node.op.name} {format_value(node.op)}".removesuffix(" {}")


def format_graph(graph: Graph) -> str:
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        inputs = f" ({', '.join(names[operand] for operand in node.inputs)})" if node.inputs else ""
        origins = f"  # {', '.join(map(json.dumps, node.origins))}" if node.origins else ""
        lines.append(f"{names[node]}: {node.type} = {format_operator(node)}{inputs}{origins}")
    lines += [f"output {json.dumps(name)} = {names[node]}" for name, node in graph.outputs.items()]
    return "\n".join(lines) + "\n"
