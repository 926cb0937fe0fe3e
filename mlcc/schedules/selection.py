"""Ranks a problem's schedules, and turns a plan's kernels into launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mlcc.errors import InternalError
from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.plan.kernels import Plan
from mlcc.plan.problems import Problem
from mlcc.targets.cuda.catalogue import all_templates, templates_for
from mlcc.targets.cuda.template import KernelCode, Launch, Schedule, Variant
from mlcc.targets.gpus import Target

Chooser: TypeAlias = Callable[[Problem, Sequence[Schedule]], Schedule]


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    time_us: float
    measured: bool = False


def rank(problem: Problem, target: Target, sizes: Sizes) -> list[Candidate]:
    """Every legal schedule, the fastest first by its template's estimate."""
    candidates = [
        Candidate(Schedule(template.name, knobs), template.estimate(problem, knobs, target, sizes))
        for template in templates_for(problem)
        for knobs in template.candidates(problem, target, sizes)
    ]
    if not candidates:
        raise InternalError(f"no template solves this {type(problem).__name__} on {target.name}")
    return sorted(candidates, key=lambda candidate: candidate.time_us)


def generate(problem: Problem, schedule: Schedule, target: Target) -> KernelCode:
    return all_templates()[schedule.template].generate(problem, schedule.knobs, target)


def schedule_plan(plan: Plan, target: Target, choose: Chooser | None = None) -> tuple[Launch, ...]:
    """A launch for each kernel. `choose` overrides the ranking."""
    variants: dict[Problem, tuple[Variant, ...]] = {}
    for problem in dict.fromkeys(kernel.problem for kernel in plan.kernels):
        ranked = rank(problem, target, {})
        schedules = [candidate.schedule for candidate in ranked]
        best = ranked[schedules.index(choose(problem, schedules))] if choose else ranked[0]
        code = generate(problem, best.schedule, target)
        variants[problem] = (Variant(ix.upper(_work(problem)), best.schedule, code, best.time_us, best.measured),)
    return tuple(Launch(kernel, _work(kernel.problem), variants[kernel.problem]) for kernel in plan.kernels)


def _work(problem: Problem) -> ix.Dim:
    return ix.product(size.expression for size in problem.sizes)
