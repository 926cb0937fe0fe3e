"""Attention and rotary embeddings, spelled as matmul, softmax and matmul so that one pass finds every spelling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from mlcc.importer.lowering import Lowering, fixed, one_of, require
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index


def split_heads(b: Lowering, x: Node, heads: Dim) -> Node:
    """`[batch, sequence, heads * size]` as `[batch, heads, sequence, size]`."""
    require(x.rank == 3 and ix.upper(heads) > 0, "an input of three dimensions and a number of heads are needed")
    return b.move_axis(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def merge_heads(b: Lowering, x: Node) -> Node:
    """The inverse of `split_heads`."""
    batch, heads, length, size = x.shape
    return b.reshape(b.move_axis(x, 1, 2), (batch, length, heads * size))


def _repeat_heads(b: Lowering, x: Node, heads: Dim) -> Node:
    require(ix.divides(x.shape[1], heads), "the query heads are not a multiple of the key and value heads")
    group = heads // x.shape[1]
    return b.view(x, (x.shape[0], heads, *x.shape[2:]), lambda batch, head, *rest: (batch, head // group, *rest))


def band_mask(b: Lowering, queries: Dim, keys: Dim, offset: Node | Dim, behind: int, ahead: int) -> list[Node]:
    """Lets query `i` see from `behind` keys before key `i + offset` to `ahead` after it. -1 sets no limit.

    An offset that is a tensor has one element for each row of the batch.
    """
    if behind < 0 and ahead < 0:
        return []
    if not isinstance(offset, Node):

        def sides(distance: Index) -> list[Index]:
            return [reach + sign * distance for reach, sign in ((behind, -1), (ahead, 1)) if reach >= 0]

        return [b.generate((queries, keys), lambda query, key: sc.holds(sides(query + offset - key)))]

    def allowed(gap: sc.Scalar, shift: sc.Scalar) -> sc.Scalar:
        distance = gap + sc.cast(shift, DType.INT32)
        near, past = distance <= behind, distance >= -ahead
        return past if behind < 0 else near if ahead < 0 else near & past

    gaps = b.generate((queries, keys), lambda query, key: sc.index_value(query - key, DType.INT32))
    return [b.map(allowed, gaps, b.along(offset, 0, 4))]


def length_mask(b: Lowering, keys: Dim, lengths: Node) -> Node:
    """Lets each row of the batch see its first `lengths` keys."""
    return b.call("less", b.arange(keys, 3, 4, lengths.dtype), b.along(lengths, 0, 4))


def as_bias(b: Lowering, mask: Node) -> Node:
    """The mask as a term to add. Unlike a choice between scores, that keeps the NaN of a hidden key."""
    if mask.dtype is not DType.BOOL:
        return mask
    return b.map(lambda allowed: sc.where(allowed, sc.literal(0, DType.FLOAT32), -math.inf), mask)


def fully_masked(b: Lowering, masks: Sequence[Node]) -> Node:
    """Whether each query may see no key. As in onnxruntime, the lowest finite bias hides a key too.

    This looks at the masks and not at the weights, whose NaN could as well have come from the data.
    """

    def allows(mask: Node, value: sc.Scalar) -> sc.Scalar:
        if mask.dtype.is_float:
            lowest = np.nextafter(*np.array([-math.inf, 0], mask.dtype.numpy))
            return ~sc.call("less_equal", value, float(lowest))
        return value if mask.dtype is DType.BOOL else sc.literal(True, DType.BOOL)

    visible = b.map(lambda *values: reduce(sc.Scalar.__and__, map(allows, masks, values)), *masks)
    return b.call("bit_not", b.reduce("maximum", b.with_rank(visible, 4), [-1]))


def attend(
    b: Lowering,
    q: Node,
    k: Node,
    v: Node,
    masks: Sequence[Node],
    scale: float | None,
    softcap: float = 0.0,
    zeroed: Node | None = None,
) -> tuple[Node, list[Node]]:
    """Attention on `[batch, heads, sequence, size]`. A boolean mask allows keys, and any other is added.

    The queries that are `zeroed` give zeros. Also returns the scores after scaling, after capping and after masking,
    and the weights.
    """
    require(q.rank == k.rank == v.rank == 4, "queries, keys and values must all have three or all four dimensions")
    factor = fixed(q.shape[3], "the size of a head") ** -0.5 if scale is None else scale
    k, v = (_repeat_heads(b, operand, q.shape[1]) for operand in (k, v))
    scaled = b.wide(lambda dot: dot * factor, b.matmul(q, b.swap_last(k)))
    masked = capped = b.map(lambda score: sc.call("tanh", score / softcap) * softcap, scaled) if softcap > 0 else scaled
    for mask in masks:
        if mask.dtype is DType.BOOL:
            masked = b.wide(lambda score, allowed: sc.where(allowed, score, -math.inf), masked, mask)
        else:
            masked = b.wide(lambda score, bias: score + sc.cast(bias, score.dtype), masked, mask)
    require(masked.shape == scaled.shape, "the shape of the mask does not broadcast to that of the scores")
    weights = b.softmax(masked)
    if zeroed:
        weights = b.map(lambda is_zeroed, weight: sc.where(is_zeroed, 0, weight), zeroed, weights)
    return b.cast(b.matmul(b.cast(weights, v.dtype), v), q.dtype), [scaled, capped, masked, weights]


@operator("Attention")
def attention(
    b: Lowering,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    key_lengths: Node | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Node]:
    one_of(qk_matmul_output_mode, "qk_matmul_output_mode", 0, 1, 2, 3)
    require((past_key is None) == (past_value is None), "past keys and past values must come together")
    if packed := q.rank == 3:
        q, k, v = split_heads(b, q, q_num_heads), split_heads(b, k, kv_num_heads), split_heads(b, v, kv_num_heads)
    offset: Node | Dim = 0
    if past_key and past_value:
        offset, k, v = past_key.shape[2], b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    elif key_lengths:
        offset = b.map(lambda length: length - sc.index_value(q.shape[2], length.dtype), key_lengths)
    masks = [_padded_mask(b, mask, k.shape[2])] if mask else []
    masks += band_mask(b, q.shape[2], k.shape[2], offset, left_window_size, 0 if is_causal else right_window_size)
    padding = [length_mask(b, k.shape[2], key_lengths)] if key_lengths else []

    # A causal mask alone always leaves the first key.
    zeroed = fully_masked(b, masks + padding) if mask or key_lengths or left_window_size >= 0 else None
    biases = [as_bias(b, each) for each in masks]
    result, stages = attend(b, q, k, v, biases + padding, scale, softcap, zeroed)
    return [merge_heads(b, result) if packed else result, k, v, b.cast(stages[qk_matmul_output_mode], q.dtype)]


def _padded_mask(b: Lowering, mask: Node, keys: Dim) -> Node:
    """From opset 24, the keys that a short mask does not reach are hidden."""
    if b.opset < 24 or mask.rank == 0 or not ix.never_negative(keys - mask.shape[-1]):
        return mask
    mask = b.cast(mask, DType.FLOAT32) if mask.dtype.is_integer else mask
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * (mask.rank - 1)
    return b.pad(mask, [*pads, (0, keys - mask.shape[-1])], -math.inf if mask.dtype.is_float else False)


def rotate(b: Lowering, x: Node, cos: Node, sin: Node, interleaved: bool, width: Dim) -> Node:
    """Rotates the first `width` elements of each head. The tables broadcast to `x`, with half that many last."""
    half, size = width // 2, x.shape[-1]
    require(2 * half == width and ix.upper(width - size) <= 0, "the rotated width must be even, and within a head")
    require(ix.never_negative(cos.shape[-1] - half) and cos.shape == sin.shape, "the tables do not fit the heads")

    def pair_and_side(place: Index) -> tuple[Index, Index]:
        return (place // 2, place % 2) if interleaved else (place % half, place // half)

    def partner(*index: Index) -> tuple[Index, ...]:
        pair, side = pair_and_side(index[-1])
        return (*index[:-1], 2 * pair + 1 - side if interleaved else pair + (1 - side) * half)

    own = b.slice(x, -1, 0, width)
    cos, sin = (
        b.view(table, (*table.shape[:-1], width), lambda *index: (*index[:-1], pair_and_side(index[-1])[0]))
        for table in (cos, sin)
    )
    signs = b.generate([width], lambda place: sc.index_value(2 * pair_and_side(place)[1] - 1, x.dtype), x.dtype)
    operands = own, b.view(own, own.shape, partner), cos, sin, signs
    turned = b.map(lambda value, other, c, s, sign: value * c + other * (s * sign), *operands, dtype=x.dtype)
    return turned if width == size else b.concat([turned, b.slice(x, -1, width, size - width)], -1)


@operator("RotaryEmbedding")
def rotary_embedding(
    b: Lowering,
    x: Node,
    cos: Node,
    sin: Node,
    positions: Node | None = None,
    *,
    interleaved: int = 0,
    num_heads: Dim = 0,
    rotary_embedding_dim: Dim = 0,
) -> Node:
    if positions:
        cos, sin = b.take(cos, positions, 0), b.take(sin, positions, 0)
    require(cos.rank == 3 and x.rank in (3, 4), "the tables must be [batch, sequence, width / 2], or have positions")
    heads_axis = 2 if x.rank == 3 else 1
    heads = b.move_axis(split_heads(b, x, num_heads), 1, 2) if x.rank == 3 else x
    cos, sin = b.unsqueeze(cos, [heads_axis]), b.unsqueeze(sin, [heads_axis])
    return b.reshape(rotate(b, heads, cos, sin, bool(interleaved), rotary_embedding_dim or heads.shape[3]), x.shape)
