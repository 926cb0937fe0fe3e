"""Turns a plan's kernels into launches, and says how long a plan would take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.plan.kernels import Plan
from mlcc.plan.problems import Problem
from mlcc.schedules.buckets import bucket_variants, work_dimension
from mlcc.schedules.ranking import Candidate, estimates, generate, ranked
from mlcc.schedules.records import Records
from mlcc.schedules.tasks import Task, plan_key
from mlcc.targets.cuda.template import Launch, Schedule, Variant
from mlcc.targets.gpus import Target

__all__ = ["Candidate", "Chooser", "estimate_plan", "generate", "rank", "schedule_plan"]

Chooser: TypeAlias = Callable[[Problem, Sequence[Schedule]], Schedule]


def rank(problem: Problem, target: Target, sizes: Sizes) -> list[Candidate]:
    """Every legal schedule, the fastest first by its template's estimate alone."""
    return [Candidate(*pair) for pair in estimates(Task.of(problem, sizes), target).items()]


def schedule_plan(
    plan: Plan, target: Target, choose: Chooser | None = None, records: Records | None = None, *, buckets: bool = True
) -> tuple[Launch, ...]:
    """A launch for each kernel. With `choose`, which overrides the ranking, or no `buckets`, it has one variant."""
    records = records or Records.load()
    tasks = {problem: Task.of(problem) for problem in dict.fromkeys(kernel.problem for kernel in plan.kernels)}
    key = plan_key(tasks[kernel.problem] for kernel in plan.kernels)
    chosen: dict[Problem, tuple[ix.Dim, tuple[Variant, ...]]] = {}
    for problem, task in tasks.items():
        candidates, work = ranked(task, target, records, key), work_dimension(problem)
        schedules = [candidate.schedule for candidate in candidates]
        best = candidates[schedules.index(choose(problem, schedules))] if choose else candidates[0]
        if buckets and not choose and not isinstance(work, int):
            chosen[problem] = work, bucket_variants(task, best, target, records)
        else:
            code = generate(problem, best.schedule, target)
            chosen[problem] = work, (Variant(ix.upper(work), best.schedule, code, best.time_us, best.measured),)
    return tuple(Launch(kernel, *chosen[kernel.problem]) for kernel in plan.kernels)


def estimate_plan(plan: Plan, target: Target, records: Records | None = None) -> float:
    """The microseconds that the plan would take at its usual sizes. Problems that were seen before cost a lookup."""
    return sum(_best_time(kernel.problem, target, records or Records.load()) for kernel in plan.kernels)


@lru_cache(1 << 14)
def _best_time(problem: Problem, target: Target, records: Records) -> float:
    return ranked(Task.of(problem), target, records)[0].time_us
