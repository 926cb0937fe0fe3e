"""What people see of a tuning: a live table while it runs, and then before and after."""

from __future__ import annotations

import logging
import time
from collections import Counter
from pathlib import Path

from mlcc.report.terminal import print_table, say, show_live_table
from mlcc.report.units import counted
from mlcc.schedules.records import Status
from mlcc.tuning.space import Space
from mlcc.tuning.tuner import Result, Session

log = logging.getLogger("mlcc")

_MOST_LIVE_ROWS = 16
_SECONDS_BETWEEN_LINES = 5


class Progress:
    """A table on a terminal, and otherwise a line now and then."""

    def __init__(self) -> None:
        self._last_line = time.monotonic()

    def show(self, session: Session) -> None:
        spaces, now = session.spaces, time.monotonic()
        counts = Counter(spaces[step.task.key] for one in session.workloads for step in one.steps if step.time_us)
        total_us = sum(space.best_us * count for space, count in counts.items())
        trials = counted(sum(len(space.results) for space in spaces.values()), "trial")
        summary = f"{trials}, kernels add up to {total_us:.1f} us, {max(session.deadline - now, 0):.0f} s left"
        rows = [
            [space.step.name, space.task.description, counts[space], len(space.results), _best(space)]
            for space in list(spaces.values())[:_MOST_LIVE_ROWS]
        ]
        is_live = show_live_table(["Task", "Shape", ">Launches", ">Trials", ">Best, us"], rows, summary)
        if not is_live and now > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info("%s", summary)


def _best(space: Space) -> str:
    return f"{space.best_us:.2f}" if space.times else ""


def print_summary(session: Session, path: Path) -> None:
    """Each task's schedule, what became of the trials, and each model's time."""
    for result in session.results:
        rows = [_row(session.spaces[key], result) for key in result.schedules]
        headings = ["Task", "Shape", ">Trials", ">Before, us", ">After, us", "Schedule"]
        print_table(headings, rows, "Kernels on their own (~ marks an estimate)", wordy=1)
    records = [record for space in session.spaces.values() for record in space.results.values()]
    for record in (one for one in records if one.status in (Status.WRONG, Status.FAILED)):
        log.warning("%s, %s: %s: %s", record.description, record.schedule, record.status, record.detail)
    say()
    if records:
        say("Trials: " + ", ".join(f"{n} {status}" for status, n in Counter(one.status for one in records).items()))
    for result in session.results:
        times = f"{result.untuned_us:.1f} us untuned, {result.tuned_us:.1f} us tuned"
        say(f"{result.workload.name}: {times} ({'measured' if result.measured else 'predicted'})", "bold")
    if (race := session.race) and race.detail:
        log.warning("the megakernel is ruled out: %s", race.detail)
    elif race:
        times = f"{race.launches_us:.1f} us as launches, {race.megakernel_us:.1f} us as a megakernel (measured)"
        say(f"{times}: keeping the {'megakernel' if race.megakernel_won else 'launches'}", "bold")
    say(f"Compile with --records {path}")


def _row(space: Space, result: Result) -> list[object]:
    schedules = space.untuned(result.workload.key), result.schedules[space.task.key]
    times = [f"{space.times[one]:.2f}" if one in space.times else f"~{space.estimates[one]:.2f}" for one in schedules]
    return [space.step.name, space.task.description, len(space.results), *times, schedules[1]]
