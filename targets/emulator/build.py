"""Builds a compiled model's `src/` for the CPU, into a library with the same C interface."""

from __future__ import annotations

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlcc.cache import cache_folder
from mlcc.errors import InputError
from mlcc.targets.emulator.host_compiler import HostCompiler, find_host_compiler
from mlcc.targets.emulator.object_cache import ObjectCache, digest
from mlcc.targets.emulator.sources import embedded_files, find_kernels, with_headers
from mlcc.targets.gpus import Target

_HERE = Path(__file__).resolve().parent
_SHADOW_HEADERS = _HERE / "include"
_CUDA_HEADERS = _HERE.parent / "cuda" / "include"

# Without unique symbols, and with -Bsymbolic, libraries in one process share no state.
_COMMON_FLAGS = ("-std=c++17", "-fPIC", "-pipe", "-fno-gnu-unique")
_LINK_FLAGS = ("-shared", "-pthread", "-Wl,-Bsymbolic,--no-undefined,-z,noexecstack")
_HOST_FLAGS = ("-O0",)
_NATIVE_FLAGS = ("-march=native", "-fvisibility=hidden", "-fno-strict-aliasing", "-fcf-protection=none")
_CORE_FLAGS = (*_NATIVE_FLAGS, "-O3")
_KERNEL_FLAGS = (
    *_NATIVE_FLAGS,
    *("-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-fno-threadsafe-statics", "-Wno-psabi"),
    *("-fsanitize=integer-divide-by-zero", "-fno-sanitize-recover"),
    "-Werror=frame-larger-than=131072",  # Half of a fiber's stack.
)
_FAST_FLAGS = (*_KERNEL_FLAGS, "-O2", "-ftree-vectorize")
# The sanitizers only place the calls. The core defines the functions that they reach.
_STRICT_FLAGS = (*_KERNEL_FLAGS, "-O1", "-fsanitize=thread,alignment", "--param=tsan-instrument-func-entry-exit=0")

# Kernels are compiled together so that their headers are parsed once; more than this, and cores sit idle.
_KERNELS_PER_UNIT = 12


@dataclass(frozen=True)
class _Unit:
    """One run of the compiler on `source`, as if that were a file in `folder`."""

    source: str
    flags: tuple[str, ...]
    folder: Path
    search_path: tuple[Path, ...]
    compiler: HostCompiler

    @cached_property
    def name(self) -> str:
        texts = with_headers(self.source, self.folder, self.search_path)
        return digest([self.compiler.identity, *_COMMON_FLAGS, *self.flags, *texts]) + ".o"

    def compile(self, output: Path) -> None:
        includes = [f"-I{folder}" for folder in self.search_path]
        arguments = [*_COMMON_FLAGS, *self.flags, *includes, "-x", "c++", "-c", "-", "-o", str(output)]
        self.compiler.run(arguments, self.folder, self.source)


def build_emulated(source_folder: Path, *, strict: bool = False, target: Target) -> Path:
    """The path of a library that runs `source_folder`'s kernels on the CPU, as `target` would.

    The file belongs to the cache, and its name changes whenever its contents would.
    """
    folder = source_folder.resolve()
    if not any(folder.glob("*.cpp")) and not any(folder.glob("kernels/*.cu")):
        raise InputError(
            f"{source_folder} holds no source to emulate",
            needed="the src folder that `mlcc compile` writes beside the library",
            hint="compile the model again",
        )
    compiler = find_host_compiler()
    cache = ObjectCache(cache_folder() / "emulator")
    core = _core_unit(compiler)
    units = _model_units(folder, strict, target, compiler)
    assembly = [path.name for path in sorted(folder.glob("*.S")) if path.name != "images.S"]

    def link(output: Path) -> None:
        with cache.exclusively():
            objects = [cache.get(core.name, core.compile)]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects += pool.map(lambda unit: cache.get(unit.name, unit.compile), units)
        # Assembled on the way, so that the weights are stored only in the library.
        compiler.run([*_LINK_FLAGS, *_quickest_linker(), *objects, *assembly, "-o", output], folder)
        cache.trim()

    identities = [core.name, *(unit.name for unit in units), *(_assembly_identity(folder, name) for name in assembly)]
    return cache.get(digest([*_LINK_FLAGS, *identities]) + ".so", link)


def _quickest_linker() -> list[str]:
    """The default one takes as long as compiling a small model's kernels does."""
    return ["-fuse-ld=gold"] if shutil.which("ld.gold") else []


def _core_unit(compiler: HostCompiler) -> _Unit:
    """All of the core at once, so that its files can be inlined into each other."""
    folder = _HERE / "core"
    source = "".join(f'#include "{path.name}"\n' for path in sorted(folder.glob("*.cpp")))
    return _Unit(source, _CORE_FLAGS, folder, (_SHADOW_HEADERS, _CUDA_HEADERS), compiler)


def _model_units(folder: Path, strict: bool, target: Target, compiler: HostCompiler) -> list[_Unit]:
    search_path = (_SHADOW_HEADERS, folder / "include", folder, folder.parent, _CUDA_HEADERS)
    kernel_flags = (*(_STRICT_FLAGS if strict else _FAST_FLAGS), f"-D__CUDA_ARCH__={target.capability}0")
    kernels = sorted(folder.glob("kernels/*.cu"))
    unit_count = -(-len(kernels) // _KERNELS_PER_UNIT)
    hosts = [*sorted(folder.glob("*.cpp")), *sorted(folder.glob("runtime/*.cpp"))]
    sources = [
        *((_kernel_source(kernels[first::unit_count]), kernel_flags) for first in range(unit_count)),
        *((f'#include "{path.relative_to(folder)}"\n', _HOST_FLAGS) for path in hosts),
        (_options_source(strict, target), _HOST_FLAGS),
    ]
    return [_Unit(source, flags, folder, search_path, compiler) for source, flags in sources]


def _kernel_source(paths: list[Path]) -> str:
    """The kernels' files, each followed by what makes its kernels known by name."""
    lines = ["#include <mlcc/ptx.cuh>"]
    for path in paths:
        lines.append(f'#include "kernels/{path.name}"')
        lines += [
            f"static emulator::KernelFor<{kernel.qualified_name}> "
            f'{kernel.symbol}_entry("{kernel.symbol}", {kernel.most_threads});'
            for kernel in find_kernels(path.read_text(encoding="utf-8"))
        ]
    return "\n".join(lines) + "\n"


def _options_source(strict: bool, target: Target) -> str:
    values = (str(strict).lower(), target.capability, target.multiprocessors, target.shared_bytes_per_block)
    fields = ", ".join(map(str, values))
    return f"#include <emulator/instructions.h>\nconst emulator::Options emulator::options = {{{fields}}};\n"


def _assembly_identity(folder: Path, name: str) -> str:
    assembly = (folder / name).read_text(encoding="utf-8")
    parts = [assembly]
    for embedded in embedded_files(assembly):
        try:
            with (folder / embedded).open("rb") as file:
                parts.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            message = f"{folder / name} embeds {embedded}, which cannot be read"
            raise InputError(message, found=error.strerror or "", hint="compile the model again") from error
    return digest(parts)
