"""Finding the compilers, compiling kernels, and the cache of what they made."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlcc.errors import ToolchainError
from mlcc.ir import Builder, DType
from mlcc.ir import scalar as sc
from mlcc.options import Options
from mlcc.targets.cuda.toolchain import nvcc, tools
from mlcc.targets.disk import write_files
from mlcc.targets.gpus import DEFAULT_TARGET, TARGETS
from mlcc.targets.toolchain import build_cache
from mlcc.targets.toolchain.sources import included_headers
from tests.support.backends import lower_for

KERNEL = '#include <mlcc/outer.cuh>\nextern "C" __global__ void fill(int* p) { *p = VALUE; }\n'
FATBIN_MAGIC = bytes.fromhex("50ed55ba")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLCC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/kernels"


@pytest.fixture
def headers(tmp_path, monkeypatch):
    files = {"outer.cuh": '#include <stdint.h>\n#include "parts/inner.cuh"\n', "parts/inner.cuh": "#define VALUE 1\n"}
    write_files(tmp_path / "include/mlcc", files | {"unused.cuh": ""})
    monkeypatch.setattr(nvcc, "INCLUDE_FOLDER", tmp_path / "include")
    return tmp_path / "include/mlcc"


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_the_key_is_the_source_its_headers_and_the_target(headers, cache):
    def entries_after(target):
        (kernel,) = nvcc.compile_kernels([KERNEL], target)
        assert kernel.image.startswith(FATBIN_MAGIC) and kernel.registers > 0
        return len(list(cache.iterdir()))

    assert list(included_headers([KERNEL], nvcc.INCLUDE_FOLDER)) == ["mlcc/outer.cuh", "mlcc/parts/inner.cuh"]
    assert entries_after(DEFAULT_TARGET) == 1
    (headers / "unused.cuh").write_text("changed")
    assert entries_after(DEFAULT_TARGET) == 1
    (headers / "parts/inner.cuh").write_text("#define VALUE 2\n")
    assert entries_after(DEFAULT_TARGET) == 2
    assert entries_after(TARGETS["sm_80"]) == 3


def test_a_failure_names_its_kernel_and_spoils_no_other(headers):
    with pytest.raises(ToolchainError, match=r"(?s)nvcc failed on kernel fill.*planted"):
        nvcc.compile_kernels([KERNEL, "#error planted\n" + KERNEL], DEFAULT_TARGET)
    (kernel,) = nvcc.compile_kernels([KERNEL], DEFAULT_TARGET)
    assert kernel.image.startswith(FATBIN_MAGIC)


def test_the_log_is_read():
    log = """ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized
        ptxas info    : Function properties for k
            40 bytes stack frame, 36 bytes spill stores, 44 bytes spill loads
        ptxas info    : Used 168 registers, used 2 barriers"""
    remark = "(C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized"
    assert nvcc.read_log(b"", log) == nvcc.CompiledKernel(b"", 168, 36, (remark,))


def test_a_script_on_the_path_leads_to_its_toolkit(tmp_path, monkeypatch):
    real = tools.find_toolchain()
    script(tmp_path / "bin/nvcc", f'exec "{real.nvcc}" "$@"')
    monkeypatch.setattr(tools, "_nvcc_from_pip", lambda: None)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    found = tools.find_toolchain()
    assert found.nvcc == str(tmp_path / "bin/nvcc")
    assert (found.include_flags, found.library_flags) == (real.include_flags, real.library_flags)


def test_a_missing_or_old_compiler_comes_with_the_command_that_installs_it(tmp_path, monkeypatch):
    gxx = shutil.which("g++")
    monkeypatch.setattr(tools, "_nvcc_from_pip", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"(?s)g\+\+ was not found.*apt install g\+\+"):
        tools.find_toolchain()
    (tmp_path / "g++").symlink_to(gxx)
    with pytest.raises(ToolchainError, match=r"(?s)nvcc was not found.*pip install 'cuda-toolkit"):
        tools.find_toolchain()
    script(tmp_path / "nvcc", "echo Cuda compilation tools, release 11.8, V11.8.89")
    with pytest.raises(ToolchainError, match=r"(?s)too old.*release 11\.8.*pip install"):
        tools.find_toolchain()


def test_a_damaged_entry_is_built_again(cache):
    assert build_cache.cached("key", lambda: b"first") == b"first"
    assert build_cache.cached("key", lambda: b"unused") == b"first"
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert build_cache.cached("key", lambda: b"second") == b"second"


def test_an_unusable_cache_does_not_stop_a_build(cache):
    cache.parent.write_text("a file")
    assert build_cache.cached("key", lambda: b"built") == b"built"
    build_cache.trim()


def test_the_entries_used_longest_ago_are_dropped(cache, monkeypatch):
    monkeypatch.setattr(build_cache, "MOST_BYTES", 2500)
    for key in range(3):
        build_cache.cached(key, lambda: bytes(1000))
        for entry in cache.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    build_cache.cached(0, bytes)
    build_cache.trim()
    assert [len(build_cache.cached(key, bytes)) for key in range(3)] == [1000, 0, 1000]


def test_writers_readers_and_trimmers_can_race(monkeypatch):
    monkeypatch.setattr(build_cache, "MOST_BYTES", 100_000)

    def use(number):
        content = bytes([number % 4]) * 40_000
        found = build_cache.cached(number % 4, lambda: content)
        build_cache.trim()
        return found == content

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(use, range(300)))


def test_a_deep_formula_with_shared_values_compiles_quickly(tmp_path, monkeypatch):
    """If nvcc tries to fold its locals, that takes exponential time."""

    def step(x):
        top = sc.call("maximum", x, 1)
        is_infinite = sc.call("equal", top, float("inf")) | sc.call("equal", top, -float("inf"))
        return sc.where(sc.call("is_nan", x), x, sc.where(is_infinite, top, sc.where(is_infinite, 0, top) + x))

    b = Builder()
    x = b.input("x", DType.FLOAT32, (1,))
    for _ in range(12):
        x = b.map(step, x)
    launches = lower_for(b.finish({"y": x}), Options(level=1)).launches
    sources = [launch.usual.code.source("kernel") for launch in launches]

    script(tmp_path / "bin/nvcc", f'ulimit -t 15; exec "{tools.find_toolchain().nvcc}" "$@"')  # Seconds of CPU time.
    monkeypatch.setattr(tools, "_nvcc_from_pip", lambda: str(tmp_path / "bin/nvcc"))
    assert all(kernel.image.startswith(FATBIN_MAGIC) for kernel in nvcc.compile_kernels(sources, DEFAULT_TARGET))
