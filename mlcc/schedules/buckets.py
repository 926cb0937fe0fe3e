"""Chooses a few schedules for a kernel with run-time sizes, each for a range of power-of-two buckets of its work."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlcc.ir import index as ix
from mlcc.plan.problems import Problem, extent_of
from mlcc.schedules.ranking import Candidate, estimate, generate, ranked
from mlcc.schedules.records import Records
from mlcc.schedules.tasks import Task, loop_variables
from mlcc.targets.cuda.template import KernelCode, Schedule, Variant
from mlcc.targets.gpus import Target

MOST_VARIANTS = 4  # Each costs a run of nvcc.

_TOLERATED_LOSS = 1.04  # Buckets share a schedule that is within this of the best in each.
_MOST_SEARCHED = 5  # Buckets whose whole space is ranked. The others choose among the winners of these.
_STEPS = 32  # From the least sizes to the usual ones, and as many again to the greatest.


@dataclass(frozen=True)
class _Bucket:
    limit: int
    task: Task
    losses: dict[Schedule, float]  # Each shortlisted schedule's time over that of the best.


def work_dimension(problem: Problem) -> ix.Dim:
    """A number in proportion to the kernel's work: the product of its variable extents."""
    extents = [extent_of(variable) for variable in loop_variables(problem)]
    work = ix.product(one for one in extents if not isinstance(one, int))
    return work // ix.common_factor(work)


def bucket_variants(usual: Task, best: Candidate, target: Target, records: Records) -> tuple[Variant, ...]:
    """Variants by rising limit that share their packed weights. At the usual sizes, the schedule is `best`."""
    problem, work = usual.problem, work_dimension(usual.problem)
    codes = {best.schedule: generate(problem, best.schedule, target)}
    tasks = _representatives(usual, work)
    others = [task for task in tasks.values() if task != usual]
    shares_weights = _packing_filter(problem, target, codes, best.schedule)
    winners = {usual: best}
    for task in _spread(others, _MOST_SEARCHED):
        if winner := next((one for one in ranked(task, target, records) if shares_weights(one.schedule)), None):
            winners[task] = winner
    shortlist = list(dict.fromkeys(one.schedule for one in winners.values()))
    buckets = [
        _Bucket(limit, task, _losses(task, shortlist, winners.get(task), task == usual, target))
        for limit, task in tasks.items()
    ]
    groups = _merged(buckets)
    variants = []
    for group in groups:
        schedule, tasks_here = _best_for(group)[1], [bucket.task for bucket in group]
        shown = best if usual in tasks_here else Candidate(schedule, estimate(tasks_here[-1], schedule, target))
        limit = max(group[-1].limit, ix.upper(work)) if group is groups[-1] else group[-1].limit
        variants.append(Variant(limit, schedule, codes[schedule], shown.time_us, shown.measured))
    return tuple(variants)


def _representatives(usual: Task, work: ix.Dim) -> dict[int, Task]:
    """A task for each bucket, by rising limit, from a path on which all sizes grow together at steady rates."""

    def limit_of(task: Task) -> int:
        return 1 << max(ix.concrete(work, task.sizes) - 1, 0).bit_length()

    def value(size: ix.Size, step: int) -> int:
        start, end = max(size.usual, 1), max(size.high if step > 0 else size.low, 1)
        return round(start * math.pow(end / start, abs(step) / _STEPS))

    sizes, steps = usual.problem.sizes, range(-_STEPS, _STEPS + 1)
    points = dict.fromkeys(tuple((one.name, value(one, step)) for one in sizes) for step in steps)
    path = [task for point in points if ix.concrete(work, (task := Task(usual.problem, point)).sizes) > 0]
    return dict(sorted({limit_of(task): task for task in (*path, usual)}.items()))


def _spread(tasks: Sequence[Task], count: int) -> Sequence[Task]:
    if len(tasks) <= count:
        return tasks
    return [tasks[round(number * (len(tasks) - 1) / (count - 1))] for number in range(count)]


def _packing_filter(
    problem: Problem, target: Target, codes: dict[Schedule, KernelCode], usual: Schedule
) -> Callable[[Schedule], bool]:
    """Tells whether a schedule packs weights as the usual one does. It adds to `codes` those that do."""
    other_templates: set[str] = set()

    def shares_weights(schedule: Schedule) -> bool:
        if schedule not in codes and schedule.template not in other_templates:
            code = generate(problem, schedule, target)
            if code.packing == codes[usual].packing:
                codes[schedule] = code
            elif schedule.template != usual.template:
                other_templates.add(schedule.template)
        return schedule in codes

    return shares_weights


def _losses(
    task: Task, shortlist: Sequence[Schedule], winner: Candidate | None, is_usual: bool, target: Target
) -> dict[Schedule, float]:
    times = {schedule: math.inf if is_usual else estimate(task, schedule, target) for schedule in shortlist}
    if winner:  # A record may know better than the estimates.
        times[winner.schedule] = 1.0 if is_usual else min(times.values())
    return {schedule: time / min(times.values()) for schedule, time in times.items()}


def _best_for(group: Sequence[_Bucket]) -> tuple[float, Schedule]:
    """The schedule whose worst loss in the group is least, after that loss."""
    worst = [(max(bucket.losses[schedule] for bucket in group), schedule) for schedule in group[0].losses]
    return min(worst, key=lambda pair: pair[0])


def _merged(buckets: Sequence[_Bucket]) -> list[list[_Bucket]]:
    """Joins neighbours, the cheapest join first, while that loses little or there are too many."""
    groups = [[bucket] for bucket in buckets]
    while len(groups) > 1:
        loss, first = min((_best_for(groups[i] + groups[i + 1])[0], i) for i in range(len(groups) - 1))
        repeats = (i for i in range(len(groups) - 1) if _best_for(groups[i])[1] == _best_for(groups[i + 1])[1])
        if loss > _TOLERATED_LOSS and len(groups) <= MOST_VARIANTS and (first := next(repeats, -1)) < 0:
            break
        groups[first : first + 2] = [groups[first] + groups[first + 1]]
    return groups
