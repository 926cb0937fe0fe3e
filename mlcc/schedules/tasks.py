"""A task is a problem at particular sizes: the thing that is tuned, and that records are about."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.plan.kernels import Plan
from mlcc.problems import Access, Problem, extent_of
from mlcc.problems.keys import digest, tagged

_CHEAP_PRIMITIVES = frozenset({"add", "subtract", "multiply", "maximum", "minimum", "negate", "cast", "where", "less"})


@dataclass(frozen=True)
class Task:
    problem: Problem
    at: tuple[tuple[str, int], ...]  # The value of each of the problem's run-time sizes.

    @staticmethod
    def of(problem: Problem, sizes: Sizes | None = None) -> Task:
        """A size that is not given takes its usual value."""
        return Task(problem, tuple((size.name, (sizes or {}).get(size.name, size.usual)) for size in problem.sizes))

    @property
    def sizes(self) -> Sizes:
        return dict(self.at)

    def extent(self, variable: ix.Index) -> int:
        return ix.concrete(extent_of(variable), self.sizes)

    @cached_property
    def key(self) -> str:
        """Names exactly this task, in every release."""
        return digest(tagged("Task", self.problem.key_text, self.at))

    @cached_property
    def signature(self) -> str:
        """Shared by tasks that differ too little to want different schedules, as by a bias or a constant."""
        problem = self.problem
        outline = f"{problem.tag.removesuffix('Problem')} {problem.outline(self.sizes)}"
        activations = [slot for slot in problem.slots if slot.access is not Access.WEIGHT]
        widths = sorted((slot.access.value, slot.dtype.bytes) for slot in activations)
        calls = (node.name for node in sc.walk(*problem.expressions()) if isinstance(node, sc.Call))
        is_costly = not _CHEAP_PRIMITIVES.issuperset(calls)
        return digest((outline, problem.exact, widths, is_costly, problem.access_pattern(self.sizes)))

    @cached_property
    def description(self) -> str:
        """Its kind and extents, for people."""
        return f"{self.problem.title} {self.problem.outline(self.sizes)}"


def tasks_of(plan: Plan) -> list[Task]:
    """The task of each kernel, at the usual sizes. Equal layers get the same object, and so share its cached key."""
    tasks = {kernel.problem: Task.of(kernel.problem) for kernel in plan.kernels}
    return [tasks[kernel.problem] for kernel in plan.kernels]


def plan_key(tasks: Iterable[Task]) -> str:
    """Names a model by the tasks of its launches, in order."""
    return digest([task.key for task in tasks])
