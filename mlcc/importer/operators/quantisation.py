"""Quantised operators. Their products are exact, in int32."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering, require
from mlcc.importer.operators.activations import clamp
from mlcc.importer.operators.convolution import conv
from mlcc.importer.registry import operator
from mlcc.importer.tensors import NARROW_TYPES, dtype_of, type_name
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis
from mlcc.ir.ops.base import replaced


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
    if zero is None:
        return b.cast(x, dtype)
    return b.wide(lambda value, origin: sc.cast(value, dtype) - sc.cast(origin, dtype), x, zero)


def rescaled(b: Lowering, x: Node, scale: Node, dtype: DType | None = None) -> Node:
    """Integers times their scale."""
    result = dtype or scale.dtype
    return b.map(lambda value, step: sc.cast(value, result) * sc.cast(step, result), x, scale, dtype=result)


def rounded(b: Lowering, steps: Node, zero: Node | None, dtype: DType, bits: int = 0) -> Node:
    """Rounds a number of steps, adds the zero point and saturates. `bits` narrows the range of `dtype`."""
    signed, bits = np.iinfo(dtype.numpy).min < 0, bits or 8 * dtype.bytes
    low = -(2 ** (bits - 1)) if signed else 0

    def formula(value: sc.Scalar, origin: sc.Scalar | None = None) -> sc.Scalar:
        whole = sc.call("round", value)
        shifted = whole if origin is None else whole + sc.cast(origin, value.dtype)
        return sc.cast(clamp(shifted, low, low + 2**bits - 1), dtype)

    return b.map(formula, steps, *([zero] if zero else []))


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
    if not dtype.is_integer:
        raise ModelError(f"quantising to {narrow or dtype} is not supported", needed="an integer type")
    scale = spread(b, scale, x, axis, block_size)
    steps = b.wide(lambda value, step: sc.cast(value, DType.FLOAT32) / sc.cast(step, DType.FLOAT32), x, scale)
    result = rounded(b, steps, zero and spread(b, zero, x, axis, block_size), dtype, bits)
    if bits:
        b.narrow[result] = narrow
    return result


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
    steps = centred(b, x, zero and spread(b, zero, x, axis, block_size))
    return rescaled(b, steps, spread(b, scale, x, axis, block_size), dtype_of(output_dtype) if output_dtype else None)


@operator("DynamicQuantizeLinear")
def quantise_dynamically(b: Lowering, x: Node) -> list[Node]:
    low, high = (
        b.reshape(b.call(combine, b.reduce(combine, x, range(x.rank)), b.constant(0, x.dtype)), ())
        for combine in ("minimum", "maximum")
    )
    scale = b.map(lambda least, most: sc.where(least < most, (most - least) / 255, 1), low, high)
    zero = rounded(b, b.map(lambda least, step: -least / step, low, scale), None, DType.UINT8)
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
    return rounded(b, rescaled(b, sums, ratio), zero, zero.dtype)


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
