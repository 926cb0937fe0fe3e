"""`make hardware`: a rehearsal on the emulator, and its order of work with stand-ins for the GPU."""

import json
import sys
import time
from typing import ClassVar

import numpy as np
import onnx
import pytest

from benchmarks import cases, hardware, peers, publish
from benchmarks.cases import Case
from benchmarks.jobs import JobFailed, Jobs, OutOfTime
from benchmarks.runs import DATA_FOLDER, load_runs
from mlcc.files import write_arrays
from mlcc.runtime import Gpu
from mlcc.schedules.database import Database
from tests.support.backends import BACKEND
from tests.support.language_models import Oracle, language_model

TWO_TESTS = """
from tests.support import execution

def test_right():
    execution.forms_run.add("right form")

def test_wrong():
    execution.forms_run.add("wrong form")
    assert 1 == 2
"""


def run_hardware(folder, *flags):
    """The exit status, and the run that was saved."""
    output = folder / "data" / "run.json"
    status = hardware.main([f"--output={output}", f"--log={folder}/log", f"--folder={folder}/zoo", *flags])
    return status, json.loads(output.read_text())


@pytest.mark.slow
def test_a_rehearsal_checks_a_model_after_a_failed_test_and_times_nothing(tmp_path):
    (tmp_path / "test_two.py").write_text(TWO_TESTS)
    flags = ["--emulate", "--only", "tests", "untuned", f"--tests={tmp_path}/test_two.py", "--commit=abc1234"]
    status, run = run_hardware(tmp_path, *flags)

    assert (status, run["emulated"], run["commit"], run["problems"]) == (1, True, "abc1234", {})
    assert run["tests"]["passed"] == 1
    assert [name.partition("::")[2] for name in run["tests"]["failures"]] == ["test_wrong"]
    assert run["forms"] == ["right form", "sm_90 loop_nest Float32"]
    (row,) = run["rows"]
    assert (row["status"], "us" in row) == ("right", False)

    rates = {"tflops": 1, "gb_per_s": 1}
    assert cases.measure(tmp_path / "zoo", cases.Case.of(row), rates, emulate=True)["floor_us"] > 0

    expected = tmp_path / "zoo" / row["model"] / "expected.npy"
    np.save(expected, np.load(expected) * 1.1)
    assert cases.measure(tmp_path / "zoo", cases.Case.of(row), {}, emulate=True).keys() == {"status", "reason"}


def test_an_untuned_build_sees_no_shipped_records_although_they_were_read_before():
    assert Database.load(BACKEND).shipped.records
    with cases.no_shipped_records():
        assert not Database.load(BACKEND).shipped.records
    assert Database.load(BACKEND).shipped.records


def test_a_rehearsal_stays_out_of_the_data():
    with pytest.raises(SystemExit, match="may not write"):
        hardware.main(["--emulate", f"--output={DATA_FOLDER}"])


def test_a_spent_budget_leaves_rows_that_were_not_run(tmp_path):
    _, run = run_hardware(tmp_path, "--emulate", "--budget=0.1", "--only", "fp16", "tf32")
    assert [row["status"] for row in run["rows"]] == ["not run", "not run"]


def test_a_job_that_hangs_or_crashes_costs_only_itself(tmp_path):
    jobs = Jobs(tmp_path / "log")
    with pytest.raises(OutOfTime):
        jobs.run("hang", ["sleep", "60"], time.monotonic() + 0.1)
    with pytest.raises(JobFailed, match="no such card"):
        jobs.run("crash", [sys.executable, "-c", "raise SystemExit('no such card')"], time.monotonic() + 60)


class StandInPeer:
    """It counts as using the GPU from its start until it is ready. That of vit_b1 fails."""

    compiling: ClassVar[set] = set()

    def __init__(self, name, precision, mode):
        self.failure = "its process failed" if name == "vit_b1" and precision == "tf32" else ""
        self.compiling.add(self)

    def wait_until_ready(self, deadline):
        self.stop()
        return not self.failure

    def measure(self, deadline):
        assert not self.compiling
        return 200.0

    def stop(self):
        self.compiling.discard(self)


def stand_in_call(jobs, title, function, deadline, niceness=0):
    if title == "build csrnet_b1 tf32":
        raise JobFailed("nvcc failed", 1)
    if title == "card":
        return {"card": "NVIDIA H200", "torch": "2.11.0+cu130", "tflops": 780, "gb_per_s": 4300}
    if title.startswith("measure"):
        assert not StandInPeer.compiling
        return {"status": "right", "error": 1e-3, "launches": 5, "us": 100.0, "floor_us": 9.0, "forms": ["a form"]}
    return None


def test_a_run_on_a_new_card_survives_failures_and_can_be_published(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "find_gpu", lambda: Gpu("NVIDIA H200", 90))
    monkeypatch.setattr(hardware, "load_runs", list)
    monkeypatch.setattr(peers, "Peer", StandInPeer)
    monkeypatch.setattr(Jobs, "call", stand_in_call)
    status, run = run_hardware(tmp_path, "--only", *cases.GROUPS)

    rows = {str(cases.Case.of(row)): row for row in run["rows"]}
    assert (status, run["problems"], run["forms"]) == (1, {}, ["a form"])
    assert {name: row["reason"] for name, row in rows.items() if "us" not in row} == {"csrnet_b1 tf32": "nvcc failed"}
    assert rows["vit_b1 tf32"]["peers"] == {}
    assert rows["gpt2_s512 fp16"]["peers"] == {"compile": 200.0, "max-autotune": 200.0}

    files = publish.generated_files(load_runs(tmp_path / "data") + load_runs())
    assert "on an NVIDIA H200" in files[publish.ROOT / "README.md"]


@pytest.mark.slow
def test_a_decoder_is_checked_with_its_cache_as_state(tmp_path):
    case, oracle = Case("decoder", "fp32", "state"), Oracle(language_model("concat"))
    oracle.run(oracle.feeds([[3, 1, 4]], 0))
    write_arrays(tmp_path / "decoder" / "inputs.npz", oracle.feeds([[1]], 3) | oracle.state)
    onnx.save(language_model("concat"), tmp_path / "decoder" / "model.onnx")
    cases.export(tmp_path, case.model)
    cases.build(tmp_path, case, "cpu")
    assert cases.measure(tmp_path, case, {})["status"] == "right"
