"""One library for several targets, and for old systems."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mlcc as package
from mlcc.errors import DeviceError, InputError
from mlcc.runtime import has_gpu
from mlcc.targets.cpu.levels import find_level
from tests.support.commands import ROOT, mlcc, mlcc_json, normal, save_model

TEXT = "m (float[rows, 64] x) => (float[rows, 48] y) { a = MatMul(x, w) b = Add(a, bias) y = Relu(b) }"
WEIGHTS = {"w": normal(64, 48), "bias": normal(48)}
X = normal(20, 64, seed=3)
Y = np.maximum(X @ WEIGHTS["w"] + WEIGHTS["bias"], 0)
CPU = find_level("cpu").name
without_gpu = pytest.mark.skipif(has_gpu(), reason="it is about a machine with no driver")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("fleet") / "model.onnx", TEXT, **WEIGHTS)


@pytest.fixture(scope="module")
def fleet(model):
    mlcc("compile", model, "-t", "cpu, sm_75,sm_90,sm_80", "--dim", "rows=20", "-o", model.parent / "build")
    return model.parent / "build"


def test_each_target_verifies(model, fleet):
    assert re.findall(r"^(\S+):\n(?:.*\n)*?passed", mlcc("verify", model, fleet).stdout, re.MULTILINE) == [
        "sm_90",
        "sm_80",
        "sm_75",
        CPU,
    ]


@without_gpu
def test_with_no_driver_the_library_alone_runs_on_the_cpu(fleet, tmp_path):
    with package.load(shutil.copy(fleet / "libmodel.so", tmp_path)) as loaded:
        assert loaded.target == CPU and loaded.is_for_cpu
        np.testing.assert_allclose(loaded.run(None, {"x": X})[0], Y, atol=1e-4)
        assert len(loaded.profile({"x": X}, seconds=0.01)) == 1
        with pytest.raises(InputError, match="'x'"):
            loaded.run(None, {"x": X[:3]})
    assert mlcc_json("bench", fleet, "--iterations", "2")["target"] == CPU
    assert f"{CPU} is used" in mlcc("run", fleet).stderr


@without_gpu
def test_the_caller_may_choose(fleet, monkeypatch):
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        package.load(fleet, target="gpu")
    with pytest.raises(InputError, match="no target 'sm_86'"):
        package.load(fleet, target="sm_86")
    assert package.load(fleet, emulate=True, target="sm_80").target == "sm_80"
    assert mlcc_json("inspect", fleet, "-t", "sm_75")["kernels"][0]["template"] == "fma"

    monkeypatch.setenv("MLCC_TARGET", "sm_80")
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        package.load(fleet)
    assert package.load(fleet, target="cpu").target == CPU


def test_weights_that_are_packed_alike_are_stored_once(fleet):
    manifest = mlcc_json("inspect", fleet)
    each = [target["memory"]["weights_bytes"] for target in manifest["targets"]]
    assert max(each) < 2 * WEIGHTS["w"].nbytes and manifest["weights"]["bytes"] < sum(each)


def test_inspect_lists_what_a_deployment_needs(fleet):
    text = mlcc("inspect", fleet).stdout
    assert all(words in text for words in ("glibc 2.", "sm_90, sm_80, sm_75, with driver 580", CPU, "libmodel.so"))


def test_a_library_needs_at_most_glibc_2_28_and_no_libstdcxx(fleet):
    listing = subprocess.run(["readelf", "-dVW", fleet / "libmodel.so"], capture_output=True, text=True, check=True)
    minors = [int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", listing.stdout)]
    assert max(minors) <= 28 and mlcc_json("inspect", fleet)["needs"]["glibc"] == f"2.{max(minors)}"
    assert not re.search("libstdc|libgcc|GLIBCXX|GLIBC_ABI", listing.stdout)


@pytest.mark.skipif(CPU != "x86-64-v4", reason="it takes a processor with two levels")
def test_several_levels_of_cpu(model, tmp_path):
    folder = package.compile(model, ["x86-64-v3", "x86-64-v4"], tmp_path / "build", dims={"rows": 20})
    best, lower = package.load(folder), package.load(folder, target="x86-64-v3")
    assert (best.target, lower.target) == ("x86-64-v4", "x86-64-v3")
    np.testing.assert_allclose(lower.run(None, {"x": X})[0], Y, atol=1e-4)
    with pytest.raises(InputError, match="two kinds of host"):
        package.compile(model, "x86-64-v3,aarch64", tmp_path / "build")


def test_state_goes_through_to_the_chosen_target(tmp_path):
    text = "m (float[4] x, float[4] old) => (float[4] y, float[4] new) { new = Add(old, x) y = Neg(new) }"
    model, ones = save_model(tmp_path / "m.onnx", text), {"x": np.ones(4, np.float32)}
    loaded = package.load(package.compile(model, "sm_80,cpu", tmp_path / "build", state="old=new"), target="cpu")
    first, second = loaded.context(), loaded.context()
    first.run(None, ones)
    second.state.copy_from(first.state)
    assert second.run(None, ones)[0].tolist() == [-2] * 4


@pytest.mark.parametrize(("precision", "template"), [("fp16", "mma"), ("bf16", "fma")])
def test_turing_multiplies_what_it_can(model, tmp_path, precision, template):
    folder = package.compile(model, "sm_75", tmp_path / "build", precision, dims={"rows": 20})
    assert mlcc_json("inspect", folder)["kernels"][-1]["template"] == template
    mlcc("verify", model, folder)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("MLCC_TEST_SYSROOT"), reason="MLCC_TEST_SYSROOT names no glibc 2.28")
def test_the_c_sample_runs_on_glibc_2_28(fleet, tmp_path):
    """micromamba create -p DIR -c conda-forge sysroot_linux-64=2.28 leaves one in DIR/*/sysroot."""
    root = Path(os.environ["MLCC_TEST_SYSROOT"])
    libraries = f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", f"-Wl,-rpath-link={root}/lib64"
    command = [
        "gcc",
        f"--sysroot={root}",
        *libraries,
        ROOT / "samples/c/run_model.c",
        f"-I{fleet}",
        f"-L{fleet}",
        "-lmodel",
    ]
    subprocess.run([*command, "-o", tmp_path / "main"], check=True)

    loader = root / "lib64/ld-linux-x86-64.so.2", "--library-path", f"{root}/lib64:{fleet}"
    settings = {"LD_BIND_NOW": "1", "LD_DEBUG": "libs", "MLCC_THREADS": "2"}
    ran = subprocess.run([*loader, tmp_path / "main"], env=settings, capture_output=True, text=True, check=True)
    assert f"calling init: {root}/lib64/libc.so.6" in ran.stderr and ran.stdout
    assert (root / "lib64/libc.so.6").resolve().name == "libc-2.28.so"
