"""Finds the values whose meaning does not survive a shortcut: half storage, tf32, or approximate arithmetic.

An activation tolerates a small relative error. A position or an angle does not, and nor does anything in front of a
step, where the least error becomes a whole one. Integers are followed forwards, and what a step or a periodic function
needs is followed backwards as far as the nearest layer, so the network in front of that keeps its speed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from mlcc.ir import DType, Graph, Node, ops
from mlcc.ir import scalar as sc
from mlcc.ir.primitives import APPROXIMATED, QUANTISING
from mlcc.ir.scalar import Call, Literal, Scalar
from mlcc.passes.common.algebra import COMPARISONS, calls_in, is_rounding, is_threshold
from mlcc.passes.common.handover import Handover
from mlcc.passes.common.magnitudes import Magnitude, depth_of, formula_of, is_layer, magnitudes, magnitudes_within
from mlcc.passes.common.products import PRODUCTS, matrix_operands
from mlcc.passes.common.ranges import HUGE

_PERIODIC = ("sin", "cos", "tan")
_CHOICES = ops.Sort | ops.Search | ops.Suppress
_LARGE = 8  # Ten bits leave a value of this size with an error of 0.004, which shows in its sine or exponential.
_VERY_LARGE = 32  # An angle of this size shows even the errors of earlier layers.


class Need(IntEnum):
    """What a value asks of the way it is computed. Each level includes those before it."""

    NOTHING = 0
    STRICT_OUTER_PRODUCTS = 1  # For an exponent, which may hold positions times slopes, as ALiBi's does.
    EXACT_ARITHMETIC = 2
    WIDE_STORAGE = 3  # And products of a few coordinates are strict.
    WIDE_LAYERS = 4  # The nearest layers multiply float32 operands, if only as tf32.
    STRICT_PRODUCTS = 5  # Back to the nearest layers, and including them.
    STRICT_NETWORK = 6  # Back to the inputs.


@dataclass(frozen=True)
class Sensitivity:
    wide: set[Node] = field(default_factory=set)  # Nodes that may not be stored in a half type.
    wide_products: set[Node] = field(default_factory=set)  # Products that may not multiply half operands.
    strict: set[Node] = field(default_factory=set)  # Those among them that may not multiply tf32 ones either.
    exact: set[Node] = field(default_factory=set)  # Nodes whose kernels may not use approximate functions.
    as_written: set[Node] = field(default_factory=set)  # Formulas that may not be rearranged.
    # The calls whose every bit can match the file's, since no layer is in front of them, and has to.
    reproducible: dict[Node, set[Call]] = field(default_factory=dict)


def find_sensitivity(graph: Graph) -> Sensitivity:
    later_blocks = ((node, name.need) for name, node in graph.outputs.items() if isinstance(name, Handover))
    return _BackwardAnalysis(graph, later_blocks).found


def find_needs(graph: Graph, known: Iterable[tuple[Node, Need]] = ()) -> dict[Node, Need]:
    """What each node's readers need of it, given some needs from outside the graph."""
    return _BackwardAnalysis(graph, known).needs


class _BackwardAnalysis:
    def __init__(self, graph: Graph, known: Iterable[tuple[Node, Need]]) -> None:
        self.found = Sensitivity()
        self._magnitudes = magnitudes(graph)
        self.needs: defaultdict[Node, Need] = defaultdict(lambda: Need.NOTHING)
        for node, need in known:
            self._ask(node, need)
        for node in reversed(graph.nodes):
            self._visit(node)

    def _visit(self, node: Node) -> None:
        """Passes on what the node's readers need, all of which have been visited."""
        need = self.needs[node]
        if node.dtype.is_float and (need >= Need.WIDE_STORAGE or self._magnitudes[node].counted > _LARGE):
            self.found.wide.add(node)

        if (formula := formula_of(node)) is not None:
            is_score = isinstance(node.op, ops.Attention)
            self._visit_formula(node, formula, Need.STRICT_OUTER_PRODUCTS if is_score else need)

        if isinstance(node.op, ops.Recurrence):
            self._visit_recurrence(node, need)
        elif isinstance(node.op, PRODUCTS):
            self._visit_product(node, need)
        elif formula is None:
            if need >= Need.EXACT_ARITHMETIC and isinstance(node.op, ops.BatchNorm):
                self.found.exact.add(node)
            for operand in node.inputs:
                self._ask(operand, Need.STRICT_PRODUCTS if isinstance(node.op, _CHOICES) else need)

    def _ask(self, node: Node, need: Need) -> None:
        if node.dtype.is_float:
            self.needs[node] = max(self.needs[node], need)

    def _visit_product(self, node: Node, need: Need) -> None:
        operands = [self._magnitudes[operand] for operand in matrix_operands(node)]

        # A count that has joined an activation is no longer exact, but may still be too large for a half type.
        reads_count = any(operand.counted > _LARGE and not operand.learned for operand in operands)
        may_overflow = any(operand.counted > HUGE for operand in operands)
        is_strict = reads_count or need >= _need_for_strictness(node, operands)
        if is_strict:
            self.found.strict.add(node)
        if is_strict or may_overflow or need >= Need.WIDE_LAYERS:
            self.found.wide_products.add(node)
            self.found.wide.update((node, *node.inputs))

        for operand in node.inputs:
            ends_here = is_layer(node) and (self._magnitudes[operand].learned or not is_strict)
            if need is Need.STRICT_NETWORK or not ends_here:
                self._ask(operand, need)

    def _visit_recurrence(self, node: Node, need: Need) -> None:
        """It is one layer with the product that projects its inputs, so that product is asked for the same."""
        if need >= Need.EXACT_ARITHMETIC:
            self.found.exact.add(node)
        if need >= Need.WIDE_LAYERS:
            self.found.wide_products.add(node)
        for operand in node.inputs:
            self._ask(operand, need)

    def _visit_formula(self, node: Node, formula: Scalar, need: Need) -> None:
        if not need and not any(map(_is_sensitive, calls_in(formula))):
            return

        within = magnitudes_within(node, formula, [self._magnitudes[operand] for operand in node.inputs])
        needs = _needs_within(formula, need, within)

        arguments = (None, *node.inputs[3:]) if isinstance(node.op, ops.Attention) else node.inputs
        for value, wanted in needs.items():
            if isinstance(value, sc.Argument) and (operand := arguments[value.position]):
                self._ask(operand, wanted)

        calls = {call for call in calls_in(formula) if needs.get(call, Need.NOTHING) >= Need.EXACT_ARITHMETIC}
        if calls:
            self.found.as_written.add(node)
            self.found.reproducible[node] = {call for call in calls if not within[call].learned}
        if any(call.name in APPROXIMATED for call in calls):
            self.found.exact.add(node)


def _need_for_strictness(product: Node, operands: list[Magnitude]) -> Need:
    """The deeper a product is, the more its tensor cores are worth."""
    is_outer = depth_of(product) == 1 and not any(operand.learned for operand in operands[:2])
    if is_outer and isinstance(product.op, ops.Attention):
        return Need.NOTHING  # Its own scores are the exponent.
    if is_layer(product):
        return Need.STRICT_PRODUCTS
    return Need.STRICT_OUTER_PRODUCTS if is_outer else Need.WIDE_STORAGE


def _needs_within(formula: Scalar, need: Need, within: Mapping[Scalar, Magnitude]) -> dict[Scalar, Need]:
    """The float subexpressions that need something, given what the whole does."""
    needs = {formula: need} if need else {}
    for call in reversed(calls_in(formula)):
        wanted = needs.get(call, Need.NOTHING)
        if _is_sensitive(call):
            wanted = max(wanted, _own_need(call, formula, [within[operand] for operand in call.arguments]))

        for operand in call.arguments:
            if wanted and operand.dtype.is_float:
                needs[operand] = max(needs.get(operand, wanted), wanted)
    return needs


def _is_sensitive(call: Call) -> bool:
    is_test = call.name in (*COMPARISONS, "sign") or (call.name == "cast" and call.dtype is DType.BOOL)
    is_steep = is_rounding(call) or _is_phase(call) or call.name in (*_PERIODIC, *QUANTISING, "exp")
    return call.arguments[0].dtype.is_float and (is_test or is_steep)


def _is_phase(call: Call) -> bool:
    """The angle of a weak component is lost in the errors of the strong ones."""
    ratio = call.arguments[0]
    is_ratio = isinstance(ratio, Call) and ratio.name == "divide"
    return call.name == "atan" and is_ratio and not any(isinstance(part, Literal) for part in ratio.operands)


def _own_need(call: Call, formula: Scalar, operands: list[Magnitude]) -> Need:
    """What an exponential, periodic or discontinuous function needs of its operands."""
    if call.name == "exp":
        return Need.STRICT_OUTER_PRODUCTS
    if call.name in _PERIODIC:
        return _need_of_angle(operands[0])
    if _is_phase(call):
        return Need.STRICT_PRODUCTS
    if (
        call.name in QUANTISING
    ):  # It is noise by design. Only where no layer is in front can its steps match the file's.
        return Need.NOTHING if operands[0].learned else Need.WIDE_LAYERS
    if is_rounding(call):
        return Need.WIDE_LAYERS if _quantises(call, formula) else Need.STRICT_PRODUCTS

    variables = {operand for operand in call.arguments if not isinstance(operand, Literal)}
    if call.name == "equal" and len(variables) == 2:  # This is how an arg-max finds its place.
        return Need.STRICT_PRODUCTS

    if any(operand.learned for operand in operands):
        return Need.EXACT_ARITHMETIC if is_threshold(call) else Need.NOTHING
    decides = is_threshold(call) or not (_tests_infinity(call) or _is_kink(call, formula))
    return Need.STRICT_PRODUCTS if decides else Need.NOTHING


def _need_of_angle(angle: Magnitude) -> Need:
    """Only an activation is known to be small, as it is in a SIREN or a Snake."""
    if angle.learned > _VERY_LARGE:
        return Need.STRICT_NETWORK
    if angle.learned > _LARGE or not angle.learned:
        return Need.STRICT_PRODUCTS
    return Need.WIDE_STORAGE if angle.size > _LARGE or angle.has_coordinate else Need.NOTHING


def _quantises(call: Call, formula: Scalar) -> bool:
    """Whether the call is part of rounding to the nearest byte, as an image's pixels are."""
    casts = (cast for cast in calls_in(formula) if cast.name == "cast" and cast.dtype.is_integer)
    chains = (calls_in(cast) for cast in casts if cast.dtype.bytes == 1)
    return any(call in chain and any(step.name == "round" for step in chain) for chain in chains)


def _tests_infinity(call: Call) -> bool:
    return any(isinstance(operand, Literal) and abs(operand.value) == float("inf") for operand in call.arguments)


def _is_kink(test: Call, formula: Scalar) -> bool:
    """Whether a test against zero chooses between its operand and another branch that meets it, as LeakyReLU's does."""
    choices = (call for call in calls_in(formula) if call.name == "where" and call.arguments[0] is test)
    tested = {operand for operand in test.arguments if not isinstance(operand, Literal)}
    branches = [choice.arguments[1:] for choice in choices]
    return any(not tested.isdisjoint(pair) and not any(map(_is_nonzero_literal, pair)) for pair in branches)


def _is_nonzero_literal(value: Scalar) -> bool:
    return isinstance(value, Literal) and value.value != 0
