"""Takes an attention's score expression apart, so that a kernel does as little as it can for each query and key."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.strided import stride_along
from mlcc.ir.types import DType
from mlcc.problems import ACCUMULATOR, AttentionProblem, extent_of

# A score this low is a mask, and a key behind it may be skipped: the dot product and any bias that is added to it
# are taken to be far smaller. That cannot be said of -1e4 or -65504.
_SKIPPABLE = -1e30
_MASKING = -1e3
_MODERATE = 1e6  # Literals and scales within this cannot make a mask out of a dot product.
_MINUS_INFINITY = sc.literal(-math.inf, DType.FLOAT32)


@dataclass(frozen=True)
class Score:
    """The score is `scale * inside` where `lowest <= key - query <= highest`, and `scale * outside` elsewhere.

    The terms are the parts of both that can be had before the dot product: those without the key, those without the
    query, and loads with both.
    """

    batch: Index
    query: Index
    key: Index
    scale: float
    inside: sc.Scalar
    outside: sc.Scalar
    lowest: Index | None
    highest: Index | None
    ceiling: float  # Of `outside`.
    query_terms: tuple[sc.Scalar, ...]
    key_terms: tuple[sc.Scalar, ...]
    pair_terms: tuple[sc.Scalar, ...]
    remainder: tuple[sc.Scalar, ...]  # What is computed for each query and key.

    @property
    def key_loads(self) -> tuple[sc.Scalar, ...]:
        """The loads that the key terms are computed from, other than those inside a reduction."""
        loads = (node for node in sc.walk(*self.key_terms) if isinstance(node, sc.Load))
        own = [ix.as_atom(self.batch), ix.as_atom(self.key)]

        def is_outside_reductions(load: sc.Load) -> bool:
            return all(leaf in own for leaf in load.leaves if isinstance(leaf, ix.Variable))

        return tuple(filter(is_outside_reductions, loads))

    @property
    def can_skip(self) -> bool:
        """Whether keys outside the band matter only to a row that has no unmasked key."""
        return (self.lowest is not None or self.highest is not None) and self.ceiling <= _SKIPPABLE

    @property
    def must_check_rows(self) -> bool:
        """Whether such a row may exist, and would then attend to those keys."""
        return self.can_skip and self.ceiling > -math.inf


@lru_cache(maxsize=256)
def analyse_score(problem: AttentionProblem) -> Score:
    """The problem's score, in terms of variables named `batch`, `query` and `key`."""
    own = (problem.batch, problem.query, problem.key)
    batch, query, key = map(ix.variable, ("batch", "query", "key"), map(extent_of, own))
    score = sc.transform(sc.substitute(problem.score, ix.bind(own, (batch, query, key))), _simplify)
    inside, outside, lowest, highest = _split_at_band(score, query, key)

    ceiling = -math.inf if outside is None else _ceiling(outside)
    if ceiling <= _SKIPPABLE and _is_moderate(inside) and _meets_every_row(lowest, highest, query, key):
        ceiling = -math.inf

    scale = 1.0
    if outside is None or ceiling == -math.inf:
        # A mask that is added keeps a hidden key's NaN, which shows unless NaN weights become 0 anyway.
        keeps_nan = outside is not None and ACCUMULATOR in sc.walk(outside) and not problem.zero_nan_weights
        scale, inside = _split_scale(inside)
        outside = ACCUMULATOR + _MINUS_INFINITY if keeps_nan else _MINUS_INFINITY

    parts = _sort_parts((inside, outside), query, key)
    return Score(batch, query, key, scale, inside, outside, lowest, highest, ceiling, *parts)


# ---- Simplifying -----------------------------------------------------------------------------------------------


def _simplify(node: sc.Scalar) -> sc.Scalar:
    """One step, for a node whose operands are simple already."""
    if not isinstance(node, sc.Call):
        return node
    match node.name, node.arguments:
        case "where", (_, first, second) if first is second:
            return first
        case "less" | "less_equal", (left, right) if left.dtype.is_integer:
            low, high = _as_index(left), _as_index(right)
            least_gap = 1 if node.name == "less" else 0
            return node if low is None or high is None else sc.holds([high - low - least_gap])
        case "add" | "subtract", (left, right) if node.dtype is DType.INT64:
            first_index, second_index = _as_index(left), _as_index(right)
            if first_index is not None and second_index is not None:
                return sc.index_value(first_index + second_index * (1 if node.name == "add" else -1))
        case "divide", (top, sc.Literal(value=bottom)) if top.dtype.is_float and _is_scale(bottom):
            return _simplify(top * (1 / bottom))
        case "subtract", (left, sc.Literal(value=right_value)) if left.dtype.is_float:
            return _simplify(left + -right_value)

    match node.name, _beside_literal(node):
        case ("bit_and" | "bit_or", (other, value)) if node.dtype is DType.BOOL:
            return other if bool(value) == (node.name == "bit_and") else sc.literal(value, DType.BOOL)
        case ("add", (other, 0)) | ("multiply", (other, 1)):
            return other
    return node


def _as_index(node: sc.Scalar) -> Index | None:
    if isinstance(node, sc.Literal) and abs(node.value) < 2**30:
        return int(node.value)
    return node.index if isinstance(node, sc.IndexValue) and node.dtype in (DType.INT32, DType.INT64) else None


def _beside_literal(node: sc.Scalar) -> tuple[sc.Scalar, sc.Number] | None:
    """The operands of a call on one literal and one other value, the literal last."""
    match node.operands:
        case (other, sc.Literal(value=value)) | (sc.Literal(value=value), other):
            return other, value
    return None


def _is_scale(value: sc.Number) -> bool:
    return 1 / _MODERATE <= value <= _MODERATE


def _split_scale(node: sc.Scalar) -> tuple[float, sc.Scalar]:
    """A positive factor, which the exponential applies for free, and the rest."""
    if isinstance(node, sc.Call) and node.name == "multiply" and (found := _beside_literal(node)):
        other, factor = found
        scale, rest = _split_scale(other)
        if _is_scale(scale * factor):
            return scale * factor, rest
    return 1.0, node


# ---- The band --------------------------------------------------------------------------------------------------


def _split_at_band(
    score: sc.Scalar, query: Index, key: Index
) -> tuple[sc.Scalar, sc.Scalar | None, Index | None, Index | None]:
    """For a causal or sliding-window mask: the score inside its band and outside it, and the band's two edges."""
    inside, outside = score, None
    edges: dict[int, Index] = {}  # By the sign of the key in the condition.
    for sign, bound in _diagonals(score, query, key):
        condition = sign * (key - query - bound)
        beyond = _assume(inside, -1 - condition)
        if sign not in edges and _ceiling(beyond) <= _MASKING:
            within_earlier = sc.holds(side * (key - query - edge) for side, edge in edges.items())
            outside = beyond if outside is None else _simplify(sc.where(within_earlier, beyond, outside))
            inside = _assume(inside, condition)
            edges[sign] = bound
    return inside, outside, edges.get(1), edges.get(-1)


def _diagonals(root: sc.Scalar, query: Index, key: Index) -> Iterator[tuple[int, Index]]:
    """`(sign, bound)` for each `sign * (key - query - bound) >= 0` that the expression tests, and for its opposite."""
    if query == 0 or key == 0:
        return

    guards = (node for node in sc.walk(root) if isinstance(node, sc.Holds))
    for condition in (condition for guard in guards for condition in guard.conditions):
        _, sign = stride_along(condition, key) or (None, None)
        if isinstance(sign, int) and abs(sign) == 1:
            bound = key - query - sign * condition
            depends_on_data = any(isinstance(leaf, sc.Lookup) for leaf in ix.leaves(bound))
            if not depends_on_data and not ix.depends_on(bound, query):
                yield from ((sign, bound), (-sign, bound - sign))


def _assume(root: sc.Scalar, fact: Index) -> sc.Scalar:
    """The expression, simplified for where `fact >= 0`."""

    def rule(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Holds):
            return _simplify(node)
        if any(ix.never_negative(-1 - fact - condition) for condition in node.conditions):
            return sc.literal(False, DType.BOOL)
        return sc.holds(condition for condition in node.conditions if not ix.never_negative(condition - fact))

    return sc.transform(root, rule)


def _ceiling(node: sc.Scalar) -> float:
    """Roughly the most that a masked value can be, or infinity for one that is not masked."""
    if isinstance(node, sc.Literal):
        return float(node.value) if node.value <= _MASKING else math.inf
    if not isinstance(node, sc.Call) or not node.dtype.is_float:
        return math.inf

    match node.name, _beside_literal(node):
        case "add", (_, addend) if not addend <= _MODERATE:
            return math.inf
        case "add" | "minimum", _:
            return min(map(_ceiling, node.arguments))
        case "where" | "maximum", _:
            return max(map(_ceiling, node.arguments[-2:]))
        case "multiply", (other, factor) if _is_scale(factor):
            return _ceiling(other) * factor
    return math.inf


def _is_moderate(root: sc.Scalar) -> bool:
    """Whether nothing in the expression could mask a key."""

    def is_harmless(node: sc.Scalar) -> bool:
        if isinstance(node, sc.Literal):
            return abs(node.value) <= _MODERATE
        if isinstance(node, sc.Call):
            return node.name in ("add", "subtract", "multiply", "negate", "abs", "tanh", "cast")
        return isinstance(node, sc.Argument | sc.IndexValue)

    return all(map(is_harmless, sc.walk(root)))


def _meets_every_row(lowest: Index | None, highest: Index | None, query: Index, key: Index) -> bool:
    """Whether each query is known to have a key in the band."""
    margins = [] if highest is None else [highest]
    if lowest is not None:
        margins += [extent_of(key) - extent_of(query) - lowest, *(margin - lowest for margin in margins)]
    return all(map(ix.never_negative, margins))


# ---- What can be computed early --------------------------------------------------------------------------------


def _sort_parts(roots: tuple[sc.Scalar, ...], query: Index, key: Index) -> Iterator[tuple[sc.Scalar, ...]]:
    """The query terms, the key terms, the pair terms and the remainder."""
    of_query, of_key, of_pair, remainder = parts = [list[sc.Scalar]() for _ in range(4)]

    def visit(node: sc.Scalar) -> None:
        if isinstance(node, sc.Literal | sc.Argument) or any(node in part for part in parts):
            return
        is_early = ACCUMULATOR not in sc.walk(node)
        if is_early and not node.depends_on(key):
            of_query.append(node)
        elif is_early and not node.depends_on(query):
            of_key.append(node)
        elif is_early and isinstance(node, sc.Load):
            of_pair.append(node)
        else:
            remainder.append(node)
            for operand in () if isinstance(node, sc.Reduction) else node.operands:
                visit(operand)

    for root in roots:
        visit(root)
    return map(tuple, parts)
