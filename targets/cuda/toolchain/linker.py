"""Builds the shared library from a source folder: host code by g++, with the kernels and the weights as data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from mlcc.targets.cuda.toolchain import build_cache
from mlcc.targets.cuda.toolchain.tools import Toolchain, find_toolchain, in_parallel, run_tool, scratch_folder
from mlcc.targets.disk import write_files
from mlcc.targets.spelling import GENERATED_MARK

WEIGHTS_FILE = "weights.bin"
RUNTIME_FOLDER = Path(__file__).parents[1] / "runtime"

# Nothing is shared with another library, so that several models, even of one name, can live in a process.
_COMPILE_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique")
_LINK_FLAGS = ("-shared", "-s", "-static-libstdc++", "-static-libgcc", "-Wl,--build-id=none,-z,defs")
_LIBRARIES = ("-lcudart_static", "-Wl,--as-needed", "-ldl", "-lpthread", "-lrt")


def _assembly(purpose: str, lines: Sequence[str]) -> str:
    no_executable_stack = '.section .note.GNU-stack, "", %progbits'
    return "\n".join([f"{GENERATED_MARK} {purpose}", *lines, no_executable_stack, ""])


def _symbol(name: str, section: str, alignment: int) -> list[str]:
    return [f".section {section}, %progbits", f".balign {alignment}", f".globl {name}", f".hidden {name}", f"{name}:"]


def weights_assembly(embedded: bool, digest: str) -> str:
    """`weights.S`. If the weights are beside the library, its symbol is empty."""
    lines = _symbol("mlcc_weights", '.rodata.mlcc_weights, "a"', 256)
    lines.append(f'.incbin "{WEIGHTS_FILE}"' if embedded else ".byte 0")
    return _assembly(f"The weights, of digest {digest}.", lines)


def image_path(symbol: str) -> str:
    return f"images/{symbol}.fatbin"


def images_assembly(symbols: Sequence[str]) -> str:
    """`images.S`: the fatbins, in the section where cuobjdump and the profilers look, and a table of them."""
    lines = ['.section .nv_fatbin, "a", %progbits']
    for symbol in symbols:
        lines += [".balign 8", f'.L{symbol}: .incbin "{image_path(symbol)}"']
    lines += [*_symbol("mlcc_images", '.data.rel.ro, "aw"', 8), *(f".quad .L{symbol}" for symbol in symbols), ".quad 0"]
    return _assembly("The kernels' machine code.", lines)


def runtime_sources() -> dict[str, str]:
    """The host code that is the same for every model, by its paths in a source folder."""
    return _read(RUNTIME_FOLDER.parent, "runtime/*.h") | _read(RUNTIME_FOLDER.parent, "runtime/*.cpp")


def link_library(source_folder: Path, library: Path, prefix: str) -> None:
    """Writes `library`, which exports only the symbols that start with `prefix` and needs only the C library."""
    toolchain = find_toolchain()
    headers = _read(source_folder, "runtime/*.h")
    units = _read(source_folder, "runtime/*.cpp") | _read(source_folder, "model.cpp")
    objects = in_parallel([partial(_compile, toolchain, path, text, headers) for path, text in units.items()])

    with scratch_folder({"exports.map": f"{{ global: {prefix}_*; local: *; }};\n"}) as scratch:
        files = {f"{index}.o": content for index, content in enumerate(objects)}
        write_files(scratch, files)
        inputs = [*(str(scratch / name) for name in files), "images.S", "weights.S"]
        exports = ["-Xlinker", f"--version-script={scratch / 'exports.map'}", "-Wl,--exclude-libs=ALL"]
        naming = ["-Xlinker", f"-soname={library.name}", "-o", str(library.absolute())]
        command = [toolchain.gxx, *_LINK_FLAGS, *exports, *naming, *inputs, *toolchain.library_flags, *_LIBRARIES]
        run_tool(command, source_folder, "to link the library")


def _read(folder: Path, pattern: str) -> dict[str, str]:
    paths = sorted(folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def _compile(toolchain: Toolchain, path: str, text: str, headers: Mapping[str, str]) -> bytes:
    files = {path: text, **headers}
    # The generated file can be very long, and it runs once for each new shape.
    flags = [*_COMPILE_FLAGS, "-O0" if path == "model.cpp" else "-O2"]

    def build() -> bytes:
        with scratch_folder(files) as folder:
            command = [toolchain.gxx, *flags, *toolchain.include_flags, "-c", path, "-o", "unit.o"]
            run_tool(command, folder, f"on {path}")
            return (folder / "unit.o").read_bytes()

    return build_cache.cached([toolchain.versions, flags, files], build)
