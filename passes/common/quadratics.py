"""Recognises sums that follow from a tensor's mean and variance, however a norm is spelled.

For a term `t` of degree two in `x`, with the leading coefficient `a`, the sum over n values is `n t(m) + a S`. Here `m`
is their mean and `S` the sum of their squared distances from it. Unlike a sum of `x²`, this loses nothing to
cancellation when the mean is large.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from mlcc.ir import Node, ops
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Call, Scalar
from mlcc.passes.common.algebra import with_replaced
from mlcc.passes.common.formulas import OperandTable


@dataclass(frozen=True)
class Quadratic:
    """`formula` has `x` as its first argument, and then the `others`, which are the same along the summed axes."""

    x: Node
    others: tuple[Node, ...]
    formula: Scalar
    leading: Scalar | None  # In terms of the others. None if the formula is linear.

    @staticmethod
    def of(term: Node, axes: Sequence[int]) -> Quadratic:
        """At worst, the term is linear in itself."""
        others, x = OperandTable(1), term
        variable = formula = sc.argument(0, term.dtype)
        while (source := _only_varying(x, axes)) and (x is term or _is_centred(x, source)):
            arguments = [variable if other is source else others[other] for other in x.inputs]
            longer = with_replaced(formula, variable, sc.apply(cast(ops.Elementwise, x.op).expression, arguments))
            if not (found := _degree(longer, variable)) or not (found[0] == 2 or _is_centred(x, source)):
                break
            x, formula = source, longer

        degree, leading = _degree(formula, variable) or (1, formula)
        return Quadratic(x, others.nodes if x is not term else (), formula, leading if degree == 2 else None)

    def total(self, count: Scalar, mean: Scalar, squares: Scalar, others: Sequence[Scalar]) -> Scalar:
        arguments = [mean, *others]
        at_mean = sc.apply(self.formula, arguments) * count
        return at_mean if self.leading is None else at_mean + sc.apply(self.leading, arguments) * squares


def _only_varying(node: Node, axes: Sequence[int]) -> Node | None:
    """The one input of an elementwise node that changes along the axes, if all is in one type of arithmetic."""
    if not isinstance(node.op, ops.Elementwise) or not node.dtype.is_float:
        return None
    varying = {operand for operand in node.inputs if any(operand.shape[axis] != 1 for axis in axes)}
    source = varying.pop() if len(varying) == 1 else None
    return source if source and (source.shape, source.dtype.arithmetic) == (node.shape, node.dtype.arithmetic) else None


def _is_centred(node: Node, source: Node) -> bool:
    """Whether something that was computed for its row, such as the mean, has joined the source."""
    return any(operand is not source and not isinstance(operand.op, ops.Stored) for operand in node.inputs)


def _degree(formula: Scalar, variable: Scalar) -> tuple[int, Scalar] | None:
    """The degree and the leading coefficient, of a polynomial whose degree is at most two."""
    found: dict[Scalar, tuple[int, Scalar]] = {}
    for node in sc.walk(formula):
        parts = [found[operand] for operand in node.operands]
        if node is variable:
            found[node] = 1, sc.literal(1, node.dtype)
        elif not any(degree for degree, _ in parts):
            found[node] = 0, node
        elif isinstance(node, Call) and (combined := _combined(node.name, parts)) and combined[0] <= 2:
            found[node] = combined
        else:
            return None
    return found[formula]


def _combined(primitive: str, parts: Sequence[tuple[int, Scalar]]) -> tuple[int, Scalar] | None:
    degrees, leading = zip(*parts, strict=True)
    if primitive == "multiply" or (primitive == "divide" and not degrees[1]) or primitive == "negate":
        return sum(degrees), sc.call(primitive, *leading)
    if primitive in ("add", "subtract"):
        highest = (own if degree == max(degrees) else sc.literal(0, own.dtype) for degree, own in parts)
        return max(degrees), sc.call(primitive, *highest)
    return None
