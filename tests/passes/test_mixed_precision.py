import numpy as np
import pytest

from mlcc.errors import InputError
from mlcc.ir import DType, ops
from mlcc.ir import scalar as sc
from mlcc.options import Options, Precision
from tests.support.passes import formula, nodes_of, only
from tests.support.plans import optimise

F16, F32 = DType.FLOAT16, DType.FLOAT32


def mixed(b, *outputs, precision=Precision.FP16, **options):
    tolerance = 1e-2 if precision is Precision.FP16 else 1e-1
    return b.check(*outputs, run=lambda graph: optimise(graph, Options(precision, **options))[0], tolerance=tolerance)


def operand_types(graph):
    return [{operand.dtype for operand in node.inputs[:2]} for node in nodes_of(graph, ops.MatMul | ops.Conv)]


def stored_as(graph, text):
    (dtype,) = {node.dtype for node in nodes_of(graph, ops.Elementwise) if text in formula(node)}
    return dtype


@pytest.mark.parametrize(("precision", "half"), [(Precision.FP16, F16), (Precision.BF16, DType.BFLOAT16)])
@pytest.mark.parametrize("level", [0, 1])
def test_a_cnn_is_half_between_its_input_and_output(b, precision, half, level):
    x = b.relu(b.conv(b.fed(1, 3, 6, 6), 8))
    graph = mixed(b, b.conv(b.call("add", b.conv(x, 8), x), 2), precision=precision, level=level)
    convs = nodes_of(graph, ops.Conv)
    assert operand_types(graph) == [{half}] * 3
    assert [(node.dtype, node.inputs[2].dtype) for node in convs] == [(half, F32), (half, F32), (F32, F32)]
    assert sum(node.op.is_copy for node in nodes_of(graph, ops.Elementwise)) == 1


def test_a_norm_keeps_its_squares_and_statistics_wide(b):
    large = b.matmul(b.fed(4, 8), b.weight(8, 16, scale=300))
    graph = mixed(b, b.linear(b.norm(large), 4))
    assert stored_as(graph, "(x0 * x0)") is stored_as(graph, "rsqrt") is F32
    assert {node.dtype for node in nodes_of(graph, ops.Reduce)} == {F32}
    assert not any(node.op.is_copy for node in nodes_of(graph, ops.Elementwise)[1:])


def test_scores_that_hold_a_mask_stay_wide(b):
    scores = b.call("add", b.linear(b.fed(2, 8), 4), b.fed(value=[[0, 0, -3e38, 0], [-3e38] * 4]))
    assert only(mixed(b, b.softmax(scores)), ops.MatMul).inputs[0].dtype is F16


def test_huge_constants_keep_their_sums_wide(b):
    shifted = b.call("add", b.linear(b.fed(2, 8), 4, bias=False), b.constant([1e6, 0, 0, -1e6], F32))
    assert stored_as(mixed(b, b.reduce("add", shifted, [0])), "+") is F32


def test_weights_saturate_but_infinity_stays(b):
    graph = b.graph(b.matmul(b.fed(1, 1), b.constant([[1e9, -1e9, np.inf, 1]], F32)))
    weights = only(optimise(graph, Options(Precision.FP16))[0], ops.MatMul).inputs[1].array
    assert weights.tolist() == [[65504, -65504, np.inf, 1]]


def test_angles_stay_wide_though_they_are_also_an_operand(b):
    angles = b.map(lambda time: time * 777.7, b.fed(value=[[0.9, 1.3]]))
    graph = mixed(b, b.matmul(angles, b.weight(2, 3, scale=1e-3)), b.call("sin", angles))
    assert stored_as(graph, "777") is F32


@pytest.mark.parametrize("choice", ["sort", "equality"])
def test_the_product_behind_a_choice_is_exact(b, choice):
    logits = b.linear(b.relu(b.linear(b.fed(3, 8), 8)), 5)
    if choice == "sort":
        chosen = b.add(ops.Sort(1, 2, True), b.softmax(logits))
    else:
        chosen = b.call("equal", logits, b.reduce("maximum", logits, [1]))
    graph = mixed(b, chosen)
    assert operand_types(graph) == [{F16}, {F32}]
    assert nodes_of(graph, ops.MatMul)[1].dtype is F32


def test_attention_takes_half_operands_and_wide_masks(b):
    past, new, bias = b.fed(2, 3, 8), b.linear(b.fed(2, 1, 8), 8), b.fed(1, 1, 4)
    present = b.concat([past, new], 1)
    op = ops.Attention(sc.argument(0, F32) + sc.argument(1, F32))
    graph = mixed(b, b.add(op, new, present, present, bias), present)
    assert [operand.dtype for operand in only(graph, ops.Attention).inputs] == [F16, F16, F16, F32]


@pytest.mark.parametrize(("rows", "scale", "expected"), [(1 << 14, 1, F16), (1 << 14, 1e5, F32), (16, 1, F32)])
def test_large_tables_narrow_if_they_fit(b, rows, scale, expected):
    embedded = b.take(b.weight(rows, 64, scale=scale), b.fed(value=[3, 5], dtype=DType.INT64), 0)
    assert only(mixed(b, b.linear(b.norm(embedded), 2)), ops.Gather).dtype is expected


@pytest.mark.parametrize("pattern", ["layer.1", "/layer.1/*", "*.[1]/MatMul"])
def test_named_nodes_are_kept_wide(b, pattern):
    x = b.fed(2, 8)
    for layer in range(3):
        b.origins = (f"/layer.{layer}/MatMul",)
        x = b.matmul(x, b.weight(8, 8))
    graph = mixed(b, x, keep_fp32=(pattern,))
    assert operand_types(graph) == [{F16}, {F32}, {F16}]
    assert [node.dtype for node in nodes_of(graph, ops.MatMul)] == [F32] * 3


def test_a_pattern_that_matches_nothing_is_an_error(b):
    b.origins = ("/head/Relu",)
    with pytest.raises(InputError, match=r"(?s)'tail\*' matches no node.*/head/Relu"):
        mixed(b, b.relu(b.fed(2)), keep_fp32=("tail*",))


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.BF16])
def test_a_half_file_is_left_alone(b, precision):
    graph = mixed(b, b.linear(b.fed(2, 8, dtype=F16), 4), precision=precision)
    assert operand_types(graph) == [{F16}]
