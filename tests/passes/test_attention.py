import math

import numpy as np
import pytest

from mlcc.ir import DType, ops
from mlcc.ir import scalar as sc
from tests.support.passes import SEQUENCE, counts, formula, nodes_of, only

LOWEST = float(np.finfo(np.float32).min)
HEADS, HEAD = 4, 8


def split(b, x):
    return b.transpose(b.reshape(x, [*x.shape[:2], x.shape[2] // HEAD, HEAD]), [0, 2, 1, 3])


def scaled(b, x, scale):
    return b.call("multiply", x, b.constant(scale, x.dtype))


def guarded(b, weights):
    return b.call("where", b.call("is_nan", weights), b.constant(0, weights.dtype), weights)


def dots(b, q, k):
    return b.matmul(q, b.move_axis(k, -1, -2))


def on_both_operands(b, q, k, v):
    flat = b.transpose(b.reshape(k, [k.shape[0] * HEADS, *k.shape[2:]]), [0, 2, 1])
    keys = b.reshape(flat, [k.shape[0], HEADS, HEAD, k.shape[2]])
    return b.matmul(guarded(b, b.softmax(b.matmul(scaled(b, q, 0.5), scaled(b, keys, 0.5)))), v)


def on_the_scores(b, q, k, v):
    return b.matmul(b.softmax(b.call("divide", dots(b, q, k), b.constant(4, q.dtype))), v)


def with_heads_in_the_batch(b, q, k, v):
    shape = q.shape
    q, k, v = (b.reshape(heads, [shape[0] * HEADS, *shape[2:]]) for heads in (q, k, v))
    scores = b.reshape(dots(b, scaled(b, q, 0.25), k), [*shape[:3], shape[2]])
    return b.reshape(b.matmul(b.reshape(b.softmax(scores), [*q.shape[:2], shape[2]]), v), shape)


def with_batches_that_differ(b, q, k, v):
    flat = [b.reshape(heads, [q.shape[0] * HEADS, *q.shape[2:]]) for heads in (q, k)]
    return b.matmul(b.softmax(b.reshape(scaled(b, dots(b, *flat), 0.25), [*q.shape[:3], q.shape[2]])), v)


def with_a_wide_softmax(b, q, k, v):
    weights = b.softmax(b.cast(scaled(b, dots(b, q, k), 0.25), DType.FLOAT32))
    if v.dtype.is_half:
        weights = b.map(lambda weight: sc.call("round_to_float16", weight), weights, dtype=v.dtype)
    return b.matmul(weights, v)


SPELLINGS = [on_both_operands, on_the_scores, with_heads_in_the_batch, with_batches_that_differ, with_a_wide_softmax]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("batch", "length", "dtype"), [(1, 5, DType.FLOAT16), (2, SEQUENCE, DType.FLOAT32)])
def test_every_spelling_is_one_node_on_views_of_one_product(b, spelling, batch, length, dtype):
    x = b.fed(batch, length, 8, dtype=dtype)
    q, k, v = (split(b, b.linear(x, HEADS * HEAD, bias=bias)) for bias in (True, False, True))
    graph = b.check(spelling(b, q, k, v), tolerance=1e-2 if dtype.is_half else 1e-5)
    attention = only(graph, ops.Attention)
    assert formula(attention) == "(x0 * 0.25)"
    assert attention.op.zero_nan_weights == (spelling is on_both_operands)
    assert [operand.inputs for operand in attention.inputs] == [(only(graph, ops.Elementwise),)] * 3
    assert counts(graph)["MatMul"] == 1


def test_a_scale_before_the_head_split_moves_into_the_score(b):
    q, k, v = (b.linear(b.fed(2, 5, 8), HEADS * HEAD) for _ in range(3))
    graph = b.check(on_the_scores(b, split(b, scaled(b, q, 0.5)), split(b, k), split(b, v)))
    assert formula(only(graph, ops.Attention)) == "(x0 * 0.125)"


MASKS = {
    "arithmetic": lambda scores, keep: scores + (1 - sc.cast(keep, DType.FLOAT32)) * LOWEST,
    "finite": lambda scores, keep: scores + sc.where(sc.cast(keep, DType.BOOL), sc.literal(0, scores.dtype), LOWEST),
    "infinite": lambda scores, keep: sc.where(sc.cast(keep, DType.BOOL), scores, -math.inf),
    "capped": lambda scores, keep: sc.where(sc.cast(keep, DType.BOOL), sc.call("tanh", scores / 5) * 5, -1e4),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("has_guard", [False, True])
def test_fully_masked_rows_keep_the_behaviour_of_their_spelling(b, mask, has_guard):
    q, k, v = (b.fed(2, HEADS, 5, HEAD) for _ in range(3))
    keep = b.unsqueeze(b.fed(value=[[1, 1, 0, 1, 0], [0] * 5], dtype=DType.INT64), [1, 2])
    weights = b.softmax(b.map(MASKS[mask], dots(b, q, k), keep))
    graph = b.check(b.matmul(guarded(b, weights) if has_guard else weights, v))
    assert counts(graph) == {"View": 1, "Attention": 1}


@pytest.mark.parametrize("flag_keeps", [False, True])
@pytest.mark.parametrize(("flag_shape", "found"), [((2, 1, 5, 1), 1), ((2, 1, 5, 5), 0)])
def test_whole_rows_of_weights_may_be_zeroed(b, flag_keeps, flag_shape, found):
    q, k, v = (b.fed(2, HEADS, 5, HEAD) for _ in range(3))
    flag = b.fed(value=np.arange(math.prod(flag_shape)).reshape(flag_shape) % 3 == 0, dtype=DType.BOOL)
    choices = [b.constant(0, DType.FLOAT32), b.softmax(dots(b, q, k))]
    weights = b.call("where", flag, *choices[:: -1 if flag_keeps else 1])
    assert len(nodes_of(b.check(b.matmul(weights, v)), ops.Attention)) == found


def test_a_mask_that_layers_share_is_computed_in_each(b):
    x = b.fed(2, HEADS, SEQUENCE, HEAD)
    keep = b.fed(2, SEQUENCE, value=[[1, 1, 1, 1, 0], [0, 1, 1, 1, 1]], dtype=DType.INT64)
    causal = b.generate([SEQUENCE, SEQUENCE], lambda row, column: sc.holds([row - column]))
    allowed = b.call("bit_and", causal, b.unsqueeze(b.cast(keep, DType.BOOL), [1, 2]))
    bias = b.call(
        "where", b.broadcast(allowed, [2, HEADS, SEQUENCE, SEQUENCE]), *map(b.constant, np.float32([0, LOWEST]))
    )
    for _ in range(2):
        x = b.matmul(b.softmax(b.call("add", dots(b, x, x), bias)), x)
    graph = b.check(x)
    assert counts(graph) == {"Generate": 1, "View": 1, "Attention": 2}
    assert only(graph, ops.View).inputs == (keep,)


@pytest.mark.parametrize(("below", "above"), [(9, 0), (9, 2), (2, 0), (0, 9)])
def test_a_stored_band_mask_becomes_a_formula(b, below, above):
    q, k = b.fed(2, 5, HEAD), b.fed(2, 7, HEAD)
    band = np.triu(np.tril(np.ones((2, 5, 7), bool), above), -below)
    scores = b.call("add", dots(b, q, k), b.constant(np.where(band, 0, -np.inf), DType.FLOAT32))
    assert counts(b.check(b.matmul(b.softmax(scores), k))) == {"Generate": 1, "Attention": 1}


def test_a_position_bias_is_read_as_it_is(b):
    q, bias = b.fed(2, HEADS, 5, HEAD), b.weight(1, HEADS, 5, 5)
    graph = b.check(b.matmul(b.softmax(b.call("add", dots(b, q, q), bias)), q))
    assert only(graph, ops.Attention).inputs[3:] == (bias,)


def test_grouped_keys_stay_views(b):
    q, k, v = b.fed(1, HEADS, 1, HEAD), b.fed(1, 2, 6, HEAD), b.fed(1, 2, 6, HEAD)
    shared = [b.broadcast(b.unsqueeze(heads, [2]), [1, 2, 2, 6, HEAD]) for heads in (k, v)]
    graph = b.check(on_both_operands(b, q, *(b.reshape(heads, [1, HEADS, 6, HEAD]) for heads in shared)))
    assert [operand.inputs for operand in only(graph, ops.Attention).inputs[1:]] == [(k,), (v,)]


@pytest.mark.parametrize("leak", ["dots", "scores", "weights"])
def test_it_does_not_match_when_an_intermediate_has_another_reader(b, leak):
    q, k, v = (b.fed(2, 5, HEAD) for _ in range(3))
    steps = {"dots": dots(b, q, k)}
    steps["scores"] = scaled(b, steps["dots"], 0.3)
    steps["weights"] = b.softmax(steps["scores"])
    assert not nodes_of(b.check(b.matmul(steps["weights"], v), b.reduce("add", steps[leak], [0])), ops.Attention)


@pytest.mark.parametrize(("axis", "head", "dtype"), [(1, 8, "float32"), (2, 300, "float32"), (2, 8, "float64")])
def test_look_alikes_do_not_match(b, axis, head, dtype):
    q, k, v = (b.fed(2, 5, head, dtype=DType(dtype)) for _ in range(3))
    assert not nodes_of(b.check(b.matmul(b.softmax(dots(b, q, k), [axis]), v)), ops.Attention)
