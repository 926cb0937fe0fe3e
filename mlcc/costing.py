"""The search's cost function: takes a canonical graph through precision, fusion and planning, and times its kernels."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial

from mlcc.ir import Graph
from mlcc.options import Options, Precision
from mlcc.passes.pipeline import apply_precision, group_kernels
from mlcc.passes.search.costs import Kernels
from mlcc.passes.search.stand_ins import typed_for_costing
from mlcc.plan.kernels import Plan
from mlcc.plan.lowering import make_plan
from mlcc.plan.problems import Problem, Product
from mlcc.plan.work import work_of
from mlcc.schedules.ranking import estimates, ranked
from mlcc.schedules.records import Records, Status
from mlcc.schedules.tasks import Task
from mlcc.targets.gpus import Target

_LEAST_LAUNCH_US = 1.0


@dataclass(frozen=True)
class Costing:
    options: Options
    target: Target
    records: Records

    def __call__(self, graph: Graph) -> Kernels:
        return [_KernelCost(self, kernel.problem, kernel.overlaps_previous) for kernel in self.plan(graph).kernels]

    def plan(self, graph: Graph) -> Plan:
        """The plan of a canonical graph or a window. Its weights have their shapes, but not their values."""
        typed = typed_for_costing(graph, partial(apply_precision, options=self.options))
        return make_plan(group_kernels(typed, self.options), exact=self.options.precision is Precision.FP32)


@dataclass(frozen=True, eq=False)
class _KernelCost:
    """Finds each figure when the search first asks for it."""

    costing: Costing
    problem: Problem
    overlaps: bool

    @cached_property
    def _task(self) -> Task:
        return Task.of(self.problem)

    @cached_property
    def key(self) -> Hashable:
        return self._task.key

    @cached_property
    def family(self) -> Hashable:
        return self._task.signature

    @cached_property
    def least_us(self) -> float:
        """A launch, and its products at the tensor cores' peak. Memory gives no bound, as it may all be cached."""
        if not isinstance(self.problem, Product):
            return _LEAST_LAUNCH_US
        tflops = self.costing.target.tensor_tflops / (1 if self.problem.format.dtype.is_half else 2)
        return _LEAST_LAUNCH_US + 2 * work_of(self.problem).multiply_adds / (tflops * 1e6)

    @cached_property
    def estimate_us(self) -> float:
        return min(estimates(self._task, self.costing.target).values())

    @cached_property
    def measured(self) -> bool:
        records, target = self.costing.records, self.costing.target
        about = (one for shelf in (records.own, records.shipped) for one in shelf.about(self._task.key, target))
        is_recorded = any(one.status is Status.MEASURED for one in about)  # Far quicker to rule out than to rank.
        return is_recorded and ranked(self._task, target, records)[0].measured

    @cached_property
    def time_us(self) -> float:
        return ranked(self._task, self.costing.target, self.costing.records)[0].time_us
