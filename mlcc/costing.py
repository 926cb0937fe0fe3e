"""The search's cost function: takes a graph through the stages that follow the search, and times its kernels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from mlcc.ir import Graph
from mlcc.options import Options
from mlcc.passes.pipeline import apply_precision, group_kernels
from mlcc.passes.regimes import Regimes
from mlcc.passes.search.costs import Kernels
from mlcc.passes.search.windows import excerpt_of, without_weights
from mlcc.plan.kernels import Kernel, Plan
from mlcc.plan.lowering import make_plan
from mlcc.plan.sharing import with_shared_weights
from mlcc.schedules.database import Database
from mlcc.schedules.ranking import estimates, ranked
from mlcc.schedules.tasks import Task
from mlcc.targets.measuring import Status


@dataclass(frozen=True)
class Costing:
    options: Options
    database: Database
    regimes: Regimes | None = None  # If there are two, the cost is that of one token.

    def __call__(self, graph: Graph) -> Kernels:
        return costs_of(self.plan(graph).kernels, self.database)

    def plan(self, graph: Graph) -> Plan:
        """The plan of a canonical graph or a window. Its weights have their shapes, but not their values."""
        backend = self.database.backend
        graph = self.regimes.for_one(graph) if self.regimes else graph
        typed = without_weights(apply_precision(graph, self.options, excerpt=excerpt_of(graph)))
        plan = make_plan(group_kernels(typed, self.options, backend), backend)
        return with_shared_weights(plan) if self.regimes else plan


def costs_of(kernels: Sequence[Kernel], database: Database) -> Kernels:
    return [_KernelCost(Task.of(kernel.problem), kernel.overlaps_previous, database) for kernel in kernels]


@dataclass(frozen=True, eq=False)
class _KernelCost:
    """Finds each figure when the search first asks for it."""

    task: Task
    overlaps: bool
    database: Database

    @property
    def key(self) -> Hashable:
        return self.task.key

    @property
    def family(self) -> Hashable:
        return self.task.signature

    @cached_property
    def least_us(self) -> float:
        """A launch, and its products at the device's peak. Memory gives no bound, as it may all be cached."""
        problem, backend = self.task.problem, self.database.backend
        flops = 2 * problem.multiply_adds() * backend.least_share_multiplied
        return backend.least_launch_us + flops / (backend.peak_tflops(problem.operand_format) * 1e6)

    @cached_property
    def estimate_us(self) -> float:
        return next(iter(estimates(self.task, self.database.backend).values()))

    @cached_property
    def measured(self) -> bool:
        # It is far quicker to rule that out than to rank.
        is_recorded = any(record.status is Status.MEASURED for record in self.database.about(self.task))
        return is_recorded and ranked(self.task, self.database)[0].measured

    @property
    def measurement_error(self) -> float:
        return self.database.backend.measurement_error

    @cached_property
    def time_us(self) -> float:
        return ranked(self.task, self.database)[0].time_us
