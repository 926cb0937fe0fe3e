"""Seeded data for a task's buffers. Each repeats a short table, so one of any size costs nothing to make or to read."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mlcc.ir import Array
from mlcc.schedules.tasks import Task
from mlcc.targets.measuring import Device
from mlcc.targets.template import Packing
from mlcc.tuning.workload import TracedLaunch

_PERIOD = 32749  # A prime, so that no stride reads the same values in every row.
_MOST_CACHED_BYTES = 2 << 30
_packed: OrderedDict[object, Array] = OrderedDict()


@dataclass(frozen=True)
class Pattern:
    """An endless buffer."""

    table: Array

    def __getitem__(self, offsets: Array) -> Array:
        return np.asarray(self.table[offsets % len(self.table)])


@lru_cache(256)
def patterns_of(task: Task) -> tuple[Pattern, ...]:
    """Values for each slot that keep results near 1, indices within their axis, and masks open."""
    problem = task.problem
    magnitudes, limits = problem.typical_magnitudes(task.sizes), problem.index_limits(task.sizes)
    patterns = []
    for position, slot in enumerate(problem.slots):
        random = np.random.default_rng(position)
        values: Array
        if slot.dtype.is_float:
            values = random.standard_normal(_PERIOD, np.float32) * np.float32(magnitudes.get(position, 1))
        elif position in limits:
            values = random.integers(max(limits[position], 1), size=_PERIOD)
        elif position in problem.mask_slots():
            values = np.ones(_PERIOD)
        else:
            values = random.integers(8 if slot.dtype.is_integer else 2, size=_PERIOD)
        patterns.append(Pattern(values.astype(slot.dtype.numpy)))
    return tuple(patterns)


def contents(launch: TracedLaunch, slot: int, packing: Packing | None) -> tuple[Array, int]:
    """What to upload for a slot, over and over, and how many bytes it fills. Recently packed weights are kept."""
    table, buffer = patterns_of(launch.task)[slot].table, launch.buffers[slot]
    if packing is None:
        return table, buffer.bytes

    key = launch.task.key, slot, packing
    if key not in _packed:
        _packed[key] = np.ascontiguousarray(packing(np.resize(table, buffer.shape)))
        while len(_packed) > 1 and sum(array.nbytes for array in _packed.values()) > _MOST_CACHED_BYTES:
            _packed.popitem(last=False)
    _packed.move_to_end(key)
    return _packed[key], _packed[key].nbytes


def upload_repeated(device: Device, address: int, array: Array, count: int) -> None:
    """Writes `count` bytes: those of the array, over and over."""
    device.upload(address, array.reshape(-1).view(np.uint8)[:count])
    repeat(device, address, array.nbytes, count)


def repeat(device: Device, address: int, period: int, count: int) -> None:
    """Fills `count` bytes with copies of the first `period`."""
    while 0 < period < count:
        device.copy(address + period, address, min(period, count - period))
        period *= 2
