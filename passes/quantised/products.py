"""Turns products of dequantised operands into products of their codes.

With `S` the sum of the raw codes' products, and the other sums over the same terms:

    Σ (a - za) (w - zw) = S - za Σ (w - zw) - zw Σ a

A convolution pads its codes with 0 and not with `za`, so near a border `Σ (w - zw)` is only over the taps inside.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from mlcc.ir import Array, DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Window
from mlcc.ir.quantisation import Dequantised
from mlcc.passes.common.constants import without_repeats
from mlcc.passes.common.known import known_number, known_value
from mlcc.passes.quantised.motion import SIGN_OFFSET, of_codes

_BYTES = DType.UINT8, DType.INT8
_MOST_DEPTH = 2**31 // (255 * 255)  # Past it, the true sum could leave int32.


def multiply_codes(graph: Graph, *, float8: bool = False) -> Graph:
    """Afterwards, a product of 8-bit operands multiplies unsigned bytes by signed ones, and then rescales its sums.

    With `float8`, e4m3 codes are multiplied likewise. A product of two activations stays in floats if its file has it
    so, since it may be part of an attention. So does one whose scales change along its sums.
    """
    return rewrite(graph, partial(_rule, float8))


def _rule(float8: bool, rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, ops.MatMul | ops.Conv) or not (operands := _operands(rewriter, node)):
        return None

    x, weights = operands
    if x.codes.dtype in _BYTES and weights.codes.dtype in _BYTES:
        sums, offset = _integer_sums(rewriter, node.op, x, weights)
    elif float8 and all(_is_plain_float8(operand) for operand in operands) and not _is_special(node.op):
        sums = rewriter.add(node.op, x.codes, weights.codes, dtype=DType.FLOAT32)
        offset = rewriter.constant(0, DType.FLOAT32)
    else:
        return None

    rewriter.absorb(*node.inputs[:2])
    scales = (
        rewriter.cast(scale, node.dtype.arithmetic) for scale in (x.scale, _by_column(rewriter, node.op, weights.scale))
    )
    result = Dequantised(sums, rewriter.call("multiply", *scales), offset, node.dtype).build(rewriter)
    return rewriter.map(sc.Scalar.__add__, result, node.inputs[2], dtype=node.dtype) if node.inputs[2:] else result


def _is_plain_float8(operand: Dequantised) -> bool:
    return operand.codes.dtype is DType.FLOAT8_E4M3 and known_number(operand.zero) == 0


def _is_special(op: ops.MatMul | ops.Conv) -> bool:
    return isinstance(op, ops.Conv) and (op.sparse or op.groups > 1)


def _operands(rewriter: Rewriter, node: Node) -> tuple[Dequantised, Dequantised] | None:
    """Both as conversions whose scales and zero points stay the same along the sums."""
    x, weights = (_with_least_parameters(rewriter, of_codes(operand)) for operand in node.inputs[:2])
    if not x or not weights or any(0 in operand.shape for operand in node.inputs):
        return None

    is_conv = isinstance(node.op, ops.Conv)
    summed = (slice(None), slice(1, None)) if is_conv else (slice(-1, None), slice(-2, -1))
    for operand, axes in zip((x, weights), summed, strict=True):
        if any(set(parameter.shape[axes]) != {1} for parameter in (operand.scale, operand.zero)):
            return None
        if operand.zero.dtype.is_float != operand.codes.dtype.is_float:
            return None

    if is_conv and known_value(weights.zero) is None:
        return None
    if weights.codes.array is None and (is_conv or node.dtype.is_float):
        return None
    depth = ix.upper(ix.product(weights.codes.shape[summed[1]]))
    return (x, weights) if depth <= _MOST_DEPTH or node.dtype.is_integer else None


def _with_least_parameters(rewriter: Rewriter, conversion: Dequantised | None) -> Dequantised | None:
    def least(parameter: Node) -> Node:
        return parameter if parameter.array is None else rewriter.constant(without_repeats(parameter.array))

    return conversion and replace(conversion, scale=least(conversion.scale), zero=least(conversion.zero))


def _by_column(rewriter: Rewriter, op: ops.MatMul | ops.Conv, parameter: Node) -> Node:
    """A parameter of the weights, in a shape that broadcasts to the product."""
    return rewriter.move_axis(parameter, 0, -1) if isinstance(op, ops.Conv) else parameter


# ---- Integers ----


def _integer_sums(
    rewriter: Rewriter, op: ops.MatMul | ops.Conv, x: Dequantised, weights: Dequantised
) -> tuple[Node, Node]:
    """The raw sums, and what must be taken from them."""
    x, weights = _in_type(rewriter, x, DType.UINT8), _in_type(rewriter, _centred(rewriter, weights), DType.INT8)
    sums = rewriter.add(replace(op, sparse=False) if isinstance(op, ops.Conv) else op, x.codes, weights.codes)

    offset = rewriter.constant(0, DType.INT32)
    if known_number(x.zero) != 0:
        offset = rewriter.call("multiply", x.zero, _weight_sums(rewriter, sums, weights))
    if known_number(weights.zero) != 0:
        term = rewriter.call("multiply", _by_column(rewriter, op, weights.zero), _activation_sums(rewriter, sums))
        offset = rewriter.call("add", offset, term)
    return sums, offset


def _centred(rewriter: Rewriter, weights: Dequantised) -> Dequantised:
    """Without their zero point, if they then still fit in signed bytes."""
    codes, zero = weights.codes.array, known_value(weights.zero)
    if codes is None or zero is None or (codes.dtype == np.int8 and not zero.any()):
        return weights
    steps = codes.astype(np.int16) - zero.astype(np.int16)
    if steps.min() < -SIGN_OFFSET or steps.max() >= SIGN_OFFSET:
        return weights
    no_zero = rewriter.constant(np.zeros((1,) * codes.ndim, np.int32))
    return replace(weights, codes=rewriter.constant(steps, DType.INT8), zero=no_zero)


def _in_type(rewriter: Rewriter, conversion: Dequantised, dtype: DType) -> Dequantised:
    """The same values from codes of either sign, with an int32 zero point."""
    codes, zero = conversion.codes, rewriter.cast(conversion.zero, DType.INT32)
    if codes.dtype is not dtype:
        shift = SIGN_OFFSET if dtype is DType.UINT8 else -SIGN_OFFSET
        codes = rewriter.map(lambda code: sc.cast(sc.cast(code, DType.INT32) + shift, dtype), codes)
        zero = rewriter.map(lambda origin: origin + shift, zero)
    if conversion.codes.array is not None and codes.array is None:
        codes = rewriter.constant(np.asarray(known_value(codes)))
    return replace(conversion, codes=codes, zero=zero)


def _activation_sums(rewriter: Rewriter, product: Node) -> Node:
    x, op = rewriter.cast(product.inputs[0], DType.INT32), product.op
    if not isinstance(op, ops.Conv):
        return rewriter.reduce("add", x, [-1])

    grouped = rewriter.reshape(x, (*x.shape[:-1], op.groups, x.shape[-1] // op.groups))
    by_group = rewriter.add(ops.Pool("add", op.windows), rewriter.squeeze(rewriter.reduce("add", grouped, [-1]), [-1]))
    filters = product.shape[-1] // op.groups
    return rewriter.view(by_group, product.shape, lambda *index: (*index[:-1], index[-1] // filters))


def _weight_sums(rewriter: Rewriter, product: Node, weights: Dequantised) -> Node:
    codes, zero, op = weights.codes.array, known_value(weights.zero), product.op
    if codes is None or zero is None:
        total = rewriter.reduce("add", rewriter.cast(weights.codes, DType.INT32), [-2])
        depth = sc.index_value(weights.codes.shape[-2], DType.INT32)
        return rewriter.map(lambda raw, origin: raw - origin * depth, total, weights.zero)

    axis = -1 if isinstance(op, ops.Conv) else -2
    table = codes.sum(axis, np.int32, keepdims=True) - zero * np.int32(codes.shape[axis])
    if not isinstance(op, ops.Conv):
        return rewriter.constant(table)

    # The table gets a row for each way in which a window can overlap the borders of each axis.
    table, places = np.moveaxis(table[..., 0], 0, -1), []
    for axis, (window, extent) in enumerate(zip(op.windows, product.inputs[0].shape[1:-1], strict=True)):
        inside, place = _overlaps(window, extent, ix.axes_of(product.shape)[1 + axis])
        table = np.moveaxis(np.tensordot(inside, table, (1, axis)), 0, axis)
        places.append(place)
    shape = (1, *(1 if place == 0 else n for place, n in zip(places, product.shape[1:], strict=False)), table.shape[-1])
    return rewriter.view(rewriter.constant(table, DType.INT32), shape, lambda *index: (*places, index[-1]))


def _overlaps(window: Window, extent: Dim, output: Index) -> tuple[Array, Index]:
    """Which taps are inside the input, for each kind of window; and the kind of the window at `output`."""

    def taps_within(distance: Index) -> Index:
        return ix.minimum(ix.ceil_divide(ix.maximum(distance, 0), window.dilation), window.taps)

    most_before, most_after = (ix.upper(taps_within(padding)) for padding in (window.before, window.after))
    before = ix.minimum(taps_within(-window.source(output, 0)), most_before)
    after = ix.minimum(taps_within(window.source(output, window.taps - 1) + 1 - extent), most_after)

    if ix.never_negative(extent - window.reach):  # No window then hangs over both ends.
        cuts = [(max(-kind, 0), max(kind, 0)) for kind in range(-most_before, most_after + 1)]
        place = most_before - before + after
    else:
        cuts = [(first, last) for first in range(most_before + 1) for last in range(most_after + 1)]
        place = before * (most_after + 1) + after
    inside = [[first <= tap < window.taps - last for tap in range(window.taps)] for first, last in cuts]
    return np.array(inside, np.int32), place
