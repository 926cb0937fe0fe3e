"""Generates an epilogue: it takes a vector of a matrix kernel's sums to memory, through what was fused behind it."""

from __future__ import annotations

from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.problems import Problem, Store, accumulator, extent_of
from mlcc.targets.common.emitter import split_into_lanes
from mlcc.targets.common.source import C_TYPES, struct
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method


def in_chunks(element: sc.Scalar, variable: Index, lanes: int) -> tuple[sc.Scalar, Index]:
    """The element at `chunk * lanes + lane`, with zeros past the end of the variable; and the lane."""
    chunk, lane, in_bounds = split_into_lanes(variable, lanes)
    moved = sc.substitute(element, ix.bind([variable], [chunk * lanes + lane]))
    return sc.guard(in_bounds, lambda: moved, sc.literal(0, element.dtype)), lane


def within_bounds(store: Store, in_bounds: sc.Conditions, *position: Index) -> Store:
    """The store for a chunk that may be ragged. Loads that ignore the `position` need no guard, and stay scalars."""

    def restrict(node: sc.Scalar) -> sc.Scalar:
        if isinstance(node, sc.Load) and any(node.depends_on(x) for x in position if x != 0):
            return sc.load(node.dtype, node.buffer, node.offset, node.mask + in_bounds)
        return node

    return replace(store.substitute({}, in_bounds), value=sc.transform(store.value, restrict))


class Epilogue:
    """The stores of a problem whose variables are a batch, a row and a column. Callers keep them in range."""

    def __init__(self, problem: Problem, lanes: int) -> None:
        self.problem = problem
        batch, row, column = problem.variables()
        self.batch, self.row = ix.variable("batch", extent_of(batch)), ix.variable("row", extent_of(row))
        self.chunk, self.lane, in_bounds = split_into_lanes(column, lanes)
        bindings = ix.bind(problem.variables(), (self.batch, self.row, self.chunk * lanes + self.lane))
        moved = (store.substitute(bindings) for store in problem.stores)
        self.stores = tuple(within_bounds(store, in_bounds, self.chunk, self.lane) for store in moved)

    def definition(self, *, prefetches: bool = False) -> str:
        """With `prefetches`, the lines that a tile will read and write are fetched while it is multiplied."""
        emitter = Emitter(self.problem, self.lane)
        dtype = self.problem.operand_format.sum_dtype
        emitter.bind(accumulator(0, dtype), "sums", vector=True)
        emitter.stores(self.stores)

        extents = {"batches": self.batch, "rows": self.row, "chunks": self.chunk}
        place = "batch", "row", "chunk"
        members = [
            *(index_method(self.problem, name, count_of(variable)) for name, variable in extents.items()),
            method("void", "prefetch", place, self._prefetches() if prefetches else []),
            method("void", "store", (*place, f"Vector<{C_TYPES[dtype]}> sums"), emitter.lines),
        ]
        return struct("Epilogue", members)

    def _prefetches(self) -> list[str]:
        emitter = Emitter(self.problem, self.lane)
        known = self.batch, self.row, self.chunk, self.lane
        loads = (node for node in sc.walk(*(store.value for store in self.stores)) if isinstance(node, sc.Load))
        accesses: list[sc.Load | Store] = [*loads, *self.stores]
        for access in accesses:
            is_known = all(isinstance(leaf, ix.Size) or leaf.expression in known for leaf in ix.leaves(access.offset))
            vector = is_known and emitter.vector_of_lanes(access.buffer, access.offset, ())
            if vector and ix.depends_on(access.offset, self.row):
                emitter.write(f"__builtin_prefetch({emitter.address(access.buffer, vector.start)});")
        return emitter.lines
