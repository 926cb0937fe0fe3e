"""The memory that each task of a launch reads and writes, by interval arithmetic on the problem's addresses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Atom, Index
from mlcc.ir.strided import stride_along
from mlcc.ir.types import Array
from mlcc.plan.kernels import Buffer, Home, Plan
from mlcc.problems import Access, Problem
from mlcc.targets.cuda.templates.base import Coverage, Interval

_MOST_REGIONS = 6  # In one buffer, as for queries, keys and values. More accesses than this become one region.


@dataclass(frozen=True, eq=False)
class Region:
    """For each task, bounds on the elements of a buffer that it touches, and on their columns.

    A tile of a matrix spans whole rows of memory. Its columns are what tell it from its neighbours.
    """

    buffer: Buffer
    writes: bool
    elements: Interval
    columns: Interval


def interval(index: Index, ranges: Mapping[Index, Interval]) -> Interval:
    """Inclusive bounds of the index for each tile, given those of some variables."""
    low = high = np.zeros(1, np.int64)
    for atoms, factor in ix.terms_of(index).items():
        least = most = np.full(1, factor, np.int64)
        for atom in atoms:
            corners = np.broadcast_arrays(*(bound * end for bound in (least, most) for end in _of_atom(atom, ranges)))
            least, most = np.min(corners, axis=0), np.max(corners, axis=0)
        low, high = low + least, high + most
    return low, high


def _of_atom(atom: Atom, ranges: Mapping[Index, Interval]) -> Interval:
    least, most = (np.full(1, limit, np.int64) for limit in atom.limits())
    low, high = ranges.get(atom.expression, (least, most))
    if isinstance(atom, ix.Minimum):
        left, right = interval(atom.left, ranges), interval(atom.right, ranges)
        low, high = np.minimum(left[0], right[0]), np.minimum(left[1], right[1])
    elif isinstance(atom, ix.Binary) and isinstance(divisor := atom.right, int):
        low, high = interval(atom.left, ranges)
        if isinstance(atom, ix.Quotient):
            low, high = low // divisor, high // divisor
        else:
            wraps = low // divisor != high // divisor
            low, high = np.where(wraps, 0, low % divisor), np.where(wraps, divisor - 1, high % divisor)
    return np.maximum(low, least), np.minimum(high, most)


def pitches_of(plan: Plan) -> dict[Buffer, int]:
    """The length of a row in each buffer, as the kernel that writes it sees rows. Any choice would be safe."""
    pitches: dict[Buffer, int] = {}
    for kernel in plan.kernels:
        for store in kernel.problem.stores:
            pitches.setdefault(kernel.buffers[store.buffer], _pitch(store.offset, kernel.problem.variables()))
    return pitches


def _pitch(offset: Index, axes: Sequence[Index]) -> int:
    """The innermost fixed stride above 1, leaving out the last axis."""
    for axis in reversed(axes[:-1]):
        along = stride_along(offset, axis) if axis != 0 else None
        if along and isinstance(along[1], int) and along[1] > 1:
            return along[1]
    return 1


def regions_of(
    problem: Problem, buffers: tuple[Buffer, ...], coverage: Coverage, cuts: Array, pitches: Mapping[Buffer, int]
) -> list[Region]:
    """Of each buffer that can change during a run. Task i is the tiles from `cuts[i]` up to `cuts[i + 1]`."""

    def per_task(bounds: list[Interval], count: int) -> Interval:
        tiles = cuts[-1]
        low = np.minimum.reduceat(np.min([np.broadcast_to(least, tiles) for least, _ in bounds], axis=0), cuts[:-1])
        high = np.maximum.reduceat(np.max([np.broadcast_to(most, tiles) for _, most in bounds], axis=0), cuts[:-1])
        return np.maximum(low, 0), np.minimum(high, count - 1)  # Masked accesses may point outside.

    regions = []
    accesses = list(dict.fromkeys(_accesses(problem, coverage)))
    for slot, buffer in enumerate(buffers):
        if buffer.home not in (Home.ARENA, Home.OUTPUT):
            continue

        count, pitch = ix.upper(buffer.elements), pitches.get(buffer, 1)
        offsets = [offset for accessed, offset in accesses if accessed == slot] or [ix.variable("anywhere", count)]
        groups = [[offset] for offset in offsets] if len(offsets) <= _MOST_REGIONS else [offsets]
        for group in groups:
            elements = per_task([interval(offset, coverage.ranges) for offset in group], count)
            columns = per_task([interval(offset % pitch, coverage.ranges) for offset in group], pitch)
            regions.append(Region(buffer, problem.slots[slot].access is Access.WRITE, elements, columns))
    return regions


def _accesses(problem: Problem, coverage: Coverage) -> Iterator[tuple[int, Index]]:
    """The slot and the offset of every load and store."""
    if coverage.stores is None:
        stores, values = problem.stores, list(problem.expressions())
    else:
        stores, values = coverage.stores, [store.value for store in coverage.stores]
    yield from ((store.buffer, store.offset) for store in stores)

    indices = [index for store in stores for index in (store.offset, *store.mask)]
    values += coverage.values
    values += [leaf.value for index in indices for leaf in ix.leaves(index) if isinstance(leaf, sc.Lookup)]
    while values:
        nodes = list(sc.walk(*values))
        yield from ((node.buffer, node.offset) for node in nodes if isinstance(node, sc.Load))

        # A reduction's own variables run in full, even where one has the name of a variable that the tile covers.
        values = []
        for node in nodes:
            if isinstance(node, sc.Reduction) and any(variable in coverage.ranges for variable in node.variables):
                renamed = [ix.variable(f"{variable}_inner", ix.upper(variable) + 1) for variable in node.variables]
                values.append(sc.substitute(node.body, ix.bind(node.variables, renamed)))


def conflicts(later: Region, earlier: Region, arena_offsets: Mapping[Buffer, int]) -> Array | None:
    """Whether each task of the later launch must follow each of the earlier one; None if the buffers rule it out."""
    if not later.writes and not earlier.writes:
        return None
    if later.buffer is earlier.buffer:
        return _overlap(later.elements, earlier.elements) & _overlap(later.columns, earlier.columns)
    if later.buffer not in arena_offsets or earlier.buffer not in arena_offsets:
        return None

    later_start, earlier_start = arena_offsets[later.buffer], arena_offsets[earlier.buffer]
    if later_start >= earlier_start + earlier.buffer.most_bytes:
        return None
    if earlier_start >= later_start + later.buffer.most_bytes:
        return None
    return _overlap(_bytes(later, later_start), _bytes(earlier, earlier_start))


def _bytes(region: Region, start: int) -> Interval:
    size = region.buffer.dtype.bytes
    return start + region.elements[0] * size, start + (region.elements[1] + 1) * size - 1


def _overlap(rows: Interval, columns: Interval) -> Array:
    return np.less_equal(np.maximum.outer(rows[0], columns[0]), np.minimum.outer(rows[1], columns[1]))
