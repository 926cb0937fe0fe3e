"""The host's C++ compiler."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcc.cache import cache_folder
from mlcc.errors import ToolchainError
from mlcc.targets.disk import check_space

MOST_ERROR_LINES = 30


@dataclass(frozen=True)
class HostCompiler:
    """`identity` changes whenever its output could: with its version, and with the CPU that it compiles for."""

    program: str
    identity: str

    def run(self, arguments: Sequence[str | Path], folder: Path, source: str = "") -> None:
        """Runs it in `folder`, with `source` as its standard input."""
        _run([self.program, *arguments], folder, source)


def find_host_compiler() -> HostCompiler:
    """`$CXX`, or else g++."""
    name = os.environ.get("CXX") or "g++"
    program = shutil.which(name)
    if program is None:
        raise ToolchainError(
            f"{name} was not found, and the emulator is built with it",
            needed="GCC 11 or newer, on PATH or named by CXX",
            hint="sudo apt install g++",
        )
    return _identify(program)


@functools.cache
def _identify(program: str) -> HostCompiler:
    macros = _run([program, "-march=native", "-x", "c++", "-dM", "-E", "-"], None, "")
    return HostCompiler(program, "\n".join(sorted(macros.splitlines())))


def _run(command: Sequence[str | Path], folder: Path | None, source: str) -> str:
    environment = os.environ | {"LC_ALL": "C"}
    result = subprocess.run(
        command, cwd=folder, env=environment, input=source, capture_output=True, errors="replace", check=False
    )
    if result.returncode:
        check_space(Path(command[0]).name, result.stderr, cache_folder())
        lines = result.stderr.splitlines()[:MOST_ERROR_LINES]
        raise ToolchainError(f"{Path(command[0]).name} could not build the emulated library", found="\n".join(lines))
    return result.stdout
