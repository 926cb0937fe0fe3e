"""Which values a half type may not be able to hold."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from mlcc.ir import Array, DType, Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Call, Literal, Scalar
from mlcc.ir.types import widen
from mlcc.passes.common.handover import Handover
from mlcc.passes.common.products import PRODUCTS, multiplies_codes

# float16 ends at 65504, and a sum with a number of this size has already lost its fraction.
HUGE = 2.0**12

_GROWS = frozenset({"exp", "expm1", "sinh", "cosh", "tan"})
_BOUNDED = frozenset({"sigmoid", "tanh", "erf", "sin", "cos", "atan", "sign"})
_SHRINKS = _BOUNDED | {"log", "log1p", "sqrt", "rsqrt", "asinh"}


def largest_finite(array: Array) -> float:
    """The greatest magnitude, infinity and NaN aside."""
    largest = max(-float(array.min(initial=0)), float(array.max(initial=0)))
    return largest if math.isfinite(largest) else float(np.abs(array[np.isfinite(array)]).max(initial=0))


_largest: WeakKeyDictionary[Node, float] = WeakKeyDictionary()


def largest_constant(node: Node) -> float:
    """`largest_finite` of a constant, which is read only once however often the search asks."""
    if node not in _largest:
        _largest[node] = math.inf if node.array is None else largest_finite(widen(node.array))
    return _largest[node]


def huge_nodes(graph: Graph) -> set[Node]:
    """Nodes that may be far larger than activations are: squares, exponentials, masks, and sums of those."""
    huge: set[Node] = set()

    def is_huge(node: Node) -> bool:
        if node.array is not None:
            return node.dtype.is_float and largest_constant(node) > HUGE
        return node in huge

    for node in graph.nodes:
        match node.op:
            case ops.Elementwise(expression=expression) | ops.Generate(expression=expression):
                sums = [position for position, operand in enumerate(node.inputs) if _is_sums(operand)]
                found = _may_be_huge(expression, [is_huge(operand) for operand in node.inputs], sums)
            case ops.Input(label=Handover(is_huge=found)):
                pass
            case ops.View(fill=Scalar() as fill) if _may_be_huge(fill, []):
                found = True
            case _:
                found = not isinstance(node.op, PRODUCTS) and any(map(is_huge, node.inputs))
        if found and node.dtype.is_float:
            huge.add(node)
    return huge


def _is_sums(node: Node) -> bool:
    """Whether it is a product of codes, or one that has yet to be rescaled."""
    is_raw = node.dtype is DType.INT32 and isinstance(node.op, ops.View | ops.Elementwise)
    return multiplies_codes(node) or (is_raw and multiplies_codes(node.inputs[0]))


def _may_be_huge(expression: Scalar, arguments: Sequence[bool], sums: Container[int] = ()) -> bool:
    """The arguments at the positions `sums` are huge until they meet their scale."""
    huge: dict[Scalar, bool] = {}
    unscaled: set[Scalar] = set()
    for node in sc.walk(expression):
        keeps_size = isinstance(node, Call) and node.name in ("add", "subtract", "cast")
        if (isinstance(node, sc.Argument) and node.position in sums) or (keeps_size and node.operands[0] in unscaled):
            unscaled.add(node)

        match node:
            case _ if node in unscaled:
                found = True
            case Call(name="multiply", arguments=(x, y)) if x in unscaled:
                found = huge[y]
            case Literal(value=value):
                found = HUGE < abs(value) < math.inf
            case sc.Argument(position=position):
                found = arguments[position]
            case sc.IndexValue(index=index):
                found = max(map(abs, ix.bounds(index))) > HUGE
            case Call(name="cast", arguments=(x,)) if x.dtype.is_integer:
                found = x.dtype.bytes > 1
            case Call(name="multiply", arguments=(x, y)) if _is_power_of(x, y) or _is_power_of(y, x):
                found = not any(isinstance(factor, Call) and factor.name in _BOUNDED for factor in (x, y))
            case Call(name="divide", arguments=(x, y)):  # A share of a sum is small again, but a reciprocal is not.
                found = not huge[y] and (huge[x] or isinstance(x, Literal))
            case Call(name="minimum", arguments=(_, Literal(value=limit))) if abs(limit) <= HUGE:
                found = False
            case Call(name=name):
                grows = name in _GROWS or name == "power"
                found = grows or (name not in _SHRINKS and any(huge[operand] for operand in node.operands))
            case _:
                found = False
        huge[node] = found and node.dtype.is_float
    return huge[expression]


def _is_power_of(x: Scalar, base: Scalar) -> bool:
    return x is base or (isinstance(x, Call) and x.name == "multiply" and all(factor is base for factor in x.arguments))
