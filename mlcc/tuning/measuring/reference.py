"""What a task's outputs must hold, computed by NumPy from the problem itself at a few thousand positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

import numpy as np

from mlcc.ir import Array, DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, concrete_shape
from mlcc.ir.fallbacks import without_fallbacks
from mlcc.ir.primitives import REFERENCES, identity_of
from mlcc.plan import problems
from mlcc.plan.problems import (
    AttentionProblem,
    DecodeAttention,
    Format,
    Product,
    RowNest,
    SequenceProblem,
    Store,
    Strided,
)
from mlcc.schedules.tasks import Task
from mlcc.tuning.measuring.data import patterns_of

POISON = 0xFF  # Outputs are filled with this byte first. It makes a NaN that no arithmetic does.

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
        scanned = output[self.dense.start : self.dense.stop : len(self.dense) // _MOST_SCANNED | 1]
        bits = np.concatenate([scanned, output[self.offsets]]).view(f"u{output.itemsize}")
        if is_float and (bits == np.iinfo(bits.dtype).max).any():
            return f"part of output {self.buffer} was not written"
        with np.errstate(all="ignore"):
            actual, expected = output[self.offsets].astype(np.float64), self.values.astype(np.float64)
            known = np.isfinite(expected)
            typical = np.median(magnitudes) if len(magnitudes := np.abs(expected[known & (expected != 0)])) else 0
            allowed = self.tolerance * (np.abs(expected) + typical) * is_float
            off = np.flatnonzero(known & ~(np.abs(actual - expected) <= allowed))
        if len(off) <= _EXCUSED * len(expected):
            return ""
        example = f"at {self.offsets[off[0]]}, {actual[off[0]]:.4g} for {expected[off[0]]:.4g}"
        return f"{len(off)} of {len(expected)} samples of output {self.buffer} are off: {example}"


class _Sampler(Evaluator):
    """Evaluates a reduction all at once, along a new first axis, where the interpreter would loop."""

    def _reduce(self, node: sc.Reduction) -> Array:
        extents = concrete_shape(node.extents, self.sizes)
        shape = (math.prod(extents), *(1,) * max((one.ndim for one in self.variables.values()), default=0))
        positions = {one: axis.reshape(shape) for one, axis in zip(node.variables, np.indices(extents), strict=True)}
        known = {one: value for one, value in self.known.items() if not one.depends_on(*node.variables)}
        terms = replace(self, variables={**self.variables, **positions}, known=known).scalar(node.body)
        return _combined(node.combine, np.broadcast_to(terms, np.broadcast_shapes(terms.shape, shape)), 0)

    def given(self, *arguments: Array) -> _Sampler:
        return replace(self, arguments=arguments, known={})

    def over(self, variable: ix.Index, values: Array) -> _Sampler:
        return replace(self, variables={**self.variables, variable: values}, known={})


def _combined(combine: str, terms: Array, axis: int) -> Array:
    dtype = DType.of(terms.dtype)
    wide = np.float64 if dtype.is_float else terms.dtype
    ufunc = cast(np.ufunc, REFERENCES[combine])
    return np.asarray(ufunc.reduce(terms, axis, wide, initial=identity_of(combine, dtype))).astype(terms.dtype)


@lru_cache(1024)
def expectations(task: Task) -> tuple[Expectation, ...]:
    """One for each store, for the buffers that `patterns_of` fills."""
    problem = task.problem
    sampler = _Sampler(task.sizes, _positions(task), buffers=cast(Any, patterns_of(task)))
    with np.errstate(all="ignore"):
        match problem:
            case Product():
                sampler = sampler.given(*_products(task, problem, sampler))
            case AttentionProblem() | DecodeAttention():
                sampler = sampler.given(_attention(task, problem, sampler))
            case SequenceProblem():
                sampler = sampler.given(_sequence(task, problem, sampler))
        return tuple(_expectation(task, store, sampler) for store in problem.stores)


def _expectation(task: Task, store: Store, sampler: _Sampler) -> Expectation:
    problem, dtype = task.problem, task.problem.slots[store.buffer].dtype
    offsets, values, inside = np.broadcast_arrays(
        sampler.index(store.offset), sampler.scalar(without_fallbacks(store.value)), sampler.holds(store.mask)
    )
    format = problem.format if isinstance(problem, Product | AttentionProblem) else Format.FLOAT32
    coarse = DType.BFLOAT16 in (dtype, format.dtype)
    is_strict = problem.exact and format is Format.FLOAT32 and not dtype.is_half
    tolerance = 5e-2 if coarse else 1e-3 if is_strict else 1e-2
    dense = range(0)
    if not store.mask and not any(isinstance(leaf, sc.Lookup) for leaf in ix.leaves(store.offset)):
        low, high = (ix.concrete(bound, task.sizes) for bound in ix.span(store.offset))
        count = math.prod(task.extent(one) for one in problem.variables() if ix.depends_on(store.offset, one))
        dense = range(low, high + 1) if high + 1 - low == count else dense
    return Expectation(store.buffer, offsets[inside], values[inside].astype(dtype.numpy), tolerance, dense)


def _positions(task: Task) -> dict[ix.Index, Array]:
    """A sparse grid with an axis for each group of variables, on which the costly parts of the work are shared."""
    problem = task.problem
    sums = (node for node in sc.walk(*problem.expressions()) if isinstance(node, sc.Reduction))
    terms = max((math.prod(concrete_shape(node.extents, task.sizes)) for node in sums), default=1)
    groups: list[tuple[Sequence[ix.Index], int]]
    match problem:
        case Product():
            batches = min(task.extent(problem.batch), 4)
            count = min(96, _MOST_TERMS // max(batches * task.extent(problem.depth), 1))
            groups = [([problem.batch], batches), ([problem.row], count), ([problem.column], count)]
        case AttentionProblem() | DecodeAttention():
            groups = [([problem.batch], 4), ([problem.query], 32), ([problem.column], 32)]
        case SequenceProblem():
            groups = [([problem.row], min(16, _MOST_TERMS // 64 // max(task.extent(problem.source), 1)))]
            groups += [([problem.column], 64)]
        case RowNest():
            groups = [(problem.rows, min(64, _MOST_TERMS // max(terms, 1))), (problem.columns, 64)]
        case _:
            groups = [(problem.variables(), min(4096, _MOST_TERMS // max(terms, 1)))]
    random = np.random.default_rng(0)
    positions: dict[ix.Index, Array] = {}
    for axis, (variables, most) in enumerate(groups):
        extents = [task.extent(one) for one in variables]
        total, count = math.prod(extents), max(most, 3)
        # The ends are where ragged tiles go wrong.
        flat = np.arange(total) if total <= count else np.r_[0, total - 1, random.integers(total, size=count - 2)]
        flat = flat.reshape([-1 if other == axis else 1 for other in range(len(groups))])
        positions |= dict(zip(variables, np.unravel_index(flat, extents) if extents else (), strict=True))
    return positions


def _matrices(task: Task, sampler: _Sampler, element: sc.Scalar, outer: ix.Index, depth: ix.Index) -> Array:
    """`[batch, outer, depth]`: the element at the sampled values of `outer`, and at all of `depth`."""
    outers = sampler.variables[outer].reshape(1, -1, 1) if outer != 0 else np.zeros((1, 1, 1), np.int64)
    depths = np.arange(task.extent(depth))
    values = sampler.over(outer, outers).over(depth, depths).scalar(element)
    return np.broadcast_to(values, np.broadcast_shapes(values.shape, outers.shape, depths.shape)).astype(np.float32)


def _products(task: Task, problem: Product, sampler: _Sampler) -> list[Array]:
    left = _matrices(task, sampler, problem.left.element, problem.row, problem.depth)
    rights = (_matrices(task, sampler, one.element, problem.column, problem.depth) for one in problem.rights)
    return [left @ right.swapaxes(1, 2) for right in rights]


def _attention(task: Task, problem: AttentionProblem | DecodeAttention, sampler: _Sampler) -> Array:
    def element(operand: Strided | sc.Scalar, outer: ix.Index, depth: ix.Index) -> sc.Scalar:
        if isinstance(operand, sc.Scalar):
            return operand
        return sc.load(DType.FLOAT32, operand.buffer, operand.start + outer * operand.outer_stride + depth)

    query, key, depth, column = problem.query, problem.key, problem.depth, problem.column
    sampler = sampler.over(key, np.arange(task.extent(key)))
    queries = _matrices(task, sampler, element(problem.queries, query, depth), query, depth)
    keys = _matrices(task, sampler, element(problem.keys, key, depth), key, depth)
    values = _matrices(task, sampler, element(problem.values, key, column), column, key)
    products = queries @ keys.swapaxes(1, 2)
    scores, _ = np.broadcast_arrays(sampler.given(products).scalar(problem.score), products)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights = weights / weights.sum(-1, keepdims=True)
    weights = np.nan_to_num(weights) if problem.zero_nan_weights else weights
    return np.asarray(weights @ values.swapaxes(1, 2))


def _sequence(task: Task, problem: SequenceProblem, sampler: _Sampler) -> Array:
    sources = np.arange(task.extent(problem.source))
    columns = sampler.variables[problem.column].reshape(-1) if problem.column != 0 else np.zeros(1, np.int64)
    sampler = sampler.over(problem.source, sources)

    def along_sources(node: sc.Scalar) -> Array:
        values = sampler.scalar(node)
        return np.broadcast_to(values, np.broadcast_shapes(values.shape, (1, len(sources))))

    terms = along_sources(problem.term)
    if isinstance(problem, problems.SortProblem):
        if not problem.descending:
            return np.argsort(terms, kind="stable")[:, columns].astype(np.int32)
        return (len(sources) - 1 - np.argsort(terms[:, ::-1], kind="stable")[:, ::-1])[:, columns].astype(np.int32)
    if isinstance(problem, problems.ScatterProblem):
        counts, combine = along_sources(problem.target)[:, None] == columns[:, None], problem.combine
    else:
        counts, combine = sources <= columns[:, None], cast(problems.ScanProblem, problem).combine
    identity = np.asarray(identity_of(combine, problem.term.dtype), terms.dtype)
    return _combined(combine, np.where(counts, terms[:, None], identity), -1)
