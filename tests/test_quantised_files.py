"""Files as onnxruntime's quantisers write them get quantised kernels, and the right answers."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import mlcc
from mlcc.compiler import lower
from mlcc.importer import import_model
from mlcc.ir import interpret, ops
from mlcc.options import Options, Precision
from mlcc.plan.kernels import Home
from mlcc.problems import Codes, Format, Gemm
from mlcc.schedules.database import Database
from mlcc.targets.backend import find_backend
from mlcc.verify.reference import Reference
from tests.support.commands import mlcc as run_mlcc
from tests.support.execution import backend_for, load_executable, relative_error, run_model
from tests.support.float_models import Sketch, residual_cnn, token_mlp


class Batches(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.rows = ({"image": image} for image in samples["image"])

    def get_next(self):
        return next(self.rows, None)


def compiled(path, feeds, target="sm_90", precision=Precision.FP16):
    """The program, and its error against onnxruntime."""
    backend, options = backend_for(target), Options(precision, shapes={name: x.shape for name, x in feeds.items()})
    program = lower(import_model(path, options).graph, options, Database.load(backend))
    with load_executable(program, backend) as model:
        (found,), (expected,) = run_model(model, feeds).values(), Reference(path).run(feeds).values()
    return program, relative_error(found, expected)


def gemms_of(program):
    return [kernel.problem for kernel in program.plan.kernels if isinstance(kernel.problem, Gemm)]


@pytest.mark.parametrize(
    ("form", "activations", "target"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, "sm_90"),
        (QuantFormat.QOperator, QuantType.QUInt8, "cpu"),
        (QuantFormat.QOperator, QuantType.QInt8, "cpu"),
    ],
)
def test_activations_stay_bytes_through_pools_residuals_and_concatenations(tmp_path, form, activations, target):
    samples, path = residual_cnn(tmp_path / "float.onnx"), tmp_path / "model.onnx"
    quantization.quantize_static(
        tmp_path / "float.onnx",
        path,
        Batches(samples),
        form,
        per_channel=True,
        reduce_range=True,
        activation_type=activations,
    )
    program, error = compiled(path, {"image": samples["image"][0]}, target)
    assert error < 1e-2
    assert [gemm.format for gemm in gemms_of(program)[1:]] == [Format.INT8] * 6
    between = {buffer for kernel in program.plan.kernels for buffer in kernel.buffers if buffer.home is Home.ARENA}
    assert {buffer.dtype.bytes for buffer in between} == {1}
    assert len(program.launches) == 9  # The products and the two pools.


def test_dynamic_quantising_multiplies_bytes(tmp_path):
    samples, path = token_mlp(tmp_path / "float.onnx"), tmp_path / "model.onnx"
    quantization.quantize_dynamic(tmp_path / "float.onnx", path, reduce_range=True)
    program, error = compiled(path, {"ids": samples["ids"][0]})
    assert error < 1e-2
    assert [gemm.format for gemm in gemms_of(program)] == [Format.INT8] * 3


def n_bits(g, bits=4, zeros=False, **more):
    operands = [g.constant(g.random.integers(256, size=(24, 3, 4 * bits), dtype=np.uint8)), g.normal(24, 3, fan_in=1e4)]
    operands += [g.constant(g.random.integers(256, size=(24, -(-3 * bits // 8)), dtype=np.uint8))] * zeros
    return g.op("MatMulNBits", "x", *operands, domain="com.microsoft", K=96, N=24, bits=bits, block_size=32, **more)


def bnb4(g, kind):
    operands = g.constant(g.random.integers(256, size=24 * 48, dtype=np.uint8)), g.normal(24 * 96 // 64)
    return g.op("MatMulBnb4", "x", *operands, domain="com.microsoft", K=96, N=24, block_size=64, quant_type=kind)


def blocked(g):
    codes = helper.make_tensor("codes", TensorProto.INT4, [24, 96], g.random.integers(-8, 8, 24 * 96))
    g.weights.append(codes)
    return g.op("MatMul", "x", g.op("Transpose", g.op("DequantizeLinear", "codes", g.normal(24, 6), block_size=16)))


def trained(g):
    """Float weights behind a QuantizeLinear, as training with quantisation exports them."""
    parameters = g.constant(np.full(24, 0.03, np.float32)), g.constant(np.zeros(24, np.int8))
    return g.op(
        "MatMul", "x", g.op("DequantizeLinear", g.op("QuantizeLinear", g.normal(96, 24), *parameters), *parameters)
    )


SPELLINGS = {
    "MatMulNBits": (n_bits, 4),
    "with zero points": (lambda g: n_bits(g, zeros=True), 4),
    "of 8 bits": (lambda g: n_bits(g, 8, zeros=True), 8),
    "FP4": (lambda g: bnb4(g, 0), 4),
    "NF4": (lambda g: bnb4(g, 1), 4),
    "blocked": (blocked, 4),
    "trained": (trained, 8),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_weights_stays_packed(tmp_path, name):
    (spell, bits), g, path = SPELLINGS[name], Sketch(), tmp_path / "model.onnx"
    model = onnx.load(g.save(path, {"x": (TensorProto.FLOAT, [2, 96])}, spell(g), 2, opset=21))
    model.opset_import.add(domain="com.microsoft", version=1)
    model.ir_version = 10
    onnx.save(model, path)

    program, error = compiled(path, {"x": g.random.standard_normal((2, 96), np.float32)}, "cpu", Precision.FP32)
    assert error < 1e-6
    (gemm,) = gemms_of(program)
    assert isinstance(gemm.right.layout, Codes)
    assert gemm.right.layout.op.bits == bits


@pytest.mark.parametrize("bits", [4, 8])
def test_a_file_s_leave_to_round_rows_is_taken_and_verifies(tmp_path, bits):
    g, path = Sketch(), tmp_path / "model.onnx"
    model = onnx.load(g.save(path, {"x": (TensorProto.FLOAT, [5, 96])}, n_bits(g, bits, accuracy_level=4), 2))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)

    x = g.random.standard_normal((5, 96), np.float32)
    x[1], x[2, 40] = 0, np.nan
    (exact,) = interpret(import_model(path, Options()).graph, {"x": x}).values()
    (found,) = mlcc.load(mlcc.compile(path, "cpu", tmp_path / "cpu")).run(None, {"x": x})
    np.testing.assert_allclose(found, exact, atol=0.02 * np.nanmax(np.abs(exact)))
    assert np.allclose(found[0], exact[0], rtol=1e-4) != find_backend("cpu").multiplies_byte_blocks
    assert not found[1].any()
    run_mlcc("verify", path, tmp_path / "cpu")


def test_packed_siblings_become_one_product(tmp_path):
    g, path = Sketch(), tmp_path / "model.onnx"
    queries, keys = n_bits(g), n_bits(g)
    model = onnx.load(
        g.save(path, {"x": (TensorProto.FLOAT, [40, 96])}, g.op("MatMul", queries, g.op("Transpose", keys)), 2)
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)

    program, error = compiled(path, {"x": g.random.standard_normal((40, 96), np.float32)}, "cpu", Precision.FP32)
    assert error < 1e-6
    assert [node.shape for node in program.graph.nodes if isinstance(node.op, ops.Unpack)] == [(48, 96)]


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("kind", [TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2])
def test_quantising_to_float8_overflows_as_the_file_says(tmp_path, kind, saturate):
    g, path = Sketch(), tmp_path / "model.onnx"
    g.weights.append(helper.make_tensor("zero", kind, [], [0]))
    parameters = g.constant(np.float32(2)), "zero"
    y = g.op("DequantizeLinear", g.op("QuantizeLinear", "x", *parameters, saturate=saturate), *parameters)
    g.save(path, {"x": (TensorProto.FLOAT, [8])}, y, 1, opset=19)

    feeds = {"x": np.float32([0.3, -17, 900, 928, 1000, -2000, 120000, -1e6])}
    found = interpret(import_model(path, Options()).graph, feeds)[y]
    np.testing.assert_array_equal(found, Reference(path).run(feeds)[y])
