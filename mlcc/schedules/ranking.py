"""Orders a task's schedules by the best evidence that there is for each."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from mlcc.errors import InternalError
from mlcc.plan.problems import Problem
from mlcc.schedules.records import Record, Records, Status
from mlcc.schedules.tasks import Task
from mlcc.targets.cuda.catalogue import all_templates, templates_for
from mlcc.targets.cuda.template import KernelCode, Schedule
from mlcc.targets.gpus import Target

log = logging.getLogger("mlcc")

_CACHED_TASKS = 2048
_WORTH_BORROWING = 1.1  # Times a lookalike's best. A runner-up that is further behind is no better than a guess.


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    time_us: float
    measured: bool = False


def generate(problem: Problem, schedule: Schedule, target: Target) -> KernelCode:
    return all_templates()[schedule.template].generate(problem, schedule.knobs, target)


def estimate(task: Task, schedule: Schedule, target: Target) -> float:
    return all_templates()[schedule.template].estimate(task.problem, schedule.knobs, target, task.sizes)


@lru_cache(_CACHED_TASKS)
def estimates(task: Task, target: Target) -> Mapping[Schedule, float]:
    """Every legal schedule with its template's estimate, the fastest first."""
    schedules = [
        Schedule(template.name, knobs)
        for template in templates_for(task.problem)
        for knobs in template.candidates(task.problem, target, task.sizes)
    ]
    if not schedules:
        raise InternalError(f"no template solves this {type(task.problem).__name__} on {target.name}")
    return dict(sorted(((one, estimate(task, one, target)) for one in schedules), key=lambda pair: pair[1]))


def ranked(task: Task, target: Target, records: Records, plan: str = "") -> list[Candidate]:
    """Every legal schedule, best first. `plan` is the key of the model that the task is part of.

    The order is: what was measured on this task, then on lookalikes, then what the tuner predicted, then the rest by
    estimate, and last those that are known to be bad.
    """
    legal = estimates(task, target)
    _warn_of_stale_knobs(task, target, records)
    candidates: dict[Schedule, Candidate] = {}
    for record, is_exact in _evidence(task, target, records, plan):
        if record.schedule in legal:
            measured = is_exact and record.status is Status.MEASURED
            candidates.setdefault(record.schedule, Candidate(record.schedule, record.time_us, measured))
    rest = (Candidate(schedule, time_us) for schedule, time_us in legal.items() if schedule not in candidates)
    bad = bad_schedules(task, target, records)
    return sorted([*candidates.values(), *rest], key=lambda candidate: candidate.schedule in bad)


def _evidence(task: Task, target: Target, records: Records, plan: str) -> Iterator[tuple[Record, bool]]:
    shelves = (records.own, records.shipped)
    for shelf in shelves:
        yield from ((record, True) for record in shelf.preferred(task.key, target, plan))
    for shelf in shelves:
        for key in shelf.lookalikes(task, target):
            preferred = shelf.preferred(key, target)
            yield from ((one, False) for one in preferred if one.time_us <= _WORTH_BORROWING * preferred[0].time_us)
    predicted = [one for one in records.own.about(task.key, target) if one.status is Status.PREDICTED]
    yield from ((one, True) for one in sorted(predicted, key=lambda one: (one.time_us, str(one.schedule))))


def bad_schedules(task: Task, target: Target, records: Records) -> set[Schedule]:
    """Those that were ever wrong, and those that failed or spilled and have not been measured since."""
    known = [*records.own.about(task.key, target), *records.shipped.about(task.key, target)]
    measured = {one.schedule for one in known if one.status is Status.MEASURED or one.choice}
    unusable = {one.schedule for one in known if not one.status.has_time} - measured
    return unusable | {one.schedule for one in known if one.status is Status.WRONG}


@lru_cache(_CACHED_TASKS)  # Once for each task.
def _warn_of_stale_knobs(task: Task, target: Target, records: Records) -> None:
    if stale := sum(one.schedule not in estimates(task, target) for one in records.own.about(task.key, target)):
        log.warning("skipped %d stale record(s) of %s, whose knobs are no longer offered", stale, task.description)
