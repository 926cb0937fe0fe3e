"""Generates the code that evaluates an operand which is an arbitrary expression, a few adjacent elements at a time.

Loading and computing are separate functions, so that a kernel can do other work while the loads are in flight:

    static Loaded fetch(p, positions...);
    static Vector<float, WIDTH> evaluate(p, positions..., loaded);
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.types import DType
from mlcc.plan.problems import Access, Problem, Product, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import Emitter

_MOST_HELD_PER_LANE = 2  # Registers. An expression that reads more does its loading when it is evaluated.


class Gather:
    """`element`, which is in terms of `lane` and of variables with the names in `positions`."""

    def __init__(self, problem: Problem, element: sc.Scalar, positions: Sequence[str], lane: Index) -> None:
        self.problem, self.element, self.positions, self.lane = problem, element, positions, lane
        self.width = ix.concrete(extent_of(lane))
        self.loads = [node for node in sc.walk(element) if isinstance(node, sc.Load)]
        self.constant = all(problem.slots[one.buffer].access is Access.WEIGHT for one in self.loads)
        early = [one for one in self.loads if self._is_outside_reductions(one)]
        self.held = early if sum(map(self._registers, early)) <= _MOST_HELD_PER_LANE * self.width else []
        self.registers = sum(map(self._registers, self.held))
        self.load_instructions = sum(map(self._instructions, self.loads))
        self.bytes = sum(problem.slots[one.buffer].dtype.bytes * self._lanes(one) for one in self.loads)

    def _is_outside_reductions(self, node: sc.Load) -> bool:
        known = [*self.positions, str(self.lane)]
        return all(leaf.name in known for leaf in node.leaves if isinstance(leaf, ix.Variable))

    def _lanes(self, node: sc.Load) -> int:
        return self.width if node.depends_on(self.lane) else 1

    def _is_vector(self, node: sc.Load) -> bool:
        return self._is_outside_reductions(node) and Emitter(self.problem, self.lane).load(node)[0].startswith("Packed")

    def _registers(self, node: sc.Load) -> int:
        size = self.problem.slots[node.buffer].dtype.bytes
        return -(-self._lanes(node) * (size if self._is_vector(node) else max(size, 4)) // 4)

    def _instructions(self, node: sc.Load) -> int:
        aligned = self._is_vector(node) and ix.divides(min(self.width, 4), node.offset - self.lane)
        return -(-self._registers(node) // 4) if aligned else self._lanes(node)

    @property
    def is_vectorised(self) -> bool:
        return self.load_instructions <= self.width // 2

    def members(self) -> list[str]:
        parameters = ", ".join(["const Parameters& p", *(f"int {name}" for name in self.positions)])
        loader, evaluator = Emitter(self.problem, self.lane), Emitter(self.problem, self.lane)
        fields, names = [], []
        for number, node in enumerate(self.held):
            kind, name = loader.load(node)
            loader.bind(node, name, vector=loader.varies(node))
            evaluator.bind(node, f"loaded.x{number}", vector=evaluator.varies(node))
            fields.append(f"{kind} x{number};")
            names.append(name)
        value = evaluator.value(self.element)
        result = f"Vector<float, {self.width}>"
        return [
            source.struct("Loaded", fields),
            source.method(f"Loaded fetch({parameters})", [*loader.lines, f"return {{{', '.join(names)}}};"]),
            source.method(
                f"{result} evaluate({parameters}, const Loaded& loaded)",
                [
                    *evaluator.lines,
                    f"{result} values;",
                    f"EACH_LANE({self.width}) values[lane] = {value};",
                    "return values;",
                ],
            ),
        ]


def zero_outside(element: sc.Scalar, bindings: ix.Bindings, conditions: Sequence[Index]) -> sc.Scalar:
    """The element at new positions, as a float; zero, with nothing read, where the conditions fail."""
    value = sc.cast(sc.substitute(element, bindings), DType.FLOAT32)
    return sc.guard(conditions, lambda: value, sc.literal(0, DType.FLOAT32))


@lru_cache(maxsize=1024)
def gather_matrix(
    problem: Product, element: sc.Scalar, outer: Index, multiples: tuple[int, int], widths: tuple[int, int]
) -> Gather:
    """An operand padded with zeros to `multiples` along its outer axis and its depth, and read in pieces of `widths`.

    One of the widths is 1. The positions are `batch`, `outer` and `depth`, the last two counted in pieces.
    """
    lane = ix.variable("lane", max(widths))
    values, conditions = [ix.variable("batch", extent_of(problem.batch))], []
    for name, axis, multiple, width in zip(("outer", "depth"), (outer, problem.depth), multiples, widths, strict=True):
        extent = extent_of(axis)
        piece = ix.variable(name, ix.ceil_divide(extent, multiple) * (multiple // width))
        values.append(piece * width + (lane if width > 1 else 0))
        conditions += [] if ix.divides(multiple, extent) else [extent - 1 - values[-1]]
    padded = zero_outside(element, ix.bind((problem.batch, outer, problem.depth), values), conditions)
    return Gather(problem, padded, ("batch", "outer", "depth"), lane)


@lru_cache(maxsize=1024)
def is_depth_adjacent(problem: Product, element: sc.Scalar, outer: Index) -> bool:
    """Whether a step along the depth usually moves less far in memory than one along the outer axis."""
    loads = [node for node in sc.walk(element) if isinstance(node, sc.Load) and not sc.lookups_in(node)]
    offsets = [one.offset for one in loads if one.depends_on(outer) and one.depends_on(problem.depth)]
    if not offsets:
        return problem.depth != 0

    def distance(axis: Index) -> int:
        """Over eight steps, which sees past a short run such as a window's row."""
        variables = [leaf.expression for leaf in ix.leaves(offsets[0]) if isinstance(leaf, ix.Variable)]
        start, end = ({one: steps if one == axis else 0 for one in variables} for steps in (0, 7))
        return abs(ix.concrete(ix.substitute(offsets[0], end) - ix.substitute(offsets[0], start)))

    return distance(problem.depth) <= distance(outer)
