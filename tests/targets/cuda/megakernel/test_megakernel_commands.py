"""`--megakernel` on the command line, in the report and in the tuner."""

import math
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from mlcc.building import analyse, write_build
from mlcc.errors import CheckError, DeviceError, InputError
from mlcc.files import read_arrays
from mlcc.ir import index as ix
from mlcc.options import Options, Precision
from mlcc.runtime import Model
from mlcc.tuning.races import race_megakernel
from mlcc.verify.reference import Reference
from samples.make_cnn import make_cnn
from tests.report.test_page import data_of, evaluate, needs_browser
from tests.support.backends import BACKEND
from tests.support.commands import mlcc, mlcc_json
from tests.support.execution import relative_error, run_model
from tests.support.megakernels import encoder, lower_megakernel, shuffle


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    path = tmp_path_factory.mktemp("megakernel") / "cnn.onnx"
    onnx.save(make_cnn(), path)
    return path


def test_the_manifest_has_one_launch_and_all_the_parts(cnn):
    manifest = mlcc_json("inspect", cnn, "-O1", "--megakernel")
    assert manifest["launches"] == 1 < len(manifest["kernels"]) < manifest["megakernel"]["tasks"]
    assert manifest["megakernel"]["time_source"] == "predicted"


def test_variable_sizes_are_refused():
    with pytest.raises(InputError, match="--dim tokens=24"):
        lower_megakernel(encoder(tokens=ix.size("tokens", 1, 24, 40), layers=1), BACKEND)


@needs_browser
def test_the_page_draws_the_timeline(cnn, tmp_path):
    mlcc("inspect", cnn, "-O1", "--megakernel", "--html", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    script = (
        """return [text("#timeline-note"), all("#timeline .tasks :last-child").map((bar) => bar.getAttribute("d"))];"""
    )
    note, paths = evaluate(page, script, tmp_path)
    assert note.startswith("predicted")
    assert "".join(paths).count("Z") == len(data_of(page)["tasks"]) > 0
    assert "NaN" not in "".join(paths)


def test_compile_follows_the_latest_race(cnn, tmp_path):
    records, options = tmp_path / "records.jsonl", Options(level=1)
    records.touch()

    def launches_after(run, options=options):
        if run:
            race_megakernel(cnn, options, BACKEND, records, "a card", run, math.inf, emulated=True)
        return analyse(cnn, "cnn", options, BACKEND, records=[records]).manifest["launches"]

    def disagree(racing):
        assert list(racing.megakernel.glob("src/kernels/megakernel*.cu"))
        assert not list(racing.launches.glob("src/kernels/megakernel*.cu"))
        raise DeviceError("the two forms disagree")

    assert launches_after(lambda _: [20.0, 30.0]) > 1
    assert launches_after(lambda _: [40.0, 35.0]) == 1
    assert launches_after(None, replace(options, megakernel=False)) > 1
    assert launches_after(disagree) > 1


@pytest.mark.slow
def test_a_race_checks_the_forms_before_it_times_them(cnn, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "benchmark", lambda model, feeds, rounds: [float(model.counters()["launches"])] * rounds)

    def run(racing):
        with pytest.raises(CheckError, match="disagree"):
            next(replace(racing, bounds=dict.fromkeys(racing.bounds, -1)).run())
        return next(racing.run())

    (records := tmp_path / "records.jsonl").touch()
    race = race_megakernel(cnn, Options(level=1), BACKEND, records, "a card", run, math.inf, emulated=True)
    assert race.megakernel_us == 1 < race.launches_us


@pytest.mark.gpu
def test_tune_times_both_forms(cnn, tmp_path):
    shown = mlcc("tune", cnn, "-t", "native", "--budget", "60", "--records", tmp_path / "records.jsonl")
    assert "us as a megakernel (measured)" in shown.stdout


@pytest.mark.models
@pytest.mark.parametrize("name", ["llama_tiny_decode", "dit", "bert_b1"])
def test_real_model(name, request, tmp_path):
    folder = Path(request.config.getoption("--models") or request.config.rootpath / "build" / "models") / name
    if not (folder / "model.onnx").exists():
        pytest.skip(f"{folder} has no exported model")
    analysis = analyse(folder / "model.onnx", name, Options(Precision.FP16, megakernel=True), BACKEND)
    write_build(analysis, tmp_path / "build")
    kernel = mlcc_json("inspect", tmp_path / "build")["kernels"][0]
    assert (kernel["spill_bytes"], kernel["remarks"]) == (0, [])

    feeds = read_arrays(folder / "inputs.npz")
    expected = Reference(folder / "model.onnx").run(feeds)
    with Model(BACKEND.build_emulated(tmp_path / "build", strict=True), strict=True) as model:
        for seed in range(2):
            shuffle(model, seed)
            found = run_model(model, feeds)
            assert model.counters()["launches"] == 1
            assert max(relative_error(found[output], expected[output]) for output in expected) < 1e-2
