"""The tuning database: one target's records, indexed for the questions that scheduling asks."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from mlcc.schedules.races import Race
from mlcc.schedules.records import Record, read_records
from mlcc.schedules.tasks import Task
from mlcc.targets.backend import Backend
from mlcc.targets.measuring import Status

SHIPPED_FOLDER = Path(__file__).parent / "shipped"

log = logging.getLogger("mlcc")


class RecordIndex:
    """Those of some lines that are for one target."""

    def __init__(self, lines: Iterable[Record | Race], target: str) -> None:
        lines = [line for line in lines if line.target == target]
        self.records = tuple(line for line in lines if isinstance(line, Record))
        self.races = tuple(line for line in lines if isinstance(line, Race))
        self._by_task: dict[str, list[Record]] = defaultdict(list)
        self._by_signature: dict[str, set[str]] = defaultdict(set)
        for record in self.records:
            self._by_task[record.task].append(record)
            self._by_signature[record.signature].add(record.task)

    def about(self, key: str) -> Sequence[Record]:
        """Every record of the task with this key."""
        return self._by_task.get(key, ())

    def lookalikes(self, task: Task) -> list[str]:
        """The keys of the other tasks that have its signature."""
        return sorted(self._by_signature.get(task.signature, set()) - {task.key})

    def preferred(self, key: str, plan: str = "") -> list[Record]:
        """What a device showed, best first: choices made in this model, then in others, then the fastest alone."""
        records = self.about(key)
        standings = {}
        for record in records:
            if choice := record.choice:
                ties = str(record.schedule), record.time_us, record.status
                standings[record] = choice.plan != plan, -choice.generation, choice.plan_us, ties
        chosen = sorted(standings, key=standings.__getitem__)

        timed = [record for record in records if record.status is Status.MEASURED]
        # Times from different cards do not compare, so the card that tried most schedules goes first.
        tried = Counter(card for card, _ in {(record.card, record.schedule) for record in timed})
        timed.sort(key=lambda record: (-tried[record.card], record.card, record.time_us, str(record.schedule)))
        return chosen + timed

    def latest_race(self, plan: str) -> Race | None:
        return max((race for race in self.races if race.plan == plan), default=None)


@dataclass(frozen=True, eq=False)
class Database:
    """A backend with the user's records for it and, consulted after them, those that mlcc ships."""

    backend: Backend
    files: Mapping[Path, Sequence[Record | Race]]

    @staticmethod
    def load(backend: Backend, paths: Iterable[Path] = (), *, warn: bool = True) -> Database:
        return Database(backend, {path: read_records(path, backend, warn=warn) for path in paths})

    @cached_property
    def own(self) -> RecordIndex:
        return RecordIndex((line for lines in self.files.values() for line in lines), self.backend.target)

    @cached_property
    def shipped(self) -> RecordIndex:
        return shipped_records(self.backend)

    def about(self, task: Task) -> list[Record]:
        return [*self.own.about(task.key), *self.shipped.about(task.key)]

    def megakernel_won(self, plan: str) -> bool:
        """Whether the records show the megakernel to be the faster form of this model."""
        race = self.own.latest_race(plan) or self.shipped.latest_race(plan)
        return race is not None and race.megakernel_won

    def warn_of_unused_files(self, tasks: Sequence[Task], *, of_other_targets: bool = True) -> None:
        """A file that says nothing of any of a model's tasks was tuned for something else."""
        for path, lines in self.files.items():
            index = RecordIndex(lines, self.backend.target)
            if not index.records and not of_other_targets:
                continue
            if tasks and not any(index.about(task.key) or index.lookalikes(task) for task in tasks):
                targets = sorted({line.target for line in lines})
                cause = "tune with the same model, target, precision and sizes"
                if targets and self.backend.target not in targets:
                    cause = f"its records are for {' and '.join(targets)}, and the target is {self.backend.target}"
                log.warning("%s matches none of this model's kernels, so it has no effect: %s", path, cause)


@cache
def shipped_records(backend: Backend) -> RecordIndex:
    path = SHIPPED_FOLDER / f"{backend.target}.jsonl"
    return RecordIndex(read_records(path, backend, warn=False) if path.exists() else (), backend.target)
