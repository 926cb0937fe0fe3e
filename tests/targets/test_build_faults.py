"""Damaged caches and full disks."""

from pathlib import Path

import pytest

from mlcc.errors import InputError, ToolchainError
from mlcc.targets.cuda import build_cache
from mlcc.targets.cuda.toolchain import find_toolchain, run_tool
from mlcc.targets.emulator.host_compiler import HostCompiler
from mlcc.targets.emulator.store import Store

PRODUCT = bytes(range(200))
DAMAGES = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "altered": lambda content: content[:99] + b"?" + content[100:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_of_the_emulator_s_cache_is_built_again(damage, tmp_path):
    store = Store(tmp_path)
    path = store.get("unit.o", lambda draft: draft.write_bytes(PRODUCT))
    whole = path.read_bytes()
    path.write_bytes(DAMAGES[damage](whole))

    assert store.get("unit.o", lambda draft: draft.write_bytes(PRODUCT)).read_bytes() == whole
    assert store.get("unit.o", pytest.fail).read_bytes().startswith(PRODUCT)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_of_nvcc_s_cache_is_built_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("MLCC_CACHE_DIR", str(tmp_path))
    build_cache.cached("key", lambda: PRODUCT)
    (path,) = (tmp_path / "kernels").iterdir()
    path.write_bytes(DAMAGES[damage](path.read_bytes()))

    assert build_cache.cached("key", lambda: PRODUCT) == PRODUCT
    assert build_cache.cached("key", pytest.fail) == PRODUCT


def test_a_full_disk_is_told_from_a_compiler_s_failure(tmp_path):
    """Every write to /dev/full fails as on a full disk."""
    (tmp_path / "unit.cpp").write_text("int answer() { return 42; }")
    arguments = ["-S", "unit.cpp", "-o", "-"]
    to_full_disk = ["sh", "-c", '"$@" > /dev/full', "sh"]

    with pytest.raises(InputError, match=r"(?s)ran out of disk space.*No space left on device"):
        run_tool([*to_full_disk, find_toolchain().gxx, *arguments], tmp_path, "to link the library")
    with pytest.raises(InputError, match="ran out of disk space"):
        HostCompiler("sh", "").run([*to_full_disk[1:], "g++", *arguments], tmp_path)
    with pytest.raises(InputError, match="no disk space for the cache"):
        Store(tmp_path).get("unit.o", lambda _: Path("/dev/full").write_bytes(PRODUCT))
    with pytest.raises(ToolchainError):
        run_tool([find_toolchain().gxx, "absent.cpp"], tmp_path)
