"""Compiles kernels, each on its own so that each is cached on its own, and a library's host code."""

from __future__ import annotations

import platform
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from mlcc.targets.backend import Progress
from mlcc.targets.cpu.levels import Level
from mlcc.targets.cpu.openblas import find_openblas
from mlcc.targets.toolchain import build_cache
from mlcc.targets.toolchain.linking import Gxx, Unlinked
from mlcc.targets.toolchain.sources import included_headers, read_files
from mlcc.targets.toolchain.tools import find_gxx, in_parallel, run_tool

BACKEND_FOLDER = Path(__file__).parent

# Products and sums may fuse, as they do on a GPU. Nothing else may change a result.
_KERNEL_FLAGS = (
    *("-O2", "-ffp-contract=fast", "-fwrapv", "-fno-math-errno", "-fno-trapping-math"),
    *("-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-Wno-psabi", "-Iinclude", "-I."),
)


def find_compiler(level: Level, libraries: Collection[str] = ()) -> Gxx:
    """This machine's g++, or else a cross compiler, which links with these vendors' libraries."""
    if libraries:
        return replace(find_compiler(level), link_flags=find_openblas().link_flags)
    if level.machine == platform.machine():
        return _examine(find_gxx())
    return _examine(find_gxx(f"{level.machine}-linux-gnu-g++", f"g++-{level.machine.replace('_', '-')}-linux-gnu"))


@cache
def _examine(program: str) -> Gxx:
    versions = run_tool([program, "--version"], BACKEND_FOLDER) + run_tool([program, "-dumpmachine"], BACKEND_FOLDER)
    return Gxx(program, versions)


def compile_kernel(gxx: Gxx, source: str, level: Level) -> bytes:
    headers = {f"include/{path}": text for path, text in included_headers([source], BACKEND_FOLDER / "include").items()}
    files = {"kernel.cpp": source, **headers, **read_files(BACKEND_FOLDER, "runtime/team.h")}
    return gxx.compile("kernel.cpp", files, [*_KERNEL_FLAGS, *level.compiler_flags])


def compile_kernels(gxx: Gxx, sources: Sequence[str], level: Level, progress: Progress | None = None) -> list[bytes]:
    objects = in_parallel([partial(compile_kernel, gxx, source, level) for source in sources], progress)
    build_cache.trim()
    return objects


def compile_library(source_folder: Path, level: Level, libraries: Collection[str]) -> Unlinked:
    gxx = find_compiler(level, libraries)
    kernels = compile_kernels(gxx, list(read_files(source_folder, "kernels/*.cpp").values()), level)
    return Unlinked(gxx, [*gxx.compile_host_code(source_folder), *kernels])
