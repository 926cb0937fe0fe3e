"""Compiles candidates, several in each run of nvcc, and the measuring library that launches them."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from mlcc.errors import ToolchainError
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.toolchain.nvcc import compile_file, read_log
from mlcc.targets.cuda.toolchain.tools import find_toolchain
from mlcc.targets.emulator.build import build_emulated
from mlcc.targets.gpus import Target
from mlcc.targets.host.library import runtime_sources
from mlcc.targets.measuring import Build, Builder, Status
from mlcc.targets.toolchain import build_cache
from mlcc.targets.toolchain.tools import in_parallel, run_tool, scratch_folder, worker_count

_RUNTIME_UNITS = ("runtime/cublas.cpp", "runtime/device.cpp", "runtime/failure.cpp", "runtime/launch.cpp")
_LIBRARY_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-shared", "-Wl,-z,defs,--exclude-libs=ALL")


def symbol_of(code: CudaKernel) -> str:
    return f"candidate_{code.digest[:16]}"


class CudaBuilder(Builder[CudaKernel]):
    """It runs at most one nvcc for each core. `multiprocessors` is that of the card that will measure."""

    batch = 5  # Starting nvcc and parsing the headers costs about as much as one kernel does.

    def __init__(self, target: Target, multiprocessors: int) -> None:
        self.target, self.multiprocessors, self.jobs = target, multiprocessors, worker_count()
        self._cores = threading.Semaphore(self.jobs)
        self._images: dict[str, bytes] = {}
        self._faults: dict[str, tuple[Status, str]] = {}

    def build(self, codes: Sequence[CudaKernel], worthwhile: Callable[[], bool] = lambda: True) -> Build:
        wanted = {code.digest: code for code in codes}
        missing = [code for digest, code in wanted.items() if digest not in self._images and digest not in self._faults]
        if missing:
            # Whatever needs more than one run of nvcc is spread over every core.
            needed = math.ceil(len(missing) / self.batch)
            batches = 1 if needed == 1 else max(min(self.jobs, len(missing)), needed)
            in_parallel([partial(self._compile, missing[first::batches], worthwhile) for first in range(batches)])

        images = {digest: self._images[digest] for digest in wanted if digest in self._images}
        faults = {digest: self._faults[digest] for digest in wanted if digest in self._faults}
        return Build(images, faults, self.multiprocessors)

    def close(self) -> None:
        build_cache.trim()

    def _source(self, code: CudaKernel) -> str:
        return code.fitted(self.multiprocessors).source(symbol_of(code))

    def _compile(self, codes: Sequence[CudaKernel], worthwhile: Callable[[], bool]) -> None:
        toolchain = find_toolchain()
        try:
            with self._cores:
                if not worthwhile():
                    return
                image, log = compile_file(toolchain, "".join(map(self._source, codes)), self.target)
        except ToolchainError as error:
            if len(codes) == 1:
                self._faults[codes[0].digest] = Status.FAILED, f"nvcc: {error.found or error.message}"
            else:
                for code in codes:
                    self._compile([code], worthwhile)
            return

        for code in codes:
            if faults := faults_of(symbol_of(code), log):
                self._faults[code.digest] = Status.SPILLS, faults
            self._images[code.digest] = image


def faults_of(symbol: str, log: str) -> str:
    """What ptxas held against one of a file's kernels, if anything."""
    lines = re.findall(rf"Function properties for {symbol}\n.*|\(C75\d\d\).*{symbol}.*", log)
    return read_log(b"", "\n".join(lines)).faults


class EmulatedBuilder(CudaBuilder):
    """Builds each set of kernels and the measuring library together, for the CPU."""

    is_emulated = True

    def build(self, codes: Sequence[CudaKernel], worthwhile: Callable[[], bool] = lambda: True) -> Build:
        kernels = {f"kernels/{symbol_of(code)}.cu": self._source(code) for code in codes}
        with self._cores, scratch_folder(_library_files(self.target, emulated=True) | kernels) as folder:
            library = build_emulated(folder, target=self.target)
        return Build({code.digest: b"" for code in codes}, {}, self.multiprocessors, library)


def _library_files(target: Target, *, emulated: bool) -> dict[str, str]:
    exact = target.nvcc_architecture.endswith("a")
    settings = {"CAPABILITY": target.capability, "EXACT_CAPABILITY": int(exact), "EMULATED": int(emulated)}
    runtime = runtime_sources(Path(__file__).parents[1])
    return {
        "library.cpp": Path(__file__).with_name("library.cpp").read_text(encoding="utf-8"),
        "target.h": "".join(f"#define {name} {value}\n" for name, value in settings.items()),
        **{path: text for path, text in runtime.items() if path.endswith(".h") or path in _RUNTIME_UNITS},
    }


@cache
def measuring_library(target: Target) -> bytes:
    """The shared library for a real GPU."""
    toolchain, files = find_toolchain(), _library_files(target, emulated=False)

    def build() -> bytes:
        sources = [*toolchain.include_flags, "library.cpp", *_RUNTIME_UNITS]
        libraries = [*toolchain.library_flags, "-lcudart_static", "-ldl", "-lpthread", "-lrt"]
        with scratch_folder(files) as folder:
            command = [toolchain.gxx, *_LIBRARY_FLAGS, *sources, *libraries, "-o", "library.so"]
            run_tool(command, folder, "on the measuring library")
            return (folder / "library.so").read_bytes()

    return build_cache.cached([toolchain.versions, _LIBRARY_FLAGS, files], build)
