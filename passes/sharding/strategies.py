"""The ways in which an operator can be divided. They are read from its `element` formula, so no operator lists them.

Take one digit of one of the formula's loops. If each operand is read at just that digit of one axis, or without regard
to it, then each device can run over its own values of it. A loop of the result gives a split, and the loop of a sum
gives a partial sum.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial

from mlcc.errors import ShapeError
from mlcc.ir import Builder, DType, Node, TensorType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index, Shape
from mlcc.ir.ops.base import replaced
from mlcc.ir.strided import split_into_digits, stride_along
from mlcc.passes.sharding.layouts import PARTIAL, REPLICATED, Layout, Parts, Split, shape_of

_WITHOUT_FORMULA = ops.Stored | ops.Custom | ops.Recurrence | ops.Suppress


@dataclass(frozen=True)
class Strategy:
    """With its operands in these layouts, an operator needs no exchange."""

    result: Layout
    operands: tuple[Layout, ...]

    @staticmethod
    def replicated(operands: int) -> Strategy:
        return Strategy(REPLICATED, (REPLICATED,) * operands)

    @property
    def work(self) -> Layout:
        """How the computing is divided."""
        return next((x for x in (self.result, *self.operands) if isinstance(x, Split)), REPLICATED)


@dataclass(frozen=True, eq=False)
class _Element(sc.Scalar):
    """An operand's, in place of a load."""

    tag = "Element"
    operand: int
    at: tuple[Index, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.at

    def rebuild(self, operands: Sequence[sc.Scalar], change: Callable[[Index], Index]) -> sc.Scalar:
        return _Element(self.dtype, self.operand, tuple(map(change, self.at)))


def formula_of(node: Node) -> Formula | None:
    """Equal layers get the same one, and so share what it has worked out."""
    if isinstance(node.op, _WITHOUT_FORMULA) or not node.inputs or any(0 in x.shape for x in (node, *node.inputs)):
        return None
    return _formula(node.op, tuple(operand.type for operand in node.inputs), node.type)


@lru_cache(maxsize=1 << 14)
def _formula(op: ops.Op, operands: tuple[TensorType, ...], result: TensorType) -> Formula:
    return Formula(op, operands, result)


class Formula:
    def __init__(self, op: ops.Op, operands: tuple[TensorType, ...], result: TensorType) -> None:
        self._op, self._operands, self._result = op, operands, result
        tensors = [ops.Tensor(x, partial(_Element, x.dtype.arithmetic, number)) for number, x in enumerate(operands)]
        self._value = op.element(tensors, ix.axes_of(result.shape))

        terms = self._value.operands if _is_call(self._value, "add") else (self._value,)
        sums = [term for term in terms if isinstance(term, sc.Reduction) and term.combine == "add"]
        self._addends = {term.operand for term in terms if isinstance(term, _Element)}  # Such as a bias.
        is_sum = len(sums) == 1 and len(self._addends) == len(terms) - 1 and result.dtype.arithmetic.bytes >= 4
        self._extents = (*result.shape, *(sums[0].extents if is_sum else ()))
        self._loops = ix.axes_of(self._extents)
        self._summed = ix.bind(sums[0].variables, self._loops[result.rank :]) if is_sum else {}
        self.giving: Callable[[Split], Strategy | None] = cache(self._along)
        self.following: Callable[[int, Split], Strategy | None] = cache(self._following)

    @property
    def terms(self) -> Dim:
        """Of all its sums together."""
        return ix.product(self._extents)

    def _following(self, operand: int, split: Split) -> Strategy | None:
        """The strategy that takes this operand as it is."""
        for number, at in self._reads:
            digits = split_into_digits(at[split.axis], self._extents) if number == operand else None
            for digit in digits.digits if digits else ():
                if ix.upper(digit.stride) > 0 and ix.divides(digit.stride, split.weight):
                    found = self.giving(Split(digit.axis, split.weight // digit.stride * digit.weight, split.extent))
                    if found and found.operands[operand] == split:
                        return found
        return None

    def by_rows_of_table(self, split: Split) -> Strategy | None:
        """The one strategy that the formula does not show: see `gather_own_rows`."""
        op, table = self._op, self._operands[0]
        is_table = isinstance(op, ops.Gather) and op.axes == (None, self._result.rank - 1) and table.dtype.is_float
        is_rows = split.axis == 0 and isinstance(table.shape[0], int) and split.periods(table.shape) == 1
        return Strategy(PARTIAL, (split, REPLICATED)) if is_table and is_rows else None

    @cached_property
    def linear(self) -> list[Strategy]:
        """Those that let partial sums through. A product would, too, but then every device would compute all of it."""
        if not isinstance(self._op, ops.View | ops.Elementwise | ops.Reduce) or not self._result.dtype.is_float:
            return []
        numbers = range(len(self._operands))
        choices = dict.fromkeys([*((number,) for number in numbers), tuple(numbers)])
        found = (x for x in choices if all(self._operands[n].dtype.is_float for n in x) and _is_linear(self._value, x))
        return [Strategy(PARTIAL, tuple(PARTIAL if n in x else REPLICATED for n in numbers)) for x in found]

    # ---- Reading the formula ----

    @cached_property
    def _reads(self) -> list[tuple[int, list[Index]]]:
        elements = (node for node in sc.walk(self._value) if isinstance(node, _Element))
        return [(element.operand, [*map(self._plain, element.at)]) for element in elements]

    @cached_property
    def _positions(self) -> list[Index]:
        """The indices that count for their own values, as in padding."""
        return [self._plain(x) for node in sc.walk(self._value) if not isinstance(node, _Element) for x in node.indices]

    def _plain(self, index: Index) -> Index:
        """In terms of the loops. Where data chooses a position, it is the same on any device."""

        def without_lookup(atom: ix.Atom) -> Index:
            if isinstance(atom, sc.Lookup):
                return ix.variable(f"lookup{atom.value.digest}", atom.extent)
            return atom.rebuild(lambda inner: ix.map_atoms(inner, without_lookup))

        return ix.substitute(ix.map_atoms(index, without_lookup), self._summed)

    def _along(self, digit: Split) -> Strategy | None:
        """The strategy that splits this digit of a loop. The first loops are the result's axes."""
        found = self._derive(digit) if ix.divides(digit.weight * digit.extent, self._extents[digit.axis]) else None
        return found if found and self._fits(found) else None

    def _derive(self, digit: Split) -> Strategy | None:
        high, own, low = ix.axes_of((digit.periods(self._extents), digit.extent, digit.weight), "part")
        bindings = ix.bind([self._loops[digit.axis]], [(high * digit.extent + own) * digit.weight + low])
        if any(ix.depends_on(ix.substitute(index, bindings), own) for index in self._positions):
            return None

        is_summed = digit.axis >= self._result.rank
        layouts: dict[int, Layout | None] = {}
        for number, at in self._reads:
            layout = _layout_of(
                [ix.substitute(index, bindings) for index in at], own, digit.extent, self._operands[number]
            )
            layout = PARTIAL if is_summed and number in self._addends else layout
            if layout is None or layouts.setdefault(number, layout) != layout:
                return None
        operands = tuple(layouts.get(number) or REPLICATED for number in range(len(self._operands)))
        return Strategy(PARTIAL if is_summed else digit, operands)

    def _fits(self, strategy: Strategy) -> bool:
        """Whether the operator, on the parts, gives the part. A window, for one, would still sum all its taps."""
        if not isinstance(strategy.work, Split):
            return False
        parts, shapes = Parts.one(1, 2), [operand.shape for operand in self._operands]
        layouts = zip(self._operands, strategy.operands, strict=True)
        operands = [TensorType(x.dtype, shape_of(x.shape, layout, parts)) for x, layout in layouts]
        try:
            op = for_parts(self._op, self._result.shape, shapes, strategy, parts)
            result = op.infer(operands)
        except ShapeError:
            return False
        sums_less = strategy.result is not PARTIAL or Formula(op, tuple(operands), result).terms != self.terms
        return sums_less and result.shape == shape_of(self._result.shape, strategy.result, parts)


def _layout_of(at: Sequence[Index], digit: Index, extent: Dim, operand: TensorType) -> Layout | None:
    """The one in which a device has the element at `at`, for its own values of the digit."""
    axes = [axis for axis, index in enumerate(at) if ix.depends_on(index, digit)]
    if not axes:
        return REPLICATED
    if len(axes) > 1 or not (linear := stride_along(at[axes[0]], digit)):
        return None
    rest, weight = linear
    is_digit = ix.upper(weight) > 0 and rest // weight % extent == 0
    return Split(axes[0], weight, extent) if is_digit and ix.divides(weight * extent, operand.shape[axes[0]]) else None


def _is_call(value: sc.Scalar, *names: str) -> bool:
    return isinstance(value, sc.Call) and value.name in names


def _is_linear(value: sc.Scalar, operands: Container[int]) -> bool:
    """In all those operands together."""
    linear: set[sc.Scalar] = set()
    varying: set[sc.Scalar] = set()
    for node in sc.walk(value):
        if (isinstance(node, _Element) and node.operand in operands) or not varying.isdisjoint(node.operands):
            varying.add(node)
        kinds = "".join("l" if x in linear else "v" if x in varying else "c" for x in node.operands)
        if isinstance(node, sc.Call):
            is_linear = kinds in _LINEAR_CALLS.get(node.name, ())
        elif isinstance(node, sc.Reduction):
            is_linear = node.combine == "add" and kinds == "l"
        else:
            is_linear = node in varying or node is sc.literal(0, node.dtype)
        linear.update([node] if is_linear else [])
    return value in linear and value in varying


# Which operands may be linear, and which constant.
_LINEAR_CALLS = {
    "add": ["ll"], "subtract": ["ll"], "negate": ["l"], "multiply": ["lc", "cl"], "divide": ["lc"], "where": ["cll"],
}  # fmt: skip


# ---- An operator on one device -------------------------------------------------------------------------------


def for_parts(op: ops.Op, shape: Shape, operands: Sequence[Shape], strategy: Strategy, parts: Parts) -> ops.Op:
    """Most operators take their sizes from their operands, and so stay as they are. The shapes are the whole ones."""
    split = strategy.result
    if not isinstance(split, Split):
        return op
    own = shape_of(shape, split, parts)
    if isinstance(op, ops.View):
        at = ix.axes_of(own)
        source, conditions = op.locate(replaced(at, split.axis, split.to_whole(at[split.axis], parts, shape)))
        if isinstance(inner := strategy.operands[0], Split):
            source = replaced(source, inner.axis, inner.to_part(source[inner.axis], parts, operands[0]))
        return ops.View.create(own, source, conditions, op.fill)
    if isinstance(op, ops.Gather):
        return replace(op, shape=own)
    if isinstance(op, ops.Conv) and split.axis == len(shape) - 1 and isinstance(strategy.operands[0], Split):
        return replace(op, groups=ix.upper(op.groups * parts.length(split.extent) // split.extent))
    return op


def gather_own_rows(b: Builder, op: ops.Gather, table: Node, indices: Node, first: Dim, rows: Dim) -> Node:
    """From a table that starts at `first` of all the `rows`. Other rows give 0, so the devices' results add up."""

    def own_row(index: sc.Scalar) -> sc.Scalar:
        index, last = sc.cast(index, DType.INT64), sc.index_value(rows - 1)
        wrapped = sc.where(index < 0, index + last + 1, index)
        return sc.call("minimum", sc.call("maximum", wrapped, 0), last) - sc.index_value(first)

    row = b.map(own_row, indices)
    found = b.add(op, table, row)
    count = sc.index_value(table.shape[0])
    return b.map(lambda x, row: sc.where((row >= 0) & (row < count), x, 0), found, row, dtype=table.dtype.arithmetic)
