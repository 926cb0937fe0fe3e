"""`mlcc quantize`, from a float file to one that onnxruntime and mlcc both run."""

import numpy as np
import onnx
import onnxruntime
import pytest

import mlcc as package
from mlcc.errors import CheckError
from mlcc.quantiser import writing
from mlcc.quantiser.search import relative_error
from mlcc.verify.reference import Reference
from tests.support.commands import mlcc, mlcc_json
from tests.support.float_models import residual_cnn, token_mlp


class Files:
    def __init__(self, folder, make, **options):
        self.model, self.data, self.out = folder / "model.onnx", folder / "data.npz", folder / "out.onnx"
        self.samples = make(self.model, **options)
        np.savez(self.data, **self.samples)

    def quantize(self, format, calibrated=True, **flags):
        return package.quantize(self.model, self.out, format, calibration=self.data if calibrated else None, **flags)

    def feeds(self):
        ((name, rows),) = self.samples.items()
        return [{name: row} for row in rows]

    def error(self, optimises=False):
        quantised, original = Reference(self.out, optimises=optimises), Reference(self.model)
        return relative_error((quantised.run(feeds), original.run(feeds)) for feeds in self.feeds())


@pytest.mark.parametrize("make", [residual_cnn, token_mlp])
@pytest.mark.parametrize(
    ("format", "most_error", "most_size"),
    [("int8", 0.03, 0.36), ("fp8", 0.08, 0.36), ("w8", 0.015, 0.36), ("w4", 0.2, 0.27), ("kmeans4", 0.2, 0.27)],
)
def test_each_format_is_standard_small_and_close(tmp_path, make, format, most_error, most_size):
    files = Files(tmp_path, make)
    report = files.quantize(format)
    onnx.checker.check_model(files.out, full_check=True)
    assert {node.domain for node in onnx.load(files.out).graph.node} == {""}
    assert (report.bytes_before, report.bytes_after) == (files.model.stat().st_size, files.out.stat().st_size)
    assert report.bytes_after < most_size * report.bytes_before
    assert 0 < report.error == pytest.approx(files.error())
    assert max(report.error, files.error(optimises=True)) < most_error


@pytest.mark.parametrize(("format", "kernels"), [("int8", "Int8"), ("fp8", "Float8"), ("kmeans4", "unpack")])
def test_mlcc_compiles_what_it_wrote_into_quantised_kernels(tmp_path, format, kernels):
    files = Files(tmp_path, token_mlp)
    files.quantize(format)
    mlcc("compile", files.out, "--dim", "length=40", "--precision", "fp16", "-o", tmp_path / "build")
    mlcc("verify", files.out, tmp_path / "build")
    products = [kernel for kernel in mlcc_json("inspect", tmp_path / "build")["kernels"] if kernel["flops"]]
    assert [kernels in kernel["form"] + kernel["name"] for kernel in products] == [True] * 3


def test_the_command_prints_sizes_errors_and_choices(tmp_path):
    files = Files(tmp_path, residual_cnn, opset=11)
    result = mlcc("quantize", files.model, "-o", files.out, "--format", "INT8", "--calibration", files.data)
    assert [line.split()[:4] for line in result.stdout.splitlines() if "stem" in line] == [
        ["stem", "Conv", "432", "int8"]
    ]
    assert "KiB before" in result.stdout
    assert f"{files.error():.3g} after" in result.stdout
    assert "calibrating [#####.....] 4 of 8" in result.stderr


def test_every_method_but_minmax_clips_a_rare_value(tmp_path):
    files = Files(tmp_path, residual_cnn)
    files.samples["image"] = np.random.default_rng(0).laplace(size=(64, 1, 3, 16, 16)).astype(np.float32)
    files.samples["image"][0, 0, 0, 0, 0] = 60
    np.savez(files.data, **files.samples)

    scales = {}
    for method in ("minmax", "mse", "entropy", "percentile"):
        files.quantize("int8", method=method)
        constants = {tensor.name: tensor for tensor in onnx.load(files.out).graph.initializer}
        scales[method] = onnx.numpy_helper.to_array(constants["image.scale"])
    assert scales["minmax"] == pytest.approx((60 - files.samples["image"].min()) / 255)
    assert scales["minmax"] > scales["mse"] > 1.5 * max(scales["entropy"], scales["percentile"])


def test_smoothing_makes_an_outlying_channel_harmless(tmp_path):
    report = Files(tmp_path, token_mlp, outlier=100).quantize("int8")
    assert [layer.name for layer in report.layers if layer.is_smoothed] == ["first"]
    assert report.error < 0.03


@pytest.mark.parametrize("format", ["w4", "kmeans4"])
def test_calibrated_rounding_beats_plain_rounding(tmp_path, format):
    files = Files(tmp_path, token_mlp)
    assert files.quantize(format, calibrated=False, method="minmax").error is None
    plain = files.error()
    assert files.quantize(format).error < 0.5 * plain


def test_compensating_helps_convolutions_too(tmp_path):
    files = Files(tmp_path, residual_cnn)
    assert files.quantize("w8").error < 0.7 * files.quantize("w8", method="minmax").error


def test_finer_groups_round_better(tmp_path):
    files = Files(tmp_path, token_mlp)
    errors = [
        files.quantize("w4", False, group=group).layers[-1].weight_error for group in (16, 56, "channel", "tensor")
    ]
    assert errors == sorted(errors)
    assert files.error() < 0.3


@pytest.mark.parametrize(("format", "limit"), [("w4", 0.012), ("int8", 0.012)])
def test_sensitive_layers_stay_wider_until_the_error_holds(tmp_path, format, limit):
    files = Files(tmp_path, token_mlp)
    report = files.quantize(format, max_error=limit)
    assert report.error_before_widening > limit >= report.error == pytest.approx(files.error())
    formats = {layer.name: layer.format for layer in report.layers}
    assert formats["slight"] == format
    assert {formats["first"], formats["last"]} != {format}


def test_an_error_that_cannot_be_met_comes_with_the_best(tmp_path):
    files = Files(tmp_path, token_mlp)
    files.out.write_text("earlier")
    with pytest.raises(CheckError, match=r"at most 1e-09\n.*found: .*\d at best, with only 'slight' as w8"):
        files.quantize("w4", max_error=1e-9)
    assert files.out.read_text() == "earlier"


def test_a_folder_may_hold_samples_of_several_lengths(tmp_path):
    files = Files(tmp_path, token_mlp, dtype=np.float16)
    files.data = tmp_path / "samples"
    files.data.mkdir()
    for length, ids in zip((64, 3, 17), files.samples["ids"], strict=False):
        np.savez_compressed(files.data / f"{length}.npz", ids=ids[:, :length].astype(np.int32), label=0)
    (files.data / "._3.npz").write_bytes(b"\0\5\26\7")
    assert files.quantize("int8").error < 0.03


def test_large_models_keep_their_data_beside_them(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MOST_INLINE_BYTES", 0)
    files = Files(tmp_path, token_mlp)
    onnx.save(onnx.load(files.model), files.model, save_as_external_data=True, location="weights")
    report = files.quantize("w4", calibrated=False)
    assert report.bytes_before > 200_000
    assert files.out.stat().st_size < (tmp_path / "out.onnx.data").stat().st_size < report.bytes_after
    assert onnxruntime.InferenceSession(files.out).run(None, files.feeds()[0])[0].shape == (1, 64, 40)
