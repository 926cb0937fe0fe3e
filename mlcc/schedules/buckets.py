"""Chooses a few schedules for a kernel with run-time sizes, each for a range of power-of-two buckets of its work."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mlcc.ir import index as ix
from mlcc.problems import Problem, extent_of
from mlcc.schedules.database import Database
from mlcc.schedules.ranking import estimate, ranked
from mlcc.schedules.tasks import Task
from mlcc.targets.backend import Backend
from mlcc.targets.executable import Candidate, Variant
from mlcc.targets.template import KernelCode, Schedule

MOST_VARIANTS = 4  # Each costs a run of the compiler.
MOST_BUCKETED = 32  # Of a model's distinct kernels.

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
    extents = map(extent_of, problem.scaling_variables())
    work = ix.product(extent for extent in extents if not isinstance(extent, int))
    return work // ix.common_factor(work)


def worth_variants(tasks: Sequence[Task], database: Database, plan: str) -> set[Task]:
    """The tasks with run-time sizes or, if there are many, those with most of the time, at usual or greatest sizes."""
    uses = Counter(task for task in tasks if not isinstance(work_dimension(task.problem), int))
    if len(uses) <= MOST_BUCKETED:
        return set(uses)

    usual_us, greatest_us = {}, {}
    for task, count in uses.items():
        best = ranked(task, database, plan)[0]
        greatest = Task.of(task.problem, {size.name: size.high for size in task.problem.sizes})
        usual_us[task] = count * best.time_us
        greatest_us[task] = count * estimate(greatest, best.schedule, database.backend)

    totals = [(times, sum(times.values())) for times in (usual_us, greatest_us)]
    by_share = sorted(uses, key=lambda task: max(times[task] / total for times, total in totals), reverse=True)
    return set(by_share[:MOST_BUCKETED])


def bucket_variants(usual: Task, best: Candidate, database: Database) -> tuple[Variant, ...]:
    """Variants by rising limit that share their packed weights. At the usual sizes, the schedule is `best`."""
    backend, work = database.backend, work_dimension(usual.problem)
    tasks = _representatives(usual, work)
    compatible = _SamePacking(usual.problem, best.schedule, backend)

    winners = {usual: best}
    for task in _spread([task for task in tasks.values() if task != usual], _MOST_SEARCHED):
        for candidate in ranked(task, database):
            if compatible.admits(candidate.schedule):
                winners[task] = candidate
                break
    shortlist = list(dict.fromkeys(winner.schedule for winner in winners.values()))

    buckets = [
        _Bucket(limit, task, _losses(task, shortlist, winners.get(task), task == usual, backend))
        for limit, task in tasks.items()
    ]
    groups = _merged(buckets)

    variants = []
    for group in groups:
        _, schedule = _best_for(group)
        has_usual = any(bucket.task == usual for bucket in group)
        shown = best if has_usual else Candidate(schedule, estimate(group[-1].task, schedule, backend))
        limit = max(group[-1].limit, ix.upper(work)) if group is groups[-1] else group[-1].limit
        variants.append(Variant(limit, schedule, compatible.codes[schedule], shown.time_us, shown.measured))
    return tuple(variants)


def _representatives(usual: Task, work: ix.Dim) -> dict[int, Task]:
    """A task for each bucket, by rising limit, from a path on which all sizes grow together at steady rates."""

    def limit_of(task: Task) -> int:
        return 1 << max(ix.concrete(work, task.sizes) - 1, 0).bit_length()

    def value(size: ix.Size, step: int) -> int:
        start, end = max(size.usual, 1), max(size.high if step > 0 else size.low, 1)
        return round(start * math.pow(end / start, abs(step) / _STEPS))

    sizes, steps = usual.problem.sizes, range(-_STEPS, _STEPS + 1)
    points = dict.fromkeys(tuple((size.name, value(size, step)) for size in sizes) for step in steps)
    path = [Task(usual.problem, point) for point in points if ix.concrete(work, dict(point)) > 0]
    return dict(sorted({limit_of(task): task for task in (*path, usual)}.items()))


def _spread(tasks: Sequence[Task], count: int) -> Sequence[Task]:
    if len(tasks) <= count:
        return tasks
    return [tasks[round(number * (len(tasks) - 1) / (count - 1))] for number in range(count)]


class _SamePacking:
    """Finds the schedules that pack weights as the usual one does, and keeps their code."""

    def __init__(self, problem: Problem, usual: Schedule, backend: Backend) -> None:
        self._problem, self._usual, self._backend = problem, usual, backend
        self._other_templates: set[str] = set()
        self.codes: dict[Schedule, KernelCode] = {usual: backend.generate(problem, usual)}

    def admits(self, schedule: Schedule) -> bool:
        if schedule not in self.codes and schedule.template not in self._other_templates:
            code = self._backend.generate(self._problem, schedule)
            if code.packing == self.codes[self._usual].packing:
                self.codes[schedule] = code
            elif schedule.template != self._usual.template:
                self._other_templates.add(schedule.template)
        return schedule in self.codes


def _losses(
    task: Task, shortlist: Sequence[Schedule], winner: Candidate | None, is_usual: bool, backend: Backend
) -> dict[Schedule, float]:
    if winner and is_usual:  # The usual sizes accept no loss at all.
        return {schedule: 1.0 if schedule == winner.schedule else math.inf for schedule in shortlist}

    times = {schedule: estimate(task, schedule, backend) for schedule in shortlist}
    if winner:  # A record may know better than the estimates.
        times[winner.schedule] = min(times.values())
    return {schedule: time / min(times.values()) for schedule, time in times.items()}


def _best_for(group: Sequence[_Bucket]) -> tuple[float, Schedule]:
    """The schedule whose worst loss in the group is least, after that loss."""
    worst = [(max(bucket.losses[schedule] for bucket in group), schedule) for schedule in group[0].losses]
    return min(worst, key=lambda pair: pair[0])


def _merged(buckets: Sequence[_Bucket]) -> list[list[_Bucket]]:
    """Joins neighbours, the cheapest join first, while that loses little, there are too many, or two agree."""
    groups = [[bucket] for bucket in buckets]
    while len(groups) > 1:
        seams = range(len(groups) - 1)
        loss, seam = min((_best_for(groups[seam] + groups[seam + 1])[0], seam) for seam in seams)
        if loss > _TOLERATED_LOSS and len(groups) <= MOST_VARIANTS:
            agreeing = [seam for seam in seams if _best_for(groups[seam])[1] == _best_for(groups[seam + 1])[1]]
            if not agreeing:
                break
            seam = agreeing[0]
        groups[seam : seam + 2] = [groups[seam] + groups[seam + 1]]
    return groups
