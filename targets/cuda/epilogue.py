"""Generates the code that takes a matrix kernel's sums to memory, through whatever was fused behind it.

Loading and storing are separate functions, so that a template can start the loads long before it has the sums:

    struct Epilogue {
      static constexpr int WIDTH;                                      // Adjacent columns in a chunk.
      static int batches(p), rows(p), chunks(p);
      static Constants load_constants(p, batch, chunk);                // Weights only: allowed before the wait.
      static Inputs load_inputs(p, batch, row, chunk);
      static void store(p, batch, row, chunk, sums, constants, inputs);
    };

Callers keep `row` and `chunk` in range. A ragged last chunk is handled here. If the product has a sibling, `store`
takes its `sibling_sums` after `sums`.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.plan.problems import ACCUMULATOR, SIBLING_ACCUMULATOR, Access, Problem, Product, Store, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import Emitter, index_method, split_into_lanes


class Epilogue:
    """The stores of a problem whose variables are batch, row and column, `width` columns at a time."""

    def __init__(self, problem: Problem, width: int) -> None:
        self.problem, self.width = problem, width
        batch, row, column = problem.variables()
        self.batch, self.row = ix.variable("batch", extent_of(batch)), ix.variable("row", extent_of(row))
        self.chunk, self.lane, in_bounds = split_into_lanes(column, width)
        bindings = ix.bind(problem.variables(), (self.batch, self.row, self.chunk * width + self.lane))
        self.stores: list[Store] = [store.substitute(bindings, in_bounds) for store in problem.stores]
        loads = [node for node in sc.walk(*(store.value for store in self.stores)) if self._can_load_early(node)]
        self.constants = [node for node in loads if isinstance(node, sc.Load) and self._is_column_constant(node)]
        self.inputs = [node for node in loads if isinstance(node, sc.Load) and node not in self.constants]

    def _can_load_early(self, node: sc.Scalar) -> bool:
        known = [ix.as_atom(one) for one in (self.batch, self.row, self.chunk, self.lane)]
        in_loop = any(isinstance(leaf, ix.Variable) and leaf not in known for leaf in node.leaves)
        return (
            isinstance(node, sc.Load) and not in_loop and {ACCUMULATOR, SIBLING_ACCUMULATOR}.isdisjoint(sc.walk(node))
        )

    def _is_column_constant(self, node: sc.Load) -> bool:
        is_weight = self.problem.slots[node.buffer].access is Access.WEIGHT
        return is_weight and not node.depends_on(self.row) and not sc.lookups_in(node)

    def registers(self, loads: Sequence[sc.Load]) -> int:
        """How many registers one chunk of `constants` or `inputs` occupies."""
        sizes = (
            self.problem.slots[one.buffer].dtype.bytes * (self.width if one.depends_on(self.lane) else 1)
            for one in loads
        )
        return sum(-(-size // 4) for size in sizes)

    def definition(self) -> str:
        extents = {"batches": self.batch, "rows": self.row, "chunks": self.chunk}
        emitter = Emitter(self.problem, self.lane)
        sums = {"sums": ACCUMULATOR}
        if isinstance(self.problem, Product) and len(self.problem.rights) > 1:
            sums["sibling_sums"] = SIBLING_ACCUMULATOR
        for name, accumulator in sums.items():
            emitter.bind(accumulator, name if self.width > 1 else f"{name}[0]", vector=self.width > 1)
        for holder, loads in (("constants", self.constants), ("inputs", self.inputs)):
            for number, node in enumerate(loads):
                emitter.bind(node, f"{holder}.x{number}", vector=emitter.varies(node))
        emitter.stores(self.stores)
        vectors = " ".join(f"const Vector<float, WIDTH>& {name}," for name in sums)
        signature = (
            f"void store(const Parameters& p, int batch, int row, int chunk, {vectors}\n"
            "                         const Constants& constants, const Inputs& inputs)"
        )
        members = [
            *source.constants({"WIDTH": self.width}),
            *(index_method(self.problem, name, extent_of(variable)) for name, variable in extents.items()),
            *self._loader("Constants", "int batch, int chunk", self.constants),
            *self._loader("Inputs", "int batch, int row, int chunk", self.inputs),
            source.method(signature, emitter.lines),
        ]
        return source.struct("Epilogue", members)

    def _loader(self, holder: str, parameters: str, loads: Sequence[sc.Load]) -> list[str]:
        emitter = Emitter(self.problem, self.lane)
        members, names = [], []
        for number, node in enumerate(loads):
            kind, name = emitter.load(node)
            emitter.bind(node, name, vector=emitter.varies(node))
            members.append(f"{kind} x{number};")
            names.append(name)
        signature = f"{holder} load_{holder.lower()}(const Parameters& p, {parameters})"
        body = [*emitter.lines, f"return {{{', '.join(names)}}};"]
        return [source.struct(holder, members), source.method(signature, body)]
