"""NaN and infinity come out where onnxruntime puts them."""

import numpy as np
import pytest

from mlcc.ir import interpret, ops
from mlcc.passes import mutation, substitution
from mlcc.passes.pipeline import canonicalise
from mlcc.passes.search.rounds import tidy
from tests.importer.models import imported, ints, normal, one_node, parse
from tests.support.execution import load_graph, relative_error, run_model
from tests.support.passes import nodes_of
from tests.support.tricky_models import run_onnxruntime

HEADS = {"opset": 24, "q_num_heads": 2, "kv_num_heads": 2}


def planted(array, *places):
    """The array with NaN at the first place, infinity at the second and minus infinity at the third."""
    for place, value in zip(places, (np.nan, np.inf, -np.inf), strict=False):
        array[place] = value
    return array


def assert_matches(actual, model, feeds):
    for name, expected in run_onnxruntime(model, feeds).items():
        assert relative_error(actual[name], expected) < 1e-2, name


def compiled_templates(model, feeds, **options):
    """Compares the compiled model with onnxruntime, and returns the templates that it ran."""
    loaded, program = load_graph(imported(model), level=1, **options)
    with loaded:
        assert_matches(run_model(loaded, feeds), model, feeds)
    return {launch.usual.schedule.template for launch in program.launches}


# ---- Attention ----


def attention_operands(queries, keys, width=32):
    """The first head has a NaN in the last query, and the second has one in the last key."""
    q, k = planted(normal(1, queries, width), (0, -1, 0)), planted(-normal(1, keys, width), (0, -1, -1))
    return q, k, normal(1, keys, width)


def hiding_the_first_query(queries, keys):
    allowed = np.ones((queries, keys), bool)
    allowed[0], allowed[:, -1] = False, False
    return allowed


ALLOWED = hiding_the_first_query(8, 8)
SPELLINGS = {
    "causal": ("Attention", (), {**HEADS, "is_causal": 1}),
    "boolean mask": ("Attention", (ALLOWED,), HEADS),
    "infinite mask": ("Attention", (np.where(ALLOWED, 0, -np.inf).astype(np.float32),), HEADS),
    "lowest mask": ("Attention", (np.where(ALLOWED, 0, np.finfo(np.float32).min).astype(np.float32),), HEADS),
    "some keys": ("Attention", (None, None, None, ints(5)), HEADS),
    "no keys": ("Attention", (None, None, None, ints(0)), HEADS),
    "one way": ("com.microsoft.MultiHeadAttention", (), {"num_heads": 2, "unidirectional": 1}),
    "bias": (
        "com.microsoft.MultiHeadAttention",
        (None, None, np.where(ALLOWED, 0, -np.inf).astype(np.float32)[None, None]),
        {"num_heads": 2},
    ),
    "grouped": (
        "com.microsoft.GroupQueryAttention",
        (None, None, ints(7, dtype=np.int32), np.array(8, np.int32)),
        {"num_heads": 2, "kv_num_heads": 2, "outputs": 3},
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_only_a_mask_makes_a_row_of_attention_zero(spelling):
    op_type, others, attributes = SPELLINGS[spelling]
    fed = 7 if op_type == "Attention" else 3
    model, feeds = one_node(op_type, *attention_operands(8, 8), *others, fed=fed, **attributes)

    graph = canonicalise(imported(model))

    assert len(nodes_of(graph, ops.Attention)) == 1
    assert_matches(interpret(graph, feeds), model, feeds)


@pytest.mark.parametrize(
    ("template", "queries", "options"),
    [
        ("wgmma_attention", 24, {"precision": "fp16"}),
        ("mma_attention", 24, {}),
        ("decode_attention", 3, {}),
        ("row_nest", 24, {"precision": "fp32"}),
    ],
)
def test_attention_kernels_tell_nan_from_a_masked_row(template, queries, options):
    operands = *attention_operands(queries, 24, width=128), hiding_the_first_query(queries, 24)
    assert template in compiled_templates(*one_node("Attention", *operands, fed=4, is_causal=1, **HEADS), **options)


def test_a_file_that_replaces_nan_weights_gets_zeros():
    model = parse(
        """main (float[1, 8, 16] q, float[1, 16, 8] k, float[1, 8, 16] v) => (float[1, 8, 16] y) {
            scores = MatMul(q, k)
            weights = Softmax(scores)
            is_nan = IsNaN(weights)
            safe = Where(is_nan, zero, weights)
            y = MatMul(safe, v)
        }""",
        zero=np.float32(0),
    )
    feeds = {"q": planted(normal(1, 8, 16), (0, 2, 0)), "k": 0.2 * normal(1, 16, 8), "v": normal(1, 8, 16)}
    assert "mma_attention" in compiled_templates(model, feeds)


# ---- Zeros that stand for no tap ----


def image(channels):
    return planted(normal(1, channels, 9, 9), (0, 0, 4, 4), (0, -1, 1, 1), (0, channels // 2, 7, 7))


@pytest.mark.parametrize(
    ("channels", "groups", "options"),
    [(64, 16, {"precision": "fp16"}), (12, 4, {"target": "sm_80"}), (144, 2, {"precision": "fp16"})],
)
def test_a_group_does_not_see_the_others(channels, groups, options):
    operands = image(channels), normal(channels, channels // groups, 3, 3), normal(channels)
    compiled_templates(*one_node("Conv", *operands, group=groups, pads=[1] * 4), **options)


@pytest.mark.parametrize(
    ("taps", "attributes", "precision"),
    [(3, {}, "fp16"), (3, {"dilations": [2, 2]}, "fp32"), (1, {"group": 16}, "tf32")],
)
def test_a_transposed_convolution_reaches_no_further_than_its_taps(taps, attributes, precision):
    weights = normal(16, 1 if "group" in attributes else 5, taps, taps)
    compiled_templates(
        *one_node("ConvTranspose", image(16), weights, strides=[2, 2], **attributes), precision=precision
    )


def test_an_enlarged_filter_reaches_no_further():
    model = parse(
        """main (float[1, 8, 9, 9] x) => (float[1, 16, 9, 9] y) {
            narrow = Conv(x, small)
            wide = Conv<pads = [1, 1, 1, 1]>(x, large)
            y = Concat<axis = 1>(narrow, wide)
        }""",
        small=normal(8, 8, 1, 1),
        large=normal(8, 8, 3, 3),
    )
    feeds, graph = {"x": image(8)}, canonicalise(imported(model))

    enlarged = next(tidy(move.apply()) for move in substitution.moves(graph) if move.name == "conv-to-enlarge-conv")
    rewritten = [tidy(move.apply()) for move in substitution.moves(enlarged)]

    assert any(len(nodes_of(result, ops.Conv)) == 1 for result in rewritten)
    for result in (enlarged, *rewritten, canonicalise(enlarged)):
        assert_matches(interpret(result, feeds), model, feeds)


def test_a_mutant_reaches_no_further():
    model, feeds = one_node("Conv", image(3), normal(8, 3, 3, 3), strides=[2, 2])
    moves = list(mutation.moves(canonicalise(imported(model))))

    assert any("stride-to-channels" in move.name for move in moves)
    for move in moves:
        assert_matches(interpret(tidy(move.apply()), feeds), model, feeds)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_phase_of_silence_is_zero_and_that_of_a_weak_tone_is_exact(precision):
    model = parse(
        """main (float[1, 64, 1] x) => (float[1, 7, 9] y) {
            spectrum = STFT(x, hop, "", length)
            real = Gather<axis = 3>(spectrum, zero)
            imaginary = Gather<axis = 3>(spectrum, one)
            ratio = Div(imaginary, real)
            y = Atan(ratio)
        }""",
        **{name: np.array(value) for name, value in {"hop": 8, "length": 16, "zero": 0, "one": 1}.items()},
    )
    weak = {"x": 1 + normal(1, 64, 1) / 200}
    with load_graph(imported(model), precision=precision)[0] as loaded:
        assert not run_model(loaded, {"x": np.zeros((1, 64, 1), np.float32)})["y"].any()
        assert relative_error(run_model(loaded, weak)["y"], run_onnxruntime(model, weak)["y"]) < 1e-2
