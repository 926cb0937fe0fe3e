"""Cuts launches into tasks, and gives each a multiprocessor by list scheduling."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.types import Array
from mlcc.plan.kernels import Plan
from mlcc.problems import Problem
from mlcc.targets.cuda.megakernel.dependencies import Counters, derive_counters
from mlcc.targets.cuda.megakernel.regions import pitches_of, regions_of
from mlcc.targets.cuda.templates.base import Coverage, CudaTemplate
from mlcc.targets.executable import Launch, Megakernel, TileTask
from mlcc.targets.gpus import Target

MOST_WAITS = 11  # Of a task, as in megakernel.cuh.

# From a chain of near-empty layers on an H100: a step takes 1.1 us with dependent launches, and 1.5 with counters.
_LAUNCH_US, _HANDOVER_US, _TILE_US = 1.1, 1.0, 0.5
_LEAST_PATIENCE = 1 << 21  # Polls, each a trip to L2: about a second.
_POLLS_PER_PREDICTED_US = 20


def task_time_us(launch_us: float, tiles: int, target: Target) -> float:
    """How long each task of a launch takes. Blocks that would have shared a multiprocessor now take turns on it."""
    return max(launch_us - _LAUNCH_US, 0) + _TILE_US * -(-tiles // target.multiprocessors)


def plan_megakernel(
    plan: Plan, launches: Sequence[Launch], templates: Mapping[str, CudaTemplate], target: Target
) -> Megakernel:
    """For launches of fixed sizes and no clusters."""
    cuts = [_cuts(ix.concrete(launch.usual.code.blocks), target) for launch in launches]
    pitches = pitches_of(plan)

    regions = []
    coverages: dict[tuple[Problem, str], Coverage] = {}
    for launch, own_cuts in zip(launches, cuts, strict=True):
        problem, schedule = launch.kernel.problem, launch.usual.schedule
        key = problem, launch.usual.code.digest
        if key not in coverages:
            coverages[key] = templates[schedule.template].coverage(problem, schedule.knobs, np.arange(own_cuts[-1]))
        regions.append(regions_of(problem, launch.kernel.buffers, coverages[key], own_cuts, pitches))

    counters = derive_counters(regions, [len(own_cuts) - 1 for own_cuts in cuts], plan.arena.offsets)
    tasks = tuple(_list_schedule(launches, cuts, counters, target))
    end_us = max(task.end_us for task in tasks)
    return Megakernel(tasks, _LAUNCH_US + end_us, _LEAST_PATIENCE + int(_POLLS_PER_PREDICTED_US * end_us))


def _cuts(tiles: int, target: Target) -> Array:
    """Where each task's tiles start, and where the last one's end."""
    count = min(tiles, target.multiprocessors)
    return np.arange(count + 1) * tiles // count


def _list_schedule(
    launches: Sequence[Launch], cuts: Sequence[Array], counters: Counters, target: Target
) -> Iterator[TileTask]:
    """Each task goes to the multiprocessor that is free first, which has the longest to load its weights."""
    free = [(0.0, queue) for queue in range(target.multiprocessors)]
    complete: dict[int | None, float] = {}  # When each counter is.
    links = zip(counters.signals, counters.waits, strict=True)
    for number, (launch, own_cuts) in enumerate(zip(launches, cuts, strict=True)):
        duration = task_time_us(launch.usual.time_us, int(own_cuts[-1]), target)
        for first, end in itertools.pairwise(own_cuts.tolist()):
            start, queue = heapq.heappop(free)
            signal, waits = next(links)
            ready = max([start, *(complete[counter] + _HANDOVER_US for counter in waits)])

            while len(waits) > MOST_WAITS:
                yield TileTask(number, range(0), queue, waits[:MOST_WAITS], None, start, start, start)
                waits = waits[MOST_WAITS:]
            yield TileTask(number, range(first, end), queue, waits, signal, start, ready, ready + duration)

            complete[signal] = max(complete.get(signal, 0.0), ready + duration)
            heapq.heappush(free, (ready + duration, queue))
