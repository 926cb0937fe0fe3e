"""Generates a prologue: it evaluates an operand that is an arbitrary expression, a few adjacent elements at a time.

Loading and computing are separate functions, so that a kernel can do other work while the loads are in flight:

    static Loaded fetch(p, positions...);
    static Vector<float, WIDTH> evaluate(p, positions..., loaded);
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.types import DType
from mlcc.problems import Access, Gemm, Problem, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, load_method

_MOST_HELD_PER_LANE = 2  # Registers. An expression that reads more does its loading when it is evaluated.


class PrologueCode:
    """Evaluates `element`, which is in terms of `lane` and of variables with the names in `positions`."""

    def __init__(self, problem: Problem, element: sc.Scalar, positions: Sequence[str], lane: Index) -> None:
        self.problem, self.element, self.positions, self.lane = problem, element, positions, lane
        self.width = ix.concrete(extent_of(lane))

        self.loads = [node for node in sc.walk(element) if isinstance(node, sc.Load)]
        self.constant = all(problem.slots[load.buffer].access is Access.WEIGHT for load in self.loads)
        self.load_instructions = sum(map(self._instructions, self.loads))
        self.bytes = sum(problem.slots[load.buffer].dtype.bytes * self._lanes(load) for load in self.loads)

        # What `fetch` loads, and holds in registers until `evaluate`.
        early = [load for load in self.loads if self._is_outside_reductions(load)]
        self.held = early if sum(map(self._registers, early)) <= _MOST_HELD_PER_LANE * self.width else []
        self.registers = sum(map(self._registers, self.held))

    def _is_outside_reductions(self, load: sc.Load) -> bool:
        known = [*self.positions, str(self.lane)]
        return all(leaf.name in known for leaf in load.leaves if isinstance(leaf, ix.Variable))

    def _lanes(self, load: sc.Load) -> int:
        return self.width if load.depends_on(self.lane) else 1

    def _is_vector(self, load: sc.Load) -> bool:
        if not self._is_outside_reductions(load):
            return False
        return Emitter(self.problem, self.lane).vector_of_lanes(load.buffer, load.offset, load.mask) is not None

    def _registers(self, load: sc.Load) -> int:
        """Only a vector's elements stay packed."""
        stored_bytes = self.problem.slots[load.buffer].dtype.bytes
        held_bytes = stored_bytes if self._is_vector(load) else max(stored_bytes, 4)
        return math.ceil(self._lanes(load) * held_bytes / 4)

    def _instructions(self, load: sc.Load) -> int:
        aligned = self._is_vector(load) and ix.divides(min(self.width, 4), load.offset - self.lane)
        return math.ceil(self._registers(load) / 4) if aligned else self._lanes(load)

    @property
    def is_vectorised(self) -> bool:
        return self.load_instructions <= self.width // 2

    def members(self) -> list[str]:
        emitter = Emitter(self.problem, self.lane)
        emitter.bind_members("loaded", self.held)
        value = emitter.value(self.element)

        vector = f"Vector<float, {self.width}>"
        emitter.write(f"{vector} values;")
        emitter.each_lane(f"values[lane] = {value};")
        emitter.write("return values;")

        parameters = ", ".join(["const Parameters& p", *(f"int {name}" for name in self.positions)])
        return [
            *load_method(self.problem, self.lane, self.held, "Loaded", f"fetch({parameters})"),
            source.method(f"{vector} evaluate({parameters}, const Loaded& loaded)", emitter.lines),
        ]


def zero_outside(element: sc.Scalar, bindings: ix.Bindings, conditions: Sequence[Index]) -> sc.Scalar:
    """The element at new positions, as a float; zero, with nothing read, where the conditions fail."""
    value = sc.cast(sc.substitute(element, bindings), DType.FLOAT32)
    return sc.guard(conditions, lambda: value, sc.literal(0, DType.FLOAT32))


@lru_cache(maxsize=1024)
def matrix_prologue(
    problem: Gemm, element: sc.Scalar, outer: Index, multiples: tuple[int, int], widths: tuple[int, int]
) -> PrologueCode:
    """An operand padded with zeros to `multiples` along its outer axis and its depth, and read in vectors of `widths`.

    One of the widths is 1. The positions are `batch`, `outer` and `depth`, the last two counted in vectors.
    """
    lane = ix.variable("lane", max(widths))
    values, conditions = [ix.variable("batch", extent_of(problem.batch))], []
    for name, axis, multiple, width in zip(("outer", "depth"), (outer, problem.depth), multiples, widths, strict=True):
        extent = extent_of(axis)
        vector = ix.variable(name, ix.ceil_divide(extent, multiple) * (multiple // width))
        values.append(vector * width + (lane if width > 1 else 0))
        if not ix.divides(multiple, extent):
            conditions.append(extent - 1 - values[-1])

    padded = zero_outside(element, ix.bind((problem.batch, outer, problem.depth), values), conditions)
    return PrologueCode(problem, padded, ("batch", "outer", "depth"), lane)


@lru_cache(maxsize=1024)
def is_depth_adjacent(problem: Gemm, element: sc.Scalar, outer: Index) -> bool:
    """Whether a step along the depth usually moves less far in memory than one along the outer axis."""
    loads = [node for node in sc.walk(element) if isinstance(node, sc.Load) and not sc.lookups_in(node)]
    offsets = [load.offset for load in loads if load.depends_on(outer) and load.depends_on(problem.depth)]
    if not offsets:
        return problem.depth != 0

    def distance(axis: Index) -> int:
        """Over eight steps, which sees past a short run such as a window's row."""
        variables = [leaf.expression for leaf in ix.leaves(offsets[0]) if isinstance(leaf, ix.Variable)]
        start = dict.fromkeys(variables, 0)
        end = {variable: 7 if variable == axis else 0 for variable in variables}
        return abs(ix.concrete(ix.substitute(offsets[0], end) - ix.substitute(offsets[0], start)))

    return distance(problem.depth) <= distance(outer)
