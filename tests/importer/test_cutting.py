"""`--from` and `--to`."""

import numpy as np
import onnx
import pytest

from mlcc.errors import InputError
from mlcc.flags import parse_options
from mlcc.importer import describe, import_model
from mlcc.importer.cutting import cut_model
from mlcc.ir import interpret
from tests.support.commands import mlcc, mlcc_json, normal, parse_model

CHAIN = """g (float[batch, 4] x, float[batch, 3] y) => (float[batch, 3] out, string[batch, 3] text) {
    product = MatMul(x, weights)
    hidden = Relu(product)
    out = Add(hidden, y)
    text = vendor.Spell(out)
}"""
AFTER_VENDOR = """g (string[n] words) => (float[n, 3] out) {
    encoded = vendor.Encode(words)
    out = %s
}"""
STRIDED = """g (float[1, 1, length] x) => (float[1, 1, ?] out) {
    pooled = MaxPool<kernel_shape = [2], strides = [2]>(x)
    out = Neg(pooled)
}"""
BRANCH = """g (float[2] x, bool flag) => (float[2] out) {
    doubled = Add(x, x)
    out = If(flag) <
        then_branch = a () => (float[2] inner) { inner = Neg(doubled) },
        else_branch = b () => (float[2] other) { other = Abs(doubled) }
    >
}"""
WEIGHTS = normal(4, 3)


def cut(text, **flags):
    return import_model(parse_model(text, weights=WEIGHTS), parse_options(None, flags)).graph


def types(ports):
    return {name: str(node.type) for name, node in ports.items()}


def test_to_drops_later_nodes_and_the_inputs_and_sizes_that_only_they_use():
    graph = cut(CHAIN.replace("[batch, 3] y", "[rows, 3] y"), to_tensors=["hidden"], dims={"batch": 2, "rows": 2})
    assert types(graph.inputs) == {"x": "float32[2, 4]"}
    x = normal(2, 4)
    np.testing.assert_allclose(interpret(graph, {"x": x})["hidden"], np.maximum(x @ WEIGHTS, 0), 1e-5)


def test_from_keeps_the_inputs_that_are_still_read():
    graph = cut(CHAIN, from_tensors=["product"], to_tensors=["out"], dims={"batch": "1:2:5"})
    assert types(graph.inputs) == {"product": "float32[batch, 3]", "y": "float32[batch, 3]"}
    product, y = normal(5, 3), normal(5, 3, seed=1)
    np.testing.assert_array_equal(interpret(graph, {"product": product, "y": y})["out"], np.maximum(product, 0) + y)


def test_the_shape_of_a_dropped_input_still_fixes_its_names():
    graph = cut(CHAIN, from_tensors=["product"], to_tensors=["out"], shapes={"x": (7, 4)})
    assert types(graph.inputs) == {"product": "float32[7, 3]", "y": "float32[7, 3]"}


def test_a_stale_declaration_is_ignored():
    stale = STRIDED.replace("{\n", "<float[1, 1, 99] pooled> {\n", 1)
    assert cut(stale, from_tensors=["pooled"], dims={"length": 10}).inputs["pooled"].shape == (1, 1, 5)
    assert cut(stale, from_tensors=["pooled"], shapes={"pooled": (1, 1, 6)}).inputs["pooled"].shape == (1, 1, 6)


@pytest.mark.parametrize("dims", [{"length": "4:10:20"}, {"pooled_axis2": "2:5:10"}])
def test_a_formula_of_dropped_sizes_varies_by_itself(dims):
    graph = cut(STRIDED, from_tensors=["pooled"], dims=dims)
    assert types(graph.inputs) == {"pooled": "float32[1, 1, pooled_axis2]"}
    assert [(size.low, size.usual, size.high) for size in graph.sizes] == [(2, 5, 10)]


def test_a_formula_of_sizes_that_stay_is_kept():
    text = STRIDED.replace("Neg(pooled)", "Add(pooled, again)  again = MaxPool<kernel_shape = [2], strides = [2]>(x)")
    graph = cut(text, from_tensors=["pooled"], dims={"length": "4:10:20"})
    assert types(graph.inputs) == {"pooled": "float32[1, 1, (length // 2)]", "x": "float32[1, 1, length]"}


@pytest.mark.parametrize(
    ("reader", "expected"), [("MatMul(encoded, weights)", "float32[2, 4]"), ("Gather(weights, encoded)", "int64[2, 4]")]
)
def test_an_undeclared_tensor_needs_a_shape_and_has_the_type_that_its_reader_takes(reader, expected):
    with pytest.raises(InputError, match="--shape encoded=NxN"):
        cut(AFTER_VENDOR % reader, from_tensors=["encoded"])
    graph = cut(AFTER_VENDOR % reader, from_tensors=["encoded"], shapes={"encoded": (2, 4)})
    assert types(graph.inputs) == {"encoded": expected}


def test_a_declaration_serves_when_the_part_before_does_not_import():
    text = (AFTER_VENDOR % "MatMul(encoded, weights)").replace("{\n", "<float[n, 4] encoded> {\n", 1)
    assert types(cut(text, from_tensors=["encoded"], dims={"n": 6}).inputs) == {"encoded": "float32[6, 4]"}


def test_inputs_and_initializers_can_be_cut_at():
    graph = cut(CHAIN, from_tensors=["weights", "x"], to_tensors=["product", "x"])
    assert types(graph.inputs) == {"weights": "float32[4, 3]", "x": "float32[1, 4]"}
    assert graph.inputs["weights"].op.default is None
    np.testing.assert_array_equal(interpret(cut(CHAIN, to_tensors=["weights"]), {})["weights"], WEIGHTS)


def test_a_node_stays_for_its_other_output():
    text = "g (float[4] x) => (float[2] out) { left, right = Split<num_outputs = 2>(x)  out = Sub(left, right) }"
    feeds = {"left": np.float32([10, 20]), "x": np.float32([1, 2, 3, 4])}
    assert interpret(cut(text, from_tensors=["left"]), feeds)["out"].tolist() == [7, 16]


def test_what_a_subgraph_reads_from_outside_is_kept_or_cut():
    feeds = {"flag": np.array(True), "x": np.float32([1, 2]), "doubled": np.float32([5, 6])}
    for flags, expected in (({"to_tensors": ["out"]}, [-2, -4]), ({"from_tensors": ["doubled"]}, [-5, -6])):
        graph = cut(BRANCH, **flags)
        assert interpret(graph, {name: feeds[name] for name in graph.inputs})["out"].tolist() == expected


def test_unnamed_nodes_keep_their_names_and_the_original_is_untouched():
    model = parse_model(CHAIN, weights=WEIGHTS)
    for node in model.graph.node:
        node.name = ""
    before = model.SerializeToString()
    assert [node.name for node in cut_model(model, ["product"], ["out"]).graph.node] == ["Relu_1", "Add_2"]
    assert describe(model, ["product"]).unsupported == (("vendor.Spell", "Spell_3"),)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (CHAIN, {"to_tensors": ["hiden"]}, r"(?s)not a tensor of the model.*--to 'hidden'"),
        (CHAIN, {"from_tensors": ["out"], "to_tensors": ["hidden"]}, "'out', which no output needs"),
        (CHAIN, {"to_tensors": ["hidden"], "dims": {"typo": 2}}, "--dim names 'typo'"),
        (BRANCH, {"from_tensors": ["inner"]}, r"(?s)inside a subgraph of If 'out'.*--from 'out'"),
    ],
)
def test_a_cut_that_cannot_be_made_is_explained(text, flags, message):
    with pytest.raises(InputError, match=message):
        cut(text, **flags)


def test_the_commands_cut_alike(tmp_path):
    text = """g (string[n] words) => (string[n, 3] text) {
        encoded = vendor.Encode(words)
        out = MatMul(encoded, weights)
        text = vendor.Spell(out)
    }"""
    path, folder = tmp_path / "m.onnx", tmp_path / "build"
    onnx.save(parse_model(text, weights=WEIGHTS), path, save_as_external_data=True, size_threshold=0)
    flags = ["--from", "encoded", "--to", "out", "--shape", "encoded=2x4"]

    report = mlcc_json("inspect", path, *flags)
    assert (report["operators"], report["unsupported"], report["problems"]) == ({"MatMul": 1}, [], [])
    mlcc("compile", path, "-o", folder, *flags)
    assert "out" in mlcc("verify", path, folder, "--emulate", "--per-kernel").stdout
