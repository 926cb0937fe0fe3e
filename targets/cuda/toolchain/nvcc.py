"""Compiles kernels to machine code, each on its own, so that each is cached on its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlcc.targets.backend import Progress
from mlcc.targets.cuda.toolchain.tools import Toolchain, find_toolchain
from mlcc.targets.disk import check_space
from mlcc.targets.gpus import Target
from mlcc.targets.toolchain import build_cache
from mlcc.targets.toolchain.sources import included_headers
from mlcc.targets.toolchain.tools import in_parallel, run_tool, scratch_folder

INCLUDE_FOLDER = Path(__file__).parents[1] / "include"


@dataclass(frozen=True)
class CompiledKernel:
    """A fatbin, with what ptxas said of it. Spills and remarks (such as C7510, serialised wgmma) mean slow code."""

    image: bytes
    registers: int
    spill_bytes: int
    remarks: tuple[str, ...]

    @property
    def faults(self) -> str:
        """What makes it slow, if anything."""
        spills = [f"it spills {self.spill_bytes} bytes of registers"] if self.spill_bytes else []
        return "; ".join([*spills, *self.remarks])


def compile_kernels(sources: Sequence[str], target: Target, progress: Progress | None = None) -> list[CompiledKernel]:
    """Compiles CUDA files in parallel. The first that fails raises `ToolchainError`."""
    toolchain = find_toolchain()
    outputs = in_parallel([partial(compile_file, toolchain, source, target) for source in sources], progress)
    build_cache.trim()
    return [read_log(image, log) for image, log in outputs]


def compile_file(toolchain: Toolchain, source: str, target: Target) -> tuple[bytes, str]:
    """The fatbin of a file with any number of kernels, and what `ptxas -v` printed."""
    headers = included_headers([source], INCLUDE_FOLDER)
    files = {"kernel.cu": source} | {f"include/{path}": text for path, text in headers.items()}
    # -arch=sm_90a would also build for plain compute_90, which has no wgmma.
    architecture = f"arch=compute_{target.nvcc_architecture},code=sm_{target.nvcc_architecture}"
    flags = ["-fatbin", "-std=c++17", "-O3", "-Xptxas", "-v", "-gencode", architecture, "-Iinclude"]

    def build() -> bytes:
        symbol = re.search(r"__global__[^{]*?\bvoid\s+(\w+)", source)
        with scratch_folder(files) as folder:
            command = [toolchain.nvcc, "-ccbin", toolchain.gxx, *flags, "kernel.cu", "-o", "kernel.fatbin"]
            log = run_tool(command, folder, f"on kernel {symbol[1]}" if symbol else "")
            image = (folder / "kernel.fatbin").read_bytes()
            check_space("nvcc", log, folder)  # It may ignore a failed write, and the cache would keep the result.
            return log.encode() + b"\0" + image

    log, _, image = build_cache.cached([toolchain.versions, flags, files], build).partition(b"\0")
    return image, log.decode()


def read_log(image: bytes, log: str) -> CompiledKernel:
    """Picks the figures out of what `ptxas -v` printed."""
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)), default=0)
    spill_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    remarks = dict.fromkeys(remark.strip() for remark in re.findall(r"\(C75\d\d\).*", log))
    return CompiledKernel(image, registers, spill_bytes, tuple(remarks))
