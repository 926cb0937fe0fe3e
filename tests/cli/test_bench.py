"""`mlcc bench`. With no GPU, a stand-in for the loaded model supplies times whose statistics are known."""

import json
from contextlib import nullcontext

import numpy as np
import pytest

from mlcc.runtime import Gpu
from tests.support.commands import mlcc, mlcc_json, normal


class Stopwatch:
    def benchmark(self, feeds, *, rounds=20, replays=None, copies=False):
        return [100.0 * copies + (number if replays == 1 else 25) for number in range(rounds)]

    def profile(self, feeds):
        return [4.25]


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr("mlcc.report.benchmark.find_gpu", lambda: Gpu("Stand-in", 90))
    monkeypatch.setattr("mlcc.report.benchmark.load", lambda _, target: nullcontext(Stopwatch()))


def test_it_refuses_without_a_gpu(build, no_gpu):
    result = mlcc("bench", build, "--json", status=3)
    assert "needs a GPU" in result.stderr
    assert result.stdout == ""


def test_percentiles_and_throughput(build, stand_in):
    found = mlcc_json("bench", build, "--iterations", 101)
    assert found["on_device"]["latency_us"] == {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    assert found["with_host_copies"]["latency_us"]["p50"] == 150
    assert [found[mode]["runs_per_second"] for mode in ("on_device", "with_host_copies")] == [40000, 8000]
    assert not (build / "profile.json").exists()


def test_inspect_shows_a_profile_only_of_its_own_build(own_build, stand_in):
    manifest = (own_build / "manifest.json").read_text()
    assert "measured" in mlcc("bench", own_build, "--profile").stdout
    (kernel,) = mlcc_json("inspect", own_build)["kernels"]
    assert (kernel["time_us"], kernel["time_source"]) == (4.25, "measured")
    assert "measured (Stand-in)" in mlcc("inspect", own_build).stdout
    assert (own_build / "manifest.json").read_text() == manifest

    (own_build / "manifest.json").write_text(manifest.replace('"fp32"', '"fp16"'))
    result = mlcc("inspect", own_build, "--json")
    assert json.loads(result.stdout)["kernels"][0]["time_source"] == "predicted"
    assert "not a profile of this build" in result.stderr


def test_a_profile_at_other_sizes_is_not_stored(own_build, stand_in, tmp_path):
    np.savez(tmp_path / "in.npz", ids=np.zeros((1, 9), np.int64), mask=normal(1, 9))
    assert "not stored" in mlcc("bench", own_build, "--profile", "--inputs", tmp_path / "in.npz").stderr
    assert not (own_build / "profile.json").exists()


@pytest.mark.gpu
def test_on_hardware(own_build):
    found = mlcc_json("bench", own_build, "--profile", "--iterations", 20)
    for mode in ("on_device", "with_host_copies"):
        times = list(found[mode]["latency_us"].values())
        assert times == sorted(times)
        assert times[0] > 0
    assert mlcc_json("inspect", own_build)["measured_on"] == found["device"]
