"""The values of nodes that constant folding has not come to yet, or has left because they would grow."""

from __future__ import annotations

from mlcc.ir import Array, Node, ops
from mlcc.ir import scalar as sc
from mlcc.ir.interpreter import evaluate_node
from mlcc.ir.types import widen
from mlcc.passes.common import views
from mlcc.passes.common.constants import uniform_value

_MOST_DEPTH = 6


def known_value(node: Node, depth: int = _MOST_DEPTH) -> Array | None:
    """The values of a constant, or of a few views and formulas of constants."""
    if node.array is not None or depth == 0 or not node.type.is_static:
        return node.array
    match node.op:
        case ops.View() as view if views.is_static(view):
            pass
        case ops.Elementwise(expression=formula) if not formula.leaves:
            pass
        case ops.Generate(expression=sc.Literal()):
            pass
        case _:
            return None

    operands = []
    for operand in node.inputs:
        if (value := known_value(operand, depth - 1)) is None:
            return None
        operands.append(value)
    return evaluate_node(node, operands)


def known_number(node: Node) -> sc.Number | None:
    """The value that all of a known tensor's elements have, if there is one."""
    if (value := known_value(node)) is None or (least := uniform_value(value)) is None:
        return None
    number: sc.Number = widen(least).item()
    return number
