"""`mlcc run`, `mlcc verify` and `mlcc.load` on a build."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import mlcc as package
from mlcc.errors import DeviceError
from mlcc.runtime import has_gpu
from tests.support.commands import ROOT, mlcc, mlcc_json, normal, save_embedder, save_model

FEEDS = {"ids": np.arange(11).reshape(1, 11) * 4, "mask": normal(1, 11)}
EXPECTED = np.tanh(normal(50)[FEEDS["ids"]]) * FEEDS["mask"]


@pytest.fixture
def inputs(tmp_path):
    np.savez(tmp_path / "in.npz", **FEEDS)
    return tmp_path / "in.npz"


@pytest.mark.numerical
def test_run_and_verify_on_given_inputs(model, build, inputs, tmp_path):
    result = mlcc("run", build, "--inputs", inputs, "--outputs", tmp_path / "out.npz")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["scores"], EXPECTED, rtol=1e-5)
    assert "float32[1, 11]" in result.stdout
    assert "passed" in mlcc("verify", model, build, "--inputs", inputs).stdout


def test_with_no_gpu_the_emulator_is_used_and_named(model, build, no_gpu):
    assert "note: using the emulator" in mlcc("run", build).stderr
    result = mlcc("verify", model, build)
    assert "float32[1, 6]" in result.stdout
    assert "1e-04" in result.stdout
    assert "on the emulator" in result.stdout


def test_json_is_what_the_emulator_executed(build):
    assert mlcc_json("run", build, "--emulate") == {"launches": 1, "tensor_core_macs": 0}


def test_a_library_is_never_emulated_from_another_model_s_source(own_build, inputs):
    (own_build / "libother.so").touch()
    result = mlcc("run", own_build / "libother.so", "--emulate", "--inputs", inputs, status=2)
    assert "describes another library" in result.stderr


def test_emulation_needs_the_source(own_build):
    shutil.rmtree(own_build / "src")
    assert "no source to emulate" in mlcc("run", own_build, "--emulate", status=2).stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"idz": FEEDS["ids"]}, "no input named 'idz'"),
        ({"mask": FEEDS["mask"].astype(np.float64)}, "wrong type"),
        ({"mask": normal(1, 12)}, "wrong shape"),
        ({"ids": np.zeros((1, 41), np.int64), "mask": normal(1, 41)}, "40"),
    ],
)
def test_wrong_inputs_are_named(change, words, model, build, tmp_path):
    np.savez(tmp_path / "in.npz", **(FEEDS | change))
    for command in (["run", build, "--outputs", tmp_path / "out.npz"], ["verify", model, build]):
        assert words in mlcc(*command, "--emulate", "--inputs", tmp_path / "in.npz", status=2).stderr
    assert not (tmp_path / "out.npz").exists()


def test_outputs_never_replace_the_inputs(build, inputs):
    assert "would overwrite" in mlcc("run", build, "--inputs", inputs, "--outputs", inputs, status=2).stderr


def test_other_weights_fail_the_check(build, tmp_path):
    result = mlcc("verify", save_embedder(tmp_path / "other.onnx", seed=1), build, "--emulate", status=1)
    assert "FAILED" in result.stdout
    assert "'scores'" in result.stderr


def test_nothing_to_compare_with_is_exit_2(model, build, tmp_path):
    plugin = save_model(tmp_path / "plugin.onnx", "g (float[2] x) => (float[2] y) { y = vendor.Warp(x) }")
    assert "onnxruntime cannot load" in mlcc("verify", plugin, build, status=2).stderr
    other = save_model(tmp_path / "other.onnx", "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    assert "was not compiled from" in mlcc("verify", other, build, status=2).stderr
    np.savez(tmp_path / "in.npz", **(FEEDS | {"ids": FEEDS["ids"] + 99}))
    result = mlcc("verify", model, build, "--emulate", "--inputs", tmp_path / "in.npz", status=2)
    assert "onnxruntime cannot run" in result.stderr


def test_compile_load_recompile_and_load_gives_the_new_model(tmp_path):
    for seed in (0, 1):
        path = save_embedder(tmp_path / "m.onnx", seed)
        folder = package.compile(str(path), output=str(tmp_path / "out"), precision="fp32", dims={"seq": (1, 6, 40)})
        (scores,) = package.load(folder, emulate=True).run(None, FEEDS)
        np.testing.assert_allclose(scores, np.tanh(normal(50, seed=seed)[FEEDS["ids"]]) * FEEDS["mask"], rtol=1e-5)


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_load_never_emulates_unasked(build):
    with pytest.raises(DeviceError, match="emulate=True"):
        package.load(build)


def test_loading_imports_neither_onnx_nor_the_compiler(build):
    script = f"""
import sys, mlcc
from mlcc.errors import DeviceError
try:
    mlcc.load({str(build)!r})
except DeviceError:
    pass
print(*sys.modules)"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    modules = printed.stdout.split()
    assert not {"onnx", "onnxruntime", "click", "rich"} & set(modules)
    ours = {name.split(".")[1] for name in modules if name.startswith("mlcc.")}
    assert ours == {"api", "errors", "runtime"}
