"""Replaces schedules that spill registers. Templates predict their registers, but only ptxas knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

from mlcc.plan.problems import Problem
from mlcc.schedules.ranking import generate, ranked
from mlcc.schedules.records import Records
from mlcc.schedules.tasks import Task
from mlcc.targets.cuda.nvcc import CompiledKernel, compile_kernels
from mlcc.targets.cuda.template import Launch, Variant
from mlcc.targets.cuda.toolchain import Progress
from mlcc.targets.gpus import Target

_MOST_TRIES = 8


def avoid_spills(
    launches: Sequence[Launch], target: Target, records: Records, progress: Progress | None = None
) -> tuple[Launch, ...]:
    """Compiles every variant into the kernel cache. One that is slow gives way to the best of a few that are not."""
    sources: dict[str, str] = {}
    for launch in launches:
        for variant in launch.variants:
            sources.setdefault(variant.code.digest, variant.code.named(launch.kernel.name)[1])
    compiled = dict(zip(sources, compile_kernels(list(sources.values()), target, progress), strict=True))

    @cache
    def successor(problem: Problem, name: str, position: int) -> Variant:
        variants = next(one.variants for one in launches if one.kernel.problem == problem)
        slow = variants[position]
        others = (one for one in ranked(Task.of(problem), target, records) if one.schedule != slow.schedule)
        options = (
            Variant(slow.limit, one.schedule, generate(problem, one.schedule, target), one.time_us, one.measured)
            for one in others
        )
        # A kernel's variants share one copy of its weights.
        usable = (one for one in options if len(variants) == 1 or one.code.packing == slow.code.packing)
        for option in islice(usable, _MOST_TRIES):
            if not _is_slow(compile_kernels([option.code.named(name)[1]], target)[0]):
                return option
        return slow

    def mended(launch: Launch) -> Launch:
        variants = (
            successor(launch.kernel.problem, launch.kernel.name, position)
            if _is_slow(compiled[one.code.digest])
            else one
            for position, one in enumerate(launch.variants)
        )
        return replace(launch, variants=tuple(variants))

    return tuple(map(mended, launches))


def _is_slow(kernel: CompiledKernel) -> bool:
    return bool(kernel.spill_bytes or kernel.remarks)
