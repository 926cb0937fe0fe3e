"""Programs that are right on an H100 must be right on the emulator, and raise no alarm in strict mode."""

import dataclasses
import shutil
import subprocess
import sys

import pytest

from mlcc.targets.emulator.build import build_emulated
from tests.support.suites import first_quick
from tests.targets.emulator.machine import HERE, HOPPER

# Beyond each program's own tiny cases, shapes that wrap the ring of stages and give a block several tiles.
LONGER_CASES = {
    "gemm_wgmma": "Small::run(harness, 66, 50, 800, false), Large::run(harness, 400, 200, 70, false)",
    "conv_wgmma": "Large::run(harness, {}, {3, 72, 8, {17, 3, 1, 2, 2, 2}, {30, 2, 3, 0, 1, 1}}, false)",
    "gemm_mma": "Small::run(harness, 33, 40, 600, false)",
    "attention": "run(harness, {1, 1, 400, true}, false)",
}
ENTRY = """
#define main program
#include <{name}.cu>
extern "C" __attribute__((visibility("default"))) int calibrate() {{
  std::atexit([] {{ std::puts(cudaGetErrorString(cudaPeekAtLastError())); }});
  char name[] = "", tiny[] = "tiny", *arguments[] = {{name, tiny}};
  {body}
}}
"""


@pytest.mark.parametrize("strict", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["strict", "fast"])
@pytest.mark.parametrize("name", first_quick(["formats", *LONGER_CASES], 2))
def test_program_passes_its_own_checks(tmp_path, name, strict):
    body = "return program();"
    if name in LONGER_CASES:
        body = f"Harness harness(2, arguments); {LONGER_CASES[name]}; return harness.finish() | program(2, arguments);"
    shutil.copytree(HERE / "calibration", tmp_path / "src" / "include")
    (tmp_path / "src" / "kernels").mkdir()
    (tmp_path / "src" / "kernels" / "entry.cu").write_text(ENTRY.format(name=name, body=body))
    library = build_emulated(tmp_path / "src", strict=strict, target=dataclasses.replace(HOPPER, multiprocessors=2))

    # The programs exit on an error, so they get a process of their own.
    script = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).calibrate())"
    result = subprocess.run([sys.executable, "-c", script, library], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "PASSED" in result.stdout and " 0 configs" not in result.stdout
