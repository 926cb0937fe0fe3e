"""The derivative of each scalar primitive, and of an expression of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from mlcc.errors import ModelError
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Scalar, call, where

# Takes the result's gradient, the result and the operands. Gives each operand's gradient, or None for 0.
Derivative: TypeAlias = Callable[..., Sequence[Scalar | None]]


def _extreme(g: Scalar, y: Scalar, a: Scalar, b: Scalar) -> Sequence[Scalar | None]:
    """A tie shares the gradient, except with a number, so that a ReLU's is 0 at 0. That needs only the result."""
    if isinstance(b, sc.Literal):
        return where(call("equal", y, b), 0, g), None
    if isinstance(a, sc.Literal):
        return None, where(call("equal", y, a), 0, g)
    share = where(call("equal", a, b), g * 0.5, g)
    return where(call("equal", y, a), share, 0), where(call("equal", y, b), share, 0)


def _power(g: Scalar, y: Scalar, base: Scalar, exponent: Scalar) -> Sequence[Scalar | None]:
    of_base = where(call("equal", exponent, 0), 0, g * exponent * call("power", base, exponent - 1))
    return of_base, where(call("equal", base, 0), 0, g * y * call("log", base))


def _flat(g: Scalar, y: Scalar, *operands: Scalar) -> Sequence[Scalar | None]:
    return [None] * len(operands)


def _straight(g: Scalar, y: Scalar, x: Scalar) -> Sequence[Scalar | None]:
    return [sc.cast(g, x.dtype)]


DERIVATIVES: dict[str, Derivative] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "unfused_multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g * y / b)),
    "remainder": lambda g, y, a, b: (g, -(g * call("round", (a - y) / b))),
    "power": _power,
    "maximum": _extreme,
    "minimum": _extreme,
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "negate": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * call("sign", x)],
    "sqrt": lambda g, y, x: [g * 0.5 / y],
    "rsqrt": lambda g, y, x: [g * -0.5 * y * y * y],
    "exp": lambda g, y, x: [g * y],
    "expm1": lambda g, y, x: [g * (y + 1)],
    "log": lambda g, y, x: [g / x],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "sigmoid": lambda g, y, x: [g * y * (1 - y)],
    "erf": lambda g, y, x: [g * (2 / math.sqrt(math.pi)) * call("exp", -(x * x))],
    "sin": lambda g, y, x: [g * call("cos", x)],
    "cos": lambda g, y, x: [-(g * call("sin", x))],
    "tan": lambda g, y, x: [g * (1 + y * y)],
    "asin": lambda g, y, x: [g * call("rsqrt", 1 - x * x)],
    "acos": lambda g, y, x: [-(g * call("rsqrt", 1 - x * x))],
    "atan": lambda g, y, x: [g / (1 + x * x)],
    "sinh": lambda g, y, x: [g * call("cosh", x)],
    "cosh": lambda g, y, x: [g * call("sinh", x)],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "asinh": lambda g, y, x: [g * call("rsqrt", x * x + 1)],
    "acosh": lambda g, y, x: [g * call("rsqrt", x * x - 1)],
    "atanh": lambda g, y, x: [g / (1 - x * x)],
    **dict.fromkeys(("sign", "floor", "ceil", "round", "random"), _flat),
    **dict.fromkeys(("round_to_float8_e4m3fn", "round_to_float8_e5m2"), _flat),  # They quantise.
    **dict.fromkeys(("cast", "round_to_float16", "round_to_bfloat16"), _straight),
}


def pull_back(expression: Scalar, gradient: Scalar, result: Scalar | None = None) -> dict[int, Scalar]:
    """The gradient of each argument that has one, by position. `result` is the expression's value, if at hand."""
    adjoints, found = {expression: gradient}, {}
    for node in reversed(list(sc.walk(expression))):
        if node not in adjoints or not node.dtype.is_float:
            continue
        if isinstance(node, sc.Argument):
            found[node.position] = adjoints[node]
        elif isinstance(node, sc.Call):
            if node.name not in DERIVATIVES:
                raise ModelError(f"it works on the bits of a float ({node.name})")
            value = result if result is not None and node is expression else node
            parts = DERIVATIVES[node.name](adjoints[node], value, *node.arguments)
            for operand, part in zip(node.arguments, parts, strict=True):
                if part is not None and not isinstance(operand, sc.Literal):
                    adjoints[operand] = adjoints[operand] + part if operand in adjoints else part
    return found
