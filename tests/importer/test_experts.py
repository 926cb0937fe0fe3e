"""Mixtures of experts as files spell them, against onnxruntime. Each must become grouped GEMMs."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from mlcc.importer import import_model
from mlcc.ir.control import Read, walk
from mlcc.options import Options, Precision
from mlcc.problems import Codes, Gemm
from tests.support import execution
from tests.support.commands import normal, parse_model
from tests.support.execution import load_graph, relative_error, run_model

TOKENS, WIDTH, HIDDEN, EXPERTS = 9, 64, 32, 4


def compiled(model, tmp_path):
    """Checks the result, and returns the program."""
    onnx.save(model, tmp_path / "model.onnx")
    feeds = {"x": normal(TOKENS, WIDTH), "logits": normal(TOKENS, EXPERTS, seed=1)}
    (expected,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
    loaded, program = load_graph(
        import_model(tmp_path / "model.onnx", Options()).graph, precision=Precision.FP32, level=1
    )
    with loaded:
        assert relative_error(run_model(loaded, feeds)["y"], expected) < 1e-5
    return program


def grouped_gemms(program):
    return [x.problem for x in program.plan.kernels if isinstance(x.problem, Gemm) and x.problem.is_grouped]


def one_node(op_type, operands, **attributes):
    names = [f"operand{number}" if array is not None else "" for number, array in enumerate(operands)]
    node = helper.make_node(op_type, ["x", "logits", *names], ["y"], domain="com.microsoft", k=2, **attributes)
    ports = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (TOKENS, width))
        for name, width in (("x", WIDTH), ("logits", EXPERTS), ("y", WIDTH))
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in zip(names, operands, strict=True) if name]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph([node], "experts", ports[:2], ports[2:], weights), opset_imports=opsets, ir_version=10
    )


SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
    "swiglu_limit": 1.5,
}


@pytest.mark.parametrize(
    "attributes", [{"activation_type": "gelu"}, {"activation_type": "silu", "normalize_routing_weights": 1}, SWIGLU]
)
def test_moe(attributes, tmp_path):
    first = HIDDEN * (2 if attributes is SWIGLU else 1)
    operands = (
        normal(EXPERTS, first, WIDTH) / 8,
        normal(EXPERTS, first),
        normal(EXPERTS, WIDTH, HIDDEN) / 6,
        normal(EXPERTS, WIDTH),
    )
    assert len(grouped_gemms(compiled(one_node("MoE", operands, **attributes), tmp_path))) == 2


@pytest.mark.parametrize(("bits", "block", "target"), [(4, 16, None), (8, 0, None), (4, 32, "cpu")])
def test_quantised_moe_stays_packed(bits, block, target, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "cpu_target", target or execution.cpu_target)
    random = np.random.default_rng(0)

    def layer(outputs, depth):
        codes = random.integers(256, size=(EXPERTS, outputs, depth * bits // 8), dtype=np.uint8)
        scales = random.uniform(1, 2, (EXPERTS, outputs, *([depth // block] if block else []))) / 2**bits / 4
        return codes, scales.astype(np.float32), normal(EXPERTS, outputs)

    zeros = [
        random.integers(256, size=(EXPERTS, x, y // 32), dtype=np.uint8)
        for x, y in ((2 * HIDDEN, WIDTH), (WIDTH, HIDDEN))
    ]
    operands = *layer(2 * HIDDEN, WIDTH), *layer(WIDTH, HIDDEN), *([None, None, None, *zeros] if block == 16 else [])
    settings = {"expert_weight_bits": bits, "normalize_routing_weights": 1} | ({"block_size": block} if block else {})
    program = compiled(one_node("QMoE", operands, **SWIGLU, **settings), tmp_path)
    assert [type(gemm.right.layout) for gemm in grouped_gemms(program)] == [Codes] * 2


def expert_loop(trips, activations=("Relu",) * EXPERTS):
    """As PyTorch traces Mixtral's."""
    lines = [
        "probabilities = Softmax(logits)",
        "shares, picks = TopK(probabilities, two)",
        "hot = OneHot(picks, experts, off_on)",
        "masks = Transpose<perm=[2, 1, 0]>(hot)",
        "flat_shares = Flatten<axis=2>(shares)",
        "total0 = Sub(x, x)",
    ]
    weights = {}
    for trip, expert in enumerate(trips):
        body = f"""
            mask = Gather(masks, number)
            found = NonZero(mask)
            slot = Gather(found, zero)
            token = Gather(found, one)
            rows = Gather(x, token)
            inner = Gemm<transB=1>(rows, up, bias)
            hidden = {activations[trip]}(inner)
            outer = MatMul(hidden, down)
            first = Mul(token, two)
            place = Add(first, slot)
            share = Gather(flat_shares, place)
            weighted = Mul(outer, share)
            column = Unsqueeze(token, axis)
            extents = Shape(weighted)
            target = Expand(column, extents)
        """
        own = {
            "number": np.array(expert),
            "up": normal(HIDDEN, WIDTH, seed=trip) / 8,
            "bias": normal(HIDDEN, seed=trip),
            "down": normal(HIDDEN, WIDTH, seed=9 + trip) / 6,
        }
        local = {*own, *re.findall(r"(\w+) = ", body)}
        lines.append(re.sub(rf"\b({'|'.join(local)})\b", rf"\g<1>_{trip}", body))
        lines.append(f'total{trip + 1} = ScatterElements<reduction="add">(total{trip}, target_{trip}, weighted_{trip})')
        weights |= {f"{name}_{trip}": array for name, array in own.items()}

    numbers = {"zero": 0, "one": 1, "two": [2], "axis": [1], "experts": EXPERTS, "off_on": [0, 1]}
    head = f"loop (float[{TOKENS}, {WIDTH}] x, float[{TOKENS}, {EXPERTS}] logits) => (float[{TOKENS}, {WIDTH}] y)"
    text = "\n".join([head, "{", *lines, f"y = Identity(total{len(trips)})", "}"])
    return parse_model(text, **weights, **{name: np.array(value) for name, value in numbers.items()})


def test_a_loop_over_experts_waits_for_no_count(tmp_path):
    program = compiled(expert_loop([2, 0, 1, 3]), tmp_path)
    assert len(grouped_gemms(program)) == 2 and len(program.plan.kernels) <= 6
    assert not any(isinstance(step, Read) for step in walk(program.plan.steps))


@pytest.mark.parametrize(
    "model", [expert_loop([0, 1, 3]), expert_loop([0, 1, 1, 3]), expert_loop(range(4), [*["Relu"] * 3, "Tanh"])],
    ids=["one is missing", "one comes twice", "one is unlike"],
)  # fmt: skip
def test_any_other_loop_stays_one(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    graph = import_model(tmp_path / "model.onnx", Options()).graph
    assert sum(isinstance(step, Read) for step in walk(graph.steps)) >= 3
