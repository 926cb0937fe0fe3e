import numpy as np
import pytest

from mlcc.ir import DType, interpret, ops, verify
from mlcc.passes.manager import PassManager
from mlcc.passes.pipeline import DCE, FOLD_SCALES, LOCAL, SHAPING
from mlcc.passes.substitution import moves
from tests.support.passes import SEQUENCE, assert_same_outputs, counts, nodes_of, only
from tests.support.random_graphs import random_graph

MERGE_MATMULS = "matmul-matmul-to-concat-matmul-split"
MERGE_CONVS = "conv-conv-to-concat-conv-split"
ENLARGE = "conv-to-enlarge-conv"


def tidy(graph):
    """Canonical, but with nothing merged greedily."""
    return PassManager(graph).run_to_fixed_point((DCE, *LOCAL, *SHAPING, FOLD_SCALES), graph)


def after(b, outputs, *names, tolerance=1e-4):
    """The graph after a move of each name in turn. Every move on offer along the way must keep the values."""
    graph = b.check(*outputs, run=tidy, tolerance=tolerance)
    expected = interpret(graph, b.feeds)
    for name in names:
        results = {}
        for move in moves(graph):
            verify(result := move.apply(), move.name)
            results.setdefault(move.name, tidy(result))
            assert_same_outputs(interpret(result, b.feeds), expected, tolerance)
        graph = results[name]
    assert_same_outputs(interpret(graph, b.feeds), expected, tolerance)
    return graph


def offered(b, *outputs):
    return [move.name for move in moves(tidy(b.graph(*outputs)))]


def inception(b):
    x = b.fed(1, 4, 6, 6)
    reduced = [b.relu(b.conv(x, filters, 1)) for filters in (3, 2)]
    pooled = b.channels_last(ops.Pool("maximum", (ops.Window(3, before=1, after=1),) * 2), x)
    branches = b.conv(x, 5, 1), b.conv(reduced[0], 4, 3), b.conv(reduced[1], 2, 5), b.conv(pooled, 3, 1)
    return b.concat([b.relu(branch) for branch in branches], 1)


def test_an_inception_block_merges_with_its_biases_and_activations(b):
    graph = after(b, [inception(b)], MERGE_CONVS, MERGE_CONVS)
    (wide,) = [node for node in nodes_of(graph, ops.Conv) if node.shape[-1] == 10]
    assert len(wide.inputs) == 3
    assert counts(graph)["Conv"] == counts(graph)["Elementwise"] == 4


def test_a_small_filter_is_enlarged_to_merge_with_its_sibling(b):
    x = b.fed(1, 3, 5, 5)
    outputs = [b.relu(b.conv(x, 4, 1)), b.relu(b.conv(x, 2, 3))]
    assert MERGE_CONVS not in offered(b, *outputs)
    assert only(after(b, outputs, ENLARGE, MERGE_CONVS), ops.Conv).inputs[1].shape == (6, 3, 3, 3)


def test_a_filter_is_not_enlarged_without_a_neighbour_that_slides_alike(b):
    x = b.fed(1, 5, 5, 3)
    unpadded = b.add(ops.Conv((ops.Window(3),) * 2), x, b.weight(2, 3, 3, 3))
    assert offered(b, unpadded, b.add(ops.Conv((ops.Window(1),) * 2), x, b.weight(2, 1, 1, 3))) == []


def test_parallel_convolutions_that_are_summed_become_one(b):
    x = b.fed(1, 3, 5, 5)
    total = b.relu(b.call("add", b.conv(x, 4, 3), b.conv(x, 4, 1)))
    conv = only(after(b, [total], "conv-conv-add-to-enlarge-add-conv"), ops.Conv)
    assert [operand.shape for operand in conv.inputs[1:]] == [(4, 3, 3, 3), (4,)]


def test_a_sum_of_convolutions_becomes_one_over_both_inputs(b):
    total = b.call("add", b.conv(b.fed(1, 3, 5, 5), 4), b.conv(b.fed(1, 2, 5, 5), 4))
    assert only(after(b, [total], "conv-conv-add-to-concat-concat-conv"), ops.Conv).inputs[0].shape[-1] == 5


def test_a_sum_of_linear_layers_becomes_one_however_it_is_spelled(b):
    first = b.call("add", b.fed(2, SEQUENCE, 6), b.linear(b.fed(2, SEQUENCE, 4), 6))
    total = b.call("tanh", b.call("add", first, b.linear(b.fed(2, SEQUENCE, 3), 6)))
    graph = after(b, [total], "matmul-matmul-add-to-concat-concat-matmul")
    assert only(graph, ops.MatMul).inputs[1].shape == (7, 6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(DType.FLOAT32, 1e-4), (DType.FLOAT16, 1e-2)])
def test_a_low_rank_adapter_folds_into_its_layer(b, dtype, tolerance):
    x = b.fed(2, SEQUENCE, 6, dtype=dtype)
    adapter = b.map(lambda value: value * 2, b.linear(b.linear(x, 2, bias=False), 8, bias=False))
    total = b.call("add", b.linear(x, 8), adapter)
    steps = "matmul-matmul-to-matmul-matmul-reversed", "matmul-matmul-add-to-add-matmul"
    graph = after(b, [total], *steps, tolerance=tolerance)
    assert only(graph, ops.MatMul).inputs[1].array.shape == (6, 8)


def test_rows_of_variable_number_are_joined_and_split_again(b):
    weights = b.weight(4, 3)
    outputs = [b.matmul(b.fed(SEQUENCE, 4), weights), b.matmul(b.fed(2, 4), weights)]
    graph = after(b, outputs, f"{MERGE_MATMULS}-2")
    assert only(graph, ops.MatMul).shape == (SEQUENCE + 2, 3)
    feeds = {**b.feeds, "x0": b.normal(1, 4)}
    assert_same_outputs(interpret(graph, feeds), interpret(b.graph(*outputs), feeds), 1e-5)


def test_a_merge_that_would_make_a_cycle_is_not_offered(b):
    x = b.fed(4, 4)
    first = b.matmul(x, b.fed(4, 4))
    assert MERGE_MATMULS not in offered(b, b.matmul(x, b.call("tanh", first)))
    assert MERGE_MATMULS in offered(b, first, b.matmul(x, b.fed(4, 4)))


def test_a_tensor_that_others_read_is_not_rewritten_away(b):
    inner = b.linear(b.fed(3, 4), 2, bias=False)
    outer = b.linear(inner, 5, bias=False)
    assert offered(b, outer) != []
    assert offered(b, outer, inner) == offered(b, outer, b.call("tanh", inner)) == []


def test_slices_that_do_not_meet_are_not_a_split(b):
    x = b.fed(3, 8)
    head = b.relu(b.slice(x, 1, 0, 3))
    assert offered(b, head, b.relu(b.slice(x, 1, 3, 5))) == ["split-activate-activate-to-activate-split"]
    assert offered(b, head, b.relu(b.slice(x, 1, 4, 4))) == []


def test_blocks_are_swapped_only_if_their_seams_line_up(b):
    def product(cut):
        left, right = b.concat([b.fed(3, 2), b.fed(3, 4)], 1), b.concat([b.fed(cut, 3), b.fed(6 - cut, 3)], 0)
        return b.matmul(left, right)

    assert "concat-concat-matmul-to-concat-concat-matmul" in offered(b, product(2))
    assert offered(b, product(4)) == []


def test_a_sum_that_broadcasts_does_not_distribute_over_a_padded_convolution(b):
    total = b.call("add", b.fed(1, 3, 5, 5), b.fed(1, 3, 1, 1))
    assert offered(b, b.conv(total, 2)) == []


def test_grouped_convolutions_and_integers_are_left_alone(b):
    x, grouped = b.fed(1, 5, 5, 4), ops.Conv((ops.Window(1),) * 2, groups=2)
    assert offered(b, *(b.add(grouped, x, b.weight(4, 1, 1, 2)) for _ in range(2))) == []
    counted = b.fed(value=np.ones((2, 2)), dtype=DType.INT32)
    assert offered(b, *(b.matmul(counted, b.constant(np.eye(2) + n, DType.INT32)) for n in range(2))) == []


def test_reassociation_may_not_make_a_huge_weight(b):
    assert offered(b, b.linear(b.linear(b.fed(1, 10_000), 2, bias=False), 10_000, bias=False)) == []


def test_many_siblings_give_few_moves(b):
    x = b.fed(3, 4)
    assert len(offered(b, *(b.linear(x, 2, bias=False) for _ in range(40)))) <= 4 * 40


def test_equal_layers_have_equal_signatures_and_their_own_origins(b):
    outputs = []
    for name, width in (("first", 4), ("second", 4), ("third", 6)):
        b.origins = (name,)
        x = b.fed(3, width)
        outputs.append(b.call("multiply", b.linear(x, 2, bias=False), b.linear(x, 2, bias=False)))
    first, second, third = moves(tidy(b.graph(*outputs)))
    assert first.signature == second.signature != third.signature
    assert (first.origins, second.origins) == (("first",), ("second",))


def test_every_move_on_random_graphs_keeps_their_values():
    names = set()
    for seed in range(120):
        graph, feeds = random_graph(seed)
        expected = interpret(graph, feeds)
        for move in moves(tidy(graph)):
            print("seed", seed, move.name)
            verify(result := move.apply(), move.name)
            assert_same_outputs(interpret(result, feeds), expected, 1e-3)
            names.add(move.name)
    assert len(names) >= 10
