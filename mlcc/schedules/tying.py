"""Stores tied embeddings once: their gather reads the copy that the product's template has packed.

A row is then scattered, and slower to gather. So only models with quantised weights do this, in which the table is the
largest part by far.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, replace

from mlcc.ir import Array
from mlcc.ir import scalar as sc
from mlcc.problems import Codes, Format, Gemm, LoopNest, Problem, RowNest, Weights
from mlcc.targets.backend import Backend
from mlcc.targets.executable import Launch, Variant
from mlcc.targets.template import LocatablePacking


@dataclass(frozen=True)
class _PackedTable:
    packing: LocatablePacking

    def __call__(self, table: Array) -> Array:
        return self.packing(table[None])


def tie_tables(launches: Sequence[Launch], backend: Backend) -> tuple[Launch, ...]:
    gemms = [(launch, problem) for launch in launches if isinstance(problem := launch.kernel.problem, Gemm)]
    if not any(isinstance(problem.right.layout, Codes) for _, problem in gemms):
        return tuple(launches)

    packings: dict[Hashable, LocatablePacking] = {}
    for launch, problem in gemms:
        weights = problem.right.layout
        is_as_stored = problem.format is not Format.TFLOAT32 and not problem.windows  # Packing rounds to tf32.
        if isinstance(weights, Weights) and not weights.batched and is_as_stored:
            packing, array = launch.usual.code.packing.get(weights.buffer), launch.kernel.buffers[weights.buffer].array
            if isinstance(packing, LocatablePacking) and array is not None:
                packings[_memory_of(array[0])] = packing
    return tuple(_tied(launch, packings, backend) for launch in launches)


def _memory_of(array: Array) -> Hashable:
    return array.ctypes.data, array.dtype, array.shape, array.strides


def _is_relocatable(problem: Problem, tables: Container[int]) -> bool:
    """Whether only formulas read the tables, and no template copies them in bulk."""
    if not isinstance(problem, Gemm):
        return isinstance(problem, LoopNest | RowNest)
    left = problem.left
    copied = (operand.element for operand in (*problem.rights, *([left] if left.layout or left.patches else [])))
    return not any(isinstance(node, sc.Load) and node.buffer in tables for node in sc.walk(*copied))


def _tied(launch: Launch, packings: dict[Hashable, LocatablePacking], backend: Backend) -> Launch:
    arrays = {slot: buffer.array for slot, buffer in enumerate(launch.kernel.buffers) if buffer.array is not None}
    tables = {slot: packings[_memory_of(array)] for slot, array in arrays.items() if _memory_of(array) in packings}
    if not tables or not _is_relocatable(problem := launch.kernel.problem, tables):
        return launch

    def relocate(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Load) or node.buffer not in tables:
            return node
        rows, depth = arrays[node.buffer].shape
        offset = tables[node.buffer].locate((rows, depth), node.offset // depth, node.offset % depth)
        return sc.load(node.dtype, node.buffer, offset, node.mask)

    relocated = replace(
        problem, stores=tuple(replace(x, value=sc.transform(x.value, relocate)) for x in problem.stores)
    )
    if isinstance(relocated, Gemm):
        relocated = replace(
            relocated, left=replace(relocated.left, element=sc.transform(relocated.left.element, relocate))
        )

    def regenerated(variant: Variant) -> Variant:
        code = backend.generate(relocated, variant.schedule)
        packing = {**code.packing, **{slot: _PackedTable(own) for slot, own in tables.items()}}
        return replace(variant, code=replace(code, packing=packing))

    return replace(launch, variants=tuple(map(regenerated, launch.variants)))
