"""Puts a kernel together from its phases, and gives them memory to hand values on in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.ir.types import DType
from mlcc.problems import Access, Problem, Slot
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.template import Packing

LINE_BYTES = 64


class KernelWriter:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem  # It gains a slot for each part of the scratch memory.
        self._definitions: list[str] = []
        self._phases: list[str] = []
        self._offsets: dict[int, int] = {}
        self._shared_bytes = 0

    def scratch(self, dtype: DType, elements: ix.Dim) -> int:
        """The slot of memory that all threads see."""
        slot = len(self.problem.slots)
        self.problem = replace(self.problem, slots=(*self.problem.slots, Slot(dtype, Access.WRITE)))
        self._offsets[slot] = self._shared_bytes
        self._shared_bytes += -(-max(ix.upper(elements), 0) * dtype.bytes // LINE_BYTES) * LINE_BYTES
        return slot

    def add_phase(self, phase: str, *definitions: str) -> None:
        self._definitions += definitions
        self._phases.append(phase)

    def finish(
        self, header: str, items: ix.Dim, *, thread_bytes: int = 0, packing: Mapping[int, Packing] | None = None
    ) -> CpuKernel:
        return CpuKernel(
            problem=self.problem,
            header=header,
            definitions=self._definitions,
            phases=self._phases,
            scratch_offsets=self._offsets,
            shared_bytes=self._shared_bytes,
            thread_bytes=thread_bytes,
            blocks=items,
            packing=packing or {},
        )
