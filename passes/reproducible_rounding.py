"""Keeps a backend's compiler and maths library from changing a last bit that decides something."""

from __future__ import annotations

from dataclasses import replace

from mlcc.ir import DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Call, Scalar
from mlcc.passes.common.sensitivity import find_sensitivity


def round_reproducibly(graph: Graph) -> Graph:
    """Afterwards, arithmetic that leads from inputs to a step or an angle rounds where, and how, the file says.

    A multiplication is not fused with the sum after it. Logarithms and powers, which maths libraries do not round
    correctly, go through float64. No other pass understands the result, so this one comes last.
    """
    reproducible = find_sensitivity(graph).reproducible

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        calls = reproducible.get(rewriter.original)
        if not calls or not isinstance(node.op, ops.Elementwise | ops.Generate):
            return None

        expression = _respelled(node.op.expression, calls)
        if expression is node.op.expression:
            return None
        return rewriter.add(replace(node.op, expression=expression), *node.inputs, dtype=node.dtype)

    return rewrite(graph, rule)


def _respelled(expression: Scalar, calls: set[Call]) -> Scalar:
    rebuilt: dict[Scalar, Scalar] = {}
    for value in sc.walk(expression):
        operands = [rebuilt[operand] for operand in value.operands]
        name = value.name if isinstance(value, Call) and value in calls else None

        if name == "multiply":
            rebuilt[value] = sc.call("unfused_multiply", *operands)
        elif name in ("log", "power"):
            doubles = [sc.cast(operand, DType.FLOAT64) for operand in operands]
            rebuilt[value] = sc.cast(sc.call(name, *doubles), value.dtype)
        else:
            rebuilt[value] = value.rebuild(operands, lambda index: index) if operands else value
    return rebuilt[expression]
