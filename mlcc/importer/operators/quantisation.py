"""Quantised operators, spelled with the IR's two conversions. Their products are exact, in int32."""

from __future__ import annotations

from typing import Any

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering, require
from mlcc.importer.operators.convolution import conv
from mlcc.importer.registry import operator
from mlcc.importer.tensors import NARROW_TYPES, dtype_of, type_name
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis
from mlcc.ir.ops.base import replaced
from mlcc.ir.quantisation import Dequantised, Quantised

# The least magnitude that rounds past each type's largest number, and what it gives if it does not saturate.
_OVERFLOWS = {DType.FLOAT8_E4M3: (464.00003, float("nan")), DType.FLOAT8_E5M2: (61440.0, float("inf"))}


def spread(b: Lowering, parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or zero point, given per tensor, per axis or per block, in a shape that broadcasts to `x`."""
    if parameter.type.elements == 1:
        return b.reshape(parameter, ())
    axis = normalise_axis(axis, x.rank)
    if not block_size:
        require(parameter.shape == (x.shape[axis],), f"a scale or zero point does not fit axis {axis}")
        return b.along(parameter, axis, x.rank)
    blocks = replaced(x.shape, axis, ix.ceil_divide(x.shape[axis], block_size))
    require(block_size > 0 and parameter.shape == blocks, "a scale or zero point does not fit the blocks")
    return b.view(parameter, x.shape, lambda *index: replaced(index, axis, index[axis] // block_size))


def centred(b: Lowering, x: Node, zero: Node | None) -> Node:
    """`x - zero`, in int32 unless `x` is a float."""
    dtype = x.dtype.arithmetic if x.dtype.is_float else DType.INT32
    return rescaled(b, x, b.constant(1, dtype), zero)


def rescaled(b: Lowering, x: Node, scale: Node, zero: Node | None = None, dtype: DType | None = None) -> Node:
    """Codes less their zero point, times their scale."""
    return Dequantised(x, scale, zero or b.constant(0, x.dtype), dtype or scale.dtype).build(b)


@operator("QuantizeLinear", narrow=True)
def quantise(
    b: Lowering,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    narrow = b.narrow.get(zero, "") if zero else type_name(output_dtype)
    bits, dtype = NARROW_TYPES.get(narrow) or (0, zero.dtype if zero else dtype_of(output_dtype or 2))
    if not dtype.is_float8 and not (dtype.is_integer and dtype.bytes <= 2):
        needed = "an integer of at most 16 bits, float8e4m3fn or float8e5m2"
        raise ModelError(f"quantising to {narrow or dtype} is not supported", needed=needed)

    zero = spread(b, zero, x, axis, block_size) if zero else b.constant(0, dtype)
    conversion = Quantised(x, spread(b, scale, x, axis, block_size), zero)
    result = _overflowing(b, conversion) if dtype.is_float8 and not saturate else conversion.build(b, bits)
    if bits:
        b.narrow[result] = narrow
    return result


def _overflowing(b: Lowering, conversion: Quantised) -> Node:
    """It is held in float16, since storing a float8 saturates."""
    limit, beyond = _OVERFLOWS[conversion.zero.dtype]

    def formula(code: sc.Scalar, value: sc.Scalar, scale: sc.Scalar) -> sc.Scalar:
        return sc.where(sc.call("abs", value / scale) >= limit, code * beyond, code)

    return b.map(formula, conversion.build(b), conversion.values, conversion.scale, dtype=DType.FLOAT16)


@operator("DequantizeLinear", narrow=True)
def dequantise(
    b: Lowering,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    scale, zero = spread(b, scale, x, axis, block_size), zero and spread(b, zero, x, axis, block_size)
    return rescaled(b, x, scale, zero, dtype_of(output_dtype) if output_dtype else None)


@operator("DynamicQuantizeLinear")
def quantise_dynamically(b: Lowering, x: Node) -> list[Node]:
    def extreme(combine: str) -> Node:
        """Each row's comes first, which all threads can share in, and which joins a norm's kernel."""
        of_rows = b.reduce(combine, x, range(x.rank)[-1:])
        return b.reshape(b.call(combine, b.reduce(combine, of_rows, range(x.rank)), b.constant(0, x.dtype)), ())

    low, high = extreme("minimum"), extreme("maximum")
    scale = b.map(lambda least, most: sc.where(least < most, (most - least) / 255, 1), low, high)
    zero = quantise(b, b.call("negate", low), scale)
    return [quantise(b, x, scale, zero), scale, zero]


def _per_row(b: Lowering, parameter: Node) -> Node:
    """A vector of parameters of a left operand has one for each row."""
    if parameter.type.elements == 1:
        return b.reshape(parameter, ())
    return b.unsqueeze(parameter, [1]) if parameter.rank == 1 else parameter


@operator("MatMulInteger")
def integer_matmul(
    b: Lowering, left: Node, right: Node, left_zero: Node | None = None, right_zero: Node | None = None
) -> Node:
    return b.matmul(centred(b, left, left_zero and _per_row(b, left_zero)), centred(b, right, right_zero))


def requantised(b: Lowering, sums: Node, first_scale: Node, second_scale: Node, scale: Node, zero: Node) -> Node:
    """Sums of products of two quantised operands, quantised again."""
    ratio = b.wide(lambda first, second, step: first * second / step, first_scale, second_scale, scale)
    return Quantised(rescaled(b, sums, ratio), b.constant(1, DType.FLOAT32), zero).build(b)


@operator("QLinearMatMul")
def quantised_matmul(
    b: Lowering,
    left: Node,
    left_scale: Node,
    left_zero: Node,
    right: Node,
    right_scale: Node,
    right_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    sums = integer_matmul(b, left, right, left_zero, right_zero)
    return requantised(b, sums, _per_row(b, left_scale), right_scale, _per_row(b, scale), _per_row(b, zero))


@operator("ConvInteger", like=conv)
def integer_conv(
    b: Lowering, x: Node, weights: Node, x_zero: Node | None = None, weights_zero: Node | None = None, **window: Any
) -> Node:
    x = centred(b, x, x_zero and spread(b, x_zero, x, 1))
    return conv(b, x, centred(b, weights, weights_zero and spread(b, weights_zero, weights, 0)), **window)


@operator("QLinearConv", like=conv)
def quantised_conv(
    b: Lowering,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    weights: Node,
    weights_scale: Node,
    weights_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
    **window: Any,
) -> Node:
    sums = integer_conv(b, x, weights, x_zero, weights_zero, **window)
    if bias:
        sums = b.call("add", sums, b.along(bias, 1, sums.rank))
    return requantised(b, sums, *(spread(b, parameter, sums, 1) for parameter in (x_scale, weights_scale, scale, zero)))
