"""Shortens the formulas that take a layer's sums back to codes, which can cost as much as the layer itself."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mlcc.ir import DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Argument, Call, Literal, Scalar
from mlcc.passes.common.algebra import is_moderate, quantises
from mlcc.passes.common.formulas import elementwise
from mlcc.passes.common.sensitivity import find_sensitivity

_LIMITS = {"maximum": max, "minimum": min}


def shorten_requantising(graph: Graph) -> Graph:
    """Afterwards, the codes' scale is part of the constants before it, and a ReLU is part of their clamp.

    Codes that are dequantised in the same formula never become bytes.
    """
    if not any(map(_quantises, graph.nodes)):
        return graph
    as_written = find_sensitivity(graph).as_written

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Elementwise) or not _quantises(node):
            return None
        shortener = _Shortener(rewriter, list(node.inputs), may_round=rewriter.original not in as_written)
        shorter = sc.transform(node.op.expression, shortener.shorten)
        return None if shorter is node.op.expression else elementwise(rewriter, shorter, shortener.inputs, node.type)

    return rewrite(graph, rule)


def _quantises(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise) and quantises(node.op.expression)


def _is_nearest(value: Scalar) -> bool:
    return isinstance(value, Call) and value.name == "nearest_integer"


@dataclass
class _Shortener:
    rewriter: Rewriter
    inputs: list[Node]  # It gains the new constants.
    may_round: bool

    def shorten(self, value: Scalar) -> Scalar:
        match value:
            case Call(name="maximum" | "minimum", arguments=(Call() as inner, Literal(value=limit))):
                if inner.name == value.name and isinstance(other := inner.arguments[1], Literal):
                    return sc.call(value.name, inner.arguments[0], _LIMITS[value.name](limit, other.value))
            case Call(name="cast" | "subtract", dtype=DType.FLOAT32) if steps := _steps(value):
                return sc.cast(steps, DType.FLOAT32)
            case Call(name="multiply", arguments=(x, Literal(value=factor))) if self.may_round and value.dtype.is_float:
                return (self._scaled(x, factor) if factor > 0 and is_moderate(factor) else None) or value
            case Call(name="divide", arguments=(x, Argument(position=position))) if self.may_round:
                return self._times_reciprocal(x, self.inputs[position]) or value
        return value

    def _scaled(self, value: Scalar, factor: float) -> Scalar | None:
        """`value * factor`, if that takes no further operation."""
        match value:
            case Literal():
                return value * factor
            case Argument(position=position) if (array := self.inputs[position].array) is not None:
                return self._operand(self.rewriter.constant(array.astype(np.float64) * factor, value.dtype))
            case Call(name="multiply", arguments=(x, Literal() | Argument() as y)):
                scaled = self._scaled(y, factor)
                return scaled and x * scaled
            case Call(name="add" | "subtract" | "maximum" | "minimum", arguments=(x, y)):
                first, second = self._scaled(x, factor), self._scaled(y, factor)
                return first and second and sc.call(value.name, first, second)
        return None

    def _times_reciprocal(self, x: Scalar, divisor: Node) -> Scalar | None:
        """For a scale that is found at run time."""
        if divisor.type.elements != 1 or not divisor.dtype.is_float:
            return None
        return x * self._operand(self.rewriter.map(lambda scale: 1 / scale, divisor, dtype=x.dtype))

    def _operand(self, node: Node) -> Scalar:
        self.inputs.append(node)
        return sc.argument(len(self.inputs) - 1, node.dtype)


def _steps(value: Scalar) -> Scalar | None:
    """`n`, if the value is `float(byte(n + zero)) - zero` and `n` was clamped for that byte."""
    zero: sc.Number = 0
    match value:
        case Call(name="subtract", arguments=(value, Literal(value=zero))):
            pass
    match value:
        case Call(name="cast", arguments=(Call(name="cast", dtype=DType.UINT8, arguments=(shifted,)),)):
            steps = shifted.arguments[0] if zero and isinstance(shifted, Call) else shifted
            is_undone = _is_nearest(steps) and (not zero or shifted is steps + zero)
            return steps if is_undone and _is_within(steps.operands[0], -zero, 255 - zero) else None
    return None


def _is_within(value: Scalar, low: float, high: float) -> bool:
    match value:
        case Call(name="minimum", arguments=(x, Literal(value=limit))) if limit >= low:
            return _is_within(x, low, np.inf if limit <= high else high)
        case Call(name="maximum", arguments=(_, Literal(value=limit))):
            return limit >= low and high == np.inf
    return False
