"""Whole models whose sizes vary or depend on data. One build of each serves every size."""

import shlex
import subprocess
import sys
import wave

import numpy as np
import onnx
import pytest

import mlcc as package
from mlcc.files import write_arrays
from mlcc.runtime import has_gpu
from mlcc.verify.reference import Reference
from tests.models.test_models import models_folder
from tests.support.commands import ROOT, mlcc
from tests.support.execution import relative_error

pytestmark = pytest.mark.models

FLAGS = {
    "piper": "--dim batch_size=1 --dim phonemes=8:64:256 --bound 1024",
    "kokoro": "--dim sequence_length=4:64:256 --bound 1024",
    "detr": "--dim height=128:480:800 --dim width=128:640:1333",
}
SIZES = {"piper": [4, 12, 31], "kokoro": [2, 10, 17], "detr": [(128, 128), (203, 277), (333, 161)]}


def feeds_of(name, size):
    rng = np.random.default_rng(0)
    if name == "piper":  # With its noise scaled to zero.
        ids = np.stack([rng.integers(14, 60, size), np.zeros(size, np.int64)], 1).reshape(1, -1)
        return {"input": ids, "input_lengths": np.array([2 * size]), "scales": np.float32([0, 1, 0])}
    if name == "kokoro":
        ids = np.pad(rng.integers(43, 69, (1, size)), [(0, 0), (1, 1)])
        return {"input_ids": ids, "style": rng.standard_normal((1, 256), np.float32) / 10, "speed": np.float32([1])}
    return {"image": rng.standard_normal((1, 3, *size), np.float32)}


@pytest.fixture
def compiled(request, tmp_path):
    """Compiles a model into `tmp_path / "build"`, and returns its file."""

    def compile_model(name, precision, *flags):
        model = models_folder(request.config) / name / "model.onnx"
        mlcc("compile", model, "-o", tmp_path / "build", "--precision", precision, *FLAGS[name].split(), *flags)
        return model

    return compile_model


def results(model, name, folder):
    """The first output and onnxruntime's, at each size."""
    reference = Reference(model)
    with package.load(folder, emulate=not has_gpu()) as loaded:
        for feeds in (feeds_of(name, size) for size in SIZES[name]):
            yield loaded.run(None, feeds)[0], reference.run(feeds)[reference.outputs[0]]


@pytest.mark.parametrize("name", ["piper", "detr"])
def test_one_build_matches_at_three_sizes(name, compiled, tmp_path):
    for found, expected in results(compiled(name, "fp32"), name, tmp_path / "build"):
        assert relative_error(found, expected) < 1e-3


def test_kokoro_matches_on_both_sides_of_its_phase(request, tmp_path):
    """Its layers read the phase of a spectrum whose first and last bins are real. onnxruntime leaves rounding noise
    in their imaginary parts, which picks +π or -π. So the graph is cut there, and goes on from onnxruntime's spectrum.
    """
    model = onnx.load(models_folder(request.config) / "kokoro" / "model.onnx")
    stft = next(node for node in model.graph.node if node.op_type == "STFT")
    spectrum = stft.output[0]

    def port(name):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, "frames", 11, 2])

    model.graph.output.append(port(spectrum))
    onnx.save(model, tmp_path / "whole.onnx")
    stft.output[0] = model.graph.output[-1].name = "own_spectrum"
    model.graph.input.append(port(spectrum))
    onnx.save(model, tmp_path / "cut.onnx")
    flags = *FLAGS["kokoro"].split(), "--dim", "frames=1:8000:122881", "--precision", "fp32"
    mlcc("compile", tmp_path / "cut.onnx", "-o", tmp_path / "build", *flags)

    reference = Reference(tmp_path / "whole.onnx")
    with package.load(tmp_path / "build", emulate=not has_gpu()) as loaded:
        for feeds in (feeds_of("kokoro", size) for size in SIZES["kokoro"]):
            expected = reference.run(feeds)
            sound, own_spectrum = loaded.run(None, feeds | {spectrum: expected[spectrum]})
            assert relative_error(sound, expected[reference.outputs[0]]) < 1e-3
            assert relative_error(own_spectrum, expected[spectrum]) < 2e-2  # Of sines of a long float32 running sum.


@pytest.mark.parametrize("name", ["piper", "detr"])
def test_it_verifies_at_fp16_or_with_the_flags_that_verify_gives(name, compiled, tmp_path):
    write_arrays(tmp_path / "inputs.npz", feeds_of(name, SIZES[name][1]))
    arguments = "verify", compiled(name, "fp16"), tmp_path / "build", "--inputs", tmp_path / "inputs.npz"
    if name == "piper":  # A waveform shows every error in phase.
        report = mlcc(*arguments, "--per-kernel", status=1).stdout
        compiled(name, "fp16", *shlex.split(report.rpartition("try:")[2]))
    assert "passed" in mlcc(*arguments).stdout


def test_the_sample_speaks(tmp_path):
    command = [sys.executable, ROOT / "samples" / "speak.py", "həloʊ wɜld.", tmp_path / "hello.wav"]
    subprocess.run([*command, "--seed=1", "--output", tmp_path / "build"], check=True)
    with wave.open(str(tmp_path / "hello.wav")) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32767
        assert 0.4 < len(sound) / file.getframerate() < 2
    assert 0.01 < sound.std() < 0.5
