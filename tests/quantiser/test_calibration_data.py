"""What `mlcc quantize` says of flags and calibration data that it cannot use."""

import tracemalloc

import numpy as np
import onnx
import pytest

from mlcc.quantiser.samples import Samples
from tests.support.commands import mlcc
from tests.support.float_models import residual_cnn

IMAGES = np.random.default_rng(0).standard_normal((3, 1, 3, 16, 16), np.float32)


@pytest.fixture
def model(tmp_path):
    residual_cnn(tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def refusal(model, *flags):
    result = mlcc("quantize", model, "-o", model.with_name("out.onnx"), *flags, status=2)
    assert not model.with_name("out.onnx").exists()
    return result.stderr


def with_nan():
    images = IMAGES.copy()
    images[2, 0, 1, 2, 3] = np.nan
    return images


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"input": IMAGES}, ["no array named 'image'", "found:  'input'"]),
        ({"image": IMAGES[..., :8]}, ["'image' in", "wrong shape", "[samples, 1, 3, 16, 16]"]),
        ({"image": IMAGES[:, 0]}, ["wrong shape", "array[:, None]"]),
        ({"image": with_nan()}, ["'image' in sample 2 of", "NaN"]),
        ({"image": IMAGES.astype(np.float64) * 1e300}, ["'image' in sample 0 of", "infinity"]),
        ({"image": IMAGES[:0]}, ["no samples of 'image'"]),
        ({"image": IMAGES.astype(np.uint8)}, ["wrong type", "uint8", "float32"]),
        ({"image": np.array([IMAGES[0], None], object)}, ["Python objects"]),
    ],
)
def test_bad_data_is_named(model, arrays, words):
    data = model.with_name("data.npz")
    np.savez(data, **arrays)
    message = refusal(model, "--format", "int8", "--calibration", data)
    assert [word for word in [str(data), *words] if word not in message] == []


def test_a_folders_bad_file_is_named(model):
    folder = model.with_name("samples")
    folder.mkdir()
    assert f"{folder} has no samples" in refusal(model, "--format", "int8", "--calibration", folder)
    for number, image in enumerate(with_nan()):
        np.savez(folder / f"{number}.npz", image=image)
    assert f"'image' in {folder / '2.npz'} holds NaN" in refusal(model, "--format", "w4", "--calibration", folder)
    (folder / "1.npz").write_bytes((folder / "1.npz").read_bytes()[:-100])
    assert f"{folder / '1.npz'} is not an .npz" in refusal(model, "--format", "w4", "--calibration", folder)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--format int4", "one of int8, fp8, w8, w4, kmeans4"),
        ("--format int8", "--calibration DATA.npz"),
        ("--format w4 --max-error 0.1", "--max-error needs samples"),
        ("--format w4 --max-error nan --calibration x.npz", "not a positive number"),
        ("--format w4 --method kl", "one of minmax, percentile, entropy, mse"),
        ("--format w4 --group 12", "a multiple of 8"),
        ("--format fp8 --group 32 --calibration x.npz", "--format w8, which has groups"),
        ("--format w4 --calibration missing.npz", "cannot read missing.npz"),
    ],
)
def test_bad_flags_are_explained(model, flags, words):
    assert words in refusal(model, *flags.split())


def test_the_model_is_never_overwritten_nor_quantised_twice(model):
    assert "overwrite an input" in mlcc("quantize", model, "-o", model, "--format", "w8", status=2).stderr
    np.savez(data := model.with_name("data.npz"), image=IMAGES)
    mlcc("quantize", model, "-o", once := model.with_name("once.onnx"), "--format", "int8", "--calibration", data)
    assert "has no layer to quantise" in refusal(once, "--format", "w4")


@pytest.mark.parametrize("saved", [IMAGES.astype(">f8"), np.asfortranarray(IMAGES)], ids=["doubles", "columns first"])
def test_arrays_read_alike_however_they_were_saved(model, saved):
    np.savez_compressed(data := model.with_name("data.npz"), image=saved, labels=[1, 2])
    np.testing.assert_array_equal([sample["image"] for sample in Samples(data, onnx.load(model).graph.input)], IMAGES)


def test_samples_are_read_one_at_a_time(model):
    np.savez(data := model.with_name("data.npz"), image=np.zeros((1000, *IMAGES.shape[1:]), np.float32))
    inputs = onnx.load(model).graph.input
    tracemalloc.start()
    count = sum(1 for _ in Samples(data, inputs))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 1000
    assert peak < data.stat().st_size / 5
