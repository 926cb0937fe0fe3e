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
from mlcc.schedules.records import Record, append_records
from mlcc.targets.measuring import Builder
from mlcc.targets.template import KernelCode, Schedule
from mlcc.tuning.cost_model import CostModel, Example
from mlcc.tuning.measuring.runner import Runner
from mlcc.tuning.measuring.trials import Measurement, Trials
from mlcc.tuning.space import Space

log = logging.getLogger("mlcc")

_WAITING_PER_SLOT = 3  # Batches that may wait for the GPU while every core compiles another.
_GROWTH = 1.25  # The cost model is refitted each time that the measurements have grown by this factor.
_LEAST_NEW_RESULTS = 30
_TICK_SECONDS = 0.5
_SMOOTHING = 0.2  # The weight of the latest batch in the average of their durations.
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
        self, spaces: Sequence[Space], runner: Runner, builder: Builder, path: Path, experience: Sequence[Example]
    ) -> None:
        self._spaces, self._path = spaces, path
        self._runner, self._builder = runner, builder
        self._events: queue.SimpleQueue[tuple[Space, Record] | Future[None]] = queue.SimpleQueue()
        self._running: dict[Future[None], tuple[Space, float]] = {}  # Each batch's space, and when it started.
        self._batch_seconds = 0.0  # A moving average.
        self._deadline = 0.0

        self._experience = experience
        self._model = CostModel()
        self._fitted_on = -_LEAST_NEW_RESULTS  # A count of results, which makes the first fit due at once.
        self._fitting: Future[CostModel] | None = None

    def run(self, limits: Limits, tick: Callable[[], None]) -> None:
        """Returns by the deadline, give or take one run of the compiler."""
        width = 1 if self._builder.disturbs_device else self._builder.jobs + _WAITING_PER_SLOT * self._runner.slots
        pool = ThreadPoolExecutor(width + 1)  # The extra thread refits the cost model.
        self._deadline = limits.deadline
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
        busy = {space for space, _ in self._running.values()}
        self._refit(pool)

        def urgency(space: Space) -> tuple[bool, float]:
            return bool(space.tried), -space.share / (len(space.tried) + self._builder.batch)

        for space in sorted((space for space in self._spaces if not space.is_exhausted), key=urgency):
            if batch := self._next_batch(space, limits):
                future = pool.submit(self._try, space, batch)
                self._running[future] = space, time.monotonic()
                future.add_done_callback(self._events.put)
                return True
            space.is_exhausted = space not in busy
        return False

    def _next_batch(self, space: Space, limits: Limits) -> dict[Schedule, float]:
        """Schedules to try, with their predicted times."""
        count = self._builder.batch
        if limits.trials is not None:
            count = min(count, limits.trials - len(space.tried))
        schedules = space.propose(self._model, count, exhaustive=limits.exhaustive) if count > 0 else []
        return {schedule: space.predicted_us(self._model, schedule) for schedule in schedules}

    def _refit(self, pool: ThreadPoolExecutor) -> None:
        """In the background, since no core may wait for it, unless the cores are what is measured."""
        if self._fitting and self._fitting.done():
            self._model = self._fitting.result()
            self._fitting = None

        count = sum(len(space.results) for space in self._spaces)
        if not self._fitting and count >= max(_GROWTH * self._fitted_on, self._fitted_on + _LEAST_NEW_RESULTS):
            own = [example for space in self._spaces for example in space.examples()]
            self._fitting = pool.submit(CostModel, [*self._experience, *own])
            self._fitted_on = count
            if self._builder.disturbs_device:
                self._model = self._fitting.result()

    def _collect(self) -> None:
        """Takes in results until a batch has ended, or it is time for a tick."""
        until = time.monotonic() + _TICK_SECONDS
        while (left := until - time.monotonic()) > 0:
            try:
                event = self._events.get(timeout=left)
            except queue.Empty:
                return
            if isinstance(event, tuple):
                space, record = event
                space.add(record)
                continue

            space, started = self._running.pop(event)
            self._batch_seconds += _SMOOTHING * (time.monotonic() - started - self._batch_seconds)
            try:
                return event.result()
            except DeviceError as error:
                self._runner.card()  # If there is no usable GPU at all, this says so.
                log.warning("%s could not be measured: %s", space.task.description, error)
                space.is_exhausted = True

    def _try(self, space: Space, batch: dict[Schedule, float]) -> None:
        def report(schedule: Schedule, measurement: Measurement) -> None:
            detail = " ".join(measurement.detail.split())[:_LONGEST_DETAIL]
            time_us = float(f"{measurement.time_us:.5g}")
            record = Record.of(
                space.task, space.backend, schedule, measurement.status, time_us, card=card, detail=detail
            )
            append_records(self._path, [record])
            self._events.put((space, record))

        codes = {schedule: space.backend.generate(space.task.problem, schedule) for schedule in batch}
        build = self._builder.build(list(codes.values()), worthwhile=lambda: time.monotonic() < self._deadline)
        if not self._deadline:  # Ctrl-C also ends the compiler, which is no fault of the candidates'.
            return

        card = self._runner.card()
        compiled: dict[Schedule, KernelCode] = {}
        for schedule, code in codes.items():
            if code.digest in build.faults:
                status, detail = build.faults[code.digest]
                report(schedule, Measurement(status, detail=detail))
            elif code.digest in build.images:
                compiled[schedule] = code

        if compiled:
            kernels, predictions = tuple(compiled.values()), tuple(batch[schedule] for schedule in compiled)
            trials = Trials(space.launch, space.backend, space.cold_weights, kernels, predictions, build)
            for schedule, measurement in zip(compiled, self._runner.measure(trials), strict=True):
                report(schedule, measurement)
