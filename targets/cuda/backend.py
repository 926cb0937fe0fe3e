"""The CUDA backend: all that the rest of the compiler sees of NVIDIA's GPUs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from mlcc.errors import DeviceError, InputError
from mlcc.plan.kernels import Kernel, Plan
from mlcc.problems import CustomProblem, Format, Problem
from mlcc.runtime import gpu
from mlcc.targets.backend import Backend, Emitted, Link, Progress
from mlcc.targets.common import limits
from mlcc.targets.cuda.host import library, prefetch
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.measuring.builder import CudaBuilder, EmulatedBuilder
from mlcc.targets.cuda.measuring.device import CudaDevice, open_library
from mlcc.targets.cuda.megakernel.scheduling import schedule_megakernel
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.catalogue import template_types
from mlcc.targets.cuda.templates.gemm.cublas import CublasGemm
from mlcc.targets.cuda.toolchain.nvcc import compile_kernels
from mlcc.targets.cuda.toolchain.tools import find_toolchain
from mlcc.targets.emulator.build import build_emulated
from mlcc.targets.executable import Candidate, Chooser, Executable, Prefetch
from mlcc.targets.gpus import Target, find_target, target_of_gpu
from mlcc.targets.measuring import Build
from mlcc.targets.toolchain.linking import Unlinked
from mlcc.targets.weights import WeightFile

# None of these has been measured here. The latencies are those of NCCL's own model of a ring.
_PCIE = Link(latency_us=8, gb_per_s=25, hop_us=2)
_NVLINK_GB_PER_S = {80: 230, 90: 370, 100: 700, 103: 700}


def for_target(name: str) -> CudaBackend:
    """Only `native` looks at this machine."""
    return CudaBackend(target_of_gpu(gpu.native_target()) if name.lower() == "native" else find_target(name))


@dataclass(frozen=True)
class CudaBackend(Backend[CudaKernel]):
    architecture: Target
    template_types: tuple[type[CudaTemplate], ...] = field(default_factory=template_types)

    least_launch_us = 1.0
    buffer_alignment = 256
    fuses_layers = True
    host_link = _PCIE

    @property
    def target(self) -> str:
        return self.architecture.name

    @property
    def card(self) -> str:
        return self.architecture.card

    @property
    def preference(self) -> int:
        return self.architecture.capability  # Any is above a processor's.

    def peak_tflops(self, format: Format) -> float:
        card = self.architecture
        if format is Format.FLOAT32:
            return round(2 * card.float32_lanes * card.multiprocessors * card.clock_ghz / 1e3, 1)
        return card.tensor_tflops * 2 / format.dtype.bytes

    @property
    def parallel_rows(self) -> int:
        return 4 * self.architecture.multiprocessors

    def multiplies(self, format: Format) -> bool:
        return self.architecture.capability >= 80 or format not in (Format.TFLOAT32, Format.BFLOAT16)

    @property
    def multiplies_float8(self) -> bool:
        return self.architecture.capability >= 89

    @property
    def cache_bytes(self) -> int:
        return self.architecture.l2_bytes

    @property
    def memory_gb_per_s(self) -> int:
        return self.architecture.memory_gb_per_s

    @property
    def peer_link(self) -> Link:
        rate = _NVLINK_GB_PER_S.get(self.architecture.capability)
        return Link(latency_us=6.6, gb_per_s=rate, hop_us=0.6) if rate else _PCIE

    def check_limits(self, plan: Plan) -> None:
        limits.check_limits(plan)

    @cached_property
    def templates(self) -> Mapping[str, CudaTemplate]:
        return {template.name: template(self.architecture) for template in self.template_types}

    def with_libraries(self, names: Sequence[str]) -> Self:
        is_new = CublasGemm.name in names and CublasGemm not in self.template_types
        return replace(self, template_types=(*self.template_types, CublasGemm)) if is_new else self

    # ---- Programmatic dependent launch ----

    def may_be_overlapped(self, kernel: Kernel) -> bool:
        """Only if it has waited for all before it by the time that it lets the next one start.

        One that itself overlaps waits at its end, so no more than two run together.
        """
        templates = (template for template in self.templates.values() if isinstance(kernel.problem, template.solves))
        releases_early = any(template.may_release_on_entry(kernel.problem) for template in templates)
        return not kernel.overlaps_previous and not releases_early

    def plan_prefetches(self, kernels: Sequence[Kernel]) -> Mapping[int, Prefetch]:
        return prefetch.plan_prefetches(kernels, self.architecture)

    def schedule_megakernel(
        self, plan: Plan, rank: Callable[[Problem], Sequence[Candidate]], choose: Chooser | None
    ) -> Executable[CudaKernel]:
        if self.architecture.capability < 80:
            raise InputError("a megakernel needs the barriers of sm_80 or later", hint="leave --megakernel out")
        if any(isinstance(kernel.problem, CustomProblem) for kernel in plan.kernels):
            raise InputError("a plugin's kernel cannot be a part of a megakernel", hint="leave --megakernel out")

        def own(problem: Problem) -> list[Candidate]:
            return [candidate for candidate in rank(problem) if candidate.schedule.template != CublasGemm.name]

        return schedule_megakernel(plan, self.templates, self.architecture, own, choose)

    # ---- Emitting and building ----

    def check_toolchain(self) -> None:
        find_toolchain()

    def find_slow(self, kernels: Mapping[str, CudaKernel], progress: Progress | None = None) -> set[str]:
        sources = [code.source(symbol) for symbol, code in kernels.items()]
        compiled = compile_kernels(sources, self.architecture, progress)
        return {symbol for symbol, kernel in zip(kernels, compiled, strict=True) if kernel.faults}

    def emit(self, name: str, executable: Executable[CudaKernel], weights: WeightFile) -> Emitted:
        return library.emit(name, executable, weights, self.architecture)

    def compile(self, folder: Path, emitted: Emitted) -> tuple[Emitted, Unlinked]:
        return library.compile(folder, emitted, self.architecture)

    def build_emulated(self, folder: Path, *, strict: bool = False) -> Path:
        return build_emulated(folder / "src", strict=strict, target=self.architecture)

    # ---- Measuring ----

    def check_device(self) -> None:
        if (found := gpu.find_gpu().target) != self.target:
            raise DeviceError(f"this GPU is {found} and the target is {self.target} (-t native would measure)")

    def start_device(self) -> str:
        open_library(self.architecture)
        return gpu.find_gpu().name

    def builder(self, *, emulated: bool = False) -> CudaBuilder:
        """Persistent grids are fitted to this machine's card, if it has one of the target's kind."""
        typical = self.architecture.multiprocessors
        if emulated:
            return EmulatedBuilder(self.architecture, typical)
        is_here = gpu.has_gpu() and gpu.find_gpu().target == self.target
        return CudaBuilder(self.architecture, (is_here and gpu.find_gpu().multiprocessors) or typical)

    def open_device(self, build: Build) -> CudaDevice:
        return CudaDevice(build, self.architecture)
