"""onnxruntime's own operators, against onnxruntime."""

import numpy as np
import pytest

from mlcc.errors import ModelError
from tests.importer.models import imported, ints, node_agrees, normal, one_node

X = normal(2, 3, 32)
MASKS = [None, ints(3, 2), ints(3, 2, 1, 0), ints([1, 1, 0], [0, 1, 1]), np.tril(np.ones((2, 3, 3)))]


def check(op_type, *operands, **keywords):
    node_agrees(
        f"com.microsoft.{op_type}",
        *(None if operand is None else np.asarray(operand) for operand in operands),
        **keywords,
    )


def int32(values):
    return None if values is None else np.asarray(values, np.int32)


def quantised(*shape):
    return (40 * normal(*shape) + 128).clip(0, 255).astype(np.uint8)


def test_activations():
    check("Gelu", X)
    check("BiasGelu", X, normal(32))
    check("FastGelu", X, normal(32))
    check("QuickGelu", X, alpha=1.3)


def test_normalisations():
    outputs = ["y", "", "", "total"]
    check("SkipLayerNormalization", X, X[::-1], normal(32), -normal(32), normal(32), outputs=outputs, epsilon=0.1)
    check("SkipSimplifiedLayerNormalization", X, X[::-1], normal(32), normal(32), outputs=outputs, epsilon=0.1)
    node_agrees("SimplifiedLayerNormalization", X, normal(32), epsilon=0.1)
    tokens, segments, mask = int32([[1, 4, 2], [0, 3, 3]]), int32([[0, 0, 1], [0, 1, 1]]), int32([[1, 1, 1], [1, 0, 0]])
    tables = normal(5, 8), normal(4, 8), normal(2, 8)
    check("EmbedLayerNormalization", tokens, segments, *tables, normal(8), -normal(8), mask, fed=2, outputs=3)


def test_fused_products():
    check("FusedMatMul", normal(4, 2, 3), normal(2, 5, 4), transBatchA=1, transA=1, transB=1, alpha=0.5)
    check("FusedGemm", normal(3, 4), normal(5, 4), normal(5), transB=1, activation="LeakyRelu", activation_alpha=0.2)
    operands = normal(1, 2, 5, 5), normal(3, 2, 3, 3), normal(3), normal(1, 3, 3, 3)
    check("FusedConv", *operands, activation="Clip", activation_params=[0.0, 2.0])


@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask):
    check("Attention", X, 0.2 * normal(32, 48), normal(48), int32(mask), num_heads=2)


def test_attention_with_a_cache():
    weights, past = 0.2 * normal(32, 48), normal(2, 2, 2, 4, 8)
    check("Attention", X, weights, normal(48), None, past, num_heads=2, unidirectional=1, outputs=2)
    operands = (
        X,
        X[::-1],
        -X,
        normal(96),
        int32(np.ones((2, 7))),
        normal(1, 4, 3, 7),
        normal(2, 4, 4, 8),
        -normal(2, 4, 4, 8),
    )
    check("MultiHeadAttention", *operands, fed=3, num_heads=4, unidirectional=1, scale=0.3, outputs=3)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [ints(2), ints([0, 1, 2], [5, 3, 4])])
def test_rotary_embedding(positions, interleaved):
    check("RotaryEmbedding", X, positions, normal(8, 4), -normal(8, 4), fed=2, interleaved=interleaved)
    partial = {"num_heads": 2, "rotary_embedding_dim": 8, "interleaved": interleaved}
    check("RotaryEmbedding", X, positions, normal(8, 4), -normal(8, 4), fed=2, **partial)


@pytest.mark.parametrize("extra", [{}, {"do_rotary": 1}, {"local_window_size": 2, "softcap": 3.0}])
@pytest.mark.parametrize(("batch", "past", "new"), [(2, 0, 3), (2, 4, 1), (1, 4, 3)])
def test_grouped_query_attention(batch, past, new, extra):
    q, k, cache = normal(batch, new, 64), normal(batch, new, 32), normal(batch, 2, past, 16)
    tables = (normal(8, 8), -normal(8, 8)) if "do_rotary" in extra else ()
    operands = q, k, -k, cache, -cache, int32([past + new - 1] * batch), int32(past + new), *tables
    check("GroupQueryAttention", *operands, fed=6, outputs=3, num_heads=4, kv_num_heads=2, **extra)


@pytest.mark.parametrize("zeros", [None, quantised(10), normal(15) + 8])
def test_four_bit_weights(zeros):
    operands = normal(2, 3, 40), quantised(5, 3, 8), 0.1 * normal(15), zeros, None, normal(5)
    check("MatMulNBits", *operands, K=40, N=5, bits=4, block_size=16)


@pytest.mark.parametrize("zeros", [None, quantised(6, 1)])
def test_four_bit_embeddings(zeros):
    check("GatherBlockQuantized", quantised(6, 16), ints([5, 0], [2, 2]), normal(6, 2), zeros, block_size=16)


def test_eight_bit_operators():
    x, weights, scale, zero = quantised(4, 6), quantised(6, 3), np.float32(0.0313), np.uint8(121)
    tensor, result = (x, scale, zero), (np.float32(0.0471), np.uint8(100))
    check("DynamicQuantizeMatMul", normal(4, 6), weights, 0.01 * normal(3), quantised(3), normal(3))
    check("MatMulIntegerToFloat", x, weights, scale, 0.01 * normal(3), zero, quantised(3), normal(3))
    check("QGemm", *tensor, weights, scale, zero, int32([5, -7, 90]), *result, alpha=0.5)
    check("QLinearAdd", *tensor, quantised(6), *result, *result)
    check("QLinearMul", *tensor, quantised(6), *result, *result)
    check("QLinearLeakyRelu", *tensor, *result, alpha=0.2)
    check("QLinearSigmoid", *tensor, *result)
    check("QLinearConcat", *result, *tensor, x[::-1], *result, axis=1)
    check("QLinearGlobalAveragePool", quantised(1, 3, 3, 4), scale, zero, *result, channels_last=1)
    check("QLinearAveragePool", quantised(1, 2, 5, 5), scale, zero, *result, kernel_shape=[3, 3])


def test_what_is_not_understood_is_refused():
    with pytest.raises(ModelError, match="past_present_share_buffer=1 is not supported"):
        imported(one_node("com.microsoft.Attention", X, normal(32, 48), num_heads=2, past_present_share_buffer=1)[0])
    with pytest.raises(ModelError, match="the attribute 'novel' is not supported"):
        imported(one_node("com.microsoft.Gelu", X, novel=1)[0])


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize(
    ("mask", "past"),
    [(None, None), (np.int32([5, 3]), None), (np.int32([[1] * 7, [0, 0, 1, 1, 1, 1, 1]]), normal(2, 2, 2, 2, 4))],
)
def test_quantised_attention(mask, past, per_column):
    random, columns = np.random.default_rng(0), (24,) if per_column else ()
    x, weights = random.integers(0, 256, (2, 5, 8), np.uint8), random.integers(0, 128, (8, 24), np.uint8)
    scales = np.array(0.01, np.float32), np.array(random.uniform(0.005, 0.01, columns), np.float32)
    zeros = np.array(120, np.uint8), np.array(random.integers(50, 70, columns), np.uint8)
    operands = x, weights, normal(24), *scales, mask, *zeros, past
    cached = int(past is not None)
    node_agrees("com.microsoft.QAttention", *operands, outputs=1 + cached, num_heads=2, unidirectional=cached)
