"""Finding, opening and closing libraries."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlcc.errors import DeviceError, InputError
from mlcc.runtime import Model, find_library, has_gpu, library, load, native_target
from mlcc.targets.host import library as writer
from tests.support.backends import BACKEND
from tests.support.host_cases import affine_feeds, check_affine, write_affine

ROOT = Path(__file__).resolve().parents[2]
FEEDS = affine_feeds(3)
build = BACKEND.build_emulated


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Two emulated libraries with one name, by the scale of their weights."""
    return {scale: build(write_affine(tmp_path_factory.mktemp("build"), scale=scale, link=False)) for scale in (1, 2)}


def install(source, path):
    os.replace(shutil.copy(source, path.with_suffix(".new")), path)


def test_the_loader_imports_neither_onnx_nor_the_compiler():
    script = "import sys, mlcc.runtime; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    own = {name.split(".")[1] for name in modules.split() if name.startswith("mlcc.")}
    assert own == {"errors", "runtime"}
    assert not {"onnx", "onnxruntime", "ml_dtypes", "pycuda"} & set(modules.split())


def test_a_replaced_library_loads_beside_the_old_one(libraries, tmp_path):
    path = tmp_path / "renamed.so"
    models = []
    for scale in (1, 2, 1):
        install(libraries[scale], path)
        models.append((load(path), scale))
    for model, scale in models:
        check_affine(model.run(None, FEEDS), FEEDS, scale)


@pytest.mark.slow
def test_a_thousand_cycles_leak_nothing(libraries):
    def usage_after(cycles):
        for _ in range(cycles):
            with Model(libraries[1]) as model:
                model.run(None, FEEDS)
                model.run(None, FEEDS)
        gc.collect()
        mappings = Path("/proc/self/maps").read_text().count(libraries[1].name)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return len(os.listdir("/proc/self/fd")), mappings, pages * os.sysconf("SC_PAGE_SIZE")

    before, after = usage_after(50), usage_after(1000)
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 1 << 20


def test_a_library_that_nothing_uses_is_unloaded_in_time(libraries, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_recent", library.deque(maxlen=1))
    for name in ("first.so", "second.so"):
        install(libraries[1], tmp_path / name)
        check_affine(load(tmp_path / name).run(None, FEEDS), FEEDS)
    gc.collect()
    mappings = Path("/proc/self/maps").read_text()
    assert (str(tmp_path / "first.so") in mappings, str(tmp_path / "second.so") in mappings) == (False, True)


def test_large_weights_lie_beside_the_library(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MOST_EMBEDDED_BYTES", 0)
    folder, other = (write_affine(tmp_path / str(scale), scale=scale, link=False) for scale in (1, 2))
    assert not (folder / "src/weights.bin").exists()
    check_affine(load(folder, emulate=True, build=build).run(None, FEEDS), FEEDS)
    install(build(folder), folder / "libmodel.so")
    check_affine(load(folder).run(None, FEEDS), FEEDS)
    shutil.copy(other / "model.weights", folder)
    with pytest.raises(InputError, match="belongs to another build"):
        load(folder)
    (folder / "model.weights").unlink()
    with pytest.raises(InputError, match=r"cannot open the weights file .*model\.weights"):
        load(folder)


def test_what_is_not_a_library_is_refused(libraries, tmp_path):
    whole = libraries[1].read_bytes()
    files = {
        "empty": b"",
        "text": b"hello" * 99,
        "cut": whole[: len(whole) // 2],
        "other": Path("/bin/sh").read_bytes(),
    }
    with pytest.raises(InputError, match="does not exist"):
        load(tmp_path / "missing")
    with pytest.raises(InputError, match="holds no compiled library"):
        load(tmp_path)
    for name, content in files.items():
        (tmp_path / f"lib{name}.so").write_bytes(content)
        with pytest.raises(InputError, match="not a library that mlcc wrote"):
            load(tmp_path / f"lib{name}.so")
    with pytest.raises(InputError, match="holds several libraries"):
        find_library(tmp_path)


def test_the_emulator_gives_no_timings(libraries):
    with Model(libraries[1]) as model, pytest.raises(DeviceError, match="not a source of timings"):
        model.benchmark(FEEDS)


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_no_gpu_is_a_clear_error(tmp_path):
    with pytest.raises(DeviceError, match=r"no NVIDIA driver|no usable GPU|too old"):
        native_target()
    with pytest.raises(DeviceError, match=r"(?s)(no NVIDIA driver|no usable GPU|too old).*emulate=True"):
        load(write_affine(tmp_path / "build"))
