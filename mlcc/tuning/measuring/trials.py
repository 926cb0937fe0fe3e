"""Checks and times candidates for one task, each as a chain of launches of itself."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlcc.errors import DeviceError
from mlcc.ir import index as ix
from mlcc.problems import Access
from mlcc.targets.backend import Backend
from mlcc.targets.measuring import Build, Call, Device, Span, Status
from mlcc.targets.template import KernelCode, Packing
from mlcc.tuning.measuring.checks import POISON, expectations
from mlcc.tuning.measuring.data import contents, repeat, upload_repeated
from mlcc.tuning.workload import TracedLaunch

_CHAIN_US = 200  # Long enough to dwarf the cost of starting a graph.
_SHORTEST_CHAIN, _USUAL_CHAIN, _LONGEST_CHAIN = 3, 48, 128
_ROUNDS = 5
_EVICTING = 1.5  # Touching this many times the cache's size leaves nothing else in it.


@dataclass(frozen=True)
class Measurement:
    status: Status
    time_us: float = 0.0
    detail: str = ""


@dataclass(frozen=True)
class Trials:
    """A job for the measuring process. The emulator has no clock, so its times are the `predictions`."""

    launch: TracedLaunch
    backend: Backend
    cold_weights: bool
    codes: tuple[KernelCode, ...]
    predictions: tuple[float, ...]
    build: Build

    def after(self, count: int) -> Trials:
        """The same job without its first candidates."""
        return replace(self, codes=self.codes[count:], predictions=self.predictions[count:])

    def run(self) -> Iterator[Measurement | None]:
        """None when all is ready, and then a measurement of each candidate, up to the first that faults."""
        with self.backend.open_device(self.build) as device:
            harness = _Harness(self, device)
            yield None
            for code, prediction in zip(self.codes, self.predictions, strict=True):
                try:
                    yield harness.measure(code, prediction)
                except DeviceError as error:
                    yield Measurement(Status.FAILED, detail=str(error))
                    return


class _Harness:
    """A task's buffers on the device.

    If the model's weights are cold, each launch of the chain reads its own copy of them. Where the longest chain's
    copies are too small to evict each other, the cache is flushed between rounds.
    """

    def __init__(self, trials: Trials, device: Device) -> None:
        launch = self._launch = trials.launch
        self._device, self._alignment = device, trials.backend.buffer_alignment
        self._accesses = [slot.access for slot in launch.task.problem.slots]
        self._expected = expectations(launch.task)

        # Of a table that is only looked up in, most is never read.
        evicting_bytes = int(_EVICTING * trials.backend.cache_bytes)
        packed = {slot for code in trials.codes for slot in code.packing}
        weights = [slot for slot, access in enumerate(self._accesses) if access is Access.WEIGHT]
        self._rotated = [slot for slot in weights if slot in packed or launch.buffers[slot].bytes < evicting_bytes]
        weight_bytes = sum(launch.buffers[slot].bytes for slot in self._rotated)

        self._length = min(max(round(_CHAIN_US / launch.time_us), _SHORTEST_CHAIN), _USUAL_CHAIN)
        self._copies = 1
        self._flush = Span()
        if device.is_emulated:
            self._length = self._copies = 2
        elif trials.cold_weights and weight_bytes:
            evicting_copies = math.ceil(evicting_bytes / weight_bytes)
            if evicting_copies <= _LONGEST_CHAIN and evicting_copies * launch.time_us <= 4 * _CHAIN_US:
                self._copies = evicting_copies
                self._length = math.ceil(self._length / self._copies) * self._copies
            else:
                self._copies = self._length
                self._flush = Span(device.allocate(evicting_bytes), evicting_bytes)

        wanted = ((slot, code.packing.get(slot)) for code in trials.codes for slot in range(len(launch.buffers)))
        self._placed = {key: self._place(*key) for key in dict.fromkeys(wanted)}

    def _place(self, slot: int, packing: Packing | None) -> tuple[int, int]:
        """The address of the slot's first copy, and the distance to the next."""
        array, count = contents(self._launch, slot, packing)
        pitch = ix.concrete(ix.round_up(count, self._alignment)) if slot in self._rotated else 0
        address = self._device.allocate(max(count, pitch * self._copies))
        if self._accesses[slot] is not Access.WRITE:
            upload_repeated(self._device, address, array, max(count, pitch))
            repeat(self._device, address, pitch, pitch * self._copies)
        return address, pitch

    def measure(self, code: KernelCode, prediction: float) -> Measurement:
        """The output is checked after the timed launches, so that it also shows faults that need a neighbour."""
        device, buffers, sizes = self._device, self._launch.buffers, self._launch.task.sizes
        places = [self._placed[slot, code.packing.get(slot)] for slot in range(len(buffers))]
        calls = [Call(code, sizes, [start + copy * pitch for start, pitch in places]) for copy in range(self._copies)]
        outputs = {slot: places[slot][0] for slot, access in enumerate(self._accesses) if access is Access.WRITE}

        for slot, address in outputs.items():
            device.fill(address, POISON, buffers[slot].bytes)
        times = device.time([calls * (self._length // self._copies)], _ROUNDS, self._flush)

        for slot, address in outputs.items():
            output = device.download(address, buffers[slot].bytes).view(buffers[slot].dtype.numpy)
            for expected in self._expected:
                if expected.buffer == slot and (fault := expected.fault(output)):
                    return Measurement(Status.WRONG, detail=fault)
        if device.is_emulated:
            return Measurement(Status.PREDICTED, prediction)
        # A busy host can only add to a round's time, so a low quantile is steadier than the median.
        return Measurement(Status.MEASURED, float(np.quantile(times, 0.25)) / self._length)
