"""Elementwise arithmetic, comparisons, logic and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from mlcc.importer.lowering import Float, Lowering, Value, one_of, require
from mlcc.importer.registry import operator
from mlcc.importer.tensors import dtype_of
from mlcc.ir import DType, Node, ops
from mlcc.ir import scalar as sc

_PRIMITIVES = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Add": "add", "And": "bit_and", "Asin": "asin", "Asinh": "asinh",
    "Atanh": "atanh", "BitwiseAnd": "bit_and", "BitwiseNot": "bit_not", "BitwiseOr": "bit_or",
    "BitwiseXor": "bit_xor", "Cos": "cos", "Cosh": "cosh", "Div": "divide", "Equal": "equal", "Exp": "exp",
    "Expm1": "expm1", "IsNaN": "is_nan", "Less": "less", "LessOrEqual": "less_equal", "Log": "log", "Log1p": "log1p",
    "Mul": "multiply", "Neg": "negate", "Not": "bit_not", "Or": "bit_or", "Sigmoid": "sigmoid", "Sign": "sign",
    "Sin": "sin", "Sinh": "sinh", "Sqrt": "sqrt", "Sub": "subtract", "Tan": "tan", "Tanh": "tanh", "Xor": "bit_xor",
}  # fmt: skip
_FORMULAS: dict[str, Callable[..., sc.Scalar]] = {
    **{op_type: partial(sc.call, primitive) for op_type, primitive in _PRIMITIVES.items()},
    "Ceil": lambda x: sc.call("ceil", x) if x.dtype.is_float else x,
    "Erf": lambda x: sc.cast(sc.call("erf", x if x.dtype.is_float else sc.cast(x, DType.FLOAT32)), x.dtype),
    "Floor": lambda x: sc.call("floor", x) if x.dtype.is_float else x,
    "Greater": lambda left, right: left > right,
    "GreaterOrEqual": lambda left, right: left >= right,
    "Reciprocal": lambda x: 1 / x,
    "Round": partial(sc.call, "round"),
    "Where": sc.where,
}


def _map(formula: Callable[..., sc.Scalar], b: Lowering, *inputs: Node) -> Node:
    return b.map(formula, *inputs)


def _fold(primitive: str, b: Lowering, *inputs: Node) -> Node:
    return reduce(partial(b.call, primitive), inputs)


for _op_type, _formula in _FORMULAS.items():
    operator(_op_type)(partial(_map, _formula))
for _op_type, _primitive in {"Max": "maximum", "Min": "minimum", "Sum": "add"}.items():
    operator(_op_type)(partial(_fold, _primitive))


@operator("Identity", sequences=True, narrow=True)
def identity(b: Lowering, x: Value) -> Value:
    return x


@operator("Atan")
def arctangent(b: Lowering, x: Node) -> Node:
    """Exporters spell a spectrum's phase as `Atan(imaginary / real)`, whose parts are only rounding noise in silence.

    Whether both are exactly 0 then depends on the order of summation. So that has the angle 0, as in `atan2`.
    """
    is_quotient = x.op == ops.Elementwise(sc.argument(0, x.dtype) / sc.argument(1, x.dtype))
    if not is_quotient or not all(map(_is_from_product, x.inputs)):
        return b.call("atan", x)

    def angle(imaginary: sc.Scalar, real: sc.Scalar) -> sc.Scalar:
        is_origin = sc.call("equal", imaginary, 0) & sc.call("equal", real, 0)
        return sc.where(is_origin, 0, sc.call("atan", imaginary / real))

    return b.map(angle, *x.inputs)


def _is_from_product(x: Node) -> bool:
    while x.op.only_moves_data and x.inputs:
        x = x.inputs[0]
    return isinstance(x.op, ops.MatMul | ops.Conv)


@operator("Mean")
def mean(b: Lowering, *inputs: Node) -> Node:
    total = reduce(partial(b.wide, partial(sc.call, "add")), inputs)
    return b.map(lambda value: value / len(inputs), total, dtype=inputs[0].dtype)


@operator("Pow")
def power(b: Lowering, base: Node, exponent: Node) -> Node:
    dtype = DType.FLOAT64 if exponent.dtype.is_float and not base.dtype.is_float else base.dtype

    def formula(x: sc.Scalar, y: sc.Scalar) -> sc.Scalar:
        return sc.cast(sc.call("power", sc.cast(x, dtype), sc.cast(y, dtype)), base.dtype)

    return b.map(formula, base, exponent, dtype=base.dtype)


@operator("Mod")
def modulo(b: Lowering, left: Node, right: Node, *, fmod: int = 0) -> Node:
    def with_sign_of_divisor(top: sc.Scalar, bottom: sc.Scalar) -> sc.Scalar:
        rest = sc.call("remainder", top, bottom)
        wrong_sign = ((rest < 0) & (bottom > 0)) | ((rest > 0) & (bottom < 0))
        return sc.where(wrong_sign, rest + bottom, rest)

    return b.call("remainder", left, right) if fmod else b.map(with_sign_of_divisor, left, right)


@operator("BitShift")
def bit_shift(b: Lowering, x: Node, places: Node, *, direction: str) -> Node:
    one_of(direction, "direction", "LEFT", "RIGHT")
    return b.call(f"shift_{direction.lower()}", x, places)


@operator("IsInf")
def is_infinite(b: Lowering, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    def formula(value: sc.Scalar) -> sc.Scalar:
        below, above = sc.call("equal", value, -math.inf), sc.call("equal", value, math.inf)
        return (below & bool(detect_negative)) | (above & bool(detect_positive))

    return b.map(formula, x)


@operator("Clip")
def clip(b: Lowering, x: Node, min: Float | None = None, max: Float | None = None) -> Node:
    for primitive, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            limit = b.operand(bound, x.dtype.arithmetic)
            require(limit.type.elements == 1, "a bound must be a scalar")
            x = b.map(partial(sc.call, primitive), x, b.reshape(limit, ()), dtype=x.dtype)
    return x


def convert(b: Lowering, x: Node, dtype: DType) -> Node:
    """A cast that the file asks for, which rounds to a half type even if the value never leaves its kernel."""
    if dtype.is_half and x.dtype not in (dtype, DType.BOOL, DType.INT8, DType.UINT8):
        return b.map(lambda value: sc.call(f"round_to_{dtype}", sc.cast(value, dtype)), x, dtype=dtype)
    return b.cast(x, dtype)


@operator("Cast", narrow=True)
def cast(b: Lowering, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    """`saturate` and `round_mode` concern only casts to 8-bit floats."""
    result = convert(b, x, dtype_of(to))
    return b.map(lambda value: value, x, dtype=x.dtype) if result in b.narrow else result


@operator("CastLike")
def cast_like(b: Lowering, x: Node, target: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    return convert(b, x, target.dtype)
