"""A model as the tuner sees it: its launches and the memory that they use, without the weights' values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from mlcc.compiler import Program, for_each_device, lower, shard
from mlcc.costing import Costing
from mlcc.crossing import may_cross, plan_across_layers
from mlcc.ir import DType, Graph
from mlcc.ir import index as ix
from mlcc.options import Options
from mlcc.passes.pipeline import group_kernels
from mlcc.plan.kernels import Buffer, Home, Plan
from mlcc.plan.lowering import make_plan
from mlcc.problems import CustomProblem
from mlcc.schedules.database import Database
from mlcc.schedules.ranking import estimates
from mlcc.schedules.tasks import Task, plan_key, tasks_of
from mlcc.targets.backend import Backend
from mlcc.targets.executable import Prefetch


@dataclass(frozen=True)
class TracedBuffer:
    """A buffer at the usual sizes. Only a weight's shape has more than one axis."""

    number: int
    home: Home
    dtype: DType
    shape: tuple[int, ...]
    arena_offset: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bytes


@dataclass(frozen=True)
class TracedLaunch:
    """`time_us` is what the compiler expected of it, or 0 if it has nothing to do at the usual sizes or to tune."""

    name: str
    task: Task
    buffers: tuple[TracedBuffer, ...]
    overlaps_previous: bool
    time_us: float
    prefetch: Prefetch | None = None


@dataclass(frozen=True)
class Workload:
    """Small enough to send to another process."""

    name: str
    launches: tuple[TracedLaunch, ...]
    arena_bytes: int
    resident_bytes: int  # What has to stay in the cache from one run to the next for the weights to be warm.
    alternatives: tuple[TracedLaunch, ...] = ()  # Of other ways to write parts of the graph, for the graph search.

    @staticmethod
    def of(name: str, program: Program, backend: Backend, alternatives: Iterable[Plan] = ()) -> Workload:
        plan, variants = program.plan, [launch.usual for launch in program.launches]
        times = [variant.time_us if ix.concrete(variant.code.blocks) > 0 else 0.0 for variant in variants]
        launches = _trace(plan, times, backend)

        traces = (_trace(other, _estimates(other, backend), backend) for other in alternatives)
        others = {launch.task: launch for trace in traces for launch in trace}
        for launch in launches:
            others.pop(launch.task, None)

        resident_bytes = sum(buffer.most_bytes for buffer in plan.weights) + plan.arena.peak_live_bytes
        return Workload(name, launches, plan.arena.bytes, resident_bytes, tuple(others.values()))

    @cached_property
    def key(self) -> str:
        return plan_key(launch.task for launch in self.launches)


def workloads_of(name: str, graph: Graph, options: Options, database: Database) -> list[Workload]:
    """One for each rank whose kernels differ."""
    of_share = partial(workload_of, name, options=options, database=database)
    found = for_each_device(of_share, graph, shard(graph, options, database.backend))
    return list({workload.key: workload for workload in found}.values())


def workload_of(name: str, graph: Graph, options: Options, database: Database) -> Workload:
    """The model as `compile` would build it with these records, with the other forms that it would like measured."""
    options = replace(options, megakernel=False, memory=None)  # Schedules are tuned as launches of their own.
    program = lower(graph, options, database)
    costing = Costing(options, database, program.regimes)
    backend, alternatives = database.backend, list(map(costing.plan, program.alternatives))
    if may_cross(options, backend) and not options.fuse_layers:
        for block in program.unfused:
            alternatives += [make_plan(group_kernels(block, options, backend), backend)]
            alternatives += [plan_across_layers(block, options, backend)]
    return Workload.of(name, program, backend, alternatives)


def _estimates(plan: Plan, backend: Backend) -> list[float]:
    def estimate(task: Task) -> float:
        has_work = all(map(task.extent, task.problem.variables()))
        return min(estimates(task, backend).values()) if has_work else 0.0

    return [estimate(task) for task in tasks_of(plan)]


def _trace(plan: Plan, times_us: Sequence[float], backend: Backend) -> tuple[TracedLaunch, ...]:
    traced: dict[Buffer, TracedBuffer] = {}

    def trace_buffer(buffer: Buffer) -> TracedBuffer:
        shape = (ix.concrete(buffer.elements),) if buffer.array is None else buffer.array.shape
        offset = plan.arena.offsets.get(buffer, 0)
        return traced.setdefault(buffer, TracedBuffer(len(traced), buffer.home, buffer.dtype, shape, offset))

    prefetches = backend.plan_prefetches(plan.kernels)
    launches = []
    for position, (kernel, task, expected_us) in enumerate(zip(plan.kernels, tasks_of(plan), times_us, strict=True)):
        time_us = 0.0 if isinstance(task.problem, CustomProblem) else expected_us
        buffers, prefetch = tuple(map(trace_buffer, kernel.buffers)), prefetches.get(position)
        launches.append(TracedLaunch(kernel.name, task, buffers, kernel.overlaps_previous, time_us, prefetch))
    return tuple(launches)
