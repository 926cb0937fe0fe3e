"""A plugin's CUDA, inside the frame of any other kernel."""

from __future__ import annotations

from collections.abc import Iterator

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.problems import CustomProblem
from mlcc.targets.common import custom
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.template import Knobs

_LEAST_US = 2


class CustomTemplate(CudaTemplate[CustomProblem]):
    name = "custom"
    solves = CustomProblem

    def candidates(self, problem: CustomProblem, sizes: Sizes) -> Iterator[Knobs]:
        yield {}

    def estimate(self, problem: CustomProblem, knobs: Knobs, sizes: Sizes) -> float:
        return _LEAST_US + problem.work(sizes).bytes / self.target.bytes_per_us

    def generate(self, problem: CustomProblem, knobs: Knobs) -> CudaKernel:
        embedded, emitter = custom.embed(problem, problem.cuda, "cuda"), Emitter(problem)
        call = custom.call(problem, emitter.index)
        body = source.struct(
            "Blocks", [source.method("void run(const Parameters& p, int block)", [*emitter.lines, call])]
        )
        return CudaKernel(
            problem=problem,
            preamble=embedded.includes,
            header="custom.cuh",
            definitions=[embedded.definitions, body, "using Kernel = Custom<Blocks>;"],
            blocks=ix.maximum(problem.geometry.blocks, 0),
            threads=problem.geometry.threads,
            shared_bytes=problem.geometry.shared_bytes,
        )


TEMPLATES = (CustomTemplate,)
