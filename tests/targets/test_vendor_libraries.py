"""`--library`: OpenBLAS's products, and cuBLASLt's."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mlcc as package
from mlcc.ir import Builder, DType, interpret
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.library import write_library
from mlcc.options import Options, Precision
from mlcc.plan.kernels import Home
from mlcc.runtime import Model
from mlcc.targets.backend import find_backend
from mlcc.targets.cuda.toolchain.tools import find_toolchain
from tests.support.backends import lower_for
from tests.support.commands import ROOT, mlcc, mlcc_json, normal, save_model
from tests.support.execution import relative_error

ROWS = ix.size("rows", 0, 40, 80)


def gelu(x):
    return x * 0.5 * (1 + sc.call("tanh", 0.7978845608 * (x + 0.044715 * x * x * x)))


def products(rows=ROWS, activations=(lambda x: x, lambda x: sc.call("maximum", x, 0), gelu)):
    """By weights with each activation, and of batches of inputs that are transposed or not."""
    b, outputs = Builder(), {}
    for number, activation in enumerate(activations):
        product = b.matmul(
            b.input(f"x{number}", DType.FLOAT32, (rows, 32)), b.constant(normal(32, 24, seed=number, scale=0.2))
        )
        bias = b.constant(normal(1, 24, seed=number))
        outputs[f"y{number}"] = b.map(lambda x, shift, f=activation: f(x + shift), product, bias)
    left, right = b.input("left", DType.FLOAT32, (3, 24, 40)), b.input("right", DType.FLOAT32, (3, 24, 32))
    outputs["z"] = b.matmul(b.move_axis(left, 1, 2), right)
    return b.finish(outputs)


def feeds_of(graph, rows):
    return {
        name: normal(*(ix.concrete(x, {"rows": rows}) for x in node.shape), seed=len(name))
        for name, node in graph.inputs.items()
    }


def offloaded(graph, target, library, precision):
    backend = find_backend(target).with_libraries([library])

    def choose(_, schedules):
        return next((schedule for schedule in schedules if schedule.template == library), schedules[0])

    return lower_for(graph, Options(precision, level=1), backend, choose=choose), backend


def count(program, template):
    return sum(launch.usual.schedule.template == template for launch in program.launches)


def check(model, graph, bound):
    for rows in (40, 0, 7, 80):
        feeds = feeds_of(graph, rows)
        for found, expected in zip(model.run(None, feeds), interpret(graph, feeds).values(), strict=True):
            assert found.shape == expected.shape and (not found.size or relative_error(found, expected) < bound)


def test_openblas_products_are_right_and_the_manifest_names_it(tmp_path):
    graph = products()
    program, backend = offloaded(graph, "cpu", "blas", Precision.FP32)
    manifest = write_library(tmp_path, "m", program, backend, {})
    assert count(program, "blas") == 4
    assert manifest["libraries"] == ["blas"] and "openblas" in manifest["needs"]["libraries"][0]
    check(package.load(tmp_path), graph, 1e-5)


@pytest.mark.slow
def test_only_a_measurement_brings_a_library_in(tmp_path):
    model = save_model(
        tmp_path / "m.onnx", "m (float[64, 64] x) => (float[64, 64] y) { y = MatMul(x, w) }", w=normal(64, 64)
    )
    folder = package.compile(model, "cpu", tmp_path / "build", libraries=["blas"])
    assert (
        mlcc_json("inspect", folder)["needs"]["libraries"] == []
        and b"openblas" not in (folder / "libm.so").read_bytes()
    )
    assert "unknown library" in mlcc("compile", model, "--library", "mkl", status=2).stderr

    mlcc("tune", model, "-t", "cpu", "--library", "blas", "--budget", "8", "--records", tmp_path / "r.jsonl")
    assert '"template":"blas"' in (tmp_path / "r.jsonl").read_text()


@pytest.mark.parametrize("precision", [Precision.TF32, Precision.FP16])
def test_launches_around_cublas_on_the_emulator(tmp_path, precision):
    graph = products()
    program, backend = offloaded(graph, "sm_90", "cublas", precision)
    assert count(program, "cublas") == 4
    assert write_library(tmp_path, "m", program, backend, {}, link=False)["libraries"] == ["cublas"]
    check(Model(backend.build_emulated(tmp_path, strict=True), folder=tmp_path, strict=True), graph, 3e-3)


def test_cublas_takes_no_other_epilogue():
    others = lambda x: sc.call("minimum", sc.call("maximum", x, 0), 6), lambda x: x * sc.call("sigmoid", x)
    assert count(offloaded(products(40, others), "sm_90", "cublas", Precision.TF32)[0], "cublas") == 1


@pytest.mark.slow
def test_the_calls_suit_the_real_header_and_compute_the_products(tmp_path):
    """The stand-in for the library is compiled against NVIDIA's header, and does on the host what that describes."""
    homes = [Path(home, "cu13") for home in importlib.util.find_spec("nvidia").submodule_search_locations]
    if not (home := next((home for home in homes if (home / "include/cublasLt.h").exists()), None)):
        pytest.skip("it needs mlcc[cublas]")
    runtimes = ROOT / "targets/cuda/runtime", ROOT / "targets/host/runtime"
    sources = ROOT / "tests/support/cublas_on_host.cpp", runtimes[0] / "cublas.cpp", runtimes[1] / "failure.cpp"
    includes = [f"-iquote{folder}" for folder in runtimes] + [f"-I{home}/include", *find_toolchain().include_flags]
    naming = "-Wl,-soname=libcublasLt.so.13", "-o", tmp_path / "host.so"
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", *includes, *sources, *naming], check=True)
    stand_in = ctypes.CDLL(str(tmp_path / "host.so"))

    graph = products(40)
    program, _ = offloaded(graph, "sm_90", "cublas", Precision.TF32)
    feeds, plan = feeds_of(graph, 40), program.plan
    expected = interpret(graph, feeds)
    memory = {port.buffer: feeds[port.name] for port in plan.inputs}
    memory |= {port.buffer: np.zeros_like(expected[port.name]) for port in plan.outputs}
    for launch in program.launches:
        arrays = [np.ascontiguousarray(x.array if x.home is Home.WEIGHT else memory[x]) for x in launch.kernel.buffers]
        numbers, addresses = np.array(launch.usual.code.product), np.array([x.ctypes.data for x in arrays])
        assert stand_in.multiply(numbers.ctypes, len(numbers), addresses.ctypes, len(addresses)) == 0
    assert all(relative_error(memory[port.buffer], expected[port.name]) < 1e-5 for port in plan.outputs)
