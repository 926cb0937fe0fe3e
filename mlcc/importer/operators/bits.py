"""The bits of floats: BitCast, and integers that compare as floats do."""

from __future__ import annotations

import numpy as np

from mlcc.importer.lowering import Lowering, require
from mlcc.importer.registry import operator
from mlcc.importer.tensors import dtype_of
from mlcc.ir import Array, DType, Node
from mlcc.ir import scalar as sc
from mlcc.ir.primitives import REINTERPRETED
from mlcc.ir.scalar import Scalar

# A float16 has 13 fewer bits of mantissa than a float32, and the bias of its exponent is 112 less.
_EXTRA_MANTISSA = 13
_EXTRA_BIAS = 112 << 10
_FLOAT16_SIGN = 0x8000
_FLOAT16_INFINITY = 0x7C00
_FLOAT16_LEAST_NORMAL = 0x0400
_FLOAT16_STEP = 2.0**-24  # Between its subnormals.


def float16_from_bits(bits: Scalar) -> Scalar:
    """The float16 in the low half of an int32."""
    unsigned = bits & (_FLOAT16_SIGN - 1)
    bias = sc.where(unsigned < _FLOAT16_INFINITY, sc.literal(_EXTRA_BIAS, DType.INT32), 2 * _EXTRA_BIAS)
    normal = sc.call("from_bits", sc.call("shift_left", unsigned + bias, _EXTRA_MANTISSA))
    subnormal = sc.cast(unsigned, DType.FLOAT32) * _FLOAT16_STEP
    magnitude = sc.where(unsigned < _FLOAT16_LEAST_NORMAL, subnormal, normal)
    return sc.where((bits & _FLOAT16_SIGN) > 0, -magnitude, magnitude)


def _float16_to_bits(x: Scalar) -> Scalar:
    rounded = sc.call("round_to_float16", x)
    magnitude = sc.call("abs", rounded)
    rebiased = sc.call("shift_right", sc.call("to_bits", magnitude), _EXTRA_MANTISSA) - _EXTRA_BIAS
    normal = sc.where(rebiased < _FLOAT16_INFINITY, rebiased, rebiased - _EXTRA_BIAS)
    subnormal = sc.cast(magnitude * (1 / _FLOAT16_STEP), DType.INT32)
    unsigned = sc.where(rebiased < _FLOAT16_LEAST_NORMAL, subnormal, normal)
    return sc.where(sc.call("to_bits", rounded) < 0, unsigned | _FLOAT16_SIGN, unsigned)


def _to_bits(x: Scalar, dtype: DType) -> Scalar:
    """`x` is stored as `dtype`, though a formula sees a half type widened."""
    if dtype is DType.FLOAT16:
        return _float16_to_bits(x)
    if dtype is DType.BFLOAT16:
        return sc.call("shift_right", sc.call("to_bits", sc.call("round_to_bfloat16", x)), 16)
    return sc.call("to_bits", x) if dtype.is_float else x


def _from_bits(bits: Scalar, dtype: DType) -> Scalar:
    if dtype is DType.FLOAT16:
        return float16_from_bits(sc.cast(bits, DType.INT32))
    if dtype is DType.BFLOAT16:
        return sc.call("from_bits", sc.call("shift_left", sc.cast(bits, DType.INT32), 16))
    return sc.call("from_bits", sc.cast(bits, REINTERPRETED[dtype])) if dtype.is_float else sc.cast(bits, dtype)


@operator("BitCast")
def bit_cast(b: Lowering, x: Node, *, to: int) -> Node:
    dtype = dtype_of(to)
    require(dtype.bytes == x.dtype.bytes, "the two types must have the same width")
    if dtype is x.dtype:
        return x
    if b.is_constant(x):
        return b.constant(b.array(x).view(dtype.numpy))
    return b.map(lambda value: _from_bits(_to_bits(value, x.dtype), dtype), x, dtype=dtype)


def ordinals(b: Lowering, x: Node) -> Node:
    """Integers in the order of the floats `x`. Both zeros give 0, and every NaN gives the largest integer.

    No precision rounds an integer, or what one is made from. So comparing these is exact in every build.
    """

    def ordinal(value: Scalar) -> Scalar:
        bits = sc.call("to_bits", value)
        largest = int(np.iinfo(bits.dtype.numpy).max)
        magnitude = bits & largest
        return sc.where(sc.call("is_nan", value), largest, sc.where(bits < 0, -magnitude, magnitude))

    return b.map(ordinal, x)


def ordinals_of(values: Array) -> Array:
    """`ordinals` of an array of float32 or float64."""
    bits = values.view(REINTERPRETED[DType.of(values.dtype)].numpy)
    largest = np.iinfo(bits.dtype).max
    magnitudes = bits & largest
    return np.where(np.isnan(values), largest, np.where(bits < 0, -magnitudes, magnitudes)).astype(bits.dtype)


def exceeds(b: Lowering, x: Node, threshold: float) -> Node:
    """`x > threshold`, exactly at every precision."""
    low, infinity = ordinals_of(np.array([threshold, np.inf], x.dtype.arithmetic.numpy)).tolist()
    return b.map(lambda ordinal: (ordinal > low) & (ordinal <= infinity), ordinals(b, x))
