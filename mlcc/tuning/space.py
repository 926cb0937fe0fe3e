"""One task's schedules, what is known of them, and which to try next."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from mlcc.schedules.database import Database
from mlcc.schedules.ranking import bad_schedules, estimates, ranked
from mlcc.schedules.records import Record
from mlcc.targets.measuring import Status
from mlcc.targets.template import Schedule
from mlcc.tuning.cost_model import CostModel, Example, Features, features_of
from mlcc.tuning.workload import TracedLaunch, Workload

_WARM_FRACTION = 0.6  # Of the cache, whose parts each keep their own copy of much of the data.
_PROMISING = 1.3  # Times the best prediction. Anything slower is tried only at random.
_PLAUSIBLE = 2.0  # The same, for the random picks.
_FEWEST_TRIALS = 15


class Space:
    """`share` is the part of its models' time that the task takes, summed over them."""

    def __init__(self, launch: TracedLaunch, database: Database) -> None:
        self.launch, self.task = launch, launch.task
        self._database, self.backend = database, database.backend
        self.share = 0.0
        self.cold_weights = False
        self.results: dict[Schedule, Record] = {}
        self.tried: set[Schedule] = set()
        self.is_exhausted = False
        self._predicted: tuple[CostModel, dict[Schedule, float]] | None = None

    @property
    def estimates(self) -> Mapping[Schedule, float]:
        return estimates(self.task, self.backend)

    @cached_property
    def features(self) -> dict[Schedule, Features]:
        work = self.task.problem.work(self.task.sizes)
        return {
            schedule: features_of(self.task, work, schedule, time_us, self.backend)
            for schedule, time_us in self.estimates.items()
        }

    def current(self, plan: str = "") -> Schedule:
        """What `compile` chose before this tuning."""
        return ranked(self.task, self._database, plan)[0].schedule

    def untuned(self, plan: str = "") -> Schedule:
        """What `compile` chooses with only the records that it ships."""
        return ranked(self.task, Database.load(self.backend), plan)[0].schedule

    def resume(self, card: str | None, timed: Status = Status.MEASURED) -> None:
        """Takes over the user's earlier results from this card, or from any."""
        for record in self._database.own.about(self.task.key):
            is_trial = not record.choice and (record.status is timed or not record.status.has_time)
            if is_trial and card in (None, record.card) and record.schedule in self.estimates:
                self.add(record)

    def add(self, record: Record) -> None:
        known = self.results.get(record.schedule)
        if known is None or known.status is not Status.WRONG:
            self.results[record.schedule] = record
        self.tried.add(record.schedule)

    @property
    def times(self) -> dict[Schedule, float]:
        """Those of the schedules that were right, the fastest first."""
        timed = [record for record in self.results.values() if record.status.has_time]
        return {record.schedule: record.time_us for record in sorted(timed, key=lambda record: record.time_us)}

    @property
    def best_us(self) -> float:
        return next(iter(self.times.values()), self.launch.time_us)

    def examples(self) -> list[Example]:
        best_us = self.best_us
        return [
            Example.of(schedule.template, self.features[schedule], time_us, best_us)
            for schedule, time_us in self.times.items()
        ]

    def predictions(self, model: CostModel) -> dict[Schedule, float]:
        """For each schedule that is not known to be bad, the fastest first."""
        if self._predicted is None or self._predicted[0] is not model:
            bad = bad_schedules(self.task, self._database)
            schedules = [schedule for schedule in self.estimates if schedule not in bad] or list(self.estimates)
            templates = [schedule.template for schedule in schedules]
            times = model.predict(templates, [self.features[schedule] for schedule in schedules]).tolist()
            self._predicted = model, dict(sorted(zip(schedules, times, strict=True), key=lambda pair: pair[1]))
        return self._predicted[1]

    def predicted_us(self, model: CostModel, schedule: Schedule) -> float:
        return self.predictions(model).get(schedule, self.estimates[schedule])

    def propose(self, model: CostModel, count: int, *, exhaustive: bool) -> list[Schedule]:
        """Schedules to try now: the best predicted, and one at random. None once the rest are not worth trying."""
        predicted = self.predictions(model)
        least = min(predicted.values())
        untried = [schedule for schedule in predicted if schedule not in self.tried]
        plausible = [schedule for schedule in untried if predicted[schedule] <= _PLAUSIBLE * least]
        is_promising = any(predicted[schedule] <= _PROMISING * least for schedule in plausible)
        is_young = bool(plausible) and len(self.tried) < _FEWEST_TRIALS
        if self.times and not (exhaustive or is_promising or is_young):
            return []

        baselines = [] if self.tried else [self.untuned(), self.current()]
        picks = list(dict.fromkeys([*baselines, *untried]))[:count]
        others = [schedule for schedule in plausible if schedule not in picks]
        if self.tried and len(picks) == count > 1 and others:
            picks[-1] = random.Random(f"{self.task.key} {len(self.tried)}").choice(others)
        self.tried.update(picks)
        return picks


def spaces_of(workloads: Iterable[Workload], database: Database) -> Sequence[Space]:
    """A space for each distinct task that has work to do, the most costly first."""
    spaces: dict[str, Space] = {}
    for workload in workloads:
        total_us = sum(launch.time_us for launch in workload.launches) or 1.0
        overflows_cache = workload.resident_bytes > _WARM_FRACTION * database.backend.cache_bytes
        for launch in (*workload.launches, *workload.alternatives):
            if launch.time_us:
                space = spaces.setdefault(launch.task.key, Space(launch, database))
                space.share += launch.time_us / total_us
                space.cold_weights |= overflows_cache
    return sorted(spaces.values(), key=lambda space: -space.share)
