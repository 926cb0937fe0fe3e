"""Identities on scalar expressions.

None assumes finite values: `x * 0`, `x - x` and `x == x` stay as they are for floats. The sign of a zero is not kept.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.primitives import COMMUTATIVE, PREDICATES, QUANTISING
from mlcc.ir.scalar import Call, Holds, IndexValue, Literal, Scalar
from mlcc.ir.types import DType

# Primitives that take about one instruction, and so may be computed again rather than stored.
CHEAP = PREDICATES | {
    "add", "subtract", "multiply", "negate", "abs", "maximum", "minimum", "where", "cast",
    "bit_and", "bit_or", "bit_xor", "bit_not", "round_to_float16", "round_to_bfloat16", "to_bits", "from_bits",
    "nearest_integer",
}  # fmt: skip

COMPARISONS = ("equal", "less", "less_equal")

_NEUTRAL_ON_THE_RIGHT = {
    "add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1, "bit_or": 0, "bit_xor": 0,
    "maximum": -math.inf, "minimum": math.inf,
}  # fmt: skip


@lru_cache(maxsize=1 << 12)
def calls_in(expression: Scalar) -> tuple[Call, ...]:
    """Its distinct operations, operands first."""
    return tuple(node for node in sc.walk(expression) if isinstance(node, Call))


@lru_cache(maxsize=1 << 12)
def arguments_in(expression: Scalar) -> tuple[int, ...]:
    """The positions of the arguments that it reads, in ascending order."""
    return tuple(sorted(node.position for node in sc.walk(expression) if isinstance(node, sc.Argument)))


def with_replaced(expression: Scalar, old: Scalar, new: Scalar) -> Scalar:
    """The expression with a subexpression replaced."""
    return sc.transform(expression, lambda node: new if node is old else node)


def is_cheap(expression: Scalar) -> bool:
    """Whether it has no division, root or transcendental function."""
    return all(call.name in CHEAP for call in calls_in(expression))


def quantises(expression: Scalar) -> bool:
    return any(call.name in QUANTISING for call in calls_in(expression))


def is_moderate(factor: sc.Number) -> bool:
    """Whether a factor is so far from overflow and underflow that it does not matter when it is applied."""
    return 2.0**-24 <= abs(factor) <= 2.0**24


def is_rounding(call: Call) -> bool:
    """Whether it takes a float to a whole number, or finds what that leaves over."""
    gives_integer = call.name in ("cast", "to_bits", "nearest_integer") and call.dtype.is_integer
    rounds = gives_integer or call.name in ("floor", "ceil", "round", "remainder")
    return rounds and call.arguments[0].dtype.is_float


def is_threshold(call: Call) -> bool:
    """Whether it compares a float with something that a relative error can carry it past, unlike 0 or infinity."""
    if call.name not in COMPARISONS or not call.arguments[0].dtype.is_float:
        return False
    return not any(isinstance(side, Literal) and abs(side.value) in (0, math.inf) for side in call.arguments)


@lru_cache(maxsize=1 << 12)
def has_step(expression: Scalar) -> bool:
    """Whether the last bit of a float can change the result by a whole step, as in `floor(x / 49)`."""
    return any(is_rounding(call) or is_threshold(call) for call in calls_in(expression))


@lru_cache(maxsize=1 << 12)
def simplify_scalar(expression: Scalar, may_round: bool = False) -> Scalar:
    """An equal expression that is no dearer. With `may_round`, floats may differ in their last bits."""

    def rule(node: Scalar) -> Scalar:
        while isinstance(node, Call):
            simpler = _identity(node) or _logic(node) or _conversion(node) or _power(node) or _on_indices(node)
            if simpler is None and may_round and node.dtype.is_float:
                simpler = _reassociated(node)
            if simpler is None:
                break
            node = simpler
        return node

    return sc.transform(expression, rule)


def _identity(call: Call) -> Scalar | None:
    match call.name, call.arguments:
        case name, (Literal() as first, second) if name in COMMUTATIVE:
            return sc.call(name, second, first)
        case name, (x, Literal(value=value)) if _NEUTRAL_ON_THE_RIGHT.get(name) == value:
            return x
        case "multiply" | "bit_and", (_, Literal(value=0) as zero) if not call.dtype.is_float:
            return zero
        case "maximum" | "minimum" | "bit_and" | "bit_or", (x, y) if x is y:
            return x
        case "negate" | "bit_not", (Call(name=inner, arguments=(x,)),) if inner == call.name:
            return x
    return None


def _logic(call: Call) -> Scalar | None:
    match call.name, call.arguments:
        case "bit_and", (x, Literal(value=True)):
            return x
        case "bit_or", (_, Literal(value=True) as true):
            return true
        case "bit_and", (Holds(conditions=first), Holds(conditions=second)):
            return sc.holds(first + second)
        case "bit_not", (Holds(conditions=(condition,)),):
            return sc.holds([-1 - condition])
        case "where", (_, x, y) if x is y:
            return x
        case "where", (condition, Literal(value=True), Literal(value=False)):
            return condition
        case "where", (Call(name="bit_not", arguments=(condition,)), x, y):
            return sc.where(condition, y, x)
    return None


def _conversion(call: Call) -> Scalar | None:
    match call.name, call.arguments:
        case "cast", (Call(name="cast", arguments=(x,)) as inner,) if _holds_every(inner.dtype, x.dtype):
            return sc.cast(x, call.dtype)
        case "round_to_float16" | "round_to_bfloat16", (Call() as inner,) if inner.name == call.name:
            return inner
    return None


def _holds_every(wide: DType, narrow: DType) -> bool:
    same_kind = wide.is_float == narrow.is_float
    return narrow is DType.BOOL or (same_kind and bool(np.can_cast(narrow.numpy, wide.numpy)))


def _power(call: Call) -> Scalar | None:
    match call.name, call.arguments:
        case "power", (x, Literal(value=2)):
            return x * x
        case "power", (x, Literal(value=-1)) if call.dtype.is_float:
            return 1 / x
        case "power", (x, Literal(value=0.5)):  # The two functions differ at minus infinity.
            return sc.where(sc.call("equal", x, -math.inf), math.inf, sc.call("sqrt", x))
    return None


def _reassociated(call: Call) -> Scalar | None:
    match call.name, call.arguments:
        case "divide", (x, Literal(value=divisor)) if is_moderate(divisor):
            return x * (1 / divisor)
        case "divide", (x, Call(name="sqrt", arguments=(y,))):
            return x * sc.call("rsqrt", y)
        case "multiply", (Call(name="multiply", arguments=(x, Literal(value=first))), Literal(value=second)):
            return x * (first * second) if is_moderate(first) and is_moderate(second) else None
        case "power", (x, Literal(value=3)):
            return x * x * x
        case "power", (x, Literal(value=4)):
            return (x * x) * (x * x)
        case "power", (x, Literal(value=-2)):
            return (1 / x) * (1 / x)
        case "power", (x, Literal(value=-0.5)):
            return sc.where(sc.call("equal", x, -math.inf), 0, sc.call("abs", sc.call("rsqrt", x)))
    return None


def as_index(value: Scalar) -> Index | None:
    """The index that a scalar is exactly equal to."""
    if isinstance(value, IndexValue) and _fits(value.index, value.dtype):
        return value.index
    if isinstance(value, Literal) and value.dtype is not DType.BOOL and float(value.value).is_integer():
        return int(value.value)
    return None


def _fits(index: Index, dtype: DType) -> bool:
    """Whether the type holds every value exactly, and so do the 32 bits that kernels may index with."""
    low, high = ix.bounds(index)
    if not dtype.is_integer:
        return dtype.is_float and max(-low, high) <= 2**24
    limits = np.iinfo(dtype.numpy)
    return max(limits.min, -(2**31)) <= low and high <= min(limits.max, 2**31 - 1)


def _on_indices(call: Call) -> Scalar | None:
    """Arithmetic on positions moves into the index algebra, where bounds are known and masks can be analysed."""
    indices = [index for operand in call.arguments if (index := as_index(operand)) is not None]
    if len(indices) != len(call.arguments):
        return None
    match call.name, indices:
        case "less", (left, right):
            return sc.holds([right - left - 1])
        case "less_equal", (left, right):
            return sc.holds([right - left])
        case "equal", (left, right):
            return sc.holds([right - left, left - right])
        case "cast", (index,) if call.dtype is DType.BOOL:
            return sc.holds([index - 1]) if ix.never_negative(index) else None
    exact = call.dtype.is_integer or call.name in ("cast", "add", "subtract")
    result = _index_arithmetic(call.name, indices) if exact else None
    return sc.index_value(result, call.dtype) if result is not None and _fits(result, call.dtype) else None


def _index_arithmetic(name: str, indices: list[Index]) -> Index | None:
    match name, indices:
        case "cast", (index,):
            return index
        case "negate", (index,):
            return -index
        case "add", (left, right):
            return left + right
        case "subtract", (left, right):
            return left - right
        case "multiply", (left, right):
            return left * right
        case "minimum" | "maximum", (left, right):
            return ix.minimum(left, right) if name == "minimum" else ix.maximum(left, right)
        case "divide" | "remainder", (top, bottom):
            if ix.never_negative(top) and ix.is_dim(bottom) and ix.never_negative(bottom - 1):
                return top // bottom if name == "divide" else top % bottom
    return None
