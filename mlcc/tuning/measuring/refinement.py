"""Chooses among each task's best few schedules by timing the whole model.

A kernel that is chained behind itself is flattered if it leaves room for a copy of itself. In a model, what counts is
how it shares the device with its real neighbours.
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
from mlcc.targets.backend import Backend
from mlcc.targets.measuring import Build, Call, Device, Span
from mlcc.targets.template import KernelCode
from mlcc.tuning.measuring.data import contents, upload_repeated
from mlcc.tuning.measuring.descent import Optimum, Picks, descend
from mlcc.tuning.workload import Workload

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
    backend: Backend
    finalists: tuple[Finalists, ...]
    untuned: Picks
    starts: tuple[Picks, ...]
    seconds: float
    build: Build

    def run(self) -> Iterator[Optimum]:
        deadline = time.monotonic() + self.seconds
        with self.backend.open_device(self.build) as device:
            counts = [len(finalists.codes) for finalists in self.finalists]
            optimum = descend(counts, self.untuned, self.starts, _LoadedModel(self, device).time, deadline)
        yield optimum


class _LoadedModel:
    """The model's launches on the device, with its real arena and random weights."""

    def __init__(self, job: Refinement, device: Device) -> None:
        self._finalists, self._device, self._launches = job.finalists, device, job.workload.launches
        numbers = {finalists.task: number for number, finalists in enumerate(job.finalists)}
        # For each launch that has work to do, the number of its task.
        self._active = {at: numbers[launch.task] for at, launch in enumerate(self._launches) if launch.time_us}
        self._arena = device.allocate(job.workload.arena_bytes)
        device.fill(self._arena, 0, job.workload.arena_bytes)
        self._spans: dict[tuple[int, object], Span] = {}
        self._originals: dict[tuple[Task, int, object], int] = {}
        self._call = cache(self._make_call)

    def _make_call(self, position: int, pick: int, prefetch: Span) -> Call:
        launch = self._launches[position]
        addresses = [self._place(position, pick, slot).address for slot in range(len(launch.buffers))]
        overlaps = launch.overlaps_previous and position - 1 in self._active
        return Call(self._code(position, pick), launch.task.sizes, addresses, overlaps, prefetch)

    def _code(self, position: int, pick: int) -> KernelCode:
        return self._finalists[self._active[position]].codes[pick]

    def _prefetched(self, position: int, picks: Picks) -> Span:
        prefetch = self._launches[position].prefetch
        if prefetch is None or prefetch.launch not in self._active:
            return Span()
        return self._place(prefetch.launch, picks[self._active[prefetch.launch]], prefetch.slot)

    def _place(self, position: int, pick: int, slot: int) -> Span:
        launch = self._launches[position]
        buffer, packing = launch.buffers[slot], self._code(position, pick).packing.get(slot)
        if buffer.home is Home.ARENA:
            return Span(self._arena + buffer.arena_offset, buffer.bytes)

        if (buffer.number, packing) not in self._spans:
            array, count = contents(launch, slot, packing)
            address = self._device.allocate(count)
            self._spans[buffer.number, packing] = Span(address, count)
            # Equal layers get the same packed values, which are quicker to copy on the device than to upload.
            original = self._originals.setdefault((launch.task, slot, packing), address) if packing else address
            if original == address:
                upload_repeated(self._device, address, array, count)
            else:
                self._device.copy(address, original, count)
        return self._spans[buffer.number, packing]

    def time(self, alternatives: Sequence[Picks]) -> Array:
        """On the emulator, which has no clock, an alternative's time is the sum of its kernels' predictions."""
        sums_us = [self._sum_of_kernels_us(picks) for picks in alternatives]
        rounds = min(max(round(_TIMING_US / sums_us[0]), _FEWEST_ROUNDS), _MOST_ROUNDS)
        times = self._device.time([self._chain(picks) for picks in alternatives], rounds, Span())
        return np.array([sums_us]) if self._device.is_emulated else times

    def _sum_of_kernels_us(self, picks: Picks) -> float:
        return sum(self._finalists[task].times_us[picks[task]] for task in self._active.values())

    def _chain(self, picks: Picks) -> list[Call]:
        launches = self._active.items()
        return [self._call(position, picks[task], self._prefetched(position, picks)) for position, task in launches]
