"""Generates an epilogue: it takes a matrix kernel's sums to memory, through whatever was fused behind it.

Loading and storing are separate functions, so that a template can start the loads long before it has the sums:

    struct Epilogue {
      static constexpr int WIDTH;                                      // Adjacent columns in a chunk.
      static int batches(p), rows(p), chunks(p);
      static Constants load_constants(p, batch, chunk);                // Weights only: allowed before the wait.
      static Inputs load_inputs(p, batch, row, chunk, earlier);        // Those of the row's first chunk, or null.
      static void store(p, batch, row, chunk, sums, constants, inputs);
    };

Callers keep `row` and `chunk` in range. A ragged last chunk is handled here. A kernel of several GEMMs passes
the sums of each, in order. To leave its rows' moments, four adjacent threads must have a strip of one row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.problems import Access, Gemm, Problem, accumulator, extent_of
from mlcc.targets.common.emitter import split_into_lanes
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, index_method, load_method


class EpilogueCode:
    """The stores of a problem whose variables are batch, row and column, `width` columns at a time."""

    def __init__(self, problem: Problem, width: int, accumulators: int = 1) -> None:
        self.problem, self.width, self.accumulators = problem, width, accumulators
        batch, row, column = problem.variables()
        self.batch, self.row = ix.variable("batch", extent_of(batch)), ix.variable("row", extent_of(row))
        self.chunk, self.lane, in_bounds = split_into_lanes(column, width)

        bindings = ix.bind(problem.variables(), (self.batch, self.row, self.chunk * width + self.lane))
        self.stores = [store.substitute(bindings, in_bounds) for store in problem.stores]

        self.moments = problem.moments.substitute(bindings) if isinstance(problem, Gemm) and problem.moments else None

        nodes = list(sc.walk(*(store.value for store in self.stores)))
        self.statistics = self._statistics(nodes)
        loads = [node for node in nodes if isinstance(node, sc.Load) and self._can_load_early(node)]
        self.constants = [load for load in loads if self._is_column_constant(load)]
        self.inputs = [load for load in loads if load not in self.constants]

    def _statistics(self, nodes: Sequence[sc.Scalar]) -> list[sc.Scalar]:
        """The values that follow from reductions and are the same along a row, as those of a folded norm are."""
        known = [ix.as_atom(variable) for variable in (self.batch, self.row)]
        summed: set[sc.Scalar] = set()
        reduced: set[sc.Scalar] = set()
        for node in nodes:
            operands = [*node.operands, *(atom.value for atom in sc.lookups_in(node))]
            if isinstance(node, sc.Argument) or not summed.isdisjoint(operands):
                summed.add(node)
            if isinstance(node, sc.Reduction) or not reduced.isdisjoint(operands):
                reduced.add(node)

        of_row = {x for x in reduced - summed if all(isinstance(y, ix.Size) or y in known for y in x.leaves)}
        readers = (node for node in nodes if node in summed or node.depends_on(self.chunk, self.lane))
        return list(dict.fromkeys(operand for node in readers for operand in node.operands if operand in of_row))

    def _can_load_early(self, load: sc.Load) -> bool:
        known = [ix.as_atom(variable) for variable in (self.batch, self.row, self.chunk, self.lane)]
        in_loop = any(isinstance(leaf, ix.Variable) and leaf not in known for leaf in load.leaves)
        address_needs_sums = any(isinstance(node, sc.Argument) for node in sc.walk(load))
        return not in_loop and not address_needs_sums

    def _is_column_constant(self, load: sc.Load) -> bool:
        is_weight = self.problem.slots[load.buffer].access is Access.WEIGHT
        return is_weight and not load.depends_on(self.row) and not sc.lookups_in(load)

    def registers(self, loads: Sequence[sc.Load]) -> int:
        """How many registers one chunk of `constants` or `inputs` occupies."""
        total = 0
        for load in loads:
            lanes = self.width if load.depends_on(self.lane) else 1
            total += math.ceil(lanes * self.problem.slots[load.buffer].dtype.bytes / 4)
        return total + (len(self.statistics) if loads is self.inputs else 0)

    def definition(self) -> str:
        extents = {"batches": self.batch, "rows": self.row, "chunks": self.chunk}
        load_constants = "load_constants(const Parameters& p, int batch, int chunk)"
        load_inputs = "load_inputs(const Parameters& p, int batch, int row, int chunk, const Inputs* earlier = nullptr)"
        statistics = {"Statistics statistics": "earlier ? earlier->statistics : find_statistics(p, batch, row)"}
        members = [
            *source.constants({"WIDTH": self.width}),
            *(index_method(self.problem, name, extent_of(variable)) for name, variable in extents.items()),
            *load_method(self.problem, self.lane, self.constants, "Constants", load_constants),
            *(self._statistics_method() if self.statistics else ()),
            *load_method(
                self.problem, self.lane, self.inputs, "Inputs", load_inputs, statistics if self.statistics else {}
            ),
            self._store_method(),
        ]
        return source.struct("Epilogue", members)

    def _statistics_method(self) -> list[str]:
        emitter = Emitter(self.problem)
        emitter.write(f"return {source.braced(emitter.values(self.statistics))};")
        members = (f"{source.C_TYPES[value.dtype]} x{number};" for number, value in enumerate(self.statistics))
        head = "Statistics find_statistics(const Parameters& p, int batch, int row)"
        return [source.struct("Statistics", members), source.method(head, emitter.lines)]

    def _store_method(self) -> str:
        emitter = Emitter(self.problem, self.lane)
        sums = [f"sums{number or ''}" for number in range(self.accumulators)]
        dtype = self.problem.operand_format.sum_dtype
        for number, name in enumerate(sums):
            emitter.bind(accumulator(number, dtype), name if self.width > 1 else f"{name}[0]", vector=self.width > 1)
        emitter.bind_members("constants", self.constants)
        emitter.bind_members("inputs", self.inputs)
        emitter.bind_members("inputs.statistics", self.statistics)
        emitter.stores(self.stores)
        if isinstance(self.problem, Gemm) and (moments := self.moments):
            apart, values = emitter.offset(self.problem.moments_apart), emitter.as_vector(moments.value)
            emitter.write(f"store_moments({emitter.address(moments.buffer, moments.offset)}, {apart}, {values});")

        vectors = " ".join(f"const Vector<{source.C_TYPES[dtype]}, WIDTH>& {name}," for name in sums)
        signature = (
            f"void store(const Parameters& p, int batch, int row, int chunk, {vectors}\n"
            "                         const Constants& constants, const Inputs& inputs)"
        )
        return source.method(signature, emitter.lines)
