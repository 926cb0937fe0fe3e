"""The search: keeps every core compiling and the GPU measuring, and gives the time to the tasks that cost most."""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mlcc.errors import DeviceError
from mlcc.schedules.ranking import generate
from mlcc.schedules.records import Record, append_records
from mlcc.targets.cuda.persistence import fitted
from mlcc.targets.cuda.template import Schedule
from mlcc.tuning.cost_model import CostModel, Example
from mlcc.tuning.measuring.builder import BATCH, Builder, symbol_of
from mlcc.tuning.measuring.rig import Rig
from mlcc.tuning.measuring.trials import Outcome, Trials
from mlcc.tuning.space import Space

log = logging.getLogger("mlcc")

_WAITING_PER_SLOT = 3  # Batches that may wait for the GPU while every core compiles another.
_GROWTH = 1.25  # The cost model is refitted each time that the measurements have grown by this factor.
_LEAST_NEW_RESULTS = 30
_TICK_SECONDS = 0.5
_LONGEST_DETAIL = 300


@dataclass(frozen=True)
class Limits:
    """When to stop. `deadline` is a reading of `time.monotonic`."""

    deadline: float
    trials: int | None = None  # For each task, earlier runs included.
    exhaustive: bool = False  # Try even the schedules that are predicted to be slow.


class Search:
    """Pool threads compile, measure and write records. Only the calling thread touches the spaces."""

    def __init__(
        self, spaces: Sequence[Space], rig: Rig, builder: Builder, path: Path, experience: Sequence[Example]
    ) -> None:
        self._spaces, self._rig, self._builder, self._path, self._experience = spaces, rig, builder, path, experience
        self._news: queue.SimpleQueue[tuple[Space, Record] | Future[None]] = queue.SimpleQueue()
        self._running: dict[Future[None], tuple[Space, float]] = {}
        self._model, self._fitted_on = CostModel(), -_LEAST_NEW_RESULTS
        self._fitting: Future[CostModel] | None = None
        self._batch_seconds, self._deadline = 0.0, 0.0

    def run(self, limits: Limits, tick: Callable[[], None]) -> None:
        """Returns by the deadline, give or take one run of nvcc."""
        width = self._builder.jobs + _WAITING_PER_SLOT * self._rig.slots
        pool, self._deadline = ThreadPoolExecutor(width + 1), limits.deadline
        try:
            while True:
                while len(self._running) < width and self._has_time() and self._submit(pool, limits):
                    pass
                if not self._running:
                    return
                self._collect()
                tick()
        finally:
            self._deadline = 0.0  # After Ctrl-C, batches that are compiling go no further.
            pool.shutdown(wait=False, cancel_futures=True)

    def _has_time(self) -> bool:
        return time.monotonic() + self._batch_seconds < self._deadline

    def _submit(self, pool: ThreadPoolExecutor, limits: Limits) -> bool:
        """Starts a batch for the task that has most to gain. Each has a first batch before any has a second."""
        busy = [space for space, _ in self._running.values()]
        self._refit(pool)
        waiting = [space for space in self._spaces if not space.is_settled]
        for space in sorted(waiting, key=lambda one: (bool(one.tried), -one.share / (len(one.tried) + BATCH))):
            count = BATCH if limits.trials is None else min(BATCH, limits.trials - len(space.tried))
            schedules = space.propose(self._model, count, exhaustive=limits.exhaustive) if count > 0 else []
            if schedules:
                predicted = space.predictions(self._model)
                batch = {one: predicted.get(one, space.estimates[one]) for one in schedules}
                future = pool.submit(self._try, space, batch)
                self._running[future] = space, time.monotonic()
                future.add_done_callback(self._news.put)
                return True
            space.is_settled = space not in busy
        return False

    def _refit(self, pool: ThreadPoolExecutor) -> None:
        """In the background, since no core may wait for it."""
        if self._fitting and self._fitting.done():
            self._model, self._fitting = self._fitting.result(), None
        count = sum(len(space.results) for space in self._spaces)
        if not self._fitting and count >= max(_GROWTH * self._fitted_on, self._fitted_on + _LEAST_NEW_RESULTS):
            own = [example for space in self._spaces for example in space.examples()]
            self._fitting, self._fitted_on = pool.submit(CostModel, [*self._experience, *own]), count

    def _collect(self) -> None:
        """Takes in results until a batch has ended, or it is time for a tick."""
        until = time.monotonic() + _TICK_SECONDS
        while (left := until - time.monotonic()) > 0:
            try:
                news = self._news.get(timeout=left)
            except queue.Empty:
                return
            if isinstance(news, tuple):
                news[0].add(news[1])
                continue
            space, started = self._running.pop(news)
            self._batch_seconds += 0.2 * (time.monotonic() - started - self._batch_seconds)
            try:
                return news.result()
            except DeviceError as error:
                self._rig.card()  # If there is no usable GPU at all, this says so.
                log.warning("%s could not be measured: %s", space.task.description, error)
                space.is_settled = True

    def _try(self, space: Space, batch: dict[Schedule, float]) -> None:
        def report(schedule: Schedule, outcome: Outcome) -> None:
            detail = " ".join(outcome.detail.split())[:_LONGEST_DETAIL]
            time_us = float(f"{outcome.time_us:.5g}")
            record = Record.of(space.task, space.target, schedule, outcome.status, time_us, card=card, detail=detail)
            append_records(self._path, [record])
            self._news.put((space, record))

        codes = {schedule: generate(space.task.problem, schedule, space.target) for schedule in batch}
        codes = {schedule: fitted(code, self._builder.multiprocessors) for schedule, code in codes.items()}
        build = self._builder.build(list(codes.values()), worthwhile=lambda: time.monotonic() < self._deadline)
        if not self._deadline:  # Ctrl-C also ends nvcc, which is no fault of the candidates'.
            return
        card = self._rig.card()
        for schedule, code in codes.items():
            if fault := build.faults.get(symbol_of(code)):
                report(schedule, Outcome(fault[0], detail=fault[1]))
        sound = [one for one, code in codes.items() if symbol_of(code) in build.images.keys() - build.faults.keys()]
        if sound:
            kernels, predictions = tuple(codes[one] for one in sound), tuple(batch[one] for one in sound)
            trials = Trials(space.step, space.target, space.cold_weights, kernels, predictions, build)
            for schedule, outcome in zip(sound, self._rig.measure(trials), strict=True):
                report(schedule, outcome)
