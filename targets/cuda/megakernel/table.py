"""The tasks as the rows that megakernel.cuh reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir.types import Array
from mlcc.targets.cuda.megakernel.tasks import MOST_WAITS
from mlcc.targets.executable import Megakernel

_WORK_WORDS = 10
_PREFETCH_UNIT = 16  # Bytes.


@dataclass(frozen=True)
class PartOperands:
    """What all the tasks of a launch have in common. See `TileTask::Work`."""

    part: int
    first_place: int
    places: int
    first_map: int
    maps: int
    tiles: int
    prefetched: range  # Bytes of the weights, which the tasks share out.


def counter_count(megakernel: Megakernel) -> int:
    """The first ones count each block's runs."""
    return megakernel.queues + megakernel.counters


def task_rows(megakernel: Megakernel, launches: Sequence[PartOperands]) -> Array:
    """A `TileTask` for each task. One that only waits names no part that exists."""
    first_counter = megakernel.queues
    signallers = Counter(task.signal for task in megakernel.tasks)
    rows = np.zeros((len(megakernel.tasks), _WORK_WORDS + 2 * MOST_WAITS), np.int64)
    for row, task in zip(rows, megakernel.tasks, strict=True):
        launch = launches[task.launch]
        signal = 0 if task.signal is None else first_counter + task.signal
        work = [launch.part if task.tiles else -1, task.tiles.start, task.tiles.stop, signal]
        operands = [launch.first_place, launch.places, launch.first_map, launch.maps]
        waits = [number for counter in task.waits for number in (first_counter + counter, signallers[counter])]

        start, units = launch.prefetched.start // _PREFETCH_UNIT, len(launch.prefetched) // _PREFETCH_UNIT
        first, end = (units * tile // launch.tiles for tile in (task.tiles.start, task.tiles.stop))
        row[: _WORK_WORDS + len(waits)] = [*work, *operands, start + first, end - first, *waits]
    return rows.astype(np.uint32)
