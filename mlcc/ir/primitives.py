"""The scalar functions that all arithmetic is made of, each defined by its NumPy reference.

Each backend's `mlcc/scalar` header has a function of the same name for each.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mlcc.ir.types import Array, DType


def _divide(top: Array, bottom: Array) -> Any:
    """Integers truncate towards zero, and give 0 for a divisor of 0."""
    return top / bottom if top.dtype.kind == "f" else (top - np.fmod(top, bottom)) // bottom


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    magnitude = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, magnitude)


def _saturated(dtype: DType, x: Array) -> Any:
    return np.clip(x, -dtype.largest, dtype.largest).astype(dtype.numpy)


def _random(stream: Array, position: Array) -> Any:
    """Uniform in [0, 1): the SplitMix64 finaliser of a counter."""
    x = (stream.astype(np.uint64) << np.uint64(40)) + position.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(40)) * 2.0**-24


# The type that `to_bits` or `from_bits` gives for each type of operand.
REINTERPRETED = {
    DType.FLOAT32: DType.INT32,
    DType.FLOAT64: DType.INT64,
    DType.INT32: DType.FLOAT32,
    DType.INT64: DType.FLOAT64,
}
REFERENCES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "unfused_multiply": np.multiply,  # For floats. It is rounded even if a sum comes next.
    "divide": _divide,
    "remainder": np.fmod,  # Has the sign of the dividend.
    "power": _power,
    "maximum": np.maximum,  # NaN wins, in both.
    "minimum": np.minimum,
    "negate": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,  # Ties go to even.
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "is_nan": np.isnan,
    "bit_and": np.bitwise_and,  # These four are logical on booleans.
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "where": np.where,
    "cast": lambda x: x,  # The call's own type does the work, as in C.
    "round_to_float16": lambda x: x.astype(DType.FLOAT16.numpy),
    "round_to_bfloat16": lambda x: x.astype(DType.BFLOAT16.numpy),
    "round_to_float8_e4m3fn": partial(_saturated, DType.FLOAT8_E4M3),
    "round_to_float8_e5m2": partial(_saturated, DType.FLOAT8_E5M2),
    "nearest_integer": np.rint,  # As an int32, of a float32 below 2^22.
    "to_bits": lambda x: x.view(REINTERPRETED[DType.of(x.dtype)].numpy),
    "from_bits": lambda x: x.view(REINTERPRETED[DType.of(x.dtype)].numpy),
    "random": _random,
}
PREDICATES = frozenset({"equal", "less", "less_equal", "is_nan"})
FIXED_RESULTS = {"random": DType.FLOAT32, "nearest_integer": DType.INT32}  # Others have the type of their operands.
APPROXIMATED = frozenset({"divide", "exp", "rsqrt", "sigmoid", "tanh", "erf"})  # Unless a kernel is exact.
QUANTISING = frozenset({"nearest_integer", "round_to_float8_e4m3fn", "round_to_float8_e5m2"})
COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "equal", "bit_and", "bit_or", "bit_xor"})


def identity_of(combine: str, dtype: DType) -> bool | int | float:
    """The result of reducing nothing with `add`, `multiply`, `maximum` or `minimum`."""
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        return int(limits.min if combine == "maximum" else limits.max)
    if dtype is DType.BOOL:
        return combine == "minimum"
    return -math.inf if combine == "maximum" else math.inf
