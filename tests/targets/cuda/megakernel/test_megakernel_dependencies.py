"""Regions, and the waits that follow from them."""

import itertools

import numpy as np
import pytest

from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.plan.kernels import Buffer, Home
from mlcc.targets.cuda.megakernel.dependencies import derive_counters
from mlcc.targets.cuda.megakernel.regions import Region, interval

ROW, COLUMN = ix.variable("row", 12), ix.variable("column", 10)
A, B, C = (Buffer(Home.ARENA, DType.FLOAT32, 64) for _ in range(3))
APART = {A: 0, B: 256, C: 512}
HALVES, QUARTERS = [(0, 31), (32, 63)], [(0, 15), (16, 31), (32, 47), (48, 63)]


@pytest.mark.parametrize(
    "index", [ROW * 10 - COLUMN, (ROW * 10 + COLUMN) % 7, (ROW - 5) // 3 * (COLUMN - 4), ix.minimum(ROW, COLUMN + 2)]
)
def test_intervals_hold_every_value(index):
    firsts = np.arange(10)
    low, high = (np.broadcast_to(bound, 10) for bound in interval(index, {ROW: (firsts, firsts + 2)}))
    for first in range(10):
        values = [
            ix.substitute(index, ix.bind([ROW, COLUMN], point))
            for point in itertools.product(range(first, first + 3), range(10))
        ]
        assert low[first] <= min(values) <= max(values) <= high[first]


def region(buffer, writes, elements, columns=None):
    return Region(buffer, writes, tuple(np.array(elements).T), tuple(np.array(columns or [(0, 7)] * len(elements)).T))


def awaited(*launches, offsets=APART):
    """For each task, the tasks behind each counter that it waits for."""
    counters = derive_counters(launches, [len(regions[0].elements[0]) for regions in launches], offsets)
    members = lambda counter: [task for task, signal in enumerate(counters.signals) if signal == counter]  # noqa: E731
    return [list(map(members, waits)) for waits in counters.waits]


def test_a_task_waits_once_for_just_the_tiles_that_it_reads():
    assert awaited([region(A, True, QUARTERS)], [region(A, False, HALVES)])[4:] == [[[0, 1]], [[2, 3]]]


def test_columns_tell_tiles_of_the_same_rows_apart():
    sides = [(0, 59), (4, 63)], [(0, 3), (4, 7)]
    assert awaited([region(A, True, *sides)], [region(A, False, *sides)])[2:] == [[[0]], [[1]]]


def test_reused_memory_waits_for_its_last_readers():
    launches = [region(A, True, HALVES)], [region(A, False, HALVES)], [region(B, True, HALVES)]
    assert awaited(*launches)[4:] == [[], []]
    assert awaited(*launches, offsets={A: 0, B: 128})[4:] == [[[3]], []]


def test_a_wait_that_another_implies_is_left_out():
    middle = [region(A, False, HALVES), region(B, True, HALVES)]
    last = [region(A, False, HALVES), region(B, False, HALVES)]
    assert awaited([region(A, True, HALVES)], middle, last)[4:] == [[[2]], [[3]]]


def test_many_counters_are_merged_without_losing_a_task():
    singles = [(element, element) for element in range(64)]
    *_, waits = awaited([region(A, True, singles)], [region(A, False, [*singles, (0, 63)])])
    assert len(waits) <= 8
    assert sorted(itertools.chain(*waits)) == list(range(64))
