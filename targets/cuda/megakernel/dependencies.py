"""Which tasks each task waits for, and the counters that stand for them.

Tasks are numbered launch by launch, and a set of them is an integer with a bit for each.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.plan.kernels import Buffer
from mlcc.targets.cuda.megakernel.regions import Region, conflicts

_MOST_COUNTERS_OF_A_LAUNCH = 8  # That any one task polls.


@dataclass(frozen=True)
class Counters:
    """Each task adds 1 to at most one counter when it ends. A wait is over when all of a counter's tasks have."""

    signals: tuple[int | None, ...]  # For each task.
    waits: tuple[tuple[int, ...], ...]


def derive_counters(
    regions: Sequence[Sequence[Region]], counts: Sequence[int], arena_offsets: Mapping[Buffer, int]
) -> Counters:
    """For launches with these regions and numbers of tasks."""
    starts = [0, *itertools.accumulate(counts)]
    needs = _direct_needs(regions, starts, arena_offsets)

    awaited: list[dict[int, None]] = [{} for _ in counts]  # For each launch, the distinct sets of its tasks.
    for task_needs in needs:
        for launch, tasks in task_needs.items():
            awaited[launch][tasks] = None

    signals: list[int | None] = [None] * starts[-1]
    counters_for: dict[tuple[int, int], list[int]] = {}
    first = 0
    for launch, sets in enumerate(awaited):
        groups = _groups(list(sets))
        for counter, group in enumerate(groups, first):
            for task in _members(group):
                signals[starts[launch] + task] = counter
        for tasks in sets:
            counters_for[launch, tasks] = [counter for counter, group in enumerate(groups, first) if group & tasks]
        first += len(groups)

    def waits_for(task_needs: Mapping[int, int]) -> tuple[int, ...]:
        return tuple(counter for need in sorted(task_needs.items()) for counter in counters_for[need])

    return Counters(tuple(signals), tuple(map(waits_for, needs)))


def _members(tasks: int) -> Iterator[int]:
    while tasks:
        lowest = tasks & -tasks
        yield lowest.bit_length() - 1
        tasks ^= lowest


def _direct_needs(
    regions: Sequence[Sequence[Region]], starts: Sequence[int], arena_offsets: Mapping[Buffer, int]
) -> list[dict[int, int]]:
    """For each task, and each earlier launch, the tasks that it conflicts with and does not follow already.

    Going back from the latest launch leaves out whatever other waits imply, which is most reuse of the arena.
    """
    needs: list[dict[int, int]] = []
    finished: list[int] = []  # All that has ended when each task has.

    @functools.lru_cache(maxsize=1024)
    def implied(launch: int, tasks: int) -> int:
        return functools.reduce(operator.or_, (finished[starts[launch] + task] for task in _members(tasks)))

    for launch, own in enumerate(regions):
        count = starts[launch + 1] - starts[launch]
        needs += [{} for _ in range(count)]
        followed = [0] * count  # What each of its tasks is known to come after.
        followed_by_all = 0

        for earlier in reversed(range(launch)):
            unordered = ~followed_by_all & ((1 << starts[earlier + 1]) - 1)
            if not unordered or not count:
                break
            if not unordered >> starts[earlier]:
                continue

            for task, conflicting in enumerate(_conflicting_tasks(own, regions[earlier], arena_offsets)):
                if tasks := conflicting & ~(followed[task] >> starts[earlier]):
                    needs[starts[launch] + task][earlier] = tasks
                    followed[task] |= implied(earlier, tasks)
            followed_by_all = functools.reduce(operator.and_, followed)

        finished += [before | 1 << task for task, before in enumerate(followed, starts[launch])]
    return needs


def _conflicting_tasks(
    later: Sequence[Region], earlier: Sequence[Region], arena_offsets: Mapping[Buffer, int]
) -> list[int]:
    """For each task of the later launch, the set of the earlier one's that it must follow. Empty if none must."""
    found = (conflicts(*pair, arena_offsets) for pair in itertools.product(later, earlier))
    matrices = [matrix for matrix in found if matrix is not None]
    if not matrices:
        return []

    rows = np.packbits(np.any(matrices, axis=0), axis=1, bitorder="little")
    return [int.from_bytes(row.tobytes(), "little") for row in rows]


def _groups(sets: Sequence[int]) -> list[int]:
    """Tasks that are always wanted together share a counter. Where that leaves too many, neighbours do too."""
    by_waiters: dict[tuple[bool, ...], int] = defaultdict(int)
    for task in _members(functools.reduce(operator.or_, sets, 0)):
        by_waiters[tuple(bool(tasks >> task & 1) for tasks in sets)] |= 1 << task

    groups = list(by_waiters.values())
    while any(sum(bool(group & tasks) for group in groups) > _MOST_COUNTERS_OF_A_LAUNCH for tasks in sets):
        groups = [sum(groups[first : first + 2]) for first in range(0, len(groups), 2)]
    return groups
