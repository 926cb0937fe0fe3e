"""Estimates how large each value is, and what it is made of: constants, inputs, integers or learned activations.

These are orders of magnitude, not bounds. A float input, and whatever a layer reads from another, counts as about 1.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from mlcc.ir import DType, Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.primitives import QUANTISING
from mlcc.ir.scalar import Call, Literal, Scalar
from mlcc.passes.common.algebra import calls_in
from mlcc.passes.common.handover import Handover
from mlcc.passes.common.products import PRODUCTS
from mlcc.passes.common.ranges import HUGE

_MOST_COORDINATES = 6  # A product of no greater depth combines coordinates with frequencies.
_LARGEST_BYTE = 2.0**8  # Up to here, every half type holds integers exactly.
_LARGEST_COUNT = 2.0**24
_LIMIT = 2.0**100  # Sizes stay within this factor of 1, so that no part of one overflows or vanishes.
_SAMPLED_ELEMENTS = 1 << 12

_KEEPS_SIZE = frozenset({
    "add", "subtract", "maximum", "minimum", "where", "negate", "abs", "floor", "ceil", "round", "cast",
    "round_to_float16", "round_to_bfloat16", "bit_or", "bit_xor", "shift_left", "shift_right", *QUANTISING,
})  # fmt: skip


@dataclass(frozen=True)
class Magnitude:
    size: float = 1
    counted: float = 0  # The size of the part that comes from integers, such as positions.
    learned: float = 0  # The size of the part that comes from layers. Its last bits are noise at any precision.
    is_constant: bool = False
    has_coordinate: bool = False  # Whether it holds an input that was spread over frequencies, whose size is unknown.

    def scaled(self, factor: float) -> Magnitude:
        size, counted, learned = (_limited(part * factor) for part in (self.size, self.counted, self.learned))
        return Magnitude(size, counted, learned, self.is_constant, self.has_coordinate)

    def resized(self, size: float) -> Magnitude:
        return self.scaled(size / self.size) if self.size else self


def magnitudes(graph: Graph) -> dict[Node, Magnitude]:
    found: dict[Node, Magnitude] = {}
    for node in graph.nodes:
        found[node] = _of_node(node, [found[operand] for operand in node.inputs])
    return found


def is_layer(node: Node) -> bool:
    """Whether the node is a product of real depth, rather than an outer product or one of a few coordinates."""
    if not isinstance(node.op, ops.MatMul | ops.Conv):
        return isinstance(node.op, PRODUCTS)

    has_window = isinstance(node.op, ops.Conv) and any(window.taps != 1 for window in node.op.windows)
    return has_window or depth_of(node) > _MOST_COORDINATES


def depth_of(product: Node) -> int:
    """The most terms in one sum of a product: for attention, in a score."""
    x, weights = product.inputs[:2]
    return ix.upper(ix.product(weights.shape[1:]) if isinstance(product.op, ops.Conv) else x.shape[-1])


def formula_of(node: Node) -> Scalar | None:
    """The scalar expression that the node's operator holds."""
    if isinstance(node.op, ops.Attention):
        return node.op.score
    return node.op.expression if isinstance(node.op, ops.Elementwise | ops.Generate) else None


def magnitudes_within(node: Node, formula: Scalar, inputs: Sequence[Magnitude]) -> dict[Scalar, Magnitude]:
    """The magnitude of each subexpression of a node's formula, operands first."""
    if isinstance(node.op, ops.Attention):
        arguments = [Magnitude(learned=1), *inputs[3:]]
    else:
        pairs = zip(node.inputs, inputs, strict=True)
        arguments = [given if operand.shape == node.shape else _spread(given) for operand, given in pairs]

    found: dict[Scalar, Magnitude] = {}
    for value in sc.walk(formula):
        match value:
            case sc.Argument(position=position):
                found[value] = arguments[position]
            case Literal(value=number):
                found[value] = _of_constant(abs(number) if math.isfinite(number) else 0, value.dtype)
            case sc.IndexValue(index=index):
                size = float(max(map(abs, ix.bounds(index))))
                found[value] = Magnitude(size, counted=0 if ix.is_dim(index) else size)
            case Call(name="subtract") if (rest := _uncancelled(value)) is not None:
                found[value] = _largest([_of_fraction(found[value.arguments[0]]), *(found[term] for term in rest)])
            case Call():
                found[value] = _of_call(value, [found[operand] for operand in value.arguments])
            case _:
                found[value] = Magnitude()
    return found


# ---- Nodes ---------------------------------------------------------------------------------------------------


def _of_node(node: Node, inputs: Sequence[Magnitude]) -> Magnitude:
    match node.op:
        case ops.Input(label=Handover(magnitude=magnitude)):
            return magnitude
        case ops.Fetch():  # Later trips of a loop may put anything there.
            return _largest([*inputs, _of_input("", node.dtype)])
        case ops.Input(label=label):
            return _of_input(label, node.dtype)
        case ops.Constant() as constant:
            return _of_constant(_root_mean_square(constant), node.dtype)
        case ops.Elementwise(expression=formula) | ops.Generate(expression=formula):
            return magnitudes_within(node, formula, inputs)[formula]
        case ops.MatMul() | ops.Conv():
            return _of_product(node, inputs)
        case ops.Unpack() as op:
            first_rows = op.reference([np.asarray(operand.array)[:16] for operand in node.inputs], {})
            return _of_constant(_root_mean_square(ops.Constant(first_rows)), node.dtype)
        case ops.Attention():
            return _of_layer(1, inputs[2].counted)
        case ops.Recurrence():
            return _of_layer(1, 0)
        case ops.Sort(axis=axis):
            extent = ix.upper(node.inputs[0].shape[axis])
            return Magnitude(extent, counted=extent)
        case ops.Search() | ops.Suppress():
            extent = ix.upper(node.inputs[0].shape[-1 if isinstance(node.op, ops.Search) else 1])
            return Magnitude(extent, counted=extent)
        case ops.Scan(combine="add", axis=axis):
            return _of_sum(inputs[0], node.shape[axis], counts=True)
        case ops.Reduce(combine="add", axes=axes):
            terms = ix.product(node.inputs[0].shape[axis] for axis in axes)
            return _of_sum(inputs[0], terms, counts=node.dtype.is_integer)
        case ops.Pool(combine="add", windows=windows):
            return _of_sum(inputs[0], ix.product(window.taps for window in windows), counts=False)
        case ops.Concat():
            return _largest(inputs)
        case ops.Scatter() | ops.Update():
            return _largest(inputs[:2])
    return inputs[0]


def _of_input(label: str, dtype: DType) -> Magnitude:
    """Only its name tells a mask of 0 and 1 from positions of the same type."""
    if not dtype.is_integer or "mask" in label.lower():
        return Magnitude()

    size = min(float(np.iinfo(dtype.numpy).max), _LARGEST_COUNT)
    return Magnitude(size, counted=size if size > _LARGEST_BYTE else 0)


def _of_constant(size: float, dtype: DType) -> Magnitude:
    is_count = dtype.is_integer and size > _LARGEST_BYTE
    return Magnitude(_limited(size), counted=size if is_count else 0, is_constant=True)


_measured: WeakKeyDictionary[ops.Constant, float] = WeakKeyDictionary()


def _root_mean_square(constant: ops.Constant) -> float:
    """Of an even sample of the finite elements, since the array may be gigabytes of a mapped file."""
    if constant not in _measured:
        sample = constant.array
        while sample.size > _SAMPLED_ELEMENTS:
            longest = int(np.argmax(sample.shape))
            sample = sample[(*[slice(None)] * longest, slice(None, None, 3))]

        values = sample.astype(np.float64)
        finite = np.abs(values[np.isfinite(values)]).clip(max=_LIMIT)
        _measured[constant] = math.sqrt(np.square(finite).mean()) if finite.size else 0
    return _measured[constant]


def _of_sum(term: Magnitude, terms: ix.Dim, *, counts: bool) -> Magnitude:
    total = term.scaled(ix.upper(terms))
    return replace(total, counted=total.size) if counts and not total.learned else total


def _of_product(node: Node, inputs: Sequence[Magnitude]) -> Magnitude:
    left, right, *bias = inputs
    gain = math.sqrt(depth_of(node))  # Terms have random signs.
    whole = _times(_spread(left), _spread(right)).scaled(gain)
    if not is_layer(node):
        return _largest([whole, *bias])

    if not left.is_constant and not right.is_constant:
        return _of_layer(1, whole.counted)
    return _of_layer(gain * math.prod(1 if side.learned else side.size for side in (left, right)), whole.counted)


def _of_layer(learned: float, counted: float) -> Magnitude:
    """Of the integers that a layer reads, it passes on only a size that might overflow."""
    learned, counted = _limited(learned) or 1, counted if counted > HUGE else 0
    return Magnitude(max(learned, counted), counted, learned)


# ---- Arithmetic ----------------------------------------------------------------------------------------------


def _of_call(call: Call, operands: Sequence[Magnitude]) -> Magnitude:
    first, last = operands[0], operands[-1]
    match call.name, call.arguments[-1]:
        case _ if call.dtype is DType.BOOL:
            pass
        case "add" | "subtract", _ if call.dtype is DType.INT32 and first.learned:
            return first  # What is taken from a layer's integer sums is large, but no count.
        case "multiply" | "unfused_multiply", _:
            return _times(first, last)
        case "divide", _:
            return _times(first, replace(_raised(last, -1), counted=0))
        case "sqrt" | "rsqrt", _:
            return _raised(first, 0.5 if call.name == "sqrt" else -0.5)
        case "power", Literal(value=exponent) if abs(exponent) <= 4:
            return _raised(first, exponent)
        case "remainder" | "bit_and", _:
            return first.resized(min(first.size, last.size))
        case "minimum", Literal(value=limit) if limit > 0:
            return first.resized(min(first.size, limit))
        case "maximum", Literal(value=limit) if limit < 0:
            return first
        case name, _ if name in _KEEPS_SIZE:
            return _largest(operands[1:] if name == "where" else operands)

    return _of_fraction(_largest(operands))


def _of_fraction(source: Magnitude) -> Magnitude:
    """A function of `source` that stays near 1, however large that is."""
    return Magnitude(learned=float(source.learned > 0), is_constant=source.is_constant)


def _uncancelled(difference: Scalar) -> list[Scalar] | None:
    """The other terms, if some cancel but for rounding, as in the weight `floor(x) + 1 - x` of an interpolation."""
    factors = Counter({difference: 1})
    for call in reversed(calls_in(difference)):
        if call in factors and call.name in ("add", "subtract", "floor", "ceil", "round"):
            factor = factors.pop(call)
            for operand, sign in zip(call.arguments, (1, -1 if call.name == "subtract" else 1), strict=False):
                factors[operand] += sign * factor

    return [term for term, factor in factors.items() if factor] if 0 in factors.values() else None


def _largest(terms: Sequence[Magnitude]) -> Magnitude:
    return Magnitude(
        max(term.size for term in terms),
        max(term.counted for term in terms),
        max(term.learned for term in terms),
        all(term.is_constant for term in terms),
        any(term.has_coordinate for term in terms),
    )


def _times(left: Magnitude, right: Magnitude) -> Magnitude:
    product = _largest([left.scaled(right.size), right.scaled(left.size)])
    is_gate = (left.learned and not left.has_coordinate) or (right.learned and not right.has_coordinate)
    return replace(product, has_coordinate=False) if is_gate else product


def _raised(base: Magnitude, exponent: float) -> Magnitude:
    return base.resized(base.size**exponent) if base.size else base


def _spread(operand: Magnitude) -> Magnitude:
    """An operand that is repeated along an axis, as a time step is for each frequency."""
    return operand if operand.is_constant or operand.learned else replace(operand, has_coordinate=True)


def _limited(size: float) -> float:
    return min(max(size, 1 / _LIMIT), _LIMIT) if size else 0
