"""onnxruntime's operators against its schemas, and the corners in which its kernels are the only definition."""

import inspect

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from mlcc.errors import ModelError
from mlcc.importer.registry import MICROSOFT, operators
from mlcc.ir import interpret
from tests.importer.models import imported, ints, node_agrees, normal, one_node
from tests.support.tricky_models import assert_same, run_onnxruntime

SCHEMAS = {
    schema.name: schema
    for schema in get_all_operator_schema()
    if schema.domain == MICROSOFT and (MICROSOFT, schema.name) in operators()
}
GROUPED = "com.microsoft.GroupQueryAttention"
HEADS = {"num_heads": 2, "kv_num_heads": 1}


def int32(*values):
    return ints(*values, dtype=np.int32)


def grouped_operands(past=2, new=3, capacity=None):
    cache = normal(1, 1, capacity or past, 8)
    fresh = normal(1, new, 8)
    return normal(1, new, 16), fresh, -fresh, cache, -cache, int32(past + new - 1), np.array(past + new, np.int32)


def defaults_of(schema):
    protos = {
        name: onnx.AttributeProto.FromString(attribute._default_value) for name, attribute in schema.attributes.items()
    }
    values = {name: onnx.helper.get_attribute_value(proto) for name, proto in protos.items() if proto.type}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def test_every_operator_has_a_schema():
    assert set(SCHEMAS) == {op_type for domain, op_type in operators() if domain == MICROSOFT}


@pytest.mark.parametrize("op_type", sorted(SCHEMAS))
def test_a_lowering_knows_every_input_and_attribute_and_default(op_type):
    schema, operator = SCHEMAS[op_type], operators()[MICROSOFT, op_type]
    signature = inspect.signature(operator.lower)

    assert set(schema.attributes) <= operator.attributes
    signature.bind_partial("builder", *schema.inputs)
    for name, default in defaults_of(schema).items():
        if name in signature.parameters:
            assert signature.parameters[name].default == pytest.approx(default), name


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        (GROUPED, grouped_operands(), {**HEADS, "outputs": 3}),
        (
            "com.microsoft.MatMulNBits",
            (normal(2, 16), np.arange(24, dtype=np.uint8).reshape(3, 1, 8), normal(3)),
            {"K": 16, "N": 3, "block_size": 16},
        ),
    ],
)
def test_attributes_may_be_written_out_at_their_defaults(op_type, operands, attributes):
    node_agrees(op_type, *operands, **defaults_of(SCHEMAS[op_type.rpartition(".")[2]]), **attributes)


@pytest.mark.parametrize(
    "attribute",
    [
        {"qk_output": 1},
        {"k_quant_type": "PER_TENSOR"},
        {"v_quant_type": "PER_CHANNEL"},
        {"kv_cache_bit_width": 8},
        {"sliding_window_cache": 1},
        {"smooth_softmax": 1},
    ],
)
def test_other_values_are_refused_by_name(attribute):
    with pytest.raises(ModelError, match=f"{next(iter(attribute))}=.* is not supported"):
        imported(one_node(GROUPED, *grouped_operands(), **HEADS, **attribute)[0])


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "first_refused"),
    [
        ("GroupQueryAttention", grouped_operands(), HEADS, 11),
        ("MultiHeadAttention", [normal(1, 3, 8)] * 3, {"num_heads": 2}, 8),
        ("Attention", (normal(1, 3, 8), normal(8, 24)), {"num_heads": 2}, 6),
    ],
)
def test_other_inputs_are_refused_by_name(op_type, operands, attributes, first_refused):
    for position, formal in list(enumerate(SCHEMAS[op_type].inputs))[first_refused:]:
        given = *operands, *[None] * (position - len(operands)), normal(1)
        with pytest.raises(ModelError, match=f"the input '{formal.name}' is not supported"):
            imported(one_node(f"{MICROSOFT}.{op_type}", *given, **attributes)[0])


def test_grouped_attention_in_both_directions():
    node_agrees(GROUPED, *grouped_operands(), outputs=3, causal=0, **HEADS)


@pytest.mark.parametrize(("columns", "capacity"), [(9, None), (5, 8), (8, 8)])
def test_a_bias_need_not_be_as_long_as_the_cache(columns, capacity):
    def with_bias(bias):
        return one_node(GROUPED, *grouped_operands(capacity=capacity), None, None, None, bias, outputs=3, **HEADS)

    bias = normal(1, 2, 3, columns)
    model, feeds = with_bias(bias)

    expected = run_onnxruntime(*with_bias(bias[..., :5]))["out0"]  # It takes only a column for each key in use.
    assert_same(interpret(imported(model), feeds)["out0"], expected, "out0")


@pytest.mark.parametrize(
    "activation",
    [
        {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 1.2},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "Tanh", "activation_gamma": 2.0},
    ],
)
def test_the_parameters_of_a_fused_activation(activation):
    node_agrees("com.microsoft.FusedGemm", normal(3, 4), normal(4, 5), **activation)


@pytest.mark.parametrize(("queries", "keys", "past"), [(3, 7, 0), (1, 7, 0), (7, 3, 0), (3, 5, 2)])
def test_one_way_attention_with_unequal_lengths(queries, keys, past):
    cache = (None, None, None, normal(1, 2, past, 4), -normal(1, 2, past, 4)) if past else ()
    operands = normal(1, queries, 8), normal(1, keys, 8), -normal(1, keys, 8), *cache
    node_agrees("com.microsoft.MultiHeadAttention", *operands, num_heads=2, unidirectional=1, outputs=3 if past else 1)


@pytest.mark.parametrize(("op_type", "gates", "states"), [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_a_recurrent_row_of_length_zero(op_type, gates, states, direction):
    ways = 2 if direction == "bidirectional" else 1
    weights = normal(ways, gates * 4, 2), normal(ways, gates * 4, 4)
    operands = normal(3, 3, 2), *weights, None, int32(3, 0, 1), *[normal(ways, 3, 4)] * states
    node_agrees(op_type, *operands, fed=5, outputs=1 + states, hidden_size=4, direction=direction)
