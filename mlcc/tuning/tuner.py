"""Tunes models: searches their tasks' schedules one kernel at a time, then settles each model as a whole."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlcc.errors import DeviceError
from mlcc.schedules.forms import Race
from mlcc.schedules.ranking import generate, ranked
from mlcc.schedules.records import Choice, Record, Records, Status, append_records
from mlcc.targets.cuda import build_cache
from mlcc.targets.cuda.persistence import fitted
from mlcc.targets.cuda.template import Schedule
from mlcc.targets.gpus import Target
from mlcc.tuning.cost_model import CostModel, read_experience
from mlcc.tuning.measuring.builder import Builder, EmulatedBuilder, symbol_of
from mlcc.tuning.measuring.refinement import Finalists, Refinement
from mlcc.tuning.measuring.rig import Rig
from mlcc.tuning.search import Limits, Search
from mlcc.tuning.space import Space, spaces_of
from mlcc.tuning.workload import Workload

log = logging.getLogger("mlcc")

_REFINING_SHARE = 0.25  # Of the time, but no more than the next for each model.
_REFINING_SECONDS = 8.0
_MOST_FINALISTS = 6
_WITHIN_REACH = 1.35  # Times a task's best. Its neighbours do not make up for more than that.
_WORSE_GRAPH = "%s: the graph that its kernels' times favour takes %.1f us as a whole, and the earlier one took %.1f us"


@dataclass(frozen=True)
class Result:
    """What tuning did for a model. `schedules` are by task key."""

    workload: Workload
    untuned_us: float
    tuned_us: float
    measured: bool
    schedules: Mapping[str, Schedule]


@dataclass
class Session:
    """The state of a tuning, for whoever shows it."""

    workloads: Sequence[Workload]
    spaces: dict[str, Space]  # By task key, the most costly first.
    deadline: float
    results: list[Result] = field(default_factory=list)
    race: Race | None = None


def tune(
    workloads: Sequence[Workload],
    target: Target,
    path: Path,
    limits: Limits,
    rig: Rig | None,
    builder: Builder | None = None,
    *,
    show: Callable[[Session], None] = lambda session: None,
    replan: Callable[[Sequence[str]], Sequence[Workload]] | None = None,
) -> Session:
    """Adds to the records at `path`, and resumes from those that are there. Without a `rig`, it only predicts.

    A task that several workloads share is searched once. Measuring a model's alternatives may change which graph
    `compile` takes, so `replan` is asked for the workloads of such models, by name, as the records now make them.
    """
    records = Records.load([path] if path.exists() else [], warn=False)
    append_records(path, [])  # Finds out now if it cannot be written.
    session = Session(workloads, {one.task.key: one for one in spaces_of(workloads, target, records)}, limits.deadline)
    if rig is None:
        _predict(session, target, path, records)
        return session
    tuner = _Tuner(session, target, path, records, rig, builder or Builder(target), show)
    tuner.search(list(session.spaces.values()), limits, _time_to_search(session))
    undecided = [one.name for one in workloads if one.alternatives]
    known = {one.key for one in workloads}
    changed = [one for one in replan(undecided) if one.key not in known] if replan and undecided else []
    added = [one for one in spaces_of(changed, target, records) if one.task.key not in session.spaces]
    session.spaces |= {one.task.key: one for one in added}
    tuner.search(added, limits, (session.deadline - time.monotonic()) / 2)
    tuner.settle([*workloads, *changed])
    build_cache.trim()
    return session


def _time_to_search(session: Session) -> float:
    left = session.deadline - time.monotonic()
    return left - min(_REFINING_SHARE * left, _REFINING_SECONDS * len(session.workloads))


def _predict(session: Session, target: Target, path: Path, records: Records) -> None:
    """Records the cost model's first choice for each task. `compile` still prefers what was measured."""
    spaces = session.spaces.values()
    for space in spaces:
        space.resume(None)
    model = CostModel([*read_experience(target), *(example for space in spaces for example in space.examples())])
    for space in spaces:
        schedule, time_us = next(iter(space.predictions(model).items()))
        record = Record.of(space.task, target, schedule, Status.PREDICTED, float(f"{time_us:.5g}"))
        append_records(path, [] if record in records.own.about(space.task.key, target) else [record])
    after = Records.load([path], warn=False)
    for workload in session.workloads:
        own = [session.spaces[step.task.key] for step in workload.steps if step.time_us]
        tuned = {space: ranked(space.task, target, after, workload.key)[0].schedule for space in dict.fromkeys(own)}
        untuned = {space: space.untuned(workload.key) for space in tuned}
        before_us, after_us = (
            sum(space.predictions(model).get(picks[space], space.estimates[picks[space]]) for space in own)
            for picks in (untuned, tuned)
        )
        schedules = {space.task.key: schedule for space, schedule in tuned.items()}
        session.results.append(Result(workload, before_us, after_us, False, schedules))


@dataclass(frozen=True)
class _Tuner:
    session: Session
    target: Target
    path: Path
    records: Records  # As they were before.
    rig: Rig
    builder: Builder
    show: Callable[[Session], None]

    @property
    def timed(self) -> Status:
        return Status.PREDICTED if isinstance(self.builder, EmulatedBuilder) else Status.MEASURED

    def search(self, spaces: Sequence[Space], limits: Limits, seconds: float) -> None:
        limits = replace(limits, deadline=time.monotonic() + seconds)
        with ThreadPoolExecutor(1) as starter:
            card = starter.submit(self.rig.card)  # CUDA starts while the first candidates compile.
            for space in spaces if self.records.own.records else ():
                space.resume(card.result(), self.timed)
            search = Search(spaces, self.rig, self.builder, self.path, read_experience(self.target))
            search.run(limits, lambda: self.show(self.session))

    def settle(self, workloads: Sequence[Workload]) -> None:
        """A later workload of the same name is the graph that took the earlier one's place."""
        turns = [-(-left // self.rig.slots) for left in range(len(workloads), 0, -1)]
        results: dict[str, Result] = {}
        pool = ThreadPoolExecutor(self.rig.slots)
        try:
            for result in filter(None, pool.map(self._refine, workloads, turns)):
                first = results.get(result.workload.name, result)
                if result.tuned_us > first.tuned_us:
                    log.warning(_WORSE_GRAPH, result.workload.name, result.tuned_us, first.tuned_us)
                results[result.workload.name] = replace(result, untuned_us=first.untuned_us)
                self.session.results = list(results.values())
                self.show(self.session)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _refine(self, workload: Workload, turns: int) -> Result | None:
        """Settles one model's schedules in one of the `turns` that the time left must serve, and records them."""
        costs: Counter[Space] = Counter()
        for step in (step for step in workload.steps if step.time_us):
            costs[self.session.spaces[step.task.key]] += round(1000 * step.time_us)
        if not costs:
            return Result(workload, 0.0, 0.0, False, {})
        finalists = {space: _finalists(space, workload.key) for space, _ in costs.most_common()}
        try:
            verdict = self.rig.refine(self._job(workload, finalists, turns))
        except DeviceError as error:
            log.warning("%s could not be timed as a whole, so its kernels' own times decide: %s", workload.name, error)
            return None
        chosen = {space: some[pick] for (space, some), pick in zip(finalists.items(), verdict.picks, strict=True)}
        earlier = (one.choice for one in self.records.own.records if one.choice and one.choice.plan == workload.key)
        choice = Choice(
            workload.key, 1 + max((one.generation for one in earlier), default=0), round(verdict.tuned_us, 2)
        )
        append_records(self.path, [self._record(space, schedule, choice) for space, schedule in chosen.items()])
        schedules = {space.task.key: schedule for space, schedule in chosen.items()}
        return Result(workload, verdict.untuned_us, verdict.tuned_us, self.timed is Status.MEASURED, schedules)

    def _job(self, workload: Workload, finalists: Mapping[Space, list[Schedule]], turns: int) -> Refinement:
        multiprocessors = self.builder.multiprocessors
        entries = tuple(
            Finalists(
                space.task,
                tuple(fitted(generate(space.task.problem, one, self.target), multiprocessors) for one in schedules),
                tuple(space.times.get(one, space.estimates[one]) for one in schedules),
            )
            for space, schedules in finalists.items()
        )
        codes = [code for entry in entries for code in entry.codes]
        build = self.builder.build(codes, worthwhile=lambda: time.monotonic() < self.session.deadline)
        if missing := [symbol for symbol in map(symbol_of, codes) if symbol not in build.images]:
            fault = build.faults.get(missing[0])
            raise DeviceError(fault[1] if fault else "the budget ran out before all its kernels were compiled")

        def picks(choose: Callable[[Space], Schedule]) -> tuple[int, ...]:
            return tuple(some.index(one) if (one := choose(space)) in some else 0 for space, some in finalists.items())

        untuned = picks(lambda space: space.untuned(workload.key))
        starts = ((0,) * len(finalists), picks(lambda space: space.current(workload.key)))
        seconds = max(self.session.deadline - time.monotonic(), 0) / turns
        return Refinement(workload, self.target, entries, untuned, starts, seconds, build)

    def _record(self, space: Space, schedule: Schedule, choice: Choice) -> Record:
        known = space.results.get(schedule)
        if known and known.status.has_time:
            return replace(known, choice=choice)
        time_us = round(space.estimates[schedule], 3)
        return Record.of(space.task, self.target, schedule, Status.PREDICTED, time_us, choice=choice)


def _finalists(space: Space, plan: str) -> list[Schedule]:
    """The fastest first. Those that `compile` would have chosen are among them, unless they are known to be bad."""
    best = [one for one, time_us in space.times.items() if time_us <= _WITHIN_REACH * space.best_us][:_MOST_FINALISTS]
    baselines = [space.untuned(plan), space.current(plan)]
    unusable = {one for one, record in space.results.items() if record.status in (Status.WRONG, Status.FAILED)}
    return list(dict.fromkeys([*best, *(one for one in baselines if one not in unusable)])) or baselines[:1]
