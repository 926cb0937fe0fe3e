"""What people see of a tuning: a live table while it runs, and then before and after."""

from __future__ import annotations

import logging
import time
from collections import Counter
from pathlib import Path

from mlcc.report.terminal import print_table, say, show_live_table
from mlcc.report.units import counted
from mlcc.schedules.races import Race
from mlcc.targets.measuring import Status
from mlcc.targets.template import Schedule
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
        launches = (launch for workload in session.workloads for launch in workload.launches)
        counts = Counter(spaces[launch.task.key] for launch in launches if launch.time_us)

        total_us = sum(space.best_us * count for space, count in counts.items())
        trials = counted(sum(len(space.results) for space in spaces.values()), "trial")
        summary = f"{trials}, kernels add up to {total_us:.1f} us, {max(session.deadline - now, 0):.0f} s left"
        rows = [
            [space.launch.name, space.task.description, counts[space], len(space.results), _best(space)]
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
    for record in records:
        if record.status in (Status.WRONG, Status.FAILED):
            log.warning("%s, %s: %s: %s", record.description, record.schedule, record.status, record.detail)
    say()
    if records:
        statuses = Counter(record.status for record in records)
        say("Trials: " + ", ".join(f"{count} {status}" for status, count in statuses.items()))

    for result in session.results:
        times = f"{result.untuned_us:.1f} us untuned, {result.tuned_us:.1f} us tuned"
        say(f"{result.workload.name}: {times} ({'measured' if result.measured else 'predicted'})", "bold")
    if session.race:
        _print_race(session.race)
    say(f"Compile with --records {path}")


def _print_race(race: Race) -> None:
    if race.detail:
        log.warning("the megakernel is ruled out: %s", race.detail)
    else:
        times = f"{race.launches_us:.1f} us as launches, {race.megakernel_us:.1f} us as a megakernel (measured)"
        say(f"{times}: keeping the {'megakernel' if race.megakernel_won else 'launches'}", "bold")


def _row(space: Space, result: Result) -> list[object]:
    def time_of(schedule: Schedule) -> str:
        return f"{space.times[schedule]:.2f}" if schedule in space.times else f"~{space.estimates[schedule]:.2f}"

    before, after = space.untuned(result.workload.key), result.schedules[space.task.key]
    return [space.launch.name, space.task.description, len(space.results), time_of(before), time_of(after), after]
