"""Stores tied embeddings once: their gather reads the copy that the product's template has packed.

A row is then scattered, and slower to gather. So a model does this only if its time goes into reading weights: if it
has a cache, or if its weights are quantised.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mlcc.ir import Array, DType
from mlcc.ir import scalar as sc
from mlcc.ir.replaceable import weights_are_replaceable
from mlcc.plan.kernels import Buffer
from mlcc.problems import Codes, Gemm, LoopNest, Problem, RowNest, Weights
from mlcc.targets.backend import Backend
from mlcc.targets.executable import Launch, Variant
from mlcc.targets.template import ReadablePacking

_SMALLEST_TABLE = 1 << 12  # Elements.


@dataclass(frozen=True)
class _Packed:
    """A product's copy of a table."""

    buffer: Buffer
    packing: ReadablePacking

    def __call__(self, _: Array) -> Array:
        return self.packing(np.asarray(self.buffer.array))


def tie_tables(launches: Sequence[Launch], backend: Backend, *, has_cache: bool) -> tuple[Launch, ...]:
    gemms = [(launch, problem) for launch in launches if isinstance(problem := launch.kernel.problem, Gemm)]
    reads_weights = has_cache or any(isinstance(problem.right.layout, Codes) for _, problem in gemms)
    if not reads_weights or weights_are_replaceable():
        return tuple(launches)

    copies: defaultdict[Hashable, list[_Packed]] = defaultdict(list)
    for launch, problem in gemms:
        for packed in _packed_by(launch, problem):
            copies[_outline(np.asarray(packed.buffer.array)[0])].append(packed)
    return tuple(_tied(launch, copies, backend) for launch in launches)


def _packed_by(launch: Launch, problem: Gemm) -> Iterator[_Packed]:
    weights = problem.right.layout
    if isinstance(weights, Weights | Codes) and not weights.batched and not problem.windows:
        for slot in (weights.buffer, *([weights.parameters] if isinstance(weights, Codes) else [])):
            if isinstance(packing := launch.usual.code.packing.get(slot), ReadablePacking):
                yield _Packed(launch.kernel.buffers[slot], packing)


def _outline(table: Array) -> Hashable:
    """Equal for a table and its copy, whose scales may have been rounded."""
    return table.shape, DType.of(table.dtype).arithmetic


def _is_copy(packed: _Packed, table: Array) -> bool:
    copy = np.asarray(packed.buffer.array)[0]
    if (copy.ctypes.data, copy.strides, copy.dtype) == (table.ctypes.data, table.strides, table.dtype):
        return True
    return all(np.array_equal(copy[rows], table[rows].astype(copy.dtype)) for rows in (slice(1), slice(None)))


def _is_relocatable(problem: Problem, tables: Container[int]) -> bool:
    """Whether only formulas read the tables, and no template copies them in bulk."""
    if not isinstance(problem, Gemm):
        return isinstance(problem, LoopNest | RowNest)
    left = problem.left
    copied = (operand.element for operand in (*problem.rights, *([left] if left.layout or left.patches else [])))
    return not any(isinstance(node, sc.Load) and node.buffer in tables for node in sc.walk(*copied))


def _tied(launch: Launch, copies: Mapping[Hashable, list[_Packed]], backend: Backend) -> Launch:
    problem, buffers = launch.kernel.problem, launch.kernel.buffers
    arrays = {
        slot: x.array for slot, x in enumerate(buffers) if x.array is not None and x.array.size >= _SMALLEST_TABLE
    }
    tables = {
        slot: packed
        for slot, array in arrays.items()
        if _is_relocatable(problem, [slot])
        for packed in copies.get(_outline(array), ())
        if _is_copy(packed, array)
    }
    if not tables:
        return launch

    def relocate(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Load) or node.buffer not in tables:
            return node
        rows, length = len(arrays[node.buffer]), arrays[node.buffer][0].size
        load = partial(sc.load, node.dtype, node.buffer, mask=node.mask)
        return tables[node.buffer].packing.read(load, (rows, length), node.offset // length, node.offset % length)

    slots = (replace(x, dtype=tables[n].buffer.dtype) if n in tables else x for n, x in enumerate(problem.slots))
    stores = (replace(store, value=sc.transform(store.value, relocate)) for store in problem.stores)
    relocated = replace(problem, slots=tuple(slots), stores=tuple(stores))
    if isinstance(relocated, Gemm):
        left = replace(relocated.left, element=sc.transform(relocated.left.element, relocate))
        relocated = replace(relocated, left=left)

    def regenerated(variant: Variant) -> Variant:
        code = backend.generate(relocated, variant.schedule)
        return replace(variant, code=replace(code, packing={**code.packing, **tables}))

    return replace(launch, variants=tuple(map(regenerated, launch.variants)))
