"""Compiles candidates, several in each run of nvcc, and the measuring library that launches them."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from mlcc.errors import ToolchainError
from mlcc.schedules.records import Status
from mlcc.targets.cuda import build_cache
from mlcc.targets.cuda.host import RUNTIME_FOLDER
from mlcc.targets.cuda.nvcc import compile_file, read_log
from mlcc.targets.cuda.template import SYMBOL, KernelCode
from mlcc.targets.cuda.toolchain import find_toolchain, in_parallel, run_tool, scratch_folder, worker_count
from mlcc.targets.emulator.build import build_emulated
from mlcc.targets.gpus import Target

BATCH = 5  # Starting nvcc and parsing the headers costs about as much as one kernel does.

_RUNTIME_FILES = ("types.h", "description.h", "device.h", "device.cpp")
_LIBRARY_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-shared", "-Wl,-z,defs,--exclude-libs=ALL")


@dataclass(frozen=True)
class Build:
    """Compiled kernels, by their symbols. An emulated library has its kernels inside it, and their images are empty."""

    images: Mapping[str, bytes]
    faults: Mapping[str, tuple[Status, str]] = field(default_factory=dict)
    emulated_library: Path | None = None


def symbol_of(code: KernelCode) -> str:
    return f"candidate_{code.digest[:16]}"


def _source_of(code: KernelCode) -> str:
    return code.source.replace(SYMBOL, symbol_of(code))


class Builder:
    """Any thread may call it. It runs at most one nvcc for each core, and compiles no kernel twice."""

    def __init__(self, target: Target, multiprocessors: int | None = None) -> None:
        """`multiprocessors` is that of the card that measures, if it is known."""
        self.target, self.jobs = target, worker_count()
        self.multiprocessors = multiprocessors or target.multiprocessors
        self._cores = threading.Semaphore(self.jobs)
        self._images: dict[str, bytes] = {}
        self._faults: dict[str, tuple[Status, str]] = {}

    def build(self, codes: Sequence[KernelCode], worthwhile: Callable[[], bool] = lambda: True) -> Build:
        """A kernel that spills has an image and a fault. One that is not `worthwhile` by its turn has neither."""
        wanted = {symbol_of(code): code for code in codes}
        missing = [code for symbol, code in wanted.items() if symbol not in self._images and symbol not in self._faults]
        batches = 1 if len(missing) <= BATCH else max(min(self.jobs, len(missing)), -(-len(missing) // BATCH))
        if missing:
            in_parallel([partial(self._compile, missing[first::batches], worthwhile) for first in range(batches)])
        images = {symbol: self._images[symbol] for symbol in wanted if symbol in self._images}
        return Build(images, {symbol: self._faults[symbol] for symbol in wanted if symbol in self._faults})

    def _compile(self, codes: Sequence[KernelCode], worthwhile: Callable[[], bool]) -> None:
        toolchain = find_toolchain()
        try:
            with self._cores:
                if not worthwhile():
                    return
                image, log = compile_file(toolchain, "".join(map(_source_of, codes)), self.target)
        except ToolchainError as error:
            if len(codes) == 1:
                self._faults[symbol_of(codes[0])] = Status.FAILED, f"nvcc: {error.found or error.message}"
            for code in codes if len(codes) > 1 else ():
                self._compile([code], worthwhile)
            return
        for symbol in map(symbol_of, codes):
            if slowness := slowness_of(symbol, log):
                self._faults[symbol] = Status.SPILLS, slowness
            self._images[symbol] = image


def slowness_of(symbol: str, log: str) -> str:
    """What ptxas held against one of a file's kernels, if anything."""
    lines = re.findall(rf"Function properties for {symbol}\n.*|\(C75\d\d\).*{symbol}.*", log)
    kernel = read_log(b"", "\n".join(lines))
    return "; ".join([*([f"spills {kernel.spill_bytes} bytes"] if kernel.spill_bytes else []), *kernel.remarks])


class EmulatedBuilder(Builder):
    """Builds each set of kernels and the measuring library together, for the CPU."""

    def build(self, codes: Sequence[KernelCode], worthwhile: Callable[[], bool] = lambda: True) -> Build:
        kernels = {f"kernels/{symbol_of(code)}.cu": _source_of(code) for code in codes}
        with self._cores, scratch_folder(_library_files(self.target, emulated=True) | kernels) as folder:
            library = build_emulated(folder, target=self.target)
        return Build(dict.fromkeys(map(symbol_of, codes), b""), emulated_library=library)


def _library_files(target: Target, *, emulated: bool) -> dict[str, str]:
    exact = target.nvcc_architecture.endswith("a")
    settings = {"CAPABILITY": target.capability, "EXACT_CAPABILITY": int(exact), "EMULATED": int(emulated)}
    return {
        "library.cpp": Path(__file__).with_name("library.cpp").read_text(encoding="utf-8"),
        "target.h": "".join(f"#define {name} {value}\n" for name, value in settings.items()),
        **{f"runtime/{name}": (RUNTIME_FOLDER / name).read_text(encoding="utf-8") for name in _RUNTIME_FILES},
    }


@cache
def measuring_library(target: Target) -> bytes:
    """The shared library for a real GPU."""
    toolchain, files = find_toolchain(), _library_files(target, emulated=False)

    def build() -> bytes:
        sources = [*toolchain.include_flags, "library.cpp", "runtime/device.cpp"]
        libraries = [*toolchain.library_flags, "-lcudart_static", "-ldl", "-lpthread", "-lrt"]
        with scratch_folder(files) as folder:
            command = [toolchain.gxx, *_LIBRARY_FLAGS, *sources, *libraries, "-o", "library.so"]
            run_tool(command, folder, "on the measuring library")
            return (folder / "library.so").read_bytes()

    return build_cache.cached([toolchain.versions, _LIBRARY_FLAGS, files], build)
