"""A task is a problem at particular sizes: the thing that is tuned, and that records are about."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.strided import stride_along
from mlcc.plan.problems import (
    Access,
    AttentionProblem,
    DecodeAttention,
    Image,
    Operand,
    Problem,
    Product,
    RowNest,
    SequenceProblem,
    Strided,
    extent_of,
)

_CHEAP_PRIMITIVES = frozenset({"add", "subtract", "multiply", "maximum", "minimum", "negate", "cast", "where", "less"})


@dataclass(frozen=True)
class Task:
    problem: Problem
    at: tuple[tuple[str, int], ...]  # The value of each of the problem's run-time sizes.

    @staticmethod
    def of(problem: Problem, sizes: Sizes | None = None) -> Task:
        """A size that is not given takes its usual value."""
        return Task(problem, tuple((one.name, (sizes or {}).get(one.name, one.usual)) for one in problem.sizes))

    @property
    def sizes(self) -> Sizes:
        return dict(self.at)

    def extent(self, variable: ix.Index) -> int:
        return ix.concrete(extent_of(variable), self.sizes)

    @cached_property
    def key(self) -> str:
        """Names exactly this task, in every process."""
        return _digest(self)

    @cached_property
    def signature(self) -> str:
        """Shared by tasks that differ too little to want different schedules, as by a bias or a constant."""
        problem = self.problem
        tensors = sorted((slot.access.value, slot.dtype.bytes) for slot in problem.slots)
        activations = [one for one in tensors if one[0] != Access.WEIGHT.value]
        calls = (node.name for node in sc.walk(*problem.expressions()) if isinstance(node, sc.Call))
        is_costly = not _CHEAP_PRIMITIVES.issuperset(calls)
        return _digest((self.description, problem.exact, activations, is_costly, self._access_pattern()))

    @cached_property
    def description(self) -> str:
        """Its kind and extents, for people."""
        match problem := self.problem:
            case Product(left=Operand(layout=Image(windows=windows))):
                pass
            case Product(left=Operand(patches=patches)) if patches:
                windows = patches.windows
            case _:
                windows = ()
        words = [type(problem).__name__.removesuffix("Problem")]
        words += [problem.format] if isinstance(problem, Product | AttentionProblem) else []
        words += ["x".join(str(self.extent(one)) for one in loop_variables(problem)) or "1"]
        words += ["by " + "x".join(f"{one.taps}/{one.stride}" for one in windows)] if windows else []
        return " ".join(words)

    def _access_pattern(self) -> object:
        problem = self.problem
        if isinstance(problem, Product):
            layouts = [one.layout for one in (problem.left, *problem.rights)]
            return [(type(one).__name__, isinstance(one, Strided) and one.depth_stride == 1) for one in layouts]
        if isinstance(problem, AttentionProblem):
            return problem.score.depends_on(problem.query)  # As a causal mask does, which lets tiles be skipped.
        nodes = list(sc.walk(*problem.expressions()))
        loads = [node for node in nodes if isinstance(node, sc.Load)]
        offsets = [one.offset for one in loads if problem.slots[one.buffer].access is Access.READ]
        last = [one for one in problem.variables() if one != 0][-1:]
        strides = [stride_along(offset, axis) for offset in offsets for axis in last]
        reductions = [node.extents for node in nodes if isinstance(node, sc.Reduction)]
        return (
            sorted({bool(stride and stride[1] in (0, 1)) for stride in strides}),
            sorted(ix.concrete(ix.product(extents), self.sizes) for extents in reductions),
            isinstance(problem, RowNest) and problem.rows_are_adjacent,
        )


def loop_variables(problem: Problem) -> tuple[ix.Index, ...]:
    """The variables of the stores, and then those that the problem itself sums over."""
    match problem:
        case Product():
            return *problem.variables(), problem.depth
        case AttentionProblem() | DecodeAttention():
            return *problem.variables(), problem.key, problem.depth
        case SequenceProblem():
            return *problem.variables(), problem.source
    return problem.variables()


def plan_key(tasks: Iterable[Task]) -> str:
    """Names a model by the tasks of its launches, in order."""
    return _digest([task.key for task in tasks])


def _digest(value: object) -> str:
    return hashlib.blake2b(_spelled(value).encode(), digest_size=8).hexdigest()


def _spelled(value: object) -> str:
    if isinstance(value, sc.Scalar):
        return value.digest
    if isinstance(value, ix.Expression):
        return value.key
    if isinstance(value, tuple | list):
        return f"({','.join(map(_spelled, value))})"
    if is_dataclass(value):
        return type(value).__name__ + _spelled([getattr(value, field.name) for field in fields(value)])
    return str(value)
