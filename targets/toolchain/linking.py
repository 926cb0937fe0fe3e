"""Builds the shared library from a source folder: host code by g++, with the weights as data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlcc.targets.disk import write_files
from mlcc.targets.spelling import GENERATED_MARK
from mlcc.targets.toolchain import build_cache
from mlcc.targets.toolchain.sources import read_files
from mlcc.targets.toolchain.tools import in_parallel, run_tool, scratch_folder

WEIGHTS_FILE = "weights.bin"

# Nothing is shared with another library, so that several models, even of one name, can live in a process.
_COMPILE_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique")
_LINK_FLAGS = ("-shared", "-s", "-static-libstdc++", "-static-libgcc", "-Wl,--build-id=none,-z,defs")


def assembly(purpose: str, lines: Sequence[str]) -> str:
    no_executable_stack = '.section .note.GNU-stack, "", %progbits'
    return "\n".join([f"{GENERATED_MARK} {purpose}", *lines, no_executable_stack, ""])


def data_symbol(name: str, section: str, alignment: int) -> list[str]:
    return [f".section {section}, %progbits", f".balign {alignment}", f".globl {name}", f".hidden {name}", f"{name}:"]


def weights_assembly(embedded: bool, digest: str) -> str:
    """`weights.S`. If the weights are beside the library, its symbol is empty."""
    lines = data_symbol("mlcc_weights", '.rodata.mlcc_weights, "a"', 256)
    lines.append(f'.incbin "{WEIGHTS_FILE}"' if embedded else ".byte 0")
    return assembly(f"The weights, of digest {digest}.", lines)


@dataclass(frozen=True)
class Gxx:
    """g++, with what a backend adds to each of its commands. `versions` changes whenever its output could."""

    program: str
    versions: str
    compile_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()

    def compile(self, path: str, files: Mapping[str, str], flags: Sequence[str]) -> bytes:
        """The object code of one of the files."""
        all_flags = [*_COMPILE_FLAGS, *self.compile_flags, *flags]

        def build() -> bytes:
            with scratch_folder(files) as folder:
                run_tool([self.program, *all_flags, "-c", path, "-o", "unit.o"], folder, f"on {path}")
                return (folder / "unit.o").read_bytes()

        return build_cache.cached([self.versions, all_flags, path, files], build)

    def link(self, objects: Sequence[bytes], assembly_folder: Path, library: Path, prefix: str) -> None:
        """Writes `library`, which exports only the symbols that start with `prefix` and needs only the C library."""
        files = {f"{index}.o": content for index, content in enumerate(objects)}
        with scratch_folder({"exports.map": f"{{ global: {prefix}_*; local: *; }};\n"}) as scratch:
            write_files(scratch, files)
            inputs = [*(str(scratch / name) for name in files), *read_files(assembly_folder, "*.S")]
            exports = ["-Xlinker", f"--version-script={scratch / 'exports.map'}", "-Wl,--exclude-libs=ALL"]
            naming = ["-Xlinker", f"-soname={library.name}", "-o", str(library.absolute())]
            command = [self.program, *_LINK_FLAGS, *exports, *naming, *inputs, *self.link_flags]
            run_tool(command, assembly_folder, "to link the library")

    def link_model(self, source_folder: Path, library: Path, prefix: str, kernels: Sequence[bytes] = ()) -> None:
        """Compiles the host code, and links it with the folder's data and any objects of kernels."""
        headers = read_files(source_folder, "runtime/*.h")

        def compile_unit(path: str, text: str) -> bytes:
            # The generated file can be very long, and it does little at run time.
            return self.compile(path, {path: text, **headers}, ["-O0" if path == "model.cpp" else "-O2"])

        units = read_files(source_folder, "runtime/*.cpp", "model.cpp")
        objects = in_parallel([partial(compile_unit, *unit) for unit in units.items()])
        self.link([*objects, *kernels], source_folder, library, prefix)
