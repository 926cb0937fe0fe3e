"""The ways in which a test can run CPU code. One of them is in the quick suite, and the others are slow."""

import shutil

import pytest

from mlcc.targets.cpu.levels import LEVELS, find_level, runs_here
from tests.support import execution
from tests.support.foreign import Foreign

_CHECKED = "-fsanitize=address,undefined", "-fno-sanitize=vptr,pointer-overflow", "-fno-sanitize-recover=all"
FOREIGN = {
    "addresses": Foreign("cpu", _CHECKED),
    "races": Foreign("cpu", ("-fsanitize=thread",), ("setarch", "-R")),
    "aarch64": Foreign("aarch64", (), ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")),
}
WIDE, NARROW = "x86-64-v4", "x86-64-v3"


def on_cpus(quick, *, races=False):
    """Marks a test to run in each way. If this machine lacks the `quick` level, its own takes that place."""
    quick = quick if runs_here(LEVELS[quick]) else find_level("cpu").name
    ways = [WIDE, NARROW, "aarch64", "addresses", *["races"] * races]
    marked = [pytest.param(way, marks=[] if way == quick else [pytest.mark.slow]) for way in ways]
    return lambda test: pytest.mark.usefixtures("cpu")(pytest.mark.parametrize("cpu", marked, indirect=True)(test))


def use_cpu(way, monkeypatch):
    """Has `load_graph` compile and run in this way."""
    if way == "cpu" or (way in LEVELS and runs_here(LEVELS[way])):
        return monkeypatch.setattr(execution, "cpu_target", way)
    if way not in FOREIGN:
        pytest.skip(f"this processor lacks {way}")

    foreign = FOREIGN[way]
    if foreign.launcher and not shutil.which(foreign.launcher[0]):
        pytest.skip("this needs qemu-user and g++-aarch64-linux-gnu")
    monkeypatch.setattr(execution, "cpu_target", foreign.level)
    monkeypatch.setattr(execution, "foreign", foreign)
    monkeypatch.setattr("mlcc.targets.cpu.toolchain.find_compiler", foreign.compiler)
