"""Gathers the files of a model's library, and builds it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlcc.targets.backend import Emitted
from mlcc.targets.cuda.host.model_source import LibraryKernel, ModelSource, name_kernels
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.megakernel.host import MegakernelSource, name_megakernel
from mlcc.targets.cuda.toolchain import linker
from mlcc.targets.cuda.toolchain.nvcc import compile_kernels
from mlcc.targets.disk import write_files
from mlcc.targets.executable import Executable
from mlcc.targets.gpus import Target
from mlcc.targets.host.library import gather_files
from mlcc.targets.toolchain.linking import Unlinked
from mlcc.targets.weights import WeightFile, WeightWriter

BACKEND_FOLDER = Path(__file__).parents[1]
CUBLAS_FILE, NCCL_FILE = "libcublasLt.so.13", "libnccl.so.2"


class SlowKernelWarning(UserWarning):
    """A kernel spills registers, or ptxas undid its pipelining. Its results are still right."""


def emit(name: str, executable: Executable[CudaKernel], weights_file: WeightFile, target: Target) -> Emitted:
    weights = WeightWriter(weights_file, executable.plan)
    kernels = name_kernels(executable.launches)
    source: ModelSource
    if executable.megakernel:
        whole = name_megakernel(executable.plan, executable.launches)
        kernels = dict.fromkeys(kernels, whole)
        source = MegakernelSource(executable, executable.megakernel, whole, weights, target)
    else:
        source = ModelSource(executable.plan, executable.launches, kernels, weights, target)
    codes = [variant.code for launch in executable.launches for variant in launch.variants]
    entries = {code.digest: _manifest_entry(code, kernels[code.digest]) for code in codes}
    sources = {kernel.path: kernel.source for kernel in kernels.values()}
    emitted = gather_files(name, target.name, executable.plan, source, sources, BACKEND_FOLDER, entries)
    libraries = {name: CUBLAS_FILE for code in codes for name in code.libraries}
    return replace(emitted, libraries=libraries | ({"nccl": NCCL_FILE} if executable.plan.rank else {}))


def _manifest_entry(code: CudaKernel, kernel: LibraryKernel) -> dict[str, Any]:
    return {
        "symbol": kernel.symbol,
        "source": kernel.path,
        "registers": None,
        "spill_bytes": None,
        "remarks": [],
        "shared_bytes": code.shared_bytes,
        "threads": code.threads,
        "cluster": code.cluster,
    }


def compile(folder: Path, emitted: Emitted, target: Target) -> tuple[Emitted, Unlinked]:
    sources = {Path(path).stem: text for path, text in emitted.files.items() if path.endswith(".cu")}
    compiled = dict(zip(sources, compile_kernels(list(sources.values()), target), strict=True))
    write_files(folder / "src", {linker.image_path(symbol): kernel.image for symbol, kernel in compiled.items()})
    write_files(folder / "src", {"images.S": linker.images_assembly(list(compiled))})

    for symbol, kernel in compiled.items():
        if kernel.faults:
            warnings.warn(f"kernel {symbol} may be slow: {kernel.faults}", SlowKernelWarning, stacklevel=2)

    def with_report(entry: Mapping[str, Any]) -> dict[str, Any]:
        kernel = compiled[entry["symbol"]]
        return {**entry, "registers": kernel.registers, "spill_bytes": kernel.spill_bytes, "remarks": [*kernel.remarks]}

    entries = {digest: with_report(entry) for digest, entry in emitted.kernels.items()}
    return replace(emitted, kernels=entries), linker.compile_library(folder / "src")
