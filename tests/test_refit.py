"""`mlcc refit` gives what a fresh compile would, or refuses and changes nothing."""

import subprocess

import numpy as np
import pytest

import mlcc as package
from mlcc.errors import InputError
from mlcc.passes.search import rounds
from mlcc.schedules import selection
from tests.support.commands import ROOT, mlcc, mlcc_json, normal, save_model

NETWORK = """net (float[1, 8, 10, 10] x) => (float[1, 16] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, filters, bias)
    n = BatchNormalization(c, gain, shift, mean, variance)
    r = Relu(n)
    p = ReduceMean<keepdims = 0>(r, axes)
    a = MatMul(p, first)
    b = Mul(a, layer_scale)
    t = Tanh(b)
    d = MatMul(t, second)
    e = Sigmoid(d)
    y = Mul(e, temperature)
}"""
FEEDS = {"x": normal(1, 8, 10, 10, seed=99)}
ZEROS, ONES = np.zeros(16, np.float32), np.ones(16, np.float32)
UNTRAINED = {
    "bias": ZEROS, "shift": ZEROS, "mean": ZEROS, "gain": ONES, "variance": ONES, "layer_scale": ONES,
    "first": normal(16, 16), "second": normal(16, 16), "temperature": np.float32(1),
}  # fmt: skip


def checkpoint(path, seed, text=NETWORK, **given):
    shapes = {"filters": (16, 8, 3, 3), "first": (16, 16), "second": (16, 16)}
    shapes |= dict.fromkeys(("bias", "gain", "shift", "mean", "layer_scale"), (16,))
    weights = {name: normal(*shape, seed=100 * seed + n, scale=0.3) for n, (name, shape) in enumerate(shapes.items())}
    others = {"variance": 1 + normal(16, seed=seed) ** 2, "axes": np.array([2, 3]), "temperature": np.float32(1.5)}
    return save_model(path, text, **(weights | others | given))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def result(folder, **keywords):
    with package.load(folder, **keywords) as model:
        return model.run(None, FEEDS)[0]


@pytest.fixture
def no_tools_or_search(monkeypatch):
    def forbid():
        for module, name in ((subprocess, "run"), (rounds, "_GraphSearch"), (selection, "ranked")):
            monkeypatch.setattr(module, name, None)
        return monkeypatch.undo

    return forbid


@pytest.mark.parametrize(("target", "most_embedded"), [("cpu", 1 << 30), ("cpu", 0), ("sm_80,cpu", 1 << 30)])
def test_the_library_is_that_of_a_fresh_compile(tmp_path, no_tools_or_search, target, most_embedded):
    old, new = checkpoint(tmp_path / "old.onnx", 1), checkpoint(tmp_path / "new.onnx", 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlcc.targets.host.library.MOST_EMBEDDED_BYTES", most_embedded)
        build, fresh = (package.compile(x, target, tmp_path / x.stem, name="net") for x in (old, new))
        serving, before = package.load(build), result(build)

        allow = no_tools_or_search()
        assert package.refit(build, new) == build
        allow()
    found, wanted = contents(build), contents(fresh)
    assert found.keys() == wanted.keys()
    assert all(name.endswith((".xz", ".json")) for name in wanted if found[name] != wanted[name])
    mlcc("verify", new, build, "-t", "cpu")
    assert np.array_equal(serving.run(None, FEEDS)[0], before) and not np.array_equal(result(build), before)


def test_the_searchs_rewrites_are_made_again(tmp_path, no_tools_or_search):
    text = "m (float[64, 256] x) => (float[64, 256] y) { a = MatMul(x, first) y = MatMul(a, second) }"
    old, new = (
        save_model(
            tmp_path / f"{seed}.onnx", text, first=normal(256, 512, seed=seed), second=normal(512, 256, seed=seed)
        )
        for seed in (1, 2)
    )
    build = package.compile(old, "cpu", tmp_path / "build")
    assert any(rewrite["gain_us"] for rewrite in mlcc_json("inspect", build)["rewrites"])
    allow = no_tools_or_search()
    package.refit(build, new)
    allow()
    mlcc("verify", new, build)


def test_one_library_runs_old_and_new_weights_side_by_side(tmp_path):
    old, new = checkpoint(tmp_path / "old.onnx", 1), checkpoint(tmp_path / "new.onnx", 2)
    build = package.compile(old, "cpu", tmp_path / "build")
    before = contents(build)
    mlcc("refit", build, new, "-o", tmp_path / "next")
    assert contents(build) == before
    assert np.array_equal(result(build, weights=tmp_path / "next"), result(tmp_path / "next"))

    other = package.compile(old, "cpu", tmp_path / "other", level=0)
    with pytest.raises(InputError, match="belongs to another build"):
        result(build, weights=other)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"bias": ZEROS, "shift": ZEROS, "mean": ZEROS}, {}, "'bias' was all 0.0, and is now varied"),
        (
            {"first": normal(16, 16), "second": normal(16, 16), "layer_scale": ONES},
            {"layer_scale": ONES},
            "'second' is no longer equal to 'first'",
        ),
        (
            {"first": np.tile(normal(16), (16, 1))},
            {"first": normal(16, 16), "temperature": np.float32(2)},
            "'first' was the same along axis 0",
        ),
        ({}, {"temperature": np.float32(2)}, "'temperature' was 1.5, and is now 2.0"),
        ({}, {"first": normal(16, 1)}, "'first' was float32[16, 16], and is now float32[16, 1]"),
        ({}, {"text": NETWORK.replace("Tanh", "Erf")}, "Erf 't' has changed"),
    ],
)
def test_a_refusal_names_the_tensor_and_changes_nothing(tmp_path, before, after, message):
    build = package.compile(checkpoint(tmp_path / "old.onnx", 1, **before), "cpu", tmp_path / "build")
    saved = contents(build)
    assert message in mlcc("refit", build, checkpoint(tmp_path / "new.onnx", 2, **after), status=2).stderr
    assert contents(build) == saved and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("flags", [("-t", "cpu"), ("-t", "sm_90", "--precision", "fp16")])
def test_a_refittable_build_assumes_nothing(tmp_path, flags):
    untrained, trained = checkpoint(tmp_path / "old.onnx", 1, **UNTRAINED), checkpoint(tmp_path / "new.onnx", 2)
    mlcc("compile", untrained, *flags, "--refittable", "-o", tmp_path / "build")
    for model in (trained, untrained):
        mlcc("refit", tmp_path / "build", model)
        mlcc("verify", model, tmp_path / "build")


def test_an_earlier_releases_build_is_refused(tmp_path):
    build = ROOT / "tests" / "compatibility" / "1569b02" / "block"
    assert "compile the model again" in mlcc("refit", build, checkpoint(tmp_path / "new.onnx", 1), status=2).stderr
