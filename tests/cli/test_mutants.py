"""The graph search as users see it: listing mutants, forcing mutant, and letting measurements choose."""

import pytest

from mlcc.importer import import_model
from mlcc.options import Options, Precision
from mlcc.schedules.database import Database
from mlcc.schedules.ranking import estimates
from mlcc.schedules.records import Record, append_records
from mlcc.targets.measuring import Status
from mlcc.tuning.workload import workload_of
from tests.support.backends import BACKEND
from tests.support.commands import mlcc, mlcc_json, normal, save_model

FP32 = ("--precision", "fp32")


def save_convolution(path, shape, filters, dilation):
    batch, channels, height, width = shape
    text = f"""model (float[{batch}, {channels}, {height}, {width}] x) => (float[{batch}, {filters}, ?, ?] y) {{
        wide = Conv<pads = {[dilation] * 4}, dilations = {[dilation] * 2}>(x, w)
        y = Relu(wide)
    }}"""
    return save_model(path, text, w=normal(filters, channels, 3, 3, scale=0.1))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return save_convolution(tmp_path_factory.mktemp("pair") / "pair.onnx", (2, 8, 8, 8), 8, dilation=1)


@pytest.fixture(scope="module")
def mutants(pair):
    return mlcc_json("inspect", pair, "--mutants", *FP32)["mutants"]


def total_us(description):
    return sum(kernel["time_us"] for kernel in description["kernels"])


def test_the_list_has_regions_and_costs(pair, mutants):
    assert mlcc_json("inspect", pair, "--mutants", *FP32)["mutants"] == mutants
    assert len({mutant["name"] for mutant in mutants}) == len(mutants) > 3
    assert any(mutant["regions"] for mutant in mutants)
    table = mlcc("inspect", pair, "--mutants", *FP32).stdout
    for mutant in mutants:
        assert mutant["name"] in table
        assert mutant["nodes"] == ["wide"]
        assert bool(mutant["regions"]) == (mutant["corrected_fraction"] > 0)
        assert mutant["original_us"] - mutant["cost_us"] == pytest.approx(mutant["gain_us"], abs=0.002)


def test_a_forced_mutant_is_kept_whatever_it_costs(pair, mutants):
    plain = mlcc_json("inspect", pair, "-O1", *FP32)
    for mutant in mutants:
        forced = mlcc_json("inspect", pair, "--force-mutant", mutant["name"], *FP32)
        (rewrite,) = forced["rewrites"]
        assert (rewrite["kind"], rewrite["gain_source"]) == ("mutation", "predicted")
        assert {
            key: rewrite[key] for key in ("name", "nodes", "corrected_fraction", "gain_us")
        }.items() <= mutant.items()
        assert total_us(plain) - total_us(forced) == pytest.approx(rewrite["gain_us"], abs=0.01)
        assert not mutant["regions"] or forced["launches"] > plain["launches"]


@pytest.mark.slow
def test_a_forced_mutant_compiles_verifies_and_is_shown(pair, mutants, tmp_path, request):
    mutant = min((mutant for mutant in mutants if mutant["regions"]), key=lambda candidate: candidate["cost_us"])
    target = "native" if request.config.getoption("--gpu") else "sm_90"
    mlcc("compile", pair, "-t", target, "-o", tmp_path / "out", "--force-mutant", mutant["name"], *FP32)
    mlcc("verify", pair, tmp_path / "out")
    (row,) = [line for line in mlcc("inspect", tmp_path / "out").stdout.splitlines() if mutant["name"] in line]
    assert f"{mutant['corrected_fraction']:.1%}" in row
    assert "predicted" in row
    assert "keeps no mutants" in mlcc("inspect", tmp_path / "out", "--mutants", status=2).stderr


def test_bad_requests_say_what_to_do(pair, mutants, model, tmp_path):
    name = mutants[0]["name"]
    message = mlcc("compile", pair, "-o", tmp_path / "out", "--force-mutant", name[:-1], status=2).stderr
    assert repr(name) in message
    assert "--mutants" in message
    assert not (tmp_path / "out").exists()
    assert "-O1 or above" in mlcc("compile", pair, "-O0", "--force-mutant", name, status=2).stderr
    assert "-O1 or above" in mlcc("inspect", pair, "-O0", "--mutants", status=2).stderr
    assert "--ir" in mlcc("inspect", pair, "--mutants", "--ir", status=2).stderr
    assert mlcc_json("inspect", model, "--mutants", "--dim", "seq=4")["mutants"] == []
    assert "no mutants" in mlcc("inspect", model, "--force-mutant", name, "--dim", "seq=4", status=2).stderr


def test_measurements_have_the_last_word(tmp_path):
    """The records are made up, as if a GPU had found the tuner's alternatives faster, or slower, than the original."""
    path = save_convolution(tmp_path / "dilated.onnx", (1, 256, 28, 28), 256, dilation=2)
    options, flags = Options(Precision.FP16), ("--precision", "fp16")
    workload = workload_of("model", import_model(path, options).graph, options, Database.load(BACKEND))
    assert workload.alternatives

    def inspected(factor, *more):
        records = tmp_path / f"{factor}.jsonl"
        for launches, scale in ((workload.launches, 1), (workload.alternatives, factor)):
            for launch in launches:
                schedule, time_us = next(iter(estimates(launch.task, BACKEND).items()))
                record = Record.of(launch.task, BACKEND, schedule, Status.MEASURED, time_us * scale, card="test")
                append_records(records, [record])
        return mlcc_json("inspect", path, "--records", records, *flags, *more)

    assert mlcc_json("inspect", path, *flags)["rewrites"] == inspected(2)["rewrites"] == []
    chosen = inspected(0.5)
    assert {rewrite["gain_source"] for rewrite in chosen["rewrites"]} == {"measured"}
    assert {kernel["time_source"] for kernel in chosen["kernels"]} == {"measured"}
    assert total_us(chosen) < total_us(inspected(0.5, "-O1"))
    assert inspected(0.5) == chosen
