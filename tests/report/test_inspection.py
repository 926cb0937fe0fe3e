"""`mlcc inspect` on ONNX files."""

import numpy as np
import onnx
import pytest

from samples.make_cnn import make_cnn
from tests.support.commands import mlcc, mlcc_json, normal, parse_model, save_embedder, save_model


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    onnx.save(make_cnn(), path := tmp_path_factory.mktemp("cnn") / "cnn.onnx")
    return path


@pytest.fixture
def unsupported(tmp_path):
    text = "g (float[n] x) => (float[n] y) { a = vendor.Warp(x)  b = vendor.Weft(a)  y = Relu(b) }"
    return save_model(tmp_path / "plugin.onnx", text)


def test_json_says_what_the_compiler_would_do(cnn):
    found = mlcc_json("inspect", cnn, "--precision", "fp16", "-t", "sm_80", "--dim", "batch=2")
    assert (found["format"], found["target"], found["precision"], found["problems"]) == (1, "sm_80", "fp16", [])
    assert [(port["name"], port["dtype"], port["shape"]) for port in found["inputs"]] == [
        ("image", "float32", [2, 3, 32, 32])
    ]
    assert found["operators"]["BatchNormalization"] == 6
    assert [
        record["nodes_before"] - record["nodes_after"] for record in found["passes"] if record["name"] == "conv-bn"
    ] == [6]
    assert found["kernels"][0]["nodes"] == ["stem/conv", "stem/norm", "stem/relu"]
    assert {kernel["time_source"] for kernel in found["kernels"]} == {"predicted"}
    assert 0 < found["memory"]["peak_live_bytes"] <= found["memory"]["arena_bytes"]


@pytest.mark.parametrize(("precision", "peak"), [("tf32", 399), ("fp32", 59.1)])
def test_work_and_roofline_of_a_product(tmp_path, precision, peak):
    path = save_model(
        tmp_path / "m.onnx", "g (float[64, 32] x) => (float[64, 16] y) { y = MatMul(x, w) }", w=normal(32, 16)
    )
    found = mlcc_json("inspect", path, "--precision", precision)
    traffic = 4 * (64 * 32 + 32 * 16 + 64 * 16)
    assert (found["flops"], found["bytes"]) == (2 * 64 * 32 * 16, traffic)
    assert found["kernels"][0]["peak_tflops"] == peak
    assert found["kernels"][0]["roofline_us"] == pytest.approx(traffic / 3e6, abs=1e-4)


def test_every_unsupported_node_is_listed(unsupported):
    found = mlcc_json("inspect", unsupported)
    assert found["unsupported"] == [{"operator": "vendor.Warp", "node": "a"}, {"operator": "vendor.Weft", "node": "b"}]
    tables = mlcc("inspect", unsupported).stdout
    assert all(word in tables for word in ("What stops it compiling", "vendor.Weft", "float32[n]", "Relu"))
    assert "vendor.Warp" in mlcc("inspect", unsupported, "--ir", status=2).stderr


def test_an_unbound_dimension_is_an_obstacle_with_its_flag(tmp_path):
    assert "--dim seq=N" in mlcc("inspect", save_embedder(tmp_path / "m.onnx")).stdout
    assert "'sqe'" in mlcc("inspect", tmp_path / "m.onnx", "--dim", "sqe=3", status=2).stderr


def test_ir_after_each_pass(cnn):
    def ir(*stage):
        return mlcc("inspect", cnn, "--ir", *stage).stdout

    assert ir("import").count("= BatchNorm") == 6
    assert "= BatchNorm" not in ir("conv-bn")
    assert "kernel conv3x3" in ir() == ir("fusion")
    assert ir("all").startswith("# after import\n%0")
    assert "changed nothing" in mlcc("inspect", cnn, "--ir", "attention").stderr
    assert "conv-bn" in mlcc("inspect", cnn, "--ir", "nonsense", status=2).stderr


def test_names_are_printed_literally_and_whole(tmp_path):
    model = parse_model("g (float[4] x) => (float[4] y) { y = Add(x, w) }", w=np.ones(4, np.float32))
    name = "[/bold][red]:smile: " + "long/" * 60
    model.graph.node[0].name = name + "\x1b[2J"
    onnx.save(model, tmp_path / "[red]m.onnx")
    result = mlcc("inspect", tmp_path / "[red]m.onnx")
    assert name + r"\x1b[2J" in result.stdout
    assert "[red]m.onnx" in result.stderr
    assert "\x1b" not in result.output
