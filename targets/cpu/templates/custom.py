"""A plugin's C++, with its blocks divided among the threads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.problems import CustomProblem
from mlcc.targets.common import custom
from mlcc.targets.common.source import struct
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.template import Knobs

_CYCLES_PER_RESULT = 10  # A guess, for code that nothing is known of.


class CustomTemplate(CpuTemplate[CustomProblem]):
    name = "custom"
    solves = CustomProblem

    def candidates(self, problem: CustomProblem, sizes: Sizes) -> Iterator[Knobs]:
        yield {}

    def estimate(self, problem: CustomProblem, knobs: Knobs, sizes: Sizes) -> float:
        cycles = _CYCLES_PER_RESULT * ix.concrete(count_of(problem.element), sizes)
        return costs.time_us(cycles, max(ix.concrete(problem.geometry.blocks, sizes), 1))

    def generate(self, problem: CustomProblem, knobs: Knobs) -> CpuKernel:
        embedded, emitter = custom.embed(problem, problem.cpp, "cpp"), Emitter(problem)
        blocks, call = ix.maximum(problem.geometry.blocks, 0), custom.call(problem, emitter.index)
        cycles = _CYCLES_PER_RESULT * ix.concrete(count_of(problem.element)) // max(ix.concrete(blocks), 1)
        members = [
            index_method(problem, "items", blocks),
            index_method(problem, "cycles", max(cycles, 1), result="float"),
            method("void", "run", ["int64_t block", "char* scratch"], [*emitter.lines, call]),
        ]
        writer = KernelWriter(problem)
        writer.add_phase("Nest<Blocks>", embedded.definitions, struct("Blocks", members))
        return replace(writer.finish("custom.h", blocks), preamble=embedded.includes)
