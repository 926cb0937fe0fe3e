"""The header and the sample C program, against real and emulated libraries."""

import shutil
import subprocess
from pathlib import Path

import pytest

from mlcc.library import write_library
from mlcc.runtime import has_gpu
from tests.support.execution import backend_for
from tests.support.host_cases import write_affine
from tests.support.language_models import greedy, language_model, lowered

SAMPLE = Path(__file__).resolve().parents[2] / "samples/c/run_model.c"
EXPECTED = ["model, compiled for {}", "y [2, 8]: 1 1.125 1.5 2.125 3 4.125 5.5 7.125", "total []:"]


def emulated(folder, name="model"):
    backend = backend_for(emulate=True)
    write_affine(folder, name, backend=backend, link=False)
    shutil.copy(backend.build_emulated(folder), folder / f"lib{name}.so")
    return folder


def run_program(compiler, source, folders, *arguments):
    program = next(iter(folders.values())) / "program"
    flags = [flag for name, at in folders.items() for flag in (f"-I{at}", f"-L{at}", f"-l{name}", f"-Wl,-rpath,{at}")]
    subprocess.run([*compiler, "-Wall", "-Wextra", "-Wpedantic", "-Werror", source, *flags, "-o", program], check=True)
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=False)


def run_sample(folder, rows):
    return run_program(["gcc", "-std=c99"], SAMPLE, {"model": folder}, "rows", str(rows))


def test_the_sample_runs_on_the_emulator(tmp_path):
    folder = emulated(tmp_path / "build")
    assert run_sample(folder, 2).stdout.splitlines() == [line.format("sm_90") for line in EXPECTED]
    refused = run_sample(folder, 101)
    assert refused.returncode == 2
    assert "dimension 'rows' is 101" in refused.stderr


def test_the_sample_runs_on_a_gpu_or_says_why_not(tmp_path):
    finished = run_sample(write_affine(tmp_path / "build", backend=backend_for()), 2)
    if finished.returncode == 0:
        assert finished.stdout.splitlines() == [line.format(backend_for().target) for line in EXPECTED]
    else:
        reasons = ["but this GPU is"] if has_gpu() else ["no NVIDIA driver", "no usable GPU", "too old"]
        assert finished.returncode == 3
        assert any(reason in finished.stderr for reason in reasons), finished.stderr


@pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["g++", "-std=c++11"]], ids=["c", "c++"])
def test_two_models_share_a_program_and_misuse_is_a_status(tmp_path, compiler):
    folders = {name: emulated(tmp_path / name, name) for name in ("model", "other-model")}
    finished = run_program(compiler, Path(__file__).with_name("misuse.c"), folders)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_a_program_generates_tokens_from_a_state(tmp_path):
    model = language_model("concat")
    write_library(tmp_path, "model", *lowered(model), {})
    finished = run_program(["gcc", "-std=c99"], Path(__file__).with_name("stateful.c"), {"model": tmp_path})
    assert (finished.returncode, finished.stderr) == (0, "")
    assert list(map(int, finished.stdout.split())) == 2 * greedy(model, [3, 1, 4, 1, 5], 4)
