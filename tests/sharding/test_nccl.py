"""The runtime's calls of NCCL, which it makes with declarations of its own."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path

import pytest

from mlcc.targets.cuda.toolchain.tools import find_toolchain
from tests.support.commands import ROOT

EXPECTED = """rank 0 of 2
{
send 6 uint8 to 1 in -1
receive 5 uint8 from 1 in -1
sum 3 float32 in 10
sum 3 float64 in 11
sum 3 int32 in 11
sum 3 int64 in 11
sum 3 uint32 in 11
sum 3 uint64 in 11
}
abort in 10
abort in 11
abort in -1
"""


@pytest.mark.slow
def test_they_suit_the_real_header(tmp_path):
    homes = [Path(home, "nccl", "include") for home in importlib.util.find_spec("nvidia").submodule_search_locations]
    if not (home := next((home for home in homes if home.is_dir()), None)):
        pytest.skip("it needs mlcc[nccl]")
    cuda, host = ROOT / "targets/cuda/runtime", ROOT / "targets/host/runtime"
    sources = ROOT / "tests/support/nccl_on_host.cpp", cuda / "nccl.cpp", host / "peers.cpp", host / "failure.cpp"
    includes = f"-iquote{cuda}", f"-iquote{host}", f"-I{home}", *find_toolchain().include_flags
    naming = "-Wl,-soname=libnccl.so.2", "-o", tmp_path / "host.so"
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", *includes, *sources, *naming], check=True)

    exercise = ctypes.CDLL(str(tmp_path / "host.so")).exercise
    exercise.restype = ctypes.c_char_p
    assert exercise().decode() == EXPECTED
