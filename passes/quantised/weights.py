"""Keeps the quantised weights of float products, and quantised tables, in the fewest bits that hold their codes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mlcc.ir import Array, DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir.ops.unpacking import CODEBOOK_LEVELS
from mlcc.passes.common import views
from mlcc.passes.common.constants import sample, without_repeats
from mlcc.passes.common.known import known_value
from mlcc.passes.quantised.motion import of_codes

GROUP_MULTIPLE = 8  # Kernels unpack this many weights of a column with one scale.
_BYTE_BLOCKS = (16, 32, 64, 128, 256)
_FEWEST_CHANNELS = 8  # A depthwise or first convolution has few weights, and uses each very often.


@dataclass(frozen=True)
class _Matrices:
    """Known codes as `[rows, depth]`, and their scales and zero points in shapes that broadcast to that."""

    codes: Array
    scales: Array
    zeros: Array


def pack_weights(graph: Graph, *, byte_blocks: bool = False) -> Graph:
    """Afterwards, the dequantised weights of products, and the tables of gathers, are views of an `Unpack`.

    Left for constant folding to widen are those that no kernel would be fast with: their scales change more often along
    the sum than every 8 weights, or they belong to another operator.

    With `byte_blocks`, a product's leave to round its rows goes to the `Unpack`. No product keeps it.
    """

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        position = 0 if isinstance(node.op, ops.Gather) else 1
        if not isinstance(node.op, ops.MatMul | ops.Conv | ops.Gather):
            return None
        block = node.op.byte_block if isinstance(node.op, ops.MatMul) else 0
        op = ops.MatMul() if block else node.op
        packed = _packed(rewriter, op, node.inputs[position], block if byte_blocks else 0)
        if not packed:
            return rewriter.add(op, *node.inputs, dtype=node.dtype) if block else None
        inputs = (packed if place == position else operand for place, operand in enumerate(node.inputs))
        return rewriter.add(op, *inputs, dtype=node.dtype)

    return rewrite(graph, rule)


def _packed(rewriter: Rewriter, reader: ops.Op, weights: Node, byte_block: int) -> Node | None:
    conversion = of_codes(weights)
    if not conversion or weights.dtype.arithmetic is not DType.FLOAT32 or weights.rank < 2 or 0 in weights.shape:
        return None
    if isinstance(reader, ops.Conv) and (reader.sparse or ix.upper(weights.shape[-1]) < _FEWEST_CHANNELS):
        return None

    order = list(range(weights.rank))
    if isinstance(reader, ops.MatMul):
        order[-2:] = order[-1], order[-2]
    shape = tuple(ix.upper(weights.shape[axis]) for axis in order)
    split = 1 if isinstance(reader, ops.Conv) else len(shape) - 1

    arrays = []
    for node in (conversion.codes, conversion.scale, conversion.zero):
        if (array := known_value(node)) is None:
            return None
        arrays.append(_as_matrix(array.transpose(order), shape, split))

    origins, rewriter.origins = rewriter.origins, weights.origins
    unpacked = _unpacking(
        rewriter, _Matrices(*arrays), weights.dtype, byte_block, is_table=isinstance(reader, ops.Gather)
    )
    result = unpacked and views.viewed(rewriter, views.transposition(shape, order), rewriter.reshape(unpacked, shape))
    rewriter.origins = origins
    return result


def _as_matrix(array: Array, shape: tuple[int, ...], split: int) -> Array:
    """With the axes before `split` joined, and those from it on. Either stays 1 if all of its axes broadcast."""
    parts = (slice(split), slice(split, None))
    rows, depth = (shape[part] if set(array.shape[part]) != {1} else array.shape[part] for part in parts)
    return np.broadcast_to(array, (*rows, *depth)).reshape(int(np.prod(rows)), -1)


def _unpacking(
    rewriter: Rewriter, matrices: _Matrices, dtype: DType, byte_block: int, *, is_table: bool
) -> Node | None:
    rows, depth = matrices.codes.shape
    group = _group_length(depth, matrices.scales, matrices.zeros)
    scales, zeros = matrices.scales[:, ::group], without_repeats(matrices.zeros[:, ::group]).astype(np.float32)
    is_by_column = is_table and len(scales) == len(zeros) == 1
    if group % GROUP_MULTIPLE and group != depth and not is_by_column:
        return None
    if not (encoded := _encode(matrices.codes, zeros)):
        return None

    bits, codes, own_zeros, codebook = encoded
    columns = [scales] if own_zeros is None else [scales, own_zeros.astype(scales.dtype)]
    shape = 1 if is_by_column else rows, -(-depth // group)
    parameters = np.stack([np.broadcast_to(column, shape) for column in columns], -1)
    if bits == 4:
        codes = np.pad(codes, [(0, 0), (0, depth % 2)])
        codes = codes[:, ::2] | codes[:, 1::2] << 4

    arrays = np.ascontiguousarray(codes), parameters, *([] if codebook is None else [codebook])
    is_linear = codes.dtype == np.uint8 and codebook is None
    byte_inputs = is_linear and group == byte_block and group in _BYTE_BLOCKS and depth % group == 0
    return rewriter.add(ops.Unpack(depth, bits, group, byte_inputs), *map(rewriter.constant, arrays), dtype=dtype)


def _group_length(depth: int, *parameters: Array) -> int:
    """The longest that the parameters allow."""
    starts = [np.flatnonzero((array[:, 1:] != array[:, :-1]).any(0)) + 1 for array in parameters]
    return int(np.gcd.reduce(np.concatenate(starts))) or depth


def _encode(values: Array, zeros: Array) -> tuple[int, Array, Array | None, Array | None] | None:
    """The bits and the codes; their zero points, unless all are the middle code; and their codebook, if any."""
    if DType.of(values.dtype).is_float8:
        return None if zeros.any() or not np.isfinite(values).all() else (8, values, None, None)

    is_integer = values.dtype.kind in "iu"
    low, high = (int(values.min()), int(values.max())) if is_integer else (0, 0)
    if (not is_integer or high - low >= CODEBOOK_LEVELS) and zeros.size == 1 and (found := _codebook(values)):
        return 4, found[0], None, found[1] - zeros.item()
    if not is_integer:
        return None

    bits = 4 if high - low < CODEBOOK_LEVELS else 8
    middle, zero = 1 << (bits - 1), zeros.flat[0]
    is_centred = zeros.size == 1 and zero % 1 == 0 and -middle <= low - zero and high - zero < middle
    first = int(zero) - middle if is_centred else low
    return bits, values.view(np.uint8) - np.uint8(first % 256), None if is_centred else zeros - first, None


def _codebook(values: Array) -> tuple[Array, Array] | None:
    """Codes and their levels, if the values are that few."""
    if any(len(np.unique(part)) > CODEBOOK_LEVELS for part in (sample(values), values[:4])):
        return None
    levels = np.unique(values)
    if len(levels) > CODEBOOK_LEVELS or not np.isfinite(levels).all():
        return None

    codes = np.zeros_like(values, np.uint8)
    for level in levels[1:]:
        codes += values >= level
    return codes, np.resize(levels.astype(np.float32), CODEBOOK_LEVELS)
