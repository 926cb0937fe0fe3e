"""Files that are broken, and files whose weights lie beside them."""

import mmap

import numpy as np
import pytest
from onnx import TensorProto, helper

from mlcc.errors import ModelError
from mlcc.importer import describe, import_model
from mlcc.ir import interpret
from mlcc.options import Options
from tests.importer.models import agrees, imported, ints, normal, one_node, parse
from tests.support import broken_models, tricky_models
from tests.support.broken_models import WEIGHTS, external_weights, linear_layer


def load(path):
    return import_model(path, Options())


@pytest.mark.parametrize("file_name", broken_models.CASES)
def test_a_broken_file_is_refused_with_its_cause(file_name, tmp_path):
    path = broken_models.write(file_name, tmp_path)
    with pytest.raises(ModelError) as caught:
        load(path)
    assert str(caught.value).startswith(f"{path}: ")
    cause = str(caught.value).removeprefix(str(path)).lower()
    assert any(word in cause for word in broken_models.CASES[file_name].words)


def test_a_path_that_is_no_file(tmp_path):
    for path, words in ((tmp_path, "this is a folder"), (tmp_path / "absent.onnx", "no such file")):
        with pytest.raises(ModelError, match=words):
            load(path)


def test_external_data_is_mapped_and_listed(tmp_path):
    (tmp_path / "w.data").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "m.onnx").write_bytes(linear_layer(external_weights("w.data")))
    result = load(tmp_path / "m.onnx")
    assert result.files == (tmp_path / "m.onnx", tmp_path / "w.data")
    base = array = result.graph.outputs["y"].inputs[1].array
    while isinstance(base, np.ndarray):
        base = base.base
    assert isinstance(base.obj, mmap.mmap)
    np.testing.assert_array_equal(array, WEIGHTS)


def test_a_hugging_face_cache_loads_but_a_link_to_elsewhere_does_not(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for name, content in (("m.onnx", linear_layer(external_weights("w.data"))), ("w.data", WEIGHTS.tobytes())):
        (blobs / name[0]).write_bytes(content)
        (snapshot / name).symlink_to(f"../../blobs/{name[0]}")
    assert load(snapshot / "m.onnx").files[1] == snapshot / "w.data"
    (blobs / "w").rename(tmp_path / "elsewhere")
    (blobs / "w").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(snapshot / "m.onnx")


def test_unsupported_nodes_are_all_listed():
    model = parse("""main (float[n, 3] x, bool flag) => (float[n, 3] y) {
        ["first"] a = local.Warp(x)
        ["second"] b = ImageDecoder(a)
        y = If(flag) <then_branch = t () => (c) { ["third"] c = local.Warp(b) },
                      else_branch = e () => (d) { d = Neg(b) }>
    }""")
    with pytest.raises(
        ModelError, match=r"(?s)3 node.*local.Warp: 'first', 'third'.*ImageDecoder.*depends on data.*'second'"
    ):
        imported(model)
    summary = describe(model)
    assert summary.unsupported == (("local.Warp", "first"), ("ImageDecoder", "second"), ("local.Warp", "third"))
    assert summary.operators == {"local.Warp": 2, "ImageDecoder": 1, "If": 1, "Neg": 1}
    assert (summary.inputs, summary.opsets["ai.onnx"]) == ({"x": "float32[n, 3]", "flag": "bool[]"}, 17)


def test_nodes_may_be_out_of_order():
    graph = agrees(parse("main (float[3] x) => (y) { y = Sub(t, x) t = Relu(x) }"), {"x": normal(3)})
    assert [node.origins for node in graph.nodes[1:]] == [("Relu_1",), ("Sub_0",)]


@pytest.mark.parametrize(("op_type", "operands", "attributes", "message"), [
    ("Add", [normal(3)], {}, "number of inputs"),
    ("Add", [normal(3), ints(1)], {}, "one type"),
    ("Sqrt", [ints(1)], {}, "wrong type"),
    ("Concat", [normal(3)], {}, "'axis' is missing"),
    ("Softmax", [normal(3)], {"axis": 0.5}, "'axis' has the wrong type"),
    ("Softmax", [normal(3)], {"axis": 2}, "out of range"),
    ("Conv", [normal(1, 2, 4), None, normal(2)], {}, "'W' is missing"),
    ("Conv", [normal(1, 2, 4), normal(1, 2, 3)], {"strides": [0]}, "must be positive"),
    ("MaxPool", [normal(1, 2, 4)], {"kernel_shape": [2**40], "auto_pad": "SAME_UPPER"}, "too large"),
    ("Reshape", [normal(6), ints(4, -1)], {}, "numbers of elements differ"),
    ("Gather", [normal(3), ints(3)], {}, "out of range"),
    ("Cast", [normal(3)], {"to": TensorProto.STRING}, "strings or maps"),
    ("Tile", [normal(3), ints(2**40)], {}, "too large"),
    ("Gemm", [normal(2, 2), normal(2, 2), normal(2)], {"opset": 6}, "opset 6 is not supported"),
    ("Relu", [normal(3)], {"opset": 1000}, "upgrade the onnx package"),
])  # fmt: skip
def test_a_malformed_node_is_refused(op_type, operands, attributes, message):
    with pytest.raises(ModelError, match=message):
        imported(one_node(op_type, *operands, **attributes)[0])


def test_four_bit_weights_can_be_dequantised_and_nothing_else():
    model = parse("main (float scale) => (y) { y = DequantizeLinear(w, scale) }", opset=21)
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, [3], [-8, 7, 1]))
    assert interpret(imported(model), {"scale": np.float32(0.5)})["y"].tolist() == [-4, 3.5, 0.5]
    model.graph.node[0].CopyFrom(helper.make_node("Add", ["w", "w"], ["y"]))
    with pytest.raises(ModelError, match="int4"):
        imported(model)


@pytest.mark.parametrize("name", ["conv_bn_shared_weights", "resize_modes", "slice_negative_steps", "pool_ceil_mode"])
def test_damaged_bytes_never_give_a_traceback(name, tmp_path):
    whole, rng = tricky_models.build(name)[0].SerializeToString(), np.random.default_rng(0)
    refused = 0
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            load(tmp_path / "m.onnx")
        except ModelError:
            refused += 1
    assert 0 < refused < 60
