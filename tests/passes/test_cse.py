import numpy as np

from mlcc.ir import DType, ops
from mlcc.passes.cse import share_equal_nodes
from mlcc.passes.dce import drop_dead_nodes
from tests.support.passes import counts, nodes_of, only


def test_equal_work_on_equal_constants_is_done_once(b):
    x, values, results = b.fed(2, 8), b.normal(8, 4), []
    for name in ("first", "second"):
        b.origins = (name,)
        results.append(b.call("exp", b.matmul(x, b.constant(values.copy()))))
    graph = b.check(*results, run=share_equal_nodes)
    assert counts(graph) == {"MatMul": 1, "Elementwise": 1}
    assert only(graph, ops.MatMul).origins == ("first", "second")


def test_different_attributes_and_types_stay_apart(b):
    x = b.fed(4, 4)
    results = [b.reduce("add", x, [0]), b.reduce("add", x, [1]), b.cast(x, DType.FLOAT16), b.cast(x, DType.BFLOAT16)]
    assert counts(b.check(*results, run=share_equal_nodes)) == {"Reduce": 2, "Elementwise": 2}


def test_constants_that_differ_anywhere_stay_apart(b):
    zeros, one_off = np.zeros((2, 50, 50), np.float32)
    one_off[7, 11] = 1
    arrays = (zeros, one_off, -zeros, zeros.view(np.int32), zeros.reshape(-1))
    assert len(nodes_of(b.check(*map(b.constant, arrays), run=share_equal_nodes), ops.Constant)) == len(arrays)


def test_tied_embeddings_share_their_memory(b):
    table = b.normal(600, 128)
    other = table.T.copy()
    other[5, 5] += 1
    graph = b.check(*map(b.constant, (table, table.T.copy(), other)), run=share_equal_nodes)
    assert [np.shares_memory(node.array, table) for node in graph.outputs.values()] == [True, True, False]
    assert share_equal_nodes(graph) is graph


def test_dead_nodes_go_and_unused_inputs_stay(b):
    x, unused = b.fed(2), b.fed(2)
    b.relu(unused)
    assert drop_dead_nodes(b.finish({"y": x})).nodes == (x, unused)
