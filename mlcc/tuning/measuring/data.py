"""Seeded data for a task's buffers. Each repeats a short table, so one of any size costs nothing to make or to read."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mlcc.ir import Array
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.plan.problems import AttentionProblem, DecodeAttention, Product, ScatterProblem, Weights
from mlcc.schedules.tasks import Task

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
    problem, limits = task.problem, _index_limits(task)
    is_attention = isinstance(problem, AttentionProblem | DecodeAttention)
    scales = dict.fromkeys(range(len(problem.slots)), 0.5 if is_attention else 1.0)
    if isinstance(problem, Product):
        weights = [one.layout.buffer for one in problem.rights if isinstance(one.layout, Weights)]
        scales |= dict.fromkeys(weights, 1 / math.sqrt(max(task.extent(problem.depth), 1)))
    patterns = []
    for position, slot in enumerate(problem.slots):
        random = np.random.default_rng(position)
        values: Array
        if slot.dtype.is_float:
            values = random.standard_normal(_PERIOD, np.float32) * np.float32(scales[position])
        elif position in limits:
            values = random.integers(max(limits[position], 1), size=_PERIOD)
        elif is_attention:
            values = np.ones(_PERIOD)
        else:
            values = random.integers(8 if slot.dtype.is_integer else 2, size=_PERIOD)
        patterns.append(Pattern(values.astype(slot.dtype.numpy)))
    return tuple(patterns)


def _index_limits(task: Task) -> dict[int, int]:
    """For each buffer that indices are computed from, the shortest axis that they index."""
    problem = task.problem
    uses = [(atom.value, atom.extent) for node in sc.walk(*problem.expressions()) for atom in sc.lookups_in(node)]
    uses += [(problem.target, task.extent(problem.column))] if isinstance(problem, ScatterProblem) else []
    limits: dict[int, int] = {}
    for value, extent in uses:
        limit = ix.concrete(extent, task.sizes)
        for buffer in (node.buffer for node in sc.walk(value) if isinstance(node, sc.Load)):
            limits[buffer] = min(limit, limits.get(buffer, limit))
    return limits


def packed_weights(task: Task, slot: int, shape: tuple[int, ...], packing: Callable[[Array], Array]) -> Array:
    """The slot's pattern as an array of this shape, rearranged. Recent results are kept."""
    key = task.key, slot, packing
    if key not in _packed:
        _packed[key] = np.ascontiguousarray(packing(np.resize(patterns_of(task)[slot].table, shape)))
        while len(_packed) > 1 and sum(array.nbytes for array in _packed.values()) > _MOST_CACHED_BYTES:
            _packed.popitem(last=False)
    _packed.move_to_end(key)
    return _packed[key]
