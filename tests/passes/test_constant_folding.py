import numpy as np
import pytest

from mlcc.ir import DType, ops
from mlcc.ir import scalar as sc
from tests.support.passes import SEQUENCE, counts, formula, nodes_of, only


def positions(b, length):
    return b.generate([length], sc.index_value)


def test_arithmetic_on_constants_is_folded(b):
    table = b.call("exp", b.matmul(b.weight(3, 4), b.weight(4, 5)))
    assert counts(b.check(b.call("add", b.fed(3, 5), b.softmax(table)))) == {"Elementwise": 1}


def test_a_view_of_weights_is_not_a_copy(b):
    weights = b.weight(200, 100)
    graph = b.check(b.matmul(b.fed(2, 100), b.transpose(weights, [1, 0])), tolerance=1e-4)
    assert np.shares_memory(only(graph, ops.MatMul).inputs[1].array, weights.array)


def test_a_broadcast_is_not_stored(b):
    stretched = b.map(lambda value: value * 2, b.broadcast(b.weight(1, 300), [400, 300]))
    graph = b.check(stretched, b.call("add", b.fed(400, 300), stretched))
    assert [node.shape for node in nodes_of(graph, ops.Constant)] == [(1, 300)]


def test_a_large_outer_sum_is_left_to_its_reader(b):
    graph = b.check(b.call("multiply", b.fed(400, 300), b.call("add", b.weight(400, 1), b.weight(300))))
    assert counts(graph) == {"Elementwise": 1}
    assert max(node.array.size for node in nodes_of(graph, ops.Constant)) == 400


def test_an_optional_input_is_not_a_constant(b):
    gain = b.input("gain", DType.FLOAT32, [3], default=np.ones(3, np.float32))
    b.feeds["gain"] = b.normal(3)
    assert counts(b.check(b.call("exp", gain))) == {"Elementwise": 1}


@pytest.mark.parametrize("length", [6, SEQUENCE])
def test_a_causal_mask_stays_a_formula(b, length):
    b.fed(length)
    steps = positions(b, length)
    mask = b.call("less_equal", b.unsqueeze(steps, [0]), b.unsqueeze(steps, [1]))
    graph = b.check(b.call("bit_and", mask, b.constant(True)))
    assert counts(graph) == {"Generate": 1}
    assert isinstance(graph.outputs["y0"].op.expression, sc.Holds)


def test_a_costly_table_is_stored_though_its_angles_are_not(b):
    angles = b.call("multiply", b.unsqueeze(b.cast(positions(b, 600), DType.FLOAT32), [1]), b.weight(32))
    assert counts(b.check(b.call("cos", angles))) == {}


def test_positions_that_overflow_their_type_wrap_as_written(b):
    b.check(b.map(lambda at: sc.cast(at, DType.INT8) * 50 < 0, positions(b, 9)))


@pytest.mark.parametrize(
    "indices", [[1, 2, 3], [4, 2, 0], [0, 0, 1, 1, 2, 2], [-1], [-3, -2], [[0, 1], [2, 3]], [3, 5, 7]]
)
def test_a_gather_at_regular_places_is_a_view(b, indices):
    assert counts(b.check(b.take(b.fed(2, 5), b.constant(indices), 1))) == {"View": 1}


@pytest.mark.parametrize("indices", [[0, 1, 3], [-1, 0, 1]])
def test_other_gathers_stay(b, indices):
    assert counts(b.check(b.take(b.fed(2, 5), b.constant(indices), 1))) == {"Gather": 1}


def test_position_embeddings_of_variable_length_are_a_view(b):
    graph = b.check(b.call("add", b.fed(SEQUENCE, 4), b.take(b.weight(20, 4), positions(b, SEQUENCE), 0)))
    assert counts(graph) == {"View": 1, "Elementwise": 1}


def test_uniform_operands_become_literals(b):
    x = b.fed(2, 3)
    graph = b.check(b.map(lambda x, y, z: x * y + z, x, b.constant(np.full((2, 3), 2, "f")), b.full([3], 5, x.dtype)))
    assert formula(only(graph, ops.Elementwise)) == "((x0 * 2) + 5)"


def test_a_literal_operand_still_broadcasts_the_result(b):
    b.check(b.call("multiply", b.fed(value=2.0), b.constant(np.ones((2, 1), "f"))))


def test_weights_from_a_fill_are_constants(b):
    graph = b.check(b.matmul(b.fed(2, 3), b.full([3, 4], 0.5, DType.FLOAT32)))
    assert counts(graph) == {"MatMul": 1}


def test_empty_tensors_vanish(b):
    empty, x = b.fed(2, 0), b.fed(2, 3)
    graph = b.check(b.concat([b.relu(empty), x], 1), b.relu(empty), b.reduce("maximum", empty, [1]))
    assert graph.outputs["y0"] is x
    assert counts(graph) == {"Generate": 1}
