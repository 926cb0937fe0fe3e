"""A model as the tuner sees it: its launches and the memory that they use, without the weights' values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from mlcc.compiler import Program
from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.plan.kernels import Buffer, Home
from mlcc.schedules.tasks import Task, plan_key
from mlcc.targets.cuda.prefetch import plan_prefetches
from mlcc.targets.gpus import DEFAULT_TARGET, Target


@dataclass(frozen=True)
class Region:
    """A buffer at the usual sizes. Only a weight's shape has more than one axis."""

    number: int
    home: Home
    dtype: DType
    shape: tuple[int, ...]
    arena_offset: int


@dataclass(frozen=True)
class Step:
    """One launch. `time_us` is what the compiler expected of it, or 0 if it has nothing to do at the usual sizes."""

    name: str
    task: Task
    regions: tuple[Region, ...]
    overlaps_previous: bool
    time_us: float
    prefetches: tuple[int, int] | None = None  # The step and the slot whose weights it pulls into L2.


@dataclass(frozen=True)
class Workload:
    """Small enough to send to another process."""

    name: str
    steps: tuple[Step, ...]
    arena_bytes: int
    resident_bytes: int  # What has to stay in the L2 cache from one run to the next for the weights to be warm.

    @staticmethod
    def of(name: str, program: Program, target: Target = DEFAULT_TARGET) -> Workload:
        plan, prefetches = program.plan, plan_prefetches(program.plan.kernels, target)
        tasks = {problem: Task.of(problem) for problem in dict.fromkeys(kernel.problem for kernel in plan.kernels)}
        regions: dict[Buffer, Region] = {}
        for buffer in (buffer for kernel in plan.kernels for buffer in kernel.buffers if buffer not in regions):
            shape = (ix.concrete(buffer.elements),) if buffer.array is None else buffer.array.shape
            regions[buffer] = Region(len(regions), buffer.home, buffer.dtype, shape, plan.arena.offsets.get(buffer, 0))
        steps = tuple(
            Step(
                kernel.name,
                tasks[kernel.problem],
                tuple(regions[buffer] for buffer in kernel.buffers),
                kernel.overlaps_previous,
                launch.usual.time_us if ix.concrete(launch.usual.code.blocks) > 0 else 0.0,
                prefetches.get(position),
            )
            for position, (kernel, launch) in enumerate(zip(plan.kernels, program.launches, strict=True))
        )
        weights = sum(buffer.most_bytes for buffer in regions if buffer.home is Home.WEIGHT)
        return Workload(name, steps, plan.arena.bytes, weights + plan.arena.peak_live_bytes)

    @cached_property
    def key(self) -> str:
        return plan_key(step.task for step in self.steps)
