"""The CPU backend: all that the rest of the compiler sees of processors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from mlcc.errors import DeviceError, InputError
from mlcc.options import Precision
from mlcc.plan.kernels import Kernel, Plan
from mlcc.problems import Format, Problem
from mlcc.runtime.cpu import find_cpu
from mlcc.targets.backend import Backend, Emitted, Link, Progress
from mlcc.targets.common import limits
from mlcc.targets.cpu import library, openblas, toolchain
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.levels import Level, find_level, runs_here
from mlcc.targets.cpu.measuring.builder import CpuBuilder
from mlcc.targets.cpu.measuring.device import CpuDevice, open_library
from mlcc.targets.cpu.templates import costs, sequences
from mlcc.targets.cpu.templates.attention import FlashAttention
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.blas import BlasGemm
from mlcc.targets.cpu.templates.byte_blocks import ByteBlockGemm
from mlcc.targets.cpu.templates.custom import CustomTemplate
from mlcc.targets.cpu.templates.decode_attention import DecodeAttention
from mlcc.targets.cpu.templates.gemm import GemmTemplate
from mlcc.targets.cpu.templates.long_rows import LongRowsTemplate
from mlcc.targets.cpu.templates.loop_nest import LoopNestTemplate
from mlcc.targets.cpu.templates.recurrence import Recurrence
from mlcc.targets.cpu.templates.row_nest import RowNestTemplate
from mlcc.targets.cpu.templates.unpacking import UnpackingGemm
from mlcc.targets.cpu.templates.winograd import WinogradTemplate
from mlcc.targets.executable import Candidate, Chooser, Executable, Prefetch
from mlcc.targets.measuring import Build
from mlcc.targets.toolchain.linking import Unlinked
from mlcc.targets.weights import WeightFile

TEMPLATES: tuple[type[CpuTemplate[Any]], ...] = (
    GemmTemplate, UnpackingGemm, ByteBlockGemm, WinogradTemplate, FlashAttention, DecodeAttention, Recurrence,
    LoopNestTemplate, RowNestTemplate, LongRowsTemplate, CustomTemplate,
    sequences.Scan, sequences.Scatter, sequences.Search, sequences.Sort, sequences.Suppress,
)  # fmt: skip


def for_target(name: str) -> CpuBackend:
    return CpuBackend(find_level(name.lower()))


@dataclass(frozen=True)
class CpuBackend(Backend[CpuKernel]):
    level: Level
    has_blas: bool = False

    is_host = True
    default_precision = Precision.FP32
    least_launch_us = costs.CALL_US
    least_share_multiplied = 0.25
    buffer_alignment = 64
    host_link = Link(latency_us=5, gb_per_s=5)

    @property
    def target(self) -> str:
        return self.level.name

    @property
    def card(self) -> str:
        return f"{costs.CORES} cores at {costs.CLOCK_GHZ} GHz"

    @property
    def machine(self) -> str:
        return self.level.machine

    @property
    def preference(self) -> int:
        return self.level.lanes

    def peak_tflops(self, format: Format) -> float:
        terms = self.level.lanes * (4 if format is Format.INT8 else 1)
        return round(2 * costs.MULTIPLY_ADDS_PER_CYCLE * terms * costs.CORES * costs.CLOCK_GHZ / 1e3, 3)

    @property
    def cache_bytes(self) -> int:
        """Of the cores' own. From beyond those, weights come about as slowly as from memory."""
        return costs.CORES * costs.L2_BYTES

    @property
    def memory_gb_per_s(self) -> int:
        return round(costs.MEMORY_BYTES_PER_CYCLE * costs.CORES * costs.CLOCK_GHZ)

    @property
    def peer_link(self) -> Link:
        """MPI between the processes of one host, called from Python."""
        return Link(latency_us=20, gb_per_s=5, hop_us=2)

    def check_limits(self, plan: Plan) -> None:
        limits.check_limits(plan)

    @property
    def multiplies_byte_blocks(self) -> bool:
        return self.level.machine == "x86_64"  # Plain NEON has no dot product of bytes.

    @cached_property
    def templates(self) -> Mapping[str, CpuTemplate[Any]]:
        kinds: Sequence[type[CpuTemplate[Any]]] = (*TEMPLATES, BlasGemm) if self.has_blas else TEMPLATES
        return {kind.name: kind(self.level) for kind in kinds}

    def with_libraries(self, names: Sequence[str]) -> Self:
        return replace(self, has_blas=openblas.NAME in names and bool(openblas.find_openblas()))

    # ---- Launches run one after another ----

    def may_be_overlapped(self, kernel: Kernel) -> bool:
        return False

    def plan_prefetches(self, kernels: Sequence[Kernel]) -> Mapping[int, Prefetch]:
        return {}

    def schedule_megakernel(
        self, plan: Plan, rank: Callable[[Problem], Sequence[Candidate]], choose: Chooser | None
    ) -> Executable[CpuKernel]:
        raise InputError("--megakernel is for GPUs: on a CPU, a launch is only a call", hint="leave the flag out")

    # ---- Emitting and building ----

    def check_toolchain(self) -> None:
        toolchain.find_compiler(self.level)

    def find_slow(self, kernels: Mapping[str, CpuKernel], progress: Progress | None = None) -> set[str]:
        sources = [code.source(symbol) for symbol, code in kernels.items()]
        if sources:
            toolchain.compile_kernels(toolchain.find_compiler(self.level), sources, self.level, progress)
        return set()

    def emit(self, name: str, executable: Executable[CpuKernel], weights: WeightFile) -> Emitted:
        return library.emit(name, executable, weights, self.level)

    def compile(self, folder: Path, emitted: Emitted) -> tuple[Emitted, Unlinked]:
        return emitted, toolchain.compile_library(folder / "src", self.level, emitted.libraries)

    def build_emulated(self, folder: Path, *, strict: bool = False) -> Path:
        raise InputError(f"a build for {self.target} runs natively, and has no emulator")

    # ---- Measuring ----

    measurement_error = 0.08

    def check_device(self) -> None:
        if not runs_here(self.level):
            raise DeviceError(f"this processor cannot run code for {self.target} (-t cpu would measure)")

    def start_device(self) -> str:
        return f"{find_cpu().name}, {open_library(self.level).threads} threads"

    def builder(self, *, emulated: bool = False) -> CpuBuilder:
        return CpuBuilder(self.level)

    def open_device(self, build: Build) -> CpuDevice:
        return CpuDevice(build, self.level)
