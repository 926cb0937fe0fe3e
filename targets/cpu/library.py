"""Gathers the files of a model's library for a CPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mlcc.targets.backend import Emitted
from mlcc.targets.common.source import block
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.levels import Level
from mlcc.targets.cpu.openblas import find_openblas
from mlcc.targets.cpu.toolchain import BACKEND_FOLDER
from mlcc.targets.executable import Executable, Launch
from mlcc.targets.host.library import gather_files
from mlcc.targets.host.model_source import BaseModelSource
from mlcc.targets.weights import WeightFile, WeightWriter


class ModelSource(BaseModelSource[CpuKernel]):
    launch_arguments = "Kernel, buffers, sizes."

    def __init__(self, executable: Executable[CpuKernel], weights: WeightWriter, level: Level) -> None:
        self._level = level
        self.codes: dict[str, CpuKernel] = {}  # By digest.
        self.symbols: dict[str, str] = {}  # Likewise. Each kernel is named after its first use.
        for launch in executable.launches:
            for code in (variant.code for variant in launch.variants):
                self.codes.setdefault(code.digest, code)
                self.symbols.setdefault(code.digest, code.symbol(launch.kernel.name))

        every_code = [variant.code for launch in executable.launches for variant in launch.variants]
        self._needs = {
            "most_buffers": max((len(code.problem.slots) for code in every_code), default=0),
            "shared_scratch_bytes": max((code.shared_bytes for code in every_code), default=0),
            "thread_scratch_bytes": max((code.thread_bytes for code in every_code), default=0),
        }
        super().__init__(executable.plan, executable.launches, weights)

    def _kernel_tables(self) -> Iterator[str]:
        yield block('extern "C"', (f"KernelFunction {symbol};" for symbol in self.symbols.values()))
        yield block("bool is_supported()", [f"return {self._level.support_test};"])

    def _own_fields(self) -> Mapping[str, object]:
        return {"is_supported": "is_supported", **self._needs}

    def _call(self, launch: Launch[CpuKernel], code: CpuKernel) -> str:
        return f"to.launch({self.symbols[code.digest]}, {self._arguments(launch, code)});"


def emit(name: str, executable: Executable[CpuKernel], weights: WeightFile, level: Level) -> Emitted:
    source = ModelSource(executable, WeightWriter(weights, executable.plan, in_place=True), level)
    entries = {digest: _manifest_entry(code, source.symbols[digest]) for digest, code in source.codes.items()}
    kernels = {entry["source"]: source.codes[digest].source(entry["symbol"]) for digest, entry in entries.items()}
    emitted = gather_files(name, level.name, executable.plan, source, kernels, BACKEND_FOLDER, entries)
    return replace(
        emitted, libraries={x: find_openblas().file for code in source.codes.values() for x in code.libraries}
    )


def _manifest_entry(code: CpuKernel, symbol: str) -> dict[str, Any]:
    return {
        "symbol": symbol,
        "source": f"src/kernels/{symbol}.cpp",
        "shared_bytes": code.shared_bytes,
        "thread_bytes": code.thread_bytes,
    }
