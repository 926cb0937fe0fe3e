"""Orders a task's schedules by the best evidence that there is for each."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from functools import lru_cache

from mlcc.errors import InternalError
from mlcc.schedules.database import Database
from mlcc.schedules.records import Record
from mlcc.schedules.tasks import Task
from mlcc.targets.backend import Backend
from mlcc.targets.executable import Candidate
from mlcc.targets.measuring import Status
from mlcc.targets.template import Schedule

log = logging.getLogger("mlcc")

_CACHED_TASKS = 2048
_WORTH_BORROWING = 1.1  # Times a lookalike's best. A runner-up that is further behind is no better than a guess.


def estimate(task: Task, schedule: Schedule, backend: Backend) -> float:
    return backend.templates[schedule.template].estimate(task.problem, schedule.knobs, task.sizes)


@lru_cache(_CACHED_TASKS)
def estimates(task: Task, backend: Backend) -> Mapping[Schedule, float]:
    """Every legal schedule with its template's estimate, the best first."""
    schedules = [
        Schedule(template.name, knobs)
        for template in backend.templates_for(task.problem)
        for knobs in template.candidates(task.problem, task.sizes)
    ]
    if not schedules:
        raise InternalError(f"no template solves {task.description} on {backend.target}")
    times = {schedule: estimate(task, schedule, backend) for schedule in schedules}
    return by_promise(times, backend)


def by_promise(times: Mapping[Schedule, float], backend: Backend) -> dict[Schedule, float]:
    """Predicted times in their order, with the templates' handicaps."""
    return dict(
        sorted(times.items(), key=lambda pair: (pair[1] * backend.templates[pair[0].template].handicap, pair[1]))
    )


def ranked(task: Task, database: Database, plan: str = "") -> list[Candidate]:
    """Every legal schedule, best first. `plan` is the key of the model that the task is part of.

    The order is: what was measured on this task, then on lookalikes, then what the tuner predicted, then the rest by
    estimate, and last those that are known to be bad.
    """
    legal = estimates(task, database.backend)
    _warn_of_stale_knobs(task, database)

    candidates: dict[Schedule, Candidate] = {}
    for record in _evidence(task, database, plan):
        if record.schedule in legal:
            measured = record.task == task.key and record.status is Status.MEASURED
            candidates.setdefault(record.schedule, Candidate(record.schedule, record.time_us, measured))
    rest = (Candidate(schedule, time_us) for schedule, time_us in legal.items() if schedule not in candidates)

    bad = bad_schedules(task, database)
    return sorted([*candidates.values(), *rest], key=lambda candidate: candidate.schedule in bad)


def _evidence(task: Task, database: Database, plan: str) -> Iterator[Record]:
    indices = database.own, database.shipped
    for index in indices:
        yield from index.preferred(task.key, plan)
    for index in indices:
        for preferred in map(index.preferred, index.lookalikes(task)):
            yield from (record for record in preferred if record.time_us <= _WORTH_BORROWING * preferred[0].time_us)
    predicted = [record for record in database.own.about(task.key) if record.status is Status.PREDICTED]
    yield from sorted(predicted, key=lambda record: (record.time_us, str(record.schedule)))


def bad_schedules(task: Task, database: Database) -> set[Schedule]:
    """Those that were ever wrong, and those that failed or spilled and have not been measured since."""
    known = database.about(task)
    measured = {record.schedule for record in known if record.status is Status.MEASURED or record.choice}
    unusable = {record.schedule for record in known if not record.status.has_time} - measured
    return unusable | {record.schedule for record in known if record.status is Status.WRONG}


@lru_cache(_CACHED_TASKS)  # Once for each task.
def _warn_of_stale_knobs(task: Task, database: Database) -> None:
    legal = estimates(task, database.backend)
    if stale := sum(record.schedule not in legal for record in database.own.about(task.key)):
        log.warning("skipped %d stale record(s) of %s, whose knobs are no longer offered", stale, task.description)
