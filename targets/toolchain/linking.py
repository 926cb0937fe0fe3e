"""Builds the shared library from a source folder: host code by g++, with the weights as data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlcc.targets.disk import write_files
from mlcc.targets.spelling import GENERATED_MARK
from mlcc.targets.toolchain import build_cache, glibc
from mlcc.targets.toolchain.sources import read_files
from mlcc.targets.toolchain.tools import in_parallel, run_tool, scratch_folder

_OLD_GLIBC = "old_glibc.cpp"

# Nothing is shared with another library, so that several models, even of one name, can live in a process.
_COMPILE_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique")
_LINK_FLAGS = ("-shared", "-s", "-static-libstdc++", "-static-libgcc", "-Wl,--build-id=none,-z,defs")


def assembly(purpose: str, lines: Sequence[str]) -> str:
    no_executable_stack = '.section .note.GNU-stack, "", %progbits'
    return "\n".join([f"{GENERATED_MARK} {purpose}", *lines, no_executable_stack, ""])


def data_symbol(name: str, section: str, alignment: int) -> list[str]:
    return [f".section {section}, %progbits", f".balign {alignment}", f".globl {name}", f".hidden {name}", f"{name}:"]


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

    def assemble(self, path: Path) -> bytes:
        """The object code of a file that embeds others from its folder."""
        with scratch_folder({}) as scratch:
            run_tool([self.program, "-c", path.name, "-o", str(scratch / "unit.o")], path.parent, f"on {path.name}")
            return (scratch / "unit.o").read_bytes()

    def compile_host_code(self, source_folder: Path) -> list[bytes]:
        headers = read_files(source_folder, "runtime/*.h")

        def compile_unit(path: str, text: str) -> bytes:
            # The generated file can be very long, and it does little at run time.
            return self.compile(path, {path: text, **headers}, ["-O0" if path == "model.cpp" else "-O2"])

        units = read_files(source_folder, "runtime/*.cpp", "model.cpp")
        return in_parallel([partial(compile_unit, *unit) for unit in units.items()])

    def seal(self, objects: Sequence[bytes], symbol: str, new_name: str) -> bytes:
        """The objects as one, whose only global definition is the renamed `symbol`. So several can be linked."""
        files = {f"{index}.o": content for index, content in enumerate(objects)}
        with scratch_folder({}) as scratch:
            write_files(scratch, files)
            run_tool([self.program, "-r", "-nostdlib", "-Wl,--force-group-allocation", *files, "-o", "all.o"], scratch)
            objcopy = run_tool([self.program, "-print-prog-name=objcopy"], scratch).strip()
            renaming = [f"--redefine-sym={symbol}={new_name}", f"--keep-global-symbol={new_name}"]
            run_tool([objcopy, *renaming, "all.o"], scratch)
            return (scratch / "all.o").read_bytes()

    def link(self, objects: Sequence[bytes], library: Path, prefix: str, data: Path | None = None) -> None:
        """Writes `library`, which exports only the symbols that start with `prefix` and needs only the C library.

        `data` is an assembly file that is too large to hold in memory.
        """
        fallbacks = self.compile(_OLD_GLIBC, read_files(Path(__file__).parent, _OLD_GLIBC), ["-O2"])
        files = {f"{index}.o": content for index, content in enumerate([*objects, fallbacks])}
        files[glibc.STUB_NAME] = glibc.stub_library(self.program)
        with scratch_folder({"exports.map": f"{{ global: {prefix}_*; local: *; }};\n"}) as scratch:
            write_files(scratch, files)
            inputs = ["-Wl,--no-as-needed", *(str(scratch / name) for name in files), *([data.name] if data else [])]
            exports = ["-Xlinker", f"--version-script={scratch / 'exports.map'}", "-Wl,--exclude-libs=ALL"]
            naming = ["-Xlinker", f"-soname={library.name}", "-o", str(library.absolute())]
            command = [self.program, *_LINK_FLAGS, *exports, *naming, *inputs, *self.link_flags, *glibc.HOMES]
            run_tool(command, data.parent if data else scratch, "to link the library")


@dataclass(frozen=True)
class Unlinked:
    """All of one target's object code, and the g++ that knows which libraries it needs."""

    gxx: Gxx
    objects: Sequence[bytes]
