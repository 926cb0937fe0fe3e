"""Damaged caches and full disks."""

from pathlib import Path

import pytest

from mlcc.errors import InputError, ToolchainError
from mlcc.targets.cuda.toolchain.tools import find_toolchain
from mlcc.targets.emulator.host_compiler import HostCompiler
from mlcc.targets.emulator.object_cache import ObjectCache
from mlcc.targets.toolchain import build_cache
from mlcc.targets.toolchain.tools import run_tool

CONTENT = bytes(range(200))
DAMAGES = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "altered": lambda content: content[:99] + b"?" + content[100:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_of_the_emulator_s_cache_is_built_again(damage, tmp_path):
    cache = ObjectCache(tmp_path)
    path = cache.get("unit.o", lambda draft: draft.write_bytes(CONTENT))
    whole = path.read_bytes()
    path.write_bytes(DAMAGES[damage](whole))

    assert cache.get("unit.o", lambda draft: draft.write_bytes(CONTENT)).read_bytes() == whole
    assert cache.get("unit.o", pytest.fail).read_bytes().startswith(CONTENT)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_of_nvcc_s_cache_is_built_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("MLCC_CACHE_DIR", str(tmp_path))
    build_cache.cached("key", lambda: CONTENT)
    (path,) = (tmp_path / "kernels").iterdir()
    path.write_bytes(DAMAGES[damage](path.read_bytes()))

    assert build_cache.cached("key", lambda: CONTENT) == CONTENT
    assert build_cache.cached("key", pytest.fail) == CONTENT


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
        ObjectCache(tmp_path).get("unit.o", lambda _: Path("/dev/full").write_bytes(CONTENT))
    with pytest.raises(ToolchainError):
        run_tool([find_toolchain().gxx, "absent.cpp"], tmp_path)
