"""onnxruntime's attention operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators.attention import (
    as_bias,
    attend,
    band_mask,
    fully_masked,
    length_mask,
    merge_heads,
    rotary_embedding,
    split_heads,
)
from mlcc.importer.operators.indexing import update_cache
from mlcc.importer.operators.microsoft_fused import microsoft, plus
from mlcc.importer.operators.microsoft_quantised import integer_matmul_to_float
from mlcc.importer.operators.movement import cut
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index


def _refuse_inputs(**inputs: Node | None) -> None:
    for name, given in inputs.items():
        if given is not None:
            raise ModelError(f"the input {name!r} is not supported", hint="export the model without it")


def _one_way_mask(b: Lowering, queries: Dim, keys: Dim, past: Dim) -> list[Node]:
    """A causal mask, except that onnxruntime lets the last query see every key, however many there are."""
    if ix.never_negative(past + queries - keys):
        return band_mask(b, queries, keys, past, -1, 0)

    def allowed(query: Index, key: Index) -> sc.Scalar:
        return sc.holds([query + past - key]) | sc.holds([query + 1 - queries])

    return [b.generate((queries, keys), allowed)]


def _padding_bias(b: Lowering, mask: Node, q: Node, keys: Dim, hidden: float) -> Node:
    """What to add to the scores, from a mask of zeros and ones, or from each row's end and perhaps its start."""
    batch = q.shape[0]
    if mask.rank == 1:
        require(mask.shape[0] in (batch, 2 * batch), "a mask of one dimension holds ends, or ends and then starts")
        allowed = length_mask(b, keys, b.slice(mask, 0, 0, batch))
        if mask.shape[0] != batch:
            allowed = b.map(
                lambda end, start: end & ~start, allowed, length_mask(b, keys, b.slice(mask, 0, batch, batch))
            )
    else:
        require(mask.rank in (2, 3), "the mask must have one, two or three dimensions")
        allowed = b.map(lambda value: value > 0, b.unsqueeze(mask, range(1, 5 - mask.rank)))
    return b.wide(lambda seen: sc.where(seen, sc.literal(0, q.dtype), hidden), allowed)


@microsoft("MultiHeadAttention")
def multi_head_attention(
    b: Lowering,
    q: Node,
    k: Node | None = None,
    v: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    score_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    past_sequence_length: Node | None = None,
    cache_indirection: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    _refuse_inputs(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if k is None or v is None:  # Packed as [batch, sequence, heads, 2 or 3, size].
        packed = k or q
        require(packed.rank == 5 and packed.shape[3] == (2 if k else 3), "the packed operands have the wrong shape")
        parts = [b.pick(packed, 3, part) for part in range(2 if k else 3)]
        *own, k, v = (b.reshape(part, (*part.shape[:2], ix.product(part.shape[2:]))) for part in parts)
        q = own[0] if own else q
    if bias and k.rank == 3:
        shifts = cut(b, bias, 0, [operand.shape[2] for operand in (q, k, v)])
        q, k, v = (plus(b, *pair) for pair in zip((q, k, v), shifts, strict=True))
    elif bias:
        q = plus(b, q, b.slice(bias, 0, 0, q.shape[2]))
    q, k, v = (split_heads(b, operand, num_heads) if operand.rank == 3 else operand for operand in (q, k, v))
    past: Dim = 0
    if past_key and past_value:
        past, k, v = past_key.shape[2], b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    masks = [score_bias] if score_bias else []
    masks += [_padding_bias(b, mask, q, k.shape[2], mask_filter_value)] if mask else []
    if unidirectional:
        masks += [as_bias(b, causal) for causal in _one_way_mask(b, q.shape[2], k.shape[2], past)]
    return [merge_heads(b, attend(b, q, k, v, masks, scale or None)[0]), k, v]


@microsoft("Attention")
def projected_attention(
    b: Lowering,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    score_bias: Node | None = None,
    past_sequence_length: Node | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    _refuse_inputs(past_sequence_length=past_sequence_length)
    one_of(do_rotary, "do_rotary", 0)
    one_of(past_present_share_buffer, "past_present_share_buffer", 0)
    return _attend_to_projection(
        b,
        *(plus(b, b.matmul(x, weights), bias), mask, past, score_bias),
        widths=qkv_hidden_sizes,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@microsoft("QAttention")
def quantised_attention(
    b: Lowering,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weights_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weights_zero: Node | None = None,
    past: Node | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    """Only the projection is quantised."""
    one_of(do_rotary, "do_rotary", 0)
    one_of(past_present_share_buffer, "past_present_share_buffer", 0)
    require(x.dtype.is_integer and weights.dtype.is_integer, "the input and the weights must be integers")
    projection = integer_matmul_to_float(b, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _attend_to_projection(
        b,
        *(projection, mask, past),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


def _attend_to_projection(
    b: Lowering,
    projection: Node,
    mask: Node | None,
    past: Node | None,
    score_bias: Node | None = None,
    *,
    widths: Sequence[Dim] = (),
    **settings: Any,
) -> list[Node]:
    """The queries, keys and values lie side by side, and `past` stacks the earlier keys and values."""
    widths = widths or [projection.shape[-1] // 3] * 3
    require(ix.total(widths) == projection.shape[-1], "the weights do not split into queries, keys and values")
    q, k, v = cut(b, projection, -1, widths)
    cache = (b.pick(past, 0, 0), b.pick(past, 0, 1)) if past else ()
    result, *present = multi_head_attention(b, q, k, v, None, mask, score_bias, *cache, **settings)
    return [result, b.stack(present, 0)] if b.wants(1) else [result]


@microsoft("RotaryEmbedding")
def rotary(
    b: Lowering,
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Node:
    one_of(is_packed_batching, "is_packed_batching", 0)
    one_of(scale, "scale", 1.0)
    if positions.rank < 2:  # Only the first position is given.
        positions = b.call("add", b.reshape(positions, ()), b.arange(x.shape[-2], 1, 2))
    width = rotary_embedding_dim or 2 * cos.shape[1]
    heads = num_heads or x.shape[-1] // width
    return rotary_embedding(
        b, x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=width
    )


@microsoft("GroupQueryAttention")
def grouped_query_attention(
    b: Lowering,
    q: Node,
    k: Node | None,
    v: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_positions: Node,
    total_length: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    positions: Node | None = None,
    score_bias: Node | None = None,
    head_sink: Node | None = None,
    k_scale: Node | None = None,
    v_scale: Node | None = None,
    q_norm_weight: Node | None = None,
    k_norm_weight: Node | None = None,
    query_seqlens: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Node]:
    """Each row of the batch appends to its own length of cache, which `last_positions` gives.

    The epsilons belong to the norms of queries and keys, and mean nothing without their weights.
    """
    _refuse_inputs(head_sink=head_sink, k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    _refuse_inputs(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    one_of(causal, "causal", 0, 1)
    one_of(k_quant_type, "k_quant_type", "NONE")
    one_of(v_quant_type, "v_quant_type", "NONE")
    one_of(kv_cache_bit_width, "kv_cache_bit_width", 0)
    one_of(qk_output, "qk_output", 0)
    one_of(sliding_window_cache, "sliding_window_cache", 0)
    one_of(smooth_softmax, "smooth_softmax", 0, -1)
    require(causal or local_window_size == -1, "local_window_size needs causal=1")

    if k is None or v is None:
        size = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = cut(b, q, 2, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    q, k, v = split_heads(b, q, num_heads), split_heads(b, k, kv_num_heads), split_heads(b, v, kv_num_heads)
    new, keys = q.shape[2], ix.maximum(b.dim(total_length), past_key.shape[2] if past_key else 0)
    lengths = b.map(lambda last: last + 1, b.reshape(last_positions, [q.shape[0]]))
    starts = b.map(lambda length: sc.call("maximum", sc.cast(length, DType.INT64) - sc.index_value(new), 0), lengths)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs the tables of cosines and sines")
        places = positions or b.call("add", b.along(starts, 0, 2), b.arange(new, 1, 2))
        q, k = (rotary(b, operand, places, cos, sin, interleaved=rotary_interleaved) for operand in (q, k))

    def appended(past: Node | None, fresh: Node) -> Node:
        past = past or b.slice(fresh, 2, 0, 0)
        room = b.pad(past, [(0, 0), (0, 0), (0, keys - past.shape[2]), (0, 0)])
        return update_cache(b, room, fresh, starts)

    k, v = appended(past_key, k), appended(past_value, v)

    masks = [_fitted_bias(b, score_bias, keys)] if score_bias else []
    masks += band_mask(b, new, keys, starts, max(local_window_size, 0) - 1, 0 if causal else -1)
    masks.append(length_mask(b, keys, lengths))
    if causal and past_key and b.is_state(past_key):  # This follows from the others, but lets blocks be skipped.
        masks += band_mask(b, new, keys, keys - new, -1, 0)

    # A window can lie wholly in the padding of a short prompt.
    zeroed = fully_masked(b, masks) if score_bias or (local_window_size > 0 and new != 1) else None
    return [merge_heads(b, attend(b, q, k, v, masks, scale or None, softcap, zeroed)[0]), k, v]


def _fitted_bias(b: Lowering, bias: Node, keys: Dim) -> Node:
    """The bias with a column for each place in the cache. Only those of the keys in use matter."""
    require(bias.rank == 4, "attention_bias must have four dimensions")
    return b.pad(bias, [(0, 0), (0, 0), (0, 0), (0, keys - bias.shape[3])])
