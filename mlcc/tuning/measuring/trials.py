"""Checks and times candidates for one task, each as a chain of dependent launches of itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlcc.errors import DeviceError
from mlcc.ir import Array
from mlcc.plan.problems import Access
from mlcc.schedules.records import Status
from mlcc.targets.cuda.template import KernelCode
from mlcc.targets.gpus import Target
from mlcc.tuning.measuring.builder import Build
from mlcc.tuning.measuring.data import packed_weights, patterns_of
from mlcc.tuning.measuring.device import Device
from mlcc.tuning.measuring.reference import POISON, expectations
from mlcc.tuning.workload import Region, Step

_CHAIN_US = 200  # Long enough to dwarf the cost of starting a graph.
_SHORTEST_CHAIN, _USUAL_CHAIN, _LONGEST_CHAIN = 3, 48, 128
_ROUNDS = 5
_EVICTING = 1.5  # Touching this many times the L2 cache's size leaves nothing else in it.
_ALIGNMENT = 256


@dataclass(frozen=True)
class Outcome:
    status: Status
    time_us: float = 0.0
    detail: str = ""


@dataclass(frozen=True)
class Trials:
    """A job for the measuring process. The emulator has no clock, so its outcomes are the `predictions`."""

    step: Step
    target: Target
    cold_weights: bool
    codes: tuple[KernelCode, ...]
    predictions: tuple[float, ...]
    build: Build

    def after(self, count: int) -> Trials:
        """The same job without its first candidates."""
        return replace(self, codes=self.codes[count:], predictions=self.predictions[count:])

    def run(self) -> Iterator[Outcome | None]:
        """None when all is ready, and then an outcome for each candidate, up to the first that faults."""
        with Device(self.build, self.target) as device:
            bench = _Bench(self, device)
            yield None
            for code, prediction in zip(self.codes, self.predictions, strict=True):
                try:
                    yield bench.measure(code, prediction)
                except DeviceError as error:
                    yield Outcome(Status.FAILED, detail=str(error))
                    return


def region_bytes(region: Region) -> int:
    return math.prod(region.shape) * region.dtype.bytes


def contents(step: Step, slot: int, packing: Callable[[Array], Array] | None) -> tuple[Array, int]:
    """What to upload for a slot, and how many bytes it fills."""
    region = step.regions[slot]
    if packing is None:
        return patterns_of(step.task)[slot].table, region_bytes(region)
    packed = packed_weights(step.task, slot, region.shape, packing)
    return packed, packed.nbytes


class _Bench:
    """A task's buffers on the device.

    If the model's weights are cold, each launch of the chain reads its own copy of them. Where the longest chain's
    copies are too small to evict each other, the cache is flushed between rounds.
    """

    def __init__(self, trials: Trials, device: Device) -> None:
        self._step, self._device, self._expected = trials.step, device, expectations(trials.step.task)
        step, evicting = trials.step, int(_EVICTING * trials.target.l2_bytes)
        self._accesses = [slot.access for slot in step.task.problem.slots]
        packed = {slot for code in trials.codes for slot in code.packing}
        # Of a table that is only looked up in, most is never read.
        weights = [slot for slot, access in enumerate(self._accesses) if access is Access.WEIGHT]
        self._rotated = [slot for slot in weights if slot in packed or region_bytes(step.regions[slot]) < evicting]
        weight_bytes = sum(region_bytes(step.regions[slot]) for slot in self._rotated)
        self._length = min(max(round(_CHAIN_US / step.time_us), _SHORTEST_CHAIN), _USUAL_CHAIN)
        self._copies, self._flush = 1, (0, 0)
        if device.is_emulated:
            self._length = self._copies = 2
        elif trials.cold_weights and weight_bytes:
            needed = -(-evicting // weight_bytes)
            if needed <= _LONGEST_CHAIN and needed * step.time_us <= 4 * _CHAIN_US:
                self._copies, self._length = needed, -(-self._length // needed) * needed
            else:
                self._copies, self._flush = self._length, (device.allocate(evicting), evicting)
        self._placed: dict[tuple[int, object], tuple[int, int]] = {}
        for code in trials.codes:
            for slot in range(len(step.regions)):
                if (slot, code.packing.get(slot)) not in self._placed:
                    self._placed[slot, code.packing.get(slot)] = self._place(slot, code.packing.get(slot))

    def _place(self, slot: int, packing: Callable[[Array], Array] | None) -> tuple[int, int]:
        """The address of the slot's first copy, and the distance to the next."""
        array, count = contents(self._step, slot, packing)
        pitch = -(-count // _ALIGNMENT) * _ALIGNMENT if slot in self._rotated else 0
        address = self._device.allocate(max(count, pitch * self._copies))
        if self._accesses[slot] is not Access.WRITE:
            self._device.upload(address, array, max(count, pitch))
            self._device.repeat(address, pitch, pitch * self._copies)
        return address, pitch

    def measure(self, code: KernelCode, prediction: float) -> Outcome:
        """The output is checked after the timed launches, so that it also shows faults that need a neighbour."""
        device, regions = self._device, self._step.regions
        places = [self._placed[slot, code.packing.get(slot)] for slot in range(len(regions))]
        launch = device.launcher(code, self._step.task.sizes)
        copies = [launch([start + copy * pitch for start, pitch in places], False) for copy in range(self._copies)]
        outputs = [slot for slot, access in enumerate(self._accesses) if access is Access.WRITE]
        for slot in outputs:
            device.fill(places[slot][0], POISON, region_bytes(regions[slot]))
        times = device.time([copies * (self._length // self._copies)], _ROUNDS, self._flush)
        for slot in outputs:
            output = device.download(places[slot][0], region_bytes(regions[slot])).view(regions[slot].dtype.numpy)
            for expected in self._expected:
                if expected.buffer == slot and (fault := expected.fault(output)):
                    return Outcome(Status.WRONG, detail=fault)
        if device.is_emulated:
            return Outcome(Status.PREDICTED, prediction)
        # A busy host can only add to a round's time, so a low quantile is steadier than the median.
        return Outcome(Status.MEASURED, float(np.quantile(times, 0.25)) / self._length)
