"""One task's schedules, what is known of them, and which to try next."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from mlcc.plan.work import work_of
from mlcc.schedules.ranking import bad_schedules, estimates, ranked
from mlcc.schedules.records import Record, Records, Shelf, Status
from mlcc.targets.cuda.template import Schedule
from mlcc.targets.gpus import Target
from mlcc.tuning.cost_model import CostModel, Example, Features, features_of
from mlcc.tuning.workload import Step, Workload

_WARM_FRACTION = 0.6  # Of the L2 cache. Its two halves each keep their own copy of much of the data.
_PROMISING = 1.3  # Times the best prediction. Anything slower is tried only at random.
_PLAUSIBLE = 2.0  # The same, for the random picks.
_FEWEST_TRIALS = 15


class Space:
    """`share` is the part of its models' time that the task takes, summed over them."""

    def __init__(self, step: Step, target: Target, records: Records) -> None:
        self.step, self.task, self.target, self._records = step, step.task, target, records
        self.share, self.cold_weights = 0.0, False
        self.results: dict[Schedule, Record] = {}
        self.tried: set[Schedule] = set()
        self.is_settled = False
        self._predicted: tuple[CostModel, dict[Schedule, float]] | None = None

    @property
    def estimates(self) -> Mapping[Schedule, float]:
        return estimates(self.task, self.target)

    @cached_property
    def features(self) -> dict[Schedule, Features]:
        work = work_of(self.task.problem, self.task.sizes)
        return {one: features_of(self.task, work, one, time, self.target) for one, time in self.estimates.items()}

    def current(self, plan: str = "") -> Schedule:
        """What `compile` chose before this tuning."""
        return ranked(self.task, self.target, self._records, plan)[0].schedule

    def untuned(self, plan: str = "") -> Schedule:
        """What `compile` chooses with only the records that it ships."""
        return ranked(self.task, self.target, Records(Shelf(()), self._records.shipped), plan)[0].schedule

    def resume(self, card: str | None, timed: Status = Status.MEASURED) -> None:
        """Takes over the user's earlier results from this card, or from any."""
        for record in self._records.own.about(self.task.key, self.target):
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
        timed = [one for one in self.results.values() if one.status.has_time]
        return {one.schedule: one.time_us for one in sorted(timed, key=lambda one: one.time_us)}

    @property
    def best_us(self) -> float:
        return next(iter(self.times.values()), self.step.time_us)

    def examples(self) -> list[Example]:
        best_us = self.best_us
        return [Example.of(one.template, self.features[one], time, best_us) for one, time in self.times.items()]

    def predictions(self, model: CostModel) -> dict[Schedule, float]:
        """For each schedule that is not known to be bad, the fastest first."""
        if self._predicted is None or self._predicted[0] is not model:
            bad = bad_schedules(self.task, self.target, self._records)
            schedules = [one for one in self.estimates if one not in bad] or list(self.estimates)
            times = model.predict([one.template for one in schedules], [self.features[one] for one in schedules])
            self._predicted = model, dict(sorted(zip(schedules, times.tolist(), strict=True), key=lambda pair: pair[1]))
        return self._predicted[1]

    def propose(self, model: CostModel, count: int, *, exhaustive: bool) -> list[Schedule]:
        """Schedules to try now: the best predicted, and one at random. None once the rest are not worth trying."""
        predicted = self.predictions(model)
        least = min(predicted.values())
        untried = [one for one in predicted if one not in self.tried]
        plausible = [one for one in untried if predicted[one] <= _PLAUSIBLE * least]
        promising = any(predicted[one] <= _PROMISING * least for one in plausible)
        if not (exhaustive or promising or (plausible and len(self.tried) < _FEWEST_TRIALS) or not self.times):
            return []
        baselines = [] if self.tried else [self.untuned(), self.current()]
        picks = list(dict.fromkeys([*baselines, *untried]))[:count]
        if self.tried and len(picks) == count > 1 and (others := [one for one in plausible if one not in picks]):
            picks[-1] = random.Random(f"{self.task.key} {len(self.tried)}").choice(others)
        self.tried.update(picks)
        return picks


def spaces_of(workloads: Iterable[Workload], target: Target, records: Records) -> Sequence[Space]:
    """A space for each distinct task that has work to do, the most costly first."""
    spaces: dict[str, Space] = {}
    for workload in workloads:
        total_us = sum(step.time_us for step in workload.steps) or 1.0
        for step in (step for step in (*workload.steps, *workload.alternatives) if step.time_us):
            space = spaces.setdefault(step.task.key, Space(step, target, records))
            space.share += step.time_us / total_us
            space.cold_weights |= workload.resident_bytes > _WARM_FRACTION * target.l2_bytes
    return sorted(spaces.values(), key=lambda space: -space.share)
