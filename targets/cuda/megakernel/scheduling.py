"""Chooses schedules that can share one persistent kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from mlcc.errors import InputError, ModelError
from mlcc.ir import index as ix
from mlcc.plan.kernels import Kernel, Plan
from mlcc.problems import Problem
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.megakernel.block import LAST_RESORT, PART_LIMITS, PartLimits, part_shared_bytes
from mlcc.targets.cuda.megakernel.host import check_arguments
from mlcc.targets.cuda.megakernel.tasks import plan_megakernel, task_time_us
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.executable import Candidate, Chooser, Executable, Launch, Variant
from mlcc.targets.gpus import Target


def schedule_megakernel(
    plan: Plan,
    templates: Mapping[str, CudaTemplate],
    target: Target,
    rank: Callable[[Problem], Sequence[Candidate]],
    choose: Chooser | None,
) -> Executable[CudaKernel]:
    """For a plan that has kernels. `choose` picks among the schedules that fit."""
    if plan.state:
        raise InputError("a megakernel cannot keep state", hint="leave out --megakernel or --state")
    if plan.sizes:
        size = plan.sizes[0]
        raise InputError(
            "a megakernel's tasks are laid out when compiling, so its sizes must be fixed",
            found=f"dimension {size.name!r} ranges from {size.low} to {size.high}",
            hint=f"--dim {size.name}={size.usual}, or leave out --megakernel",
        )
    if plan.steps != plan.kernels:
        raise InputError(
            "a megakernel's tasks are laid out when compiling, so it cannot branch, loop or take a size from data",
            hint="leave out --megakernel",
        )

    uses = Counter(kernel.problem for kernel in plan.kernels)
    shared_bytes = part_shared_bytes(list(uses), target)
    candidates = {problem: _PartCandidates(problem, rank(problem), templates, target, shared_bytes) for problem in uses}

    def cost(limits: PartLimits) -> tuple[int, float]:
        """The more problems that fit the better, and then the less time."""
        fitting = filter(None, (choices.best(limits) for choices in candidates.values()))
        times = [uses[variant.code.problem] * _time_us(variant, target) for variant in fitting]
        return -len(times), sum(times)

    limits = min(PART_LIMITS, key=cost)
    variants = {problem: choices.best(limits, choose) or choices.leanest() for problem, choices in candidates.items()}
    launches = tuple(_part(kernel, variants[kernel.problem]) for kernel in plan.kernels)
    check_arguments(plan, launches)
    return Executable(plan, launches, plan_megakernel(plan, launches, templates, target))


def _part(kernel: Kernel, variant: Variant[CudaKernel] | None) -> Launch[CudaKernel]:
    if variant is None:
        raise ModelError(
            f"kernel {kernel.name} has no schedule that fits in a megakernel",
            found=f"the nodes {', '.join(kernel.origins[:4])}",
            hint="compile the model with --no-megakernel",
        )
    return Launch(kernel, 1, (variant,))


def _time_us(variant: Variant[CudaKernel], target: Target) -> float:
    return task_time_us(variant.time_us, ix.concrete(variant.code.blocks), target)


class _PartCandidates:
    """A problem's schedules, each generated only when it is looked at."""

    def __init__(
        self,
        problem: Problem,
        candidates: Sequence[Candidate],
        templates: Mapping[str, CudaTemplate],
        target: Target,
        shared_bytes: int,
    ) -> None:
        self._problem, self._candidates, self._templates = problem, candidates, templates
        self._target, self._shared_bytes = target, shared_bytes
        self._variants: dict[Candidate, Variant[CudaKernel]] = {}

    def _variant(self, candidate: Candidate) -> Variant[CudaKernel]:
        if candidate not in self._variants:
            schedule = candidate.schedule
            code = self._templates[schedule.template].generate(self._problem, schedule.knobs)
            # What was measured was a launch of its own.
            self._variants[candidate] = Variant(1, schedule, code, candidate.time_us, measured=False)
        return self._variants[candidate]

    def _fitting(self, limits: PartLimits) -> Iterator[Variant[CudaKernel]]:
        variants = map(self._variant, self._candidates)
        return (variant for variant in variants if limits.admit(variant.code, self._shared_bytes))

    def best(self, limits: PartLimits, choose: Chooser | None = None) -> Variant[CudaKernel] | None:
        if choose:
            fitting = {variant.schedule: variant for variant in self._fitting(limits)}
            return fitting[choose(self._problem, list(fitting))] if fitting else None

        best, best_us = None, float("inf")
        for candidate in self._candidates:
            if task_time_us(candidate.time_us, 1, self._target) < best_us:  # Or else it is not worth generating.
                variant = self._variant(candidate)
                time_us = _time_us(variant, self._target)
                if time_us < best_us and limits.admit(variant.code, self._shared_bytes):
                    best, best_us = variant, time_us
        return best

    def leanest(self) -> Variant[CudaKernel] | None:
        """For a problem that has nothing within the usual limits."""
        fitting = self._fitting(LAST_RESORT)
        return min(fitting, key=lambda variant: (variant.code.threads, variant.code.registers), default=None)
