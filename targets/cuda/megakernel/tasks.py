"""Cuts launches into tasks, and gives each a multiprocessor by list scheduling."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.types import Array
from mlcc.plan.kernels import Plan
from mlcc.plan.problems import Problem
from mlcc.targets.cuda.catalogue import all_templates
from mlcc.targets.cuda.megakernel.dependencies import Counters, derive_counters
from mlcc.targets.cuda.megakernel.regions import pitches_of, regions_of
from mlcc.targets.cuda.template import Coverage, Launch
from mlcc.targets.gpus import Target

MOST_WAITS = 11  # Of a task, as in megakernel.cuh.

# From a chain of near-empty layers on an H100: a step takes 1.1 us with dependent launches, and 1.5 with counters.
_LAUNCH_US, _HANDOVER_US, _TILE_US = 1.1, 1.0, 0.5
_LEAST_PATIENCE = 1 << 21  # Polls, each a trip to L2: about a second.
_POLLS_PER_PREDICTED_US = 20


@dataclass(frozen=True)
class Task:
    """Some tiles of a launch. One with no tiles only waits, for a task that has too many counters to poll at once.

    The times are predictions: when the queue gets to it, when its inputs are there too, and when it ends.
    """

    launch: int
    tiles: range
    queue: int
    waits: tuple[int, ...]
    signal: int | None
    start_us: float
    ready_us: float
    end_us: float


@dataclass(frozen=True)
class Megakernel:
    """Each task comes after all that it waits for, and each queue keeps that order."""

    tasks: tuple[Task, ...]
    patience: int  # Polls before a wait gives up.

    @property
    def queues(self) -> int:
        return max(task.queue for task in self.tasks) + 1

    @property
    def time_us(self) -> float:
        return _LAUNCH_US + max(task.end_us for task in self.tasks)


def task_time_us(launch_us: float, tiles: int, target: Target) -> float:
    """How long each task of a launch takes. Blocks that would have shared a multiprocessor now take turns on it."""
    return max(launch_us - _LAUNCH_US, 0) + _TILE_US * -(-tiles // target.multiprocessors)


def plan_megakernel(plan: Plan, launches: Sequence[Launch], target: Target) -> Megakernel:
    """For launches of fixed sizes and no clusters."""
    cuts = [_cuts(ix.concrete(launch.usual.code.blocks), target) for launch in launches]
    pitches, regions = pitches_of(plan), []
    coverages: dict[tuple[Problem, str], Coverage] = {}
    for launch, own in zip(launches, cuts, strict=True):
        problem, schedule = launch.kernel.problem, launch.usual.schedule
        if (key := (problem, launch.usual.code.digest)) not in coverages:
            template = all_templates()[schedule.template]
            coverages[key] = template.coverage(problem, schedule.knobs, target, np.arange(own[-1]))
        regions.append(regions_of(problem, launch.kernel.buffers, coverages[key], own, pitches))
    counters = derive_counters(regions, [len(own) - 1 for own in cuts], plan.arena.offsets)
    tasks = tuple(_place(launches, cuts, counters, target))
    return Megakernel(tasks, _LEAST_PATIENCE + int(_POLLS_PER_PREDICTED_US * max(task.end_us for task in tasks)))


def _cuts(tiles: int, target: Target) -> Array:
    """Where each task's tiles start, and where the last one's end."""
    count = min(tiles, target.multiprocessors)
    return np.arange(count + 1) * tiles // count


def _place(launches: Sequence[Launch], cuts: Sequence[Array], counters: Counters, target: Target) -> Iterator[Task]:
    """Each task goes to the multiprocessor that is free first, which has the longest to load its weights."""
    free = [(0.0, queue) for queue in range(target.multiprocessors)]
    complete: dict[int | None, float] = {}
    links = zip(counters.signals, counters.waits, strict=True)
    for number, (launch, own) in enumerate(zip(launches, cuts, strict=True)):
        duration = task_time_us(launch.usual.time_us, int(own[-1]), target)
        for first, end in itertools.pairwise(own.tolist()):
            (start, queue), (signal, waits) = heapq.heappop(free), next(links)
            ready = max([start, *(complete[counter] + _HANDOVER_US for counter in waits)])
            while len(waits) > MOST_WAITS:
                yield Task(number, range(0), queue, waits[:MOST_WAITS], None, start, start, start)
                waits = waits[MOST_WAITS:]
            yield Task(number, range(first, end), queue, waits, signal, start, ready, ready + duration)
            complete[signal] = max(complete.get(signal, 0.0), ready + duration)
            heapq.heappush(free, (ready + duration, queue))
