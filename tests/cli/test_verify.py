"""`verify` and `run` notice faults that show only at some values or sizes, and files that are damaged."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from mlcc.verify import outputs
from mlcc.verify.running import RunResult
from tests.support.commands import ROOT, mlcc, save_embedder, save_model


@pytest.fixture(params=["current", "older"])
def folder(request, own_build):
    """An older manifest has no checksum and no domains."""
    if request.param == "older":
        manifest = json.loads((own_build / "manifest.json").read_text())
        del manifest["library_sha256"]
        for port in manifest["inputs"]:
            port.pop("domain", None)
        (own_build / "manifest.json").write_text(json.dumps(manifest))
    return own_build


@pytest.fixture(scope="module")
def other_build(model, tmp_path_factory):
    """The same name and kernels, with other weights."""
    path = save_embedder(tmp_path_factory.mktemp("other") / model.name, seed=1)
    mlcc("compile", path, "-o", path.parent / "out", "--precision", "fp32", "--dim", "seq=1:6:40")
    return path.parent / "out"


def library_in(folder):
    return next(folder.glob("lib*.so"))


def refusals(model, folder):
    return [mlcc(*command, "--emulate", status=2).stderr for command in (["run", folder], ["verify", model, folder])]


def test_seeded_inputs_are_tried_at_three_sizes_with_advice(model, folder):
    result = mlcc("verify", model, folder, "--emulate")
    assert "ok at seq=1\nok at seq=5\n" in result.stdout
    assert "real ones are a better test" in result.stderr


@pytest.mark.parametrize(
    ("is_wrong", "where"),
    [
        (lambda feeds: feeds["ids"].max() == 49, "seq=6"),
        (lambda feeds: not feeds["mask"].all(), "seq=6"),
        (lambda feeds: feeds["ids"].size == 1, "seq=1"),
        (lambda feeds: feeds["ids"].size in (3, 5, 7), "seq=5"),
    ],
)
def test_a_fault_that_shows_only_on_some_inputs_is_found(is_wrong, where, model, build, monkeypatch):
    def run_with_a_fault(loaded, feeds, manifest):
        (scores,) = loaded.run(None, feeds)
        return RunResult({"scores": scores + np.float32(is_wrong(feeds))}, {})

    monkeypatch.setattr(outputs, "run_model", run_with_a_fault)
    assert f"at {where})" in mlcc("verify", model, build, "--emulate", status=1).stderr


def test_a_size_that_onnxruntime_refuses_is_skipped(build, tmp_path):
    text = """g (int64[batch, seq] ids, float[batch, seq] mask) => (float[batch, seq] scores) <int64[1] at = {2}> {
        picked = Gather(table, ids)  squashed = Tanh(picked)  scores = Mul(squashed, mask)
        third = Gather<axis = 1>(mask, at)
    }"""
    table = np.random.default_rng(0).standard_normal(50).astype(np.float32)
    result = mlcc("verify", save_model(tmp_path / "m.onnx", text, table=table), build, "--emulate")
    assert "skipping seq=1, which onnxruntime refuses" in result.stderr
    assert "ok at seq=5" in result.stdout


@pytest.mark.parametrize("kept", [0, 40, 5000, -1])
def test_a_truncated_library_is_refused(kept, model, folder):
    library = library_in(folder)
    library.write_bytes(library.read_bytes()[:kept])
    assert all("cut short" in message for message in refusals(model, folder))


def test_another_build_s_library_is_refused(model, folder, other_build):
    shutil.copy(library_in(other_build), library_in(folder))
    assert all("belongs to another build" in message for message in refusals(model, folder))


def test_short_altered_or_foreign_weights_are_refused(model, folder, other_build):
    weights = folder / "src/weights.bin"
    whole = weights.read_bytes()
    damaged = {
        "cut short": whole[:100],
        "one of them is damaged": bytes(8) + whole[8:],
        "another build": (other_build / "src/weights.bin").read_bytes(),
    }
    for cause, content in damaged.items():
        weights.write_bytes(content)
        assert all(cause in message for message in refusals(model, folder))


def test_loading_a_library_that_was_truncated_under_the_process_is_an_error(own_build):
    script = f"""
import contextlib, os, mlcc, mlcc.errors
path = {str(library_in(own_build))!r}
with contextlib.suppress(mlcc.errors.DeviceError):
    model = mlcc.load(path)
os.truncate(path, 5000)
try:
    mlcc.load(path)
except mlcc.errors.InputError as error:
    print(error, flush=True)
os._exit(0)"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "cut short" in result.stdout
