"""Checks a candidate's outputs against the problem's own reference, at a few thousand positions."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

import numpy as np

from mlcc.ir import Array, DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.fallbacks import without_fallbacks
from mlcc.ir.primitives import QUANTISING
from mlcc.problems import Format, Gemm, Problem, Store
from mlcc.problems.base import count_points
from mlcc.schedules.tasks import Task
from mlcc.tuning.measuring.data import patterns_of

POISON = 0xFF  # Outputs are filled with this byte first. It makes a NaN that no arithmetic does.

_SAMPLES = {1: (4096,), 2: (64, 64), 3: (4, 96, 96)}  # Along each axis, by their number.
_FEWEST_SAMPLES = 3
_MOST_TERMS = 1 << 18  # Of one operand, which bounds the time that NumPy takes.
_MOST_SCANNED = 1 << 20  # Elements of an output that are searched for poison.
_EXCUSED = 0.002  # The share of samples that may fall on the other side of a step, as of floor or a comparison.


@dataclass(frozen=True)
class Expectation:
    """Samples of one store. `dense` is a range of offsets that it writes all of."""

    buffer: int
    offsets: Array
    values: Array
    tolerance: float
    dense: range

    def fault(self, output: Array) -> str:
        """What is wrong with a kernel's output, if anything."""
        is_float = DType.of(output.dtype).is_float
        stride = len(self.dense) // _MOST_SCANNED | 1  # Odd, so that it does not stay in the same columns of a tile.
        scanned = output[self.dense.start : self.dense.stop : stride]
        bits = np.concatenate([scanned, output[self.offsets]]).view(f"u{output.itemsize}")
        if is_float and (bits == np.iinfo(bits.dtype).max).any():
            return f"part of output {self.buffer} was not written"

        with np.errstate(all="ignore"):
            actual, expected = output[self.offsets].astype(np.float64), self.values.astype(np.float64)
            known = np.isfinite(expected)
            magnitudes = np.abs(expected[known & (expected != 0)])
            typical = np.median(magnitudes) if len(magnitudes) else 0
            allowed = self.tolerance * (np.abs(expected) + typical) if is_float else self.tolerance
            off = np.flatnonzero(known & ~(np.abs(actual - expected) <= allowed))

        if len(off) <= _EXCUSED * len(expected):
            return ""
        example = f"at {self.offsets[off[0]]}, {actual[off[0]]:.4g} for {expected[off[0]]:.4g}"
        return f"{len(off)} of {len(expected)} samples of output {self.buffer} are off: {example}"


@lru_cache(1024)
def expectations(task: Task) -> tuple[Expectation, ...]:
    """One for each store, for the buffers that `patterns_of` fills."""
    problem = task.problem
    stores = tuple(replace(store, value=without_fallbacks(store.value)) for store in problem.stores)  # No NaN is fed.
    written = replace(problem, stores=stores).reference(task.sizes, cast(Any, patterns_of(task)), _sample_points(task))

    found = []
    for store, (offsets, values) in zip(problem.all_stores(), written, strict=True):
        dtype = problem.slots[store.buffer].dtype
        with np.errstate(over="ignore"):
            stored = values.astype(dtype.numpy)
        found.append(Expectation(store.buffer, offsets, stored, _tolerance(problem, dtype), _dense_range(task, store)))
    return tuple(found)


def _tolerance(problem: Problem, stored: DType) -> float:
    """Relative for floats, and absolute for integers. A code may be one step off, if its value is not exact."""
    if stored.is_float8:
        return 0.25
    if not stored.is_float:
        values = sc.walk(*(store.value for store in problem.stores))
        return float(stored.bytes == 1 and any(isinstance(x, sc.Call) and x.name in QUANTISING for x in values))
    dtypes = stored, problem.operand_format.dtype
    if DType.BFLOAT16 in dtypes or (isinstance(problem, Gemm) and problem.rounds_to_bytes):  # Both keep 8 bits.
        return 5e-2
    is_strict = problem.exact and problem.operand_format is Format.FLOAT32 and not stored.is_half
    return 1e-3 if is_strict else 1e-2


def _dense_range(task: Task, store: Store) -> range:
    if store.mask or any(isinstance(leaf, sc.Lookup) for leaf in ix.leaves(store.offset)):
        return range(0)
    low, high = (ix.concrete(bound, task.sizes) for bound in ix.span(store.offset))
    moving = [variable for variable in task.problem.variables() if ix.depends_on(store.offset, variable)]
    return range(low, high + 1) if high + 1 - low == count_points(moving, task.sizes) else range(0)


def _sample_points(task: Task) -> dict[ix.Index, Array]:
    """A sparse grid with an axis for each group of variables, on which the costly parts of the work are shared."""
    problem, random = task.problem, np.random.default_rng(0)
    sums = [*([variable] for variable in problem.inner_variables()), *(node.variables for node in problem.reductions())]
    terms = max([1, *(count_points(variables, task.sizes) for variables in sums)])

    groups = problem.axis_groups()
    points: dict[ix.Index, Array] = {}
    for axis, (variables, most) in enumerate(zip(groups, _SAMPLES[len(groups)], strict=True)):
        extents = [task.extent(variable) for variable in variables]
        total = math.prod(extents)
        count = max(min(most, _MOST_TERMS // terms), _FEWEST_SAMPLES)

        # The ends are where ragged tiles go wrong.
        flat = np.arange(total) if total <= count else np.r_[0, total - 1, random.integers(total, size=count - 2)]
        flat = flat.reshape([-1 if other == axis else 1 for other in range(len(groups))])
        points |= dict(zip(variables, np.unravel_index(flat, extents) if extents else (), strict=True))
    return points
