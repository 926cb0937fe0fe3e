"""What a release wrote still opens, runs, verifies and applies. Only the public interfaces are used."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from mlcc import load
from tests.support.commands import mlcc, mlcc_json, normal

RELEASED = Path(__file__).parent / "1569b02"
RECORDS = RELEASED / "kinds.jsonl"
FP16 = ("--precision", "fp16", "--dim", "seq=8:48:64")
TF32 = ("--dim", "seq=48")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "block", tmp_path / "block")


def test_a_released_folder_opens(folder, tmp_path):
    stored = json.loads((folder / "manifest.json").read_text())
    shown = mlcc_json("inspect", folder)
    assert [kernel["symbol"] for kernel in shown["kernels"]] == [kernel["symbol"] for kernel in stored["kernels"]]
    assert "mma_attention" in mlcc("inspect", folder).stdout
    assert "Attention" in mlcc("inspect", folder, "--ir").stdout

    mlcc("inspect", folder, "--html", tmp_path / "report.html")
    assert "launch_tile" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("batch", [1, 2])
def test_a_released_folder_runs_on_the_emulator(folder, batch):
    feeds = {"image": normal(batch, 3, 6, 6)}
    (expected,) = onnxruntime.InferenceSession(RELEASED / "block.onnx").run(None, feeds)
    with load(folder, emulate=True) as model:
        (actual,) = model.run(None, feeds)
    assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected)


def test_a_released_folder_verifies(folder):
    assert "y" in mlcc("verify", RELEASED / "block.onnx", folder, "--emulate").stdout


def recorded_times():
    """A time identifies its record, whatever the template and the knobs are now called."""
    lines = map(json.loads, RECORDS.read_text().splitlines())
    return {line["time_us"] for line in lines if "race" not in line}


@pytest.mark.parametrize("flags", [FP16, TF32])
def test_released_records_choose_every_schedule(flags):
    manifest = mlcc_json("inspect", RELEASED / "kinds.onnx", *flags, "--records", RECORDS, "--no-megakernel")
    assert {kernel["time_source"] for kernel in manifest["kernels"]} == {"measured"}
    assert {kernel["time_us"] for kernel in manifest["kernels"]} <= recorded_times()


def test_released_records_serve_a_model_that_is_only_alike():
    """Other bounds give a kernel another key, and leave it its signature."""
    flags = ("inspect", RELEASED / "kinds.onnx", "--precision", "fp16", "--dim", "seq=8:48:60")
    tuned, untuned = mlcc_json(*flags, "--records", RECORDS)["kernels"], mlcc_json(*flags)["kernels"]
    borrowed = [kernel for kernel in tuned if kernel["time_source"] == "predicted"]
    assert borrowed and {kernel["time_us"] for kernel in borrowed} <= recorded_times()
    assert not any(kernel in untuned for kernel in borrowed)


def test_a_released_race_chooses_the_megakernel():
    assert mlcc_json("inspect", RELEASED / "kinds.onnx", *TF32, "--records", RECORDS)["launches"] == 1
    assert mlcc_json("inspect", RELEASED / "kinds.onnx", *TF32)["launches"] > 1
