"""The operators that onnxruntime's quantisers write."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators import pooling
from mlcc.importer.operators.activations import leaky_relu
from mlcc.importer.operators.microsoft_fused import microsoft, plus
from mlcc.importer.operators.quantisation import (
    dequantise,
    integer_matmul,
    quantise,
    quantise_dynamically,
    requantised,
    rescaled,
    spread,
)
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim

_FP4 = [sign * magnitude / 12 for sign in (1, -1) for magnitude in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
_BNB_CODEBOOKS = _FP4, _NF4

microsoft("QuantizeLinear", narrow=True)(quantise)
microsoft("DequantizeLinear", narrow=True)(dequantise)


@microsoft("MatMulIntegerToFloat")
def integer_matmul_to_float(
    b: Lowering,
    left: Node,
    right: Node,
    left_scale: Node,
    right_scale: Node,
    left_zero: Node | None = None,
    right_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    sums = integer_matmul(b, left, right, left_zero, right_zero)
    return plus(b, rescaled(b, sums, b.call("multiply", left_scale, right_scale)), bias)


@microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(
    b: Lowering, x: Node, weights: Node, scale: Node, zero: Node | None = None, bias: Node | None = None
) -> Node:
    steps, own_scale, own_zero = quantise_dynamically(b, x)
    return integer_matmul_to_float(b, steps, weights, own_scale, scale, own_zero, zero, bias)


@microsoft("QGemm")
def quantised_gemm(
    b: Lowering,
    left: Node,
    left_scale: Node,
    left_zero: Node,
    right: Node,
    right_scale: Node,
    right_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    left, right = b.swap_last(left) if transA else left, b.swap_last(right) if transB else right
    sums = plus(b, integer_matmul(b, left, right, left_zero, right_zero), bias)
    left_scale = b.map(lambda step: step * alpha, left_scale)
    if scale and zero:
        return requantised(b, sums, left_scale, right_scale, scale, zero)
    return rescaled(b, sums, b.call("multiply", left_scale, right_scale))


def unpacked(b: Lowering, packed: Node, bits: int, count: Dim) -> Node:
    """The first `count` fields of the bytes along the last axis, the low bits of each byte first."""
    one_of(bits, "bits", 2, 4, 8)
    each = 8 // bits
    require(packed.dtype is DType.UINT8 and ix.never_negative(packed.shape[-1] * each - count), "too few packed bytes")
    if b.is_constant(packed):  # Folding the formula would take an index for each field.
        fields = [b.array(packed) >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
        return b.constant(np.stack(fields, -1).reshape(*fields[0].shape[:-1], -1)[..., : ix.upper(count)])

    repeated = b.view(packed, (*packed.shape[:-1], count), lambda *index: (*index[:-1], index[-1] // each))
    shifts = b.generate([count], lambda place: sc.index_value(place % each * bits, DType.UINT8))
    return b.map(lambda byte, shift: sc.call("shift_right", byte, shift) & (2**bits - 1), repeated, shifts)


@microsoft("MatMulNBits")
def packed_matmul(
    b: Lowering,
    x: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Node:
    """`accuracy_level` only permits a less accurate product. At 4, that may be one of bytes."""
    one_of(weight_prepacked, "weight_prepacked", 0)

    def by_column(parameter: Node) -> Node:
        return b.reshape(parameter, (N, parameter.type.elements // N))

    def per_weight(parameter: Node) -> Node:
        if parameter.type.elements == 1:
            return parameter
        table = by_column(parameter)
        return b.take(table, b.slice(groups, 0, 0, K), 1) if groups else spread(b, table, steps, 1, block_size)

    steps, scales = unpacked(b, by_column(packed), bits, K), by_column(scales)
    if zeros is None:
        zeros = b.constant(2 ** (bits - 1), DType.UINT8)
    elif not zeros.dtype.is_float:
        zeros = unpacked(b, by_column(zeros), bits, scales.shape[1])
    weights = rescaled(b, steps, per_weight(scales), per_weight(zeros), x.dtype)
    return plus(b, b.matmul(x, b.swap_last(weights), byte_block=block_size if accuracy_level == 4 else 0), bias)


@microsoft("MatMulBnb4")
def codebook_matmul(
    b: Lowering,
    x: Node,
    packed: Node,
    largest: Node,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Node:
    """bitsandbytes' format. Its blocks run through the flattened weights, and a byte has its high bits first."""
    one_of(quant_type, "quant_type", *range(len(_BNB_CODEBOOKS)))
    require(block_size > 0 and largest.type.elements == -(-N * K // block_size), "the scales do not fit the blocks")
    require(
        packed.dtype is DType.UINT8 and packed.type.elements == -(-N * K // 2), "the packed bytes do not fit K and N"
    )

    pairs = b.array(packed).reshape(-1)
    codes = np.stack([pairs >> 4, pairs & 15], -1).reshape(-1)[: N * K].reshape(N, K)
    levels = b.constant(np.array(_BNB_CODEBOOKS[quant_type], np.float32)[codes])
    flat = b.reshape(largest, [largest.type.elements])
    scales = b.view(flat, (N, K), lambda row, column: [(row * K + column) // block_size])
    weights = rescaled(b, levels, scales, dtype=x.dtype)
    return b.matmul(x, b.swap_last(weights) if transB else weights)


@microsoft("GatherBlockQuantized", narrow=True)
def quantised_gather(
    b: Lowering,
    table: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    if table not in b.narrow:  # Bytes that hold several values each.
        table = unpacked(b, table, bits, table.shape[-1] * 8 // bits)
        zeros = unpacked(b, zeros, bits, scales.shape[-1]) if zeros else b.constant(2 ** (bits - 1), DType.UINT8)
    return b.take(dequantise(b, table, scales, zeros, axis=quantize_axis, block_size=block_size), indices, gather_axis)


# The rest dequantise their operands, compute in floats, and quantise the result.


def _quantised_as(b: Lowering, x: Node, scale: Node, zero: Node | None, like: Node) -> Node:
    return quantise(b, x, scale, zero or b.constant(0, like.dtype))


def _binary(primitive: str, b: Lowering, *operands: Node) -> Node:
    left, right = dequantise(b, *operands[:3]), dequantise(b, *operands[3:6])
    return _quantised_as(b, b.call(primitive, left, right), operands[6], next(iter(operands[7:]), None), operands[0])


def _unary(
    lower: Callable[..., Node],
    b: Lowering,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Node:
    real = dequantise(b, x, x_scale, x_zero)
    result = lower(b, b.move_axis(real, -1, 1) if channels_last else real, **attributes)
    return _quantised_as(b, b.move_axis(result, 1, -1) if channels_last else result, scale, zero, x)


def _sigmoid(b: Lowering, x: Node) -> Node:
    return b.call("sigmoid", x)


def _leaky_relu(b: Lowering, x: Node, *, alpha: float = 0.01) -> Node:
    return b.map(partial(leaky_relu, alpha=alpha), x)


def _softmax(b: Lowering, x: Node, *, opset: int, axis: int = -1) -> Node:
    return b.softmax(x, [axis] if opset >= 13 else range(axis % x.rank, x.rank))


microsoft("QLinearAdd")(partial(_binary, "add"))
microsoft("QLinearMul")(partial(_binary, "multiply"))
_UNARY: dict[str, Callable[..., Node]] = {
    "QLinearAveragePool": pooling.average_pool,
    "QLinearGlobalAveragePool": pooling.global_average_pool,
    "QLinearLeakyRelu": _leaky_relu,
    "QLinearSigmoid": _sigmoid,
    "QLinearSoftmax": _softmax,
}
for _op_type, _lower in _UNARY.items():
    microsoft(_op_type, like=_lower)(partial(_unary, _lower))


@microsoft("QLinearConcat")
def quantised_concat(b: Lowering, scale: Node, zero: Node, *operands: Node, axis: int) -> Node:
    parts = [dequantise(b, *operands[first : first + 3]) for first in range(0, len(operands), 3)]
    return quantise(b, b.concat(parts, axis), scale, zero)
