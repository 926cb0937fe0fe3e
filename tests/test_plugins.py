"""Operators from plugins: as they compile and verify, and as they fail."""

import json
import re
import runpy
import sys

import numpy as np
import pytest

import mlcc as package
from tests.support.commands import ROOT, mlcc, mlcc_json, normal, save_model

SAMPLE = ROOT / "samples" / "custom_operator"
HEAD = "import numpy as np\nfrom pathlib import Path\nfrom mlcc import plugin\n"
SCALE = """
SCALE = plugin.Kernel(
    "vendor", "Scale", shape=lambda x, y, by: x, reference=lambda x, y, by: x * by + y,
    launch=lambda x, y, by: plugin.Launch(x.shape[0], (x.shape[1], by), threads=32, shared_bytes=128),
    cpp=Path(__file__).with_name("scale.cpp"), cuda=Path(__file__).with_name("scale.cu"),
)
"""
SCALE_CPP = """void run(const float* x, const float* y, float* z, int width, float by, int block) {
  for (int i = block * width; i < (block + 1) * width; ++i) z[i] = x[i] * by + y[i];
}"""
SCALE_CU = """__device__ void run(const float* x, const float* y, float* z, int width, float by, int block) {
  float* row = shared_memory<float>();
  const int column = threadIdx.x, at = block * width + column;
  if (column < width) row[width - 1 - column] = x[at];
  __syncthreads();
  if (column < width) z[at] = row[width - 1 - column] * by + y[at];
}"""
ONE_NODE = "m (float[2, 8] x) => (float[2, 8] y) { y = vendor.%s }"


@pytest.fixture
def write_plugin(tmp_path):
    def write(text, cpp=SCALE_CPP):
        (tmp_path / "scale.cpp").write_text(cpp)
        (tmp_path / "scale.cu").write_text(SCALE_CU)
        (tmp_path / "own.py").write_text(HEAD + text)
        return tmp_path / "own.py"

    return write


@pytest.fixture
def sample_model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "model.onnx")])
    runpy.run_path(str(SAMPLE / "make_model.py"))
    return tmp_path / "model.onnx"


def test_the_sample_verifies_on_both_targets(sample_model, tmp_path):
    named, folder = ("--plugin", SAMPLE / "plugin.py"), tmp_path / "build"
    flags = "-t", "sm_90,cpu", "--dim", "batch=1:20:40", "--depfile", tmp_path / "d", "-O1"
    mlcc("compile", sample_model, *named, *flags, "-o", folder)
    assert mlcc("verify", sample_model, folder, *named).stdout.count("passed") == 2

    kernels = mlcc_json("inspect", folder)["kernels"]
    assert [kernel["template"] == "custom" for kernel in kernels] == [False, True, False]  # Snake is an epilogue.
    assert all(name in (tmp_path / "d").read_text() for name in ("plugin.py", "median.cu", "median.cpp"))
    assert "--plugin" in mlcc("verify", sample_model, folder, status=2).stderr


def test_an_unsupported_operator_points_to_plugins(sample_model):
    assert "--plugin" in mlcc("compile", sample_model, "--dim", "batch=1", status=2).stderr
    assert not mlcc_json("inspect", sample_model, "--dim", "batch=1", "--plugin", SAMPLE / "plugin.py")["unsupported"]


@pytest.mark.parametrize("flags", [("-t", "cpu"), ("-t", "sm_80", "--precision", "fp16", "-O1")])
def test_a_kernel_among_views_constants_and_repeated_outputs(tmp_path, write_plugin, flags):
    text = """m (float[8, 24] x) => (float[24, 8] a, float[24, 8] b, float[48, 8] c, float[24, 8] d) {
        p = MatMul(x, w)
        t = Transpose(p)
        a = vendor.Scale<by = 0.5>(t, t)
        b = vendor.Scale<by = 0.5>(t, t)
        folded = vendor.Scale<by = 3.0>(k, k)
        other = vendor.Scale<by = 2.0>(a, folded)
        c = Concat<axis = 0>(other, t)
        d = Relu(other)
    }"""
    model = save_model(tmp_path / "m.onnx", text, w=normal(24, 24), k=normal(24, 8))
    named = "--plugin", write_plugin(SCALE)
    mlcc("compile", model, *named, *flags, "-o", tmp_path / "build")
    mlcc("verify", model, tmp_path / "build", *named, "--per-kernel")


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_a_kernel_of_halves(tmp_path, write_plugin, target):
    run = """template <class T> %s void run(const T* x, const T* y, T* z, int width, float by, int block) {
      for (int i = block * width; i < (block + 1) * width; ++i)
        if (%s) z[i] = from_float<T>(to_float(x[i]) * by + to_float(y[i]));
    }"""
    own = write_plugin(SCALE, run % ("", "true"))
    (tmp_path / "scale.cu").write_text(run % ("__device__", "i % 32 == threadIdx.x"))
    model = save_model(tmp_path / "m.onnx", ONE_NODE.replace("float", "float16") % "Scale<by = 2.0>(x, x)")
    mlcc("verify", model, package.compile(model, target, tmp_path / "build", plugins=own), "--plugin", own)


def test_a_composite_of_several_results_and_an_absent_input(tmp_path, write_plugin):
    own = write_plugin("""
@plugin.composite("vendor", "Gate")
def gate(op, x, shift=None, mode="soft", sizes=(1, 1)):
    left, right = op.Split(x if shift is None else x + shift, list(sizes), axis=1, outputs=2)
    weight = op.Sigmoid(right) if mode == "soft" else op.Where(right > 0, right, 0)
    return 2 * left * op.ReduceMean(weight, [1]), -left @ np.eye(3)
""")
    text = """m (float[2, 8] x) => (float[2, 3] y, float[2, 3] z) {
        y, z = vendor.Gate<mode = "hard", sizes = [3, 5]>(x)
    }"""
    model, x = save_model(tmp_path / "m.onnx", text), normal(2, 8)
    folder = package.compile(model, "cpu", tmp_path / "build", plugins=own)
    y, z = package.load(folder).run(None, {"x": x})
    np.testing.assert_allclose(y, 2 * x[:, :3] * np.maximum(x[:, 3:], 0).mean(1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(z, -x[:, :3], rtol=1e-5)
    mlcc("verify", model, folder, "--plugin", own)


def test_verify_holds_a_kernel_to_its_reference(tmp_path, write_plugin):
    model, own = (
        save_model(tmp_path / "m.onnx", ONE_NODE % "Scale<by = 2.0>(x, x)"),
        write_plugin(SCALE, SCALE_CPP.replace("+ y", "- y")),
    )
    folder = package.compile(model, "cpu", tmp_path / "build", plugins=[own])
    mlcc("verify", model, folder, "--plugin", own, status=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def broken(:", r"failed to load.*SyntaxError"),
        ("import sys; sys.exit(1)", r"failed to load.*SystemExit"),
        ("", r"defines no operator"),
        ("R = plugin.composite('', 'Relu')(abs)", r"redefines Relu"),
        (SCALE.replace("by: x,", "by: x.nothing,"), r"the shape rule of vendor.Scale.*AttributeError.*own.py, line 6"),
        (SCALE.replace("threads=32", "threads=2000"), r"the launch of vendor.Scale.*1 to 1024 threads"),
        (SCALE.replace("scale.cpp", "lost.cpp"), r"the source of vendor.Scale.*lost.cpp"),
        (SCALE.replace("cpp=Path", "cpp=None and Path"), r"vendor.Scale has no kernel for this target"),
        ("S = plugin.composite('vendor', 'Scale')(lambda op, x, y, by: op.Nothing(x))", r"no operator Nothing"),
        ("S = plugin.composite('vendor', 'Scale')(lambda op, x, y, by: x if x > y else y)", r"op.Where"),
        ("S = plugin.composite('vendor', 'Scale')(lambda op, x, y, by: x @ y)", r"definition by the plugin"),
        ("S = plugin.composite('vendor', 'Scale')(lambda op, x, y: x)", r"unexpected keyword argument 'by'"),
    ],
)
def test_a_plugins_faults_are_its_own(tmp_path, write_plugin, text, message):
    model = save_model(tmp_path / "m.onnx", ONE_NODE % "Scale<by = 2.0>(x, x)")
    result = mlcc("compile", model, "-t", "cpu", "--plugin", write_plugin(text), "-o", tmp_path / "build", status=2)
    assert re.search(message, result.stderr, re.DOTALL) and "internal" not in result.stderr


def test_a_compilers_message_has_the_plugins_file_and_line(tmp_path, write_plugin):
    model = save_model(tmp_path / "m.onnx", ONE_NODE % "Scale<by = 2.0>(x, x)")
    own = write_plugin(SCALE, "#include <cmath>\n" + SCALE_CPP.replace("y[i]", "lost"))
    assert "scale.cpp:3:" in mlcc("compile", model, "-t", "cpu", "--plugin", own, "-o", tmp_path / "b", status=3).stderr


def test_a_manifest_cannot_have_a_plugin_run(tmp_path, write_plugin):
    model = save_model(tmp_path / "m.onnx", "m (float[2] x) => (float[2] y) { y = Relu(x) }")
    manifest = package.compile(model, "cpu", tmp_path / "build") / "manifest.json"
    content = json.loads(manifest.read_text())
    content["flags"]["plugins"] = [str(write_plugin("Path(__file__).with_name('ran').touch()"))]
    manifest.write_text(json.dumps(content))
    mlcc("verify", model, manifest.parent)
    mlcc("refit", manifest.parent, model)
    assert not (tmp_path / "ran").exists()


def test_an_installed_plugin_runs_only_when_an_operator_is_missing(tmp_path, write_plugin, monkeypatch):
    write_plugin(SCALE)
    (tmp_path / "own-1.dist-info").mkdir()
    (tmp_path / "own-1.dist-info" / "METADATA").write_text("Name: own\nVersion: 1\n")
    (tmp_path / "own-1.dist-info" / "entry_points.txt").write_text("[mlcc.plugins]\nown = own\n")
    monkeypatch.syspath_prepend(tmp_path)

    mlcc("inspect", save_model(tmp_path / "plain.onnx", "m (float[2] x) => (float[2] y) { y = Relu(x) }"))
    assert "own" not in sys.modules
    model = save_model(tmp_path / "m.onnx", ONE_NODE % "Scale<by = 2.0>(x, x)")
    mlcc("verify", model, package.compile(model, "cpu", tmp_path / "build"))
    del sys.modules["own"]


@pytest.mark.slow
def test_tuning_passes_a_kernel_by(sample_model, tmp_path):
    flags = "-t", "cpu", "--dim", "batch=4", "--plugin", SAMPLE / "plugin.py", "--records", tmp_path / "r.jsonl"
    mlcc("tune", sample_model, *flags, "--budget", "6")
    assert {json.loads(line)["template"] for line in (tmp_path / "r.jsonl").read_text().splitlines()} == {"gemm"}
