"""Follows an input through a graph, and notes what its values are used for.

A value is followed while it is linear in the input: through moves, conversions, sums, and arithmetic with constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mlcc.ir import Array, DType, Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Assign, Loop, Procedure, Read, sizes_in, walk
from mlcc.ir.evaluate import Sizes
from mlcc.ir.interpreter import evaluate_node
from mlcc.ir.primitives import QUANTISING, REFERENCES

Range = tuple[float, float]

_HIDING_SCORE = -1000  # A softmax gives no weight to a score that is this much lower.
_MOST_EVALUATED_ELEMENTS = 1 << 20
_LARGEST_SEEDED_SIZE = 64
_MOST_EVALUATED_DEPTH = 8
_CONVERSIONS = (
    frozenset({"cast", "floor", "ceil", "round", "abs", "round_to_float16", "round_to_bfloat16"}) | QUANTISING
)
_EXPONENT_RANGE = (-10.0, 10.0)


@dataclass
class Uses:
    """What a graph does with one input. The ranges are of the input's own values."""

    limits: list[Range] = field(default_factory=list)  # Outside one, an index is invalid or a power overflows.
    crossings: list[Range] = field(default_factory=list)  # Within one, it is compared with positions along an axis.
    thresholds: set[float] = field(default_factory=set)  # It is compared with these by order,
    sentinels: set[float] = field(default_factory=set)  # and with these by equality.
    hiding_value: int | None = None  # Whichever of 0 and 1 hides a score from a softmax.
    biases_scores: bool = False
    is_summed: bool = False
    is_factor: bool = False  # It multiplies other data, as a mask may.
    is_number: bool = False  # It takes part in any other arithmetic.
    is_divisor: bool = False
    places_updates: bool = False  # It tells a scatter where to write.
    is_clamped: bool = False
    shifts_rows: bool = False  # It is subtracted from an index, as where new rows go into a cache is.


@dataclass(frozen=True)
class _Linear:
    """`scale * input + offset`, for some offset from `low` to `high`. With no scale, it is just known to be in range.

    A `test` is a function of a comparison, so the formula holds only for inputs of 0 and 1.
    """

    scale: float
    low: float
    high: float
    test: bool = False

    @property
    def is_constant(self) -> bool:
        return not self.scale and self.low == self.high

    def times(self, factor: float) -> _Linear:
        low, high = sorted((self.low * factor, self.high * factor))
        return _Linear(self.scale * factor, low, high, self.test)

    def plus(self, other: _Linear) -> _Linear:
        return _Linear(self.scale + other.scale, self.low + other.low, self.high + other.high, self.test or other.test)

    def inputs_within(self, low: float, high: float) -> Range | None:
        """The inputs that keep it from `low` to `high` at every offset."""
        first, last = low - self.low, high - self.high
        if first > last:
            return None
        least, most = sorted((first / self.scale, last / self.scale))
        return least, most


Value = _Linear | None  # None if nothing is known.


def _follows_input(value: Value) -> bool:
    return value is not None and value.scale != 0 and not value.test


def find_uses(graph: Graph, sizes: Sizes) -> dict[str, Uses]:
    """The uses of each input, at the given sizes."""
    known, scores = _KnownRanges(sizes), _attention_scores(graph)
    return {name: _UseFinder(graph, sizes, known, scores).follow(node) for name, node in graph.inputs.items()}


def _sizes_read(graph: Graph) -> list[tuple[Node, Range]]:
    """The tensors whose values become sizes or limits on trips, each with a range that is safe and quick to run."""
    steps = list(walk(graph.steps)) if isinstance(graph, Procedure) else []
    most = {step.size: min(step.size.high, _LARGEST_SEEDED_SIZE) for step in steps if isinstance(step, Read)}
    for loop in (step for step in steps if isinstance(step, Loop)):
        tested = sizes_in(loop.conditions)
        bound = max(carried.size.high for carried in loop.carried if carried.size in tested)
        most |= {size: min(most[size], bound) for size in tested if size in most}

    ranges = {step.local: (step.size.low, most[step.size]) for step in steps if isinstance(step, Read)}
    return [(step.value, ranges[step.local]) for step in steps if isinstance(step, Assign) and step.local in ranges]


def _attention_scores(graph: Graph) -> set[Node]:
    """The elementwise steps between a product and the maximum with which a softmax begins."""
    steps = (ops.Elementwise, ops.View)

    after_product: set[Node] = set()
    for node in graph.nodes:
        is_product = isinstance(node.op, ops.MatMul) and all(operand.array is None for operand in node.inputs)
        if is_product or (isinstance(node.op, steps) and not after_product.isdisjoint(node.inputs)):
            after_product.add(node)

    scores: set[Node] = set()
    for node in reversed(graph.nodes):
        starts_softmax = isinstance(node.op, ops.Reduce) and node.op.combine == "maximum"
        if starts_softmax or (node in scores and isinstance(node.op, steps)):
            scores.update(after_product.intersection(node.inputs))
    return scores


class _KnownRanges:
    """The ranges of the small tensors that depend on no input."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._arrays: dict[Node, Array | None] = {}

    def of(self, node: Node) -> Value:
        array = self._evaluate(node, _MOST_EVALUATED_DEPTH)
        if array is None and isinstance(node.op, ops.View):  # It may broadcast a small tensor.
            array = self._evaluate(node.inputs[0], _MOST_EVALUATED_DEPTH)
        if array is None or not array.size:
            return None
        with np.errstate(all="ignore"):
            return _Linear(0, float(array.min()), float(array.max()))

    def _evaluate(self, node: Node, depth: int) -> Array | None:
        if node not in self._arrays:
            elements = math.prod(ix.concrete(dim, self._sizes) for dim in node.shape)
            if isinstance(node.op, ops.Input | ops.Fetch) or not depth or not 0 < elements <= _MOST_EVALUATED_ELEMENTS:
                return None
            operands = [self._evaluate(operand, depth - 1) for operand in node.inputs]
            arrays = [array for array in operands if array is not None]
            self._arrays[node] = evaluate_node(node, arrays, self._sizes) if len(arrays) == len(operands) else None
        return self._arrays[node]


class _UseFinder:
    def __init__(self, graph: Graph, sizes: Sizes, known: _KnownRanges, scores: set[Node]) -> None:
        self._graph, self._sizes, self._known, self._scores = graph, sizes, known, scores
        self._followed: dict[Node, _Linear] = {}
        self._uses = Uses()
        self._reads = _sizes_read(graph)

    def follow(self, source: Node) -> Uses:
        self._followed[source] = _Linear(1, 0, 0)
        for node in self._graph.nodes:
            if any(operand in self._followed for operand in node.inputs):
                value = self._node(node)
                if value and value.scale and math.isfinite(value.scale + value.low + value.high):
                    self._followed[node] = value

        self._note_numbers([self._followed.get(node) for node in self._graph.results])
        for count, limits in self._reads:
            self._note_limit(self._followed.get(count), *limits)
        return self._uses

    def _note_numbers(self, values: Sequence[Value]) -> None:
        self._uses.is_number |= any(map(_follows_input, values))

    def _note_limit(self, value: Value, low: float, high: float) -> None:
        if value and _follows_input(value) and (inputs := value.inputs_within(low, high)):
            self._uses.limits.append(inputs)

    # ---- Operators ----

    def _node(self, node: Node) -> Value:
        followed = [self._followed.get(operand) for operand in node.inputs]
        first = followed[0]
        match node.op:
            case ops.View() | ops.Concat() | ops.Fetch():
                return next(filter(None, followed))
            case ops.Gather(axes=axes):
                self._note_indices(node.inputs[0], axes, followed[1:])
                return first
            case ops.Scatter(axes=axes, combine=combine):
                self._note_indices(node.inputs[0], axes, followed[2:])
                self._uses.places_updates |= combine is None and any(map(_follows_input, followed[2:]))
                return first or followed[1]
            case ops.Reduce(combine="maximum" | "minimum"):
                return first
            case ops.Reduce(combine="add", axes=axes) if first:
                return self._sum(first, [node.inputs[0].shape[axis] for axis in axes])
            case ops.Scan(combine="add", axis=axis) if first:
                return self._sum(first, [node.shape[axis]])
            case ops.Elementwise(expression=expression):
                return self._expression(expression, self._operands(node.inputs), node in self._scores)
            case ops.Attention(score=score):
                self._note_numbers(followed[:3])
                self._expression(score, [None, *self._operands(node.inputs[3:])], is_score=True)
            case ops.Recurrence(cell=cell):
                self._note_limit(followed[1], 1, ix.concrete(node.shape[0] - cell.states, self._sizes))
                self._note_numbers([first, *followed[2:]])
            case _:
                self._note_numbers(followed)
        return None

    def _operands(self, nodes: Sequence[Node]) -> list[Value]:
        return [self._followed.get(node) or self._known.of(node) for node in nodes]

    def _note_indices(self, data: Node, axes: Sequence[int | None], indices: Sequence[Value]) -> None:
        extents = [dim for dim, axis in zip(data.shape, axes, strict=True) if axis is None]
        for index, extent in zip(indices, extents, strict=True):
            self._note_limit(index, 0, ix.concrete(extent, self._sizes) - 1)
            self._uses.shifts_rows |= index is not None and index.scale < 0 and not index.test

    def _sum(self, value: _Linear, extents: Sequence[ix.Dim]) -> Value:
        self._uses.is_summed |= not value.test
        return value.times(ix.concrete(ix.product(extents), self._sizes))

    # ---- Scalar expressions ----

    def _expression(self, root: sc.Scalar, arguments: Sequence[Value], is_score: bool) -> Value:
        values: dict[sc.Scalar, Value] = {}
        for scalar in sc.walk(root):
            match scalar:
                case sc.Argument(position=position):
                    values[scalar] = arguments[position]
                case sc.Literal(value=number):
                    values[scalar] = _Linear(0, float(number), float(number))
                case sc.IndexValue(index=index) if all(isinstance(leaf, ix.Size) for leaf in ix.leaves(index)):
                    extent = ix.concrete(index, self._sizes)
                    values[scalar] = _Linear(0, extent, extent)
                case sc.Call():
                    values[scalar] = self._call(scalar, [values[operand] for operand in scalar.arguments], is_score)
                case _:
                    values[scalar] = None
        return values[root]

    def _call(self, call: sc.Call, operands: list[Value], is_score: bool) -> Value:
        first, last = operands[0], operands[-1]
        followed = next((value for value in reversed(operands) if value and value.scale), None)
        match call.name:
            case "cast" if call.dtype is DType.BOOL:
                is_zero = self._compare("equal", first, _Linear(0, 0, 0))
                return is_zero and is_zero.times(-1).plus(_Linear(0, 1, 1))
            case name if name in _CONVERSIONS:
                return first
            case "bit_not" if call.dtype is DType.BOOL:
                return first and first.times(-1).plus(_Linear(0, 1, 1))
            case "bit_and" | "bit_or" if call.dtype is DType.BOOL:
                return followed
            case "negate":
                return first and first.times(-1)
            case "add":
                return self._add(first, last, call.dtype, is_score)
            case "subtract":
                return self._add(first, last and last.times(-1), call.dtype, is_score)
            case "multiply":
                return self._multiply(first, last, call.dtype)
            case "divide" if last and last.is_constant and last.low:
                return first and first.times(1 / last.low)
            case "maximum" | "minimum":
                self._uses.is_clamped |= _follows_input(followed)
                return followed
            case "equal" | "less" | "less_equal":
                return self._compare(call.name, first, last)
            case "where":
                return self._select(*operands)
            case "divide" | "remainder" | "log" | "rsqrt":
                self._uses.is_divisor |= _follows_input(last)
            case "power" | "shift_left" | "shift_right":
                self._note_limit(last, 0, 4)
            case "exp" | "expm1" | "sinh" | "cosh":
                self._note_limit(last, *_EXPONENT_RANGE)

        self._note_numbers(operands)
        return None

    def _add(self, left: Value, right: Value, dtype: DType, is_score: bool) -> Value:
        if left and right:
            return left.plus(right)

        value = left or right
        if value and value.scale and dtype.is_integer:
            return replace(value, scale=2 * value.scale)  # Leaves half of any range to the unknown term.

        self._uses.biases_scores |= is_score and _follows_input(value)
        self._note_numbers([] if is_score else [value])
        return None

    def _multiply(self, left: Value, right: Value, dtype: DType) -> Value:
        if not left or not right:
            self._uses.is_factor |= _follows_input(left or right)
            return None

        value, factor = (right, left) if left.is_constant else (left, right)
        if not factor.is_constant:
            self._note_numbers([left, right])
            return None

        # The usual way to make a bias from a mask is (1 - mask) * -10000.
        if dtype.is_float and value.scale and value.low == value.high:
            at_zero, at_one = value.low, value.scale + value.low
            if 0 in (at_zero, at_one) and (at_zero + at_one) * factor.low <= _HIDING_SCORE:
                self._uses.hiding_value = int(at_zero == 0)
                return None
        return value.times(factor.low)

    def _select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if condition and condition.scale:
            for outcome, branch in ((True, if_true), (False, if_false)):
                if branch and not branch.scale and branch.high <= _HIDING_SCORE:
                    self._uses.hiding_value = int((condition.scale > 0) == outcome)

        return next((branch for branch in (if_false, if_true) if branch and branch.scale), None)

    def _compare(self, name: str, left: Value, right: Value) -> Value:
        if not left or not right:
            self._note_numbers([left, right])
            return None

        difference = left.plus(right.times(-1))
        if not difference.scale:
            return None

        least, most = sorted(-offset / difference.scale for offset in (difference.low, difference.high))
        if not difference.test and math.isfinite(least + most):
            # `position < length` first holds, and `length <= position` first fails, one past the position.
            is_exclusive = name != "equal" and (name == "less") == (difference.scale < 0)
            step = 1 / abs(difference.scale) if is_exclusive else 0.0
            if least < most:
                self._uses.crossings.append((least + step, most + step))
            else:
                (self._uses.sentinels if name == "equal" else self._uses.thresholds).add(least + step)

        if least != most:
            return None
        at_zero, at_one = (float(REFERENCES[name](difference.low + difference.scale * x, 0)) for x in (0, 1))
        return _Linear(at_one - at_zero, at_zero, at_zero, test=True)
