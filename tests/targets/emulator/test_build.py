"""Building and caching emulated libraries."""

import ctypes
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlcc.errors import InputError, ToolchainError
from mlcc.targets.cuda.toolchain.nvcc import INCLUDE_FOLDER
from mlcc.targets.emulator.build import build_emulated
from mlcc.targets.emulator.object_cache import CHECKSUM_BYTES, ObjectCache
from mlcc.targets.emulator.sources import KernelEntry, find_kernels
from tests.targets.emulator.machine import HOPPER, write_source


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "a folder" / "src"
    (folder / "include").mkdir(parents=True)
    (folder / "include" / "scale.h").write_text("constexpr int SCALE = 2;")
    (folder / "model.cpp").write_text(
        '#include <scale.h>\nextern "C" { extern const char weights[]; int answer() { return SCALE * weights[0]; } }'
    )
    (folder / "weights.S").write_text('.section .rodata\n.globl weights\nweights: .incbin "weights.bin"\n')
    (folder / "weights.bin").write_bytes(b"\3")
    (folder / "images.S").write_text('.incbin "absent.fatbin"\n')
    return folder


def answer(source):
    return ctypes.CDLL(str(build_emulated(source, target=HOPPER))).answer()


def test_a_changed_header_or_weight_gives_a_new_library(source):
    assert answer(source) == 6
    (source / "weights.bin").write_bytes(b"\5")
    assert answer(source) == 10
    (source / "include" / "scale.h").write_text("constexpr int SCALE = 3;")
    assert answer(source) == 15


def test_the_same_source_anywhere_gives_the_same_library(source, tmp_path):
    copies = [shutil.copytree(source, tmp_path / name / "src") for name in "abc"]
    with ThreadPoolExecutor(3) as pool:
        [library] = set(pool.map(lambda folder: build_emulated(folder, target=HOPPER), copies))
    inode = library.stat().st_ino
    assert build_emulated(source, target=HOPPER).stat().st_ino == inode


def test_missing_source_is_an_input_error(source, tmp_path):
    with pytest.raises(InputError, match="no source to emulate"):
        build_emulated(tmp_path / "absent", target=HOPPER)
    (source / "weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin, which cannot be read"):
        build_emulated(source, target=HOPPER)


def test_a_missing_compiler_says_how_to_install_it(source, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"apt install g\+\+"):
        build_emulated(source, target=HOPPER)


def test_a_compiler_error_is_shown(source):
    (source / "model.cpp").write_text("int broken = undeclared;")
    with pytest.raises(ToolchainError, match="undeclared"):
        build_emulated(source, target=HOPPER)


def test_an_unusable_cache_folder_is_named(source, monkeypatch):
    monkeypatch.setenv("MLCC_CACHE_DIR", str(source / "model.cpp"))
    with pytest.raises(ToolchainError, match="MLCC_CACHE_DIR"):
        build_emulated(source, target=HOPPER)


def test_every_wrapper_has_a_twin(tmp_path):
    library = build_emulated(write_source(tmp_path / "src", "every_wrapper.cu"), target=HOPPER)
    assert b"call_every_wrapper" in library.read_bytes()


def test_all_kernel_headers_fit_in_one_file(tmp_path):
    """The emulator compiles a model's kernels together, so no two headers may define the same name."""
    headers = sorted(
        path.relative_to(INCLUDE_FOLDER) for path in INCLUDE_FOLDER.rglob("*.cuh") if path.parent.name != "ptx"
    )
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "all.cu").write_text("".join(f"#include <{header}>\n" for header in headers))
    assert len(headers) > 1 and build_emulated(tmp_path, target=HOPPER).is_file()


def test_the_cache_drops_what_was_used_longest_ago(tmp_path):
    cache = ObjectCache(tmp_path, most_bytes=25 + 2 * CHECKSUM_BYTES)
    for age, name in enumerate("abcd"):
        os.utime(cache.get(name, lambda path: path.write_bytes(bytes(10))), (1000 - age, 1000 - age))
    cache.get("d", pytest.fail)
    cache.trim()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "d"]


def test_kernels_are_found_with_their_namespace_and_bound():
    source = """
    namespace outer::inner { struct P {};  // } extern "C" __global__ void commented(P p) {}
    extern "C" __global__ void __launch_bounds__(2 * N) first(const __grid_constant__ P p) { if (p) {} }
    }
    extern "C" __global__ __launch_bounds__(160, 2)
    void second(outer::inner::P p) {}
    """
    assert find_kernels(source) == [
        KernelEntry("first", "::outer::inner::first", 1024),
        KernelEntry("second", "::second", 160),
    ]
