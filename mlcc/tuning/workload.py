"""A model as the tuner sees it: its launches and the memory that they use, without the weights' values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mlcc.compiler import Program, lower
from mlcc.costing import Costing
from mlcc.ir import DType, Graph
from mlcc.ir import index as ix
from mlcc.options import Options
from mlcc.plan.kernels import Buffer, Home, Plan
from mlcc.schedules.ranking import estimates
from mlcc.schedules.records import Records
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
    alternatives: tuple[Step, ...] = ()  # Kernels of other ways to write parts of the graph, for the graph search.

    @staticmethod
    def of(name: str, program: Program, target: Target = DEFAULT_TARGET, alternatives: Iterable[Plan] = ()) -> Workload:
        plan = program.plan
        times = [one.usual.time_us if ix.concrete(one.usual.code.blocks) > 0 else 0.0 for one in program.launches]
        weights = {buffer for kernel in plan.kernels for buffer in kernel.buffers if buffer.home is Home.WEIGHT}
        resident_bytes = sum(buffer.most_bytes for buffer in weights) + plan.arena.peak_live_bytes
        steps = _steps(plan, times, target)
        others = {
            step.task: step for other in alternatives for step in _steps(other, _estimates(other, target), target)
        }
        own = {step.task for step in steps}
        new = tuple(step for task, step in others.items() if task not in own)
        return Workload(name, steps, plan.arena.bytes, resident_bytes, new)

    @cached_property
    def key(self) -> str:
        return plan_key(step.task for step in self.steps)


def workload_of(name: str, graph: Graph, options: Options, target: Target, records: Records) -> Workload:
    """The model as `compile` would build it with these records, with what the graph search would like measured."""
    options = replace(options, megakernel=False)  # Schedules are tuned as launches of their own.
    program, costing = lower(graph, options, target, records=records), Costing(options, target, records)
    return Workload.of(name, program, target, map(costing.plan, program.alternatives))


def _estimates(plan: Plan, target: Target) -> list[float]:
    tasks = (Task.of(kernel.problem) for kernel in plan.kernels)
    return [min(estimates(task, target).values()) * all(map(task.extent, task.problem.variables())) for task in tasks]


def _steps(plan: Plan, times_us: Sequence[float], target: Target) -> tuple[Step, ...]:
    tasks = {problem: Task.of(problem) for problem in dict.fromkeys(kernel.problem for kernel in plan.kernels)}
    regions: dict[Buffer, Region] = {}
    for buffer in (buffer for kernel in plan.kernels for buffer in kernel.buffers if buffer not in regions):
        shape = (ix.concrete(buffer.elements),) if buffer.array is None else buffer.array.shape
        regions[buffer] = Region(len(regions), buffer.home, buffer.dtype, shape, plan.arena.offsets.get(buffer, 0))
    prefetches = plan_prefetches(plan.kernels, target)
    return tuple(
        Step(
            kernel.name,
            tasks[kernel.problem],
            tuple(regions[buffer] for buffer in kernel.buffers),
            kernel.overlaps_previous,
            time_us,
            prefetches.get(position),
        )
        for position, (kernel, time_us) in enumerate(zip(plan.kernels, times_us, strict=True))
    )
