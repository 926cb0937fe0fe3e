"""Each way to take a recurrent layer's steps, against onnxruntime."""

import numpy as np
import pytest

from mlcc.description.domains import Domain, find_domains
from mlcc.errors import ModelError
from mlcc.ir import DType, interpret, ops
from mlcc.options import Options, Precision
from mlcc.passes.pipeline import apply_precision, canonicalise
from tests.importer.models import agrees, imported, ints, normal, one_node, parse, ranges
from tests.support.passes import nodes_of, only
from tests.support.tricky_models import assert_same, run_onnxruntime

CELLS = [
    ("RNN", 1, {"activations": ["Relu", "Affine"], "activation_alpha": [0.3], "activation_beta": [0.1]}),
    ("GRU", 3, {"activations": ["Sigmoid", "Tanh", "Sigmoid", "Softsign"]}),
    ("GRU", 3, {"linear_before_reset": 1, "clip": 0.8}),
    ("LSTM", 4, {"clip": 0.8}),
    ("LSTM", 4, {"input_forget": 1}),
]


def layer(op_type, gates, steps, lengths=None, **attributes):
    """Two-way, with 3 rows of 2 units."""
    weights = normal(2, 2 * gates, 4), normal(2, 2 * gates, 2), normal(2, 4 * gates)
    more = [normal(2, 3, 2), -normal(2, 3, 2), normal(2, 6)][: 3 if op_type == "LSTM" else 1]
    operands = normal(steps, 3, 4), *weights, lengths, *more
    outputs = 2 + (op_type == "LSTM")
    return one_node(op_type, *operands, fed=5, outputs=outputs, direction="bidirectional", hidden_size=2, **attributes)


@pytest.mark.parametrize(("op_type", "gates", "attributes"), CELLS)
@pytest.mark.parametrize(("steps", "recurrences"), [(1, 0), (2, 0), (3, 1)])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_only_the_shortest_layers_are_unrolled(op_type, gates, attributes, steps, recurrences, has_lengths):
    lengths = ints(1, steps, 0, dtype=np.int32) if has_lengths else None
    graph = agrees(*layer(op_type, gates, steps, lengths, **attributes))
    assert len(nodes_of(graph, ops.Recurrence)) == recurrences


def test_the_graph_does_not_grow_with_the_steps():
    short, long = (imported(layer("LSTM", 4, steps)[0]) for steps in (3, 5000))
    assert len(short.nodes) == len(long.nodes)
    assert len(nodes_of(long, ops.MatMul)) == 1


def test_operands_may_name_the_batch_differently():
    model, feeds = layer("GRU", 3, 4, ints(1, 4, 0, dtype=np.int32))
    inputs = {port.name: port.type.tensor_type.shape.dim for port in model.graph.input}
    inputs["in0"][1].dim_param, inputs["in4"][0].dim_param = "rows", "count"
    agrees(model, feeds, options=ranges(rows=(1, 5), count=(1, 8)))


def test_a_layer_of_constants_is_folded():
    model, _ = one_node("GRU", normal(4, 1, 3), normal(1, 6, 3), normal(1, 6, 2), fed=0, hidden_size=2)
    graph = canonicalise(imported(model))
    assert not nodes_of(graph, ops.Recurrence)
    assert_same(interpret(graph, {})["out0"], run_onnxruntime(model, {})["out0"], "out0")


def test_lengths_are_drawn_up_to_the_number_of_steps():
    model, _ = layer("GRU", 3, 7, ints(1, 2, 3, dtype=np.int32))
    assert find_domains(imported(model))["in4"] == Domain(1, 7)


@pytest.mark.parametrize(("after", "dtype"), [("Tanh", DType.FLOAT16), ("Floor", DType.FLOAT32)])
def test_the_weights_and_the_projection_are_halved_unless_a_step_follows(after, dtype):
    text = f"main (float[5, 1, 8] x) => (y) {{ h = LSTM<hidden_size = 8>(x, w, r)  y = {after}(h) }}"
    graph = canonicalise(imported(parse(text, w=normal(1, 32, 8), r=-normal(1, 32, 8))))
    graph = apply_precision(graph, Options(Precision.FP16))
    assert only(graph, ops.Recurrence).inputs[0].dtype is dtype
    assert only(graph, ops.MatMul).inputs[1].dtype is dtype


@pytest.mark.parametrize(
    ("operands", "attributes", "message"),
    [
        ((normal(1, 8, 4), normal(1, 6, 2)), {}, "do not fit hidden_size"),
        ((normal(1, 6, 4), normal(1, 6, 2)), {"activations": ["Tanh"]}, "needs 2 activations"),
        ((normal(1, 6, 4), normal(1, 6, 2), None, ints(1, 2, dtype=np.int32)), {}, "must be equal"),
    ],
)
def test_operands_that_do_not_fit_are_refused(operands, attributes, message):
    with pytest.raises(ModelError, match=message):
        imported(one_node("GRU", normal(5, 3, 4), *operands, hidden_size=2, **attributes)[0])
