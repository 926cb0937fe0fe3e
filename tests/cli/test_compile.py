"""`mlcc compile`, and `mlcc inspect` on what it writes."""

import json
import shutil
from pathlib import Path

import onnx

from tests.support.commands import mlcc, mlcc_json


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_defaults_streams_and_identical_bytes_elsewhere(model, build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model, tmp_path)
    target = mlcc_json("inspect", build)["target"]
    result = mlcc("compile", model.name, "--dim", "seq=1:6:40", "--precision", "FP32", "-t", target)
    assert result.stdout.startswith("build/model_2_embed_v1/libmodel_2_embed_v1.so: ")
    assert result.stdout.count("\n") == 1
    assert "note: the batch dimension 'batch' is taken as 1" in result.stderr
    assert "linking" in result.stderr
    files = contents(Path("build/model_2_embed_v1"))
    assert {"libmodel_2_embed_v1.so", "model_2_embed_v1.h", "manifest.json", "src/model.cpp"} <= set(files)
    assert files == contents(build)


def test_the_depfile_lists_external_data(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    onnx.save(onnx.load(model), "models/a b.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    mlcc("compile", "models/a b.onnx", "-o", "out/", "--name", "net", "--shape", "ids=1,6", "--depfile", "out/net.d")
    product, _, sources = Path("out/net.d").read_text().splitlines()[0].partition(": ")
    assert product == "out/libnet.so"
    assert sources.startswith("models/a\\ b.onnx ")
    assert Path(sources.split()[-1]).samefile("models/w.data")


def test_native_needs_a_gpu(model, no_gpu):
    assert "no NVIDIA driver" in mlcc("compile", model, "-t", "native", status=3).stderr


def test_the_manifest_is_what_inspect_prints(build):
    found = mlcc_json("inspect", build)
    assert found == json.loads((build / "manifest.json").read_text())
    assert {"format", "target", "precision", "inputs", "outputs", "passes", "rewrites", "launches"} <= set(found)
    assert set(found["memory"]) >= {"weights_bytes", "arena_bytes", "peak_live_bytes"}
    (kernel,) = found["kernels"]
    assert {"name", "template", "schedule", "time_us", "time_source"} <= set(kernel)
    assert kernel["nodes"] == ["picked", "squashed", "scores"]
    assert kernel["registers"] > 0
    tables = mlcc("inspect", build).stdout
    assert all(words in tables for words in ("int64[1, seq]", "1 to 40, usually 6", "picked, squashed, scores"))


def test_a_build_needs_no_model_to_show_its_ir_and_page(model, own_build, tmp_path):
    flags = ["--precision", "fp32", "--dim", "seq=1:6:40"]
    assert mlcc("inspect", own_build, "--ir", "all").stdout == mlcc("inspect", model, *flags, "--ir", "all").stdout
    mlcc("inspect", next(own_build.glob("*.so")), "--html", tmp_path / "new" / "report.html")
    assert "squashed" in (tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    (own_build / "trace.json.xz").write_bytes(b"cut short")
    assert "compile the model again" in mlcc("inspect", own_build, "--ir", status=2).stderr
