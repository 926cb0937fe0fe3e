"""Tunes models: searches their tasks' schedules one kernel at a time, then refines each model as a whole."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlcc.errors import DeviceError
from mlcc.schedules.database import Database
from mlcc.schedules.races import Race
from mlcc.schedules.ranking import by_promise, ranked
from mlcc.schedules.records import Choice, Record, append_records
from mlcc.targets.backend import Backend
from mlcc.targets.measuring import Build, Builder, Status
from mlcc.targets.template import KernelCode, Schedule
from mlcc.tuning.cost_model import CostModel, read_experience
from mlcc.tuning.measuring.descent import Picks
from mlcc.tuning.measuring.refinement import Finalists, Refinement
from mlcc.tuning.measuring.runner import Runner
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
    backend: Backend,
    path: Path,
    limits: Limits,
    runner: Runner | None,
    builder: Builder | None = None,
    *,
    show: Callable[[Session], None] = lambda session: None,
    replan: Callable[[Sequence[str]], Sequence[Workload]] | None = None,
) -> Session:
    """Adds to the records at `path`, and resumes from those that are there. Without a `runner`, it only predicts.

    A task that several workloads share is searched once. Measuring a model's alternatives may change which graph
    `compile` takes, so `replan` is asked for the workloads of such models, by name, as the records now make them.
    """
    database = Database.load(backend, [path] if path.exists() else [], warn=False)
    append_records(path, [])  # Finds out now if it cannot be written.
    session = Session(workloads, {space.task.key: space for space in spaces_of(workloads, database)}, limits.deadline)
    if runner is None:
        _predict(session, path, database)
        return session

    tuner = _Tuner(session, path, database, runner, builder or backend.builder(), show)
    tuner.search(list(session.spaces.values()), limits, _time_to_search(session))

    undecided = [workload.name for workload in workloads if workload.alternatives]
    replanned = replan(undecided) if replan and undecided else []
    known = {workload.key for workload in workloads}
    changed = [workload for workload in replanned if workload.key not in known]

    added = [space for space in spaces_of(changed, database) if space.task.key not in session.spaces]
    session.spaces |= {space.task.key: space for space in added}
    tuner.search(added, limits, (session.deadline - time.monotonic()) / 2)

    tuner.refine([*workloads, *changed])
    tuner.builder.close()
    return session


def _time_to_search(session: Session) -> float:
    left = session.deadline - time.monotonic()
    return left - min(_REFINING_SHARE * left, _REFINING_SECONDS * len(session.workloads))


def _predict(session: Session, path: Path, database: Database) -> None:
    """Records the cost model's first choice for each task. `compile` still prefers what was measured."""
    backend, spaces = database.backend, session.spaces.values()
    for space in spaces:
        space.resume(None)
    model = CostModel([*read_experience(backend), *(example for space in spaces for example in space.examples())])

    for space in spaces:
        schedule, time_us = next(iter(by_promise(space.predictions(model), backend).items()))
        record = Record.of(space.task, backend, schedule, Status.PREDICTED, float(f"{time_us:.5g}"))
        if record not in database.own.about(space.task.key):
            append_records(path, [record])

    updated = Database.load(backend, [path], warn=False)
    for workload in session.workloads:
        launched = [session.spaces[launch.task.key] for launch in workload.launches if launch.time_us]
        tuned = {space: ranked(space.task, updated, workload.key)[0].schedule for space in dict.fromkeys(launched)}
        untuned = {space: space.untuned(workload.key) for space in tuned}

        untuned_us = sum(space.predicted_us(model, untuned[space]) for space in launched)
        tuned_us = sum(space.predicted_us(model, tuned[space]) for space in launched)
        schedules = {space.task.key: schedule for space, schedule in tuned.items()}
        session.results.append(Result(workload, untuned_us, tuned_us, False, schedules))


@dataclass(frozen=True)
class _Tuner:
    session: Session
    path: Path
    database: Database  # As it was before.
    runner: Runner
    builder: Builder
    show: Callable[[Session], None]

    @property
    def timed(self) -> Status:
        return Status.PREDICTED if self.builder.is_emulated else Status.MEASURED

    def search(self, spaces: Sequence[Space], limits: Limits, seconds: float) -> None:
        limits = replace(limits, deadline=time.monotonic() + seconds)
        with ThreadPoolExecutor(1) as starter:
            card = starter.submit(self.runner.card)  # The device starts while the first candidates compile.
            if self.database.own.records:
                for space in spaces:
                    space.resume(card.result(), self.timed)

            search = Search(spaces, self.runner, self.builder, self.path, read_experience(self.database.backend))
            search.run(limits, lambda: self.show(self.session))

    def refine(self, workloads: Sequence[Workload]) -> None:
        """A later workload of the same name is the graph that took the earlier one's place."""
        turns = [math.ceil(left / self.runner.slots) for left in range(len(workloads), 0, -1)]
        results: dict[str, Result] = {}
        pool = ThreadPoolExecutor(self.runner.slots)
        try:
            for result in filter(None, pool.map(self._refine_model, workloads, turns)):
                first = results.get(result.workload.name, result)
                if result.tuned_us > first.tuned_us:
                    log.warning(_WORSE_GRAPH, result.workload.name, result.tuned_us, first.tuned_us)
                results[result.workload.name] = replace(result, untuned_us=first.untuned_us)
                self.session.results = list(results.values())
                self.show(self.session)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _refine_model(self, workload: Workload, turns: int) -> Result | None:
        """Chooses a model's schedules in one of the `turns` that the time left must serve, and records them."""
        costs_ns: Counter[Space] = Counter()
        for launch in workload.launches:
            if launch.time_us:
                costs_ns[self.session.spaces[launch.task.key]] += round(1000 * launch.time_us)
        if not costs_ns:
            return Result(workload, 0.0, 0.0, False, {})

        finalists = {space: _finalists(space, workload.key) for space, _ in costs_ns.most_common()}
        try:
            optimum = self.runner.refine(self._job(workload, finalists, turns))
        except DeviceError as error:
            log.warning("%s could not be timed as a whole, so its kernels' own times decide: %s", workload.name, error)
            return None

        chosen = {space: finalists[space][pick] for space, pick in zip(finalists, optimum.picks, strict=True)}
        choice = Choice(workload.key, self._next_generation(workload.key), round(optimum.tuned_us, 2))
        append_records(self.path, [self._record(space, schedule, choice) for space, schedule in chosen.items()])

        schedules = {space.task.key: schedule for space, schedule in chosen.items()}
        return Result(workload, optimum.untuned_us, optimum.tuned_us, self.timed is Status.MEASURED, schedules)

    def _next_generation(self, plan: str) -> int:
        choices = (record.choice for record in self.database.own.records)
        return 1 + max((choice.generation for choice in choices if choice and choice.plan == plan), default=0)

    def _job(self, workload: Workload, finalists: Mapping[Space, list[Schedule]], turns: int) -> Refinement:
        entries = []
        for space, schedules in finalists.items():
            codes = tuple(space.backend.generate(space.task.problem, schedule) for schedule in schedules)
            times_us = tuple(space.times.get(schedule, space.estimates[schedule]) for schedule in schedules)
            entries.append(Finalists(space.task, codes, times_us))
        build = self._build([code for entry in entries for code in entry.codes])

        def picks(choose: Callable[[Space, str], Schedule]) -> Picks:
            """Where `choose` names a schedule that is no finalist, the fastest stands in."""
            wanted = ((choose(space, workload.key), schedules) for space, schedules in finalists.items())
            return tuple(schedules.index(schedule) if schedule in schedules else 0 for schedule, schedules in wanted)

        untuned = picks(Space.untuned)
        starts = (0,) * len(finalists), picks(Space.current)
        seconds = max(self.session.deadline - time.monotonic(), 0) / turns
        return Refinement(workload, self.database.backend, tuple(entries), untuned, starts, seconds, build)

    def _build(self, codes: Sequence[KernelCode]) -> Build:
        """All of them, or a `DeviceError`."""
        build = self.builder.build(codes, worthwhile=lambda: time.monotonic() < self.session.deadline)
        for code in codes:
            if code.digest not in build.images:
                fault = build.faults.get(code.digest)
                raise DeviceError(fault[1] if fault else "the budget ran out before all its kernels were compiled")
        return build

    def _record(self, space: Space, schedule: Schedule, choice: Choice) -> Record:
        known = space.results.get(schedule)
        if known and known.status.has_time:
            return replace(known, choice=choice)
        time_us = round(space.estimates[schedule], 3)
        return Record.of(space.task, self.database.backend, schedule, Status.PREDICTED, time_us, choice=choice)


def _finalists(space: Space, plan: str) -> list[Schedule]:
    """The fastest first. Those that `compile` would have chosen are among them, unless they are known to be bad."""
    most_us = _WITHIN_REACH * space.best_us
    best = [schedule for schedule, time_us in space.times.items() if time_us <= most_us][:_MOST_FINALISTS]

    baselines = [space.untuned(plan), space.current(plan)]
    bad = {record.schedule for record in space.results.values() if record.status in (Status.WRONG, Status.FAILED)}
    usable = [schedule for schedule in baselines if schedule not in bad]
    return list(dict.fromkeys(best + usable)) or baselines[:1]
