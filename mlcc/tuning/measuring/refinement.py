"""Chooses among each task's best few schedules by timing the whole model.

A kernel that is chained behind itself is flattered if it leaves room for a copy of itself. In a model, what counts is
how it shares the GPU with its real neighbours.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from mlcc.ir import Array
from mlcc.plan.kernels import Home
from mlcc.schedules.tasks import Task
from mlcc.targets.cuda.template import KernelCode
from mlcc.targets.gpus import Target
from mlcc.tuning.measuring.builder import Build
from mlcc.tuning.measuring.descent import Picks, Verdict, descend
from mlcc.tuning.measuring.device import Device, Launch
from mlcc.tuning.measuring.trials import contents
from mlcc.tuning.workload import Step, Workload

_TIMING_US = 6000  # For each alternative in a comparison.
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25


@dataclass(frozen=True)
class Finalists:
    task: Task
    codes: tuple[KernelCode, ...]
    times_us: tuple[float, ...]  # On their own.


@dataclass(frozen=True)
class Refinement:
    """A job for the measuring process. `finalists` has every task that has work to do, the most costly first."""

    workload: Workload
    target: Target
    finalists: tuple[Finalists, ...]
    untuned: Picks
    starts: tuple[Picks, ...]
    seconds: float
    build: Build

    def run(self) -> Iterator[Verdict]:
        deadline = time.monotonic() + self.seconds
        with Device(self.build, self.target) as device:
            counts = [len(one.codes) for one in self.finalists]
            verdict = descend(counts, self.untuned, self.starts, _Model(self, device).time, deadline)
        yield verdict


class _Model:
    """The model's launches on the device, with its real arena and random weights."""

    def __init__(self, job: Refinement, device: Device) -> None:
        self._job, self._device, self._steps = job, device, job.workload.steps
        numbers = {one.task: number for number, one in enumerate(job.finalists)}
        self._active = {position: numbers[step.task] for position, step in enumerate(self._steps) if step.time_us}
        self._arena = device.allocate(job.workload.arena_bytes)
        device.fill(self._arena, 0, job.workload.arena_bytes)
        self._addresses: dict[tuple[int, object], int] = {}
        self._lengths: dict[int, int] = {}
        self._originals: dict[tuple[Task, int, object], int] = {}
        self._launcher = cache(lambda task, pick: device.launcher(*self._kernel(task, pick)))
        self._launch = cache(self._make_launch)

    def _kernel(self, task: int, pick: int) -> tuple[KernelCode, dict[str, int]]:
        finalists = self._job.finalists[task]
        return finalists.codes[pick], dict(finalists.task.at)

    def _make_launch(self, position: int, pick: int, prefetch: tuple[int, int]) -> Launch:
        step, task = self._steps[position], self._active[position]
        code = self._job.finalists[task].codes[pick]
        addresses = [self._address(step, slot, code) for slot in range(len(step.regions))]
        return self._launcher(task, pick)(addresses, step.overlaps_previous and position - 1 in self._active, prefetch)

    def _prefetch(self, position: int, picks: Picks) -> tuple[int, int]:
        later, slot = self._steps[position].prefetches or (None, 0)
        if later is None or later not in self._active:
            return 0, 0
        task = self._active[later]
        address = self._address(self._steps[later], slot, self._job.finalists[task].codes[picks[task]])
        return address, self._lengths[address] // 16 * 16

    def _address(self, step: Step, slot: int, code: KernelCode) -> int:
        region, packing = step.regions[slot], code.packing.get(slot)
        if region.home is Home.ARENA:
            return self._arena + region.arena_offset
        if (region.number, packing) not in self._addresses:
            array, count = contents(step, slot, packing)
            address = self._addresses[region.number, packing] = self._device.allocate(count)
            self._lengths[address] = count
            original = self._originals.setdefault((step.task, slot, packing), address) if packing else address
            if original == address:
                self._device.upload(address, array, count)
            else:
                self._device.copy(address, original, count)
        return self._addresses[region.number, packing]

    def time(self, alternatives: Sequence[Picks]) -> Array:
        """On the emulator, which has no clock, an alternative's time is the sum of its kernels' predictions."""
        active, finalists = self._active, self._job.finalists
        sums = [sum(finalists[task].times_us[picks[task]] for task in active.values()) for picks in alternatives]
        chains = [
            [self._launch(position, picks[task], self._prefetch(position, picks)) for position, task in active.items()]
            for picks in alternatives
        ]
        times = self._device.time(chains, min(max(round(_TIMING_US / sums[0]), _FEWEST_ROUNDS), _MOST_ROUNDS))
        return np.array([sums]) if self._device.is_emulated else times
