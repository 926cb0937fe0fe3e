"""Compiles each candidate into a small shared library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from mlcc.errors import ToolchainError
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.levels import Level
from mlcc.targets.cpu.toolchain import compile_kernel, find_compiler
from mlcc.targets.measuring import Build, Builder, Status
from mlcc.targets.toolchain import build_cache
from mlcc.targets.toolchain.linking import Gxx
from mlcc.targets.toolchain.tools import in_parallel, scratch_folder, worker_count

SYMBOL = "measure_candidate"


def shared_library(gxx: Gxx, objects: Sequence[bytes]) -> bytes:
    """It exports the visible symbols that start with `measure_`."""
    with scratch_folder({}) as folder:
        gxx.link(objects, folder / "measuring.so", "measure")
        return (folder / "measuring.so").read_bytes()


class CpuBuilder(Builder[CpuKernel]):
    disturbs_device = True

    def __init__(self, level: Level) -> None:
        self.level, self.jobs = level, worker_count()
        self.batch = min(max(self.jobs, 4), 8)
        self._images: dict[str, bytes] = {}
        self._faults: dict[str, tuple[Status, str]] = {}

    def build(self, codes: Sequence[CpuKernel], worthwhile: Callable[[], bool] = lambda: True) -> Build:
        wanted = {code.digest: code for code in codes}
        missing = [code for digest, code in wanted.items() if digest not in self._images and digest not in self._faults]
        in_parallel([partial(self._compile, code, worthwhile) for code in missing])

        images = {digest: self._images[digest] for digest in wanted if digest in self._images}
        return Build(images, {digest: self._faults[digest] for digest in wanted if digest in self._faults})

    def close(self) -> None:
        build_cache.trim()

    def _compile(self, code: CpuKernel, worthwhile: Callable[[], bool]) -> None:
        gxx, source = (
            find_compiler(self.level, code.libraries),
            f"#pragma GCC visibility push(default)\n{code.source(SYMBOL)}",
        )
        try:
            if worthwhile():
                self._images[code.digest] = shared_library(gxx, [compile_kernel(gxx, source, self.level)])
        except ToolchainError as error:
            self._faults[code.digest] = Status.FAILED, f"g++: {error.found or error.message}"
