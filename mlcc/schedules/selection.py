"""Gives each of a plan's kernels a schedule and its code."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TypeAlias

from mlcc.ir import index as ix
from mlcc.options import Vetting
from mlcc.plan.kernels import Plan
from mlcc.problems import Problem
from mlcc.schedules.buckets import bucket_variants, work_dimension, worth_variants
from mlcc.schedules.database import Database
from mlcc.schedules.ranking import bad_schedules, ranked
from mlcc.schedules.tasks import Task, plan_key, tasks_of
from mlcc.schedules.tying import tie_tables
from mlcc.targets.executable import Candidate, Chooser, Executable, Launch, Variant
from mlcc.targets.template import KernelCode, Schedule

log = logging.getLogger("mlcc")

Variants: TypeAlias = tuple[Variant, ...]
Schedules: TypeAlias = Mapping[
    str, Sequence[tuple[int, Schedule]]
]  # By the task's key: each variant's, with its limit.

_MOST_REPLACEMENTS = 8  # That are compiled for a schedule that spills.
_KERNELS_PER_MESSAGE = 4


def schedule_plan(
    plan: Plan,
    database: Database,
    *,
    megakernel: bool | None = False,
    buckets: bool = True,
    choose: Chooser | None = None,
    vet: Vetting = Vetting.NONE,
    has_cache: bool = False,
    handicaps: bool = True,
    earlier: Schedules | None = None,
) -> Executable:
    """A launch for each kernel, or one `megakernel`; None leaves that to the records.

    With `choose`, which overrides the ranking, or no `buckets`, a launch has one variant. Of those that are
    vetted, one that spills gives way to another: templates estimate their registers, but only the compiler knows.
    Without `handicaps`, a template that has one takes a kernel if it is predicted to be faster.
    With `earlier` ones nothing is ranked, and a task that they lack is a `LookupError`.
    """
    tasks = tasks_of(plan)
    key = plan_key(tasks)
    if megakernel is None:
        megakernel = database.megakernel_won(key)
    if megakernel and plan.kernels:
        return database.backend.schedule_megakernel(plan, partial(_usable, database), choose)

    if earlier is None:
        bucketed = worth_variants(tasks, database, key) if buckets and not choose else set()
        choose = choose or (None if handicaps else partial(_regardless_of_handicaps, database, key))
        chosen = {x.problem: _variants(x, database, key, x in bucketed, choose) for x in dict.fromkeys(tasks)}
    else:
        chosen = {x.problem: _repeated(x.problem, earlier[x.key], database) for x in dict.fromkeys(tasks)}
    if vet is not Vetting.NONE:
        chosen = _without_spills(plan, chosen, database, vet)
    launches = (Launch(kernel, work_dimension(kernel.problem), chosen[kernel.problem]) for kernel in plan.kernels)
    return Executable(plan, tie_tables(list(launches), database.backend, has_cache=has_cache))


def schedules_of(executable: Executable) -> Schedules:
    pairs = zip(tasks_of(executable.plan), executable.launches, strict=True)
    return {task.key: [(variant.limit, variant.schedule) for variant in launch.variants] for task, launch in pairs}


def _repeated(problem: Problem, schedules: Sequence[tuple[int, Schedule]], database: Database) -> Variants:
    return tuple(_generated(problem, Candidate(schedule, 0), limit, database) for limit, schedule in schedules)


def _regardless_of_handicaps(database: Database, plan: str, problem: Problem, _: Sequence[Schedule]) -> Schedule:
    first, *others = ranked(Task.of(problem), database, plan)
    bad, templates = bad_schedules(Task.of(problem), database), database.backend.templates
    held_back = [x for x in others if templates[x.schedule.template].handicap > 1 and x.schedule not in bad]
    return min([first, *held_back], key=lambda candidate: candidate.time_us).schedule


def _usable(database: Database, problem: Problem) -> list[Candidate]:
    task = Task.of(problem)
    candidates, bad = ranked(task, database), bad_schedules(task, database)
    return [candidate for candidate in candidates if candidate.schedule not in bad] or candidates


def _variants(task: Task, database: Database, plan: str, buckets: bool, choose: Chooser | None) -> Variants:
    candidates = {candidate.schedule: candidate for candidate in ranked(task, database, plan)}
    best = candidates[choose(task.problem, list(candidates)) if choose else next(iter(candidates))]

    if buckets:
        return bucket_variants(task, best, database)
    return (_generated(task.problem, best, ix.upper(work_dimension(task.problem)), database),)


def _generated(problem: Problem, candidate: Candidate, limit: int, database: Database) -> Variant:
    code = database.backend.generate(problem, candidate.schedule)
    return Variant(limit, candidate.schedule, code, candidate.time_us, candidate.measured)


def _without_spills(
    plan: Plan, chosen: Mapping[Problem, Variants], database: Database, vet: Vetting
) -> dict[Problem, Variants]:
    # Kernels are compiled under the symbols that the library will have, so that it finds them in the cache.
    stems = {kernel.problem: kernel.name for kernel in reversed(plan.kernels)}
    symbols: dict[str, str] = {}
    codes: dict[str, KernelCode] = {}
    for problem, variants in chosen.items():
        for variant in variants:
            symbol = symbols.setdefault(variant.code.digest, variant.code.symbol(stems[problem]))
            codes[symbol] = variant.code

    codes = {symbol: code for symbol, code in codes.items() if vet is Vetting.ALL or code.may_spill}
    log.info("compiling %d kernels", len(codes))
    slow = database.backend.find_slow(codes, _log_progress)

    def vetted(problem: Problem, variant: Variant) -> Variant:
        if symbols[variant.code.digest] not in slow:
            return variant

        others = (other for other in ranked(Task.of(problem), database) if other.schedule != variant.schedule)
        options = (_generated(problem, other, variant.limit, database) for other in others)
        if len(chosen[problem]) > 1:  # A kernel's variants share one copy of its weights.
            options = (option for option in options if option.code.packing == variant.code.packing)
        for option in islice(options, _MOST_REPLACEMENTS):
            if not database.backend.find_slow({option.code.symbol(stems[problem]): option.code}):
                return option
        return variant

    return {problem: tuple(vetted(problem, variant) for variant in variants) for problem, variants in chosen.items()}


def _log_progress(done: int, total: int) -> None:
    if done % _KERNELS_PER_MESSAGE == 0 and done < total:
        log.info("compiled %d of %d distinct kernels", done, total)
