"""Tuning records: JSON Lines, each of which says what became of one schedule of one task, or is a `Race`.

What a set of lines means does not depend on their order or on repeats, so files merge by concatenation.
"""

from __future__ import annotations

import fcntl
import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any

from mlcc.errors import InputError
from mlcc.schedules.forms import FORMAT, Race
from mlcc.schedules.tasks import Task
from mlcc.targets.cuda.catalogue import all_templates
from mlcc.targets.cuda.template import Schedule
from mlcc.targets.gpus import Target

SHIPPED_FOLDER = Path(__file__).parent / "shipped"

log = logging.getLogger("mlcc")


class Status(StrEnum):
    MEASURED = "measured"  # Right, and timed on a GPU.
    PREDICTED = "predicted"
    WRONG = "wrong"
    FAILED = "failed"  # It did not compile, crashed or hung.
    SPILLS = "spills"  # Or ptxas undid its pipelining.

    @property
    def has_time(self) -> bool:
        return self in (Status.MEASURED, Status.PREDICTED)


@dataclass(frozen=True)
class Choice:
    """Marks the schedule that did best among the task's real neighbours, in the model whose `plan_key` is `plan`."""

    plan: str
    generation: int  # Each tuning of a model outranks those that it knew of.
    plan_us: float


@dataclass(frozen=True)
class Record:
    target: str
    task: str
    signature: str
    description: str
    schedule: Schedule
    status: Status
    time_us: float = 0.0  # Of the kernel on its own.
    card: str = ""
    detail: str = ""
    choice: Choice | None = None

    @staticmethod
    def of(task: Task, target: Target, schedule: Schedule, status: Status, time_us: float = 0.0, **more: Any) -> Record:
        return Record(target.name, task.key, task.signature, task.description, schedule, status, time_us, **more)

    def line(self) -> str:
        content = {
            "format": FORMAT,
            "target": self.target,
            "task": self.task,
            "signature": self.signature,
            "description": self.description,
            "template": self.schedule.template,
            "version": all_templates()[self.schedule.template].version,
            "knobs": dict(self.schedule.knobs),
            "status": self.status,
            "time_us": self.time_us,
            "card": self.card,
            "detail": self.detail,
            "choice": self.choice and asdict(self.choice),
        }
        return json.dumps({key: value for key, value in content.items() if value}, separators=(",", ":")) + "\n"


class _Stale(Exception):
    """A well-formed line from another version of mlcc."""


def _parse(line: bytes) -> Record | Race:
    content = json.loads(line)
    if "race" in content:
        if content["format"] != FORMAT:
            raise _Stale
        return Race.parse(content["race"])
    template = all_templates().get(content["template"])
    if content["format"] != FORMAT or template is None or content["version"] != template.version:
        raise _Stale
    names = (str(content[key]) for key in ("target", "task", "signature", "description"))
    target, task, signature, description = names
    status, time_us, knobs = Status(content["status"]), float(content.get("time_us", 0)), content.get("knobs", {})
    if (status.has_time and not 0 < time_us < math.inf) or not all(type(one) in (int, str) for one in knobs.values()):
        raise ValueError(line)
    chosen = content.get("choice")
    choice = Choice(str(chosen["plan"]), int(chosen["generation"]), float(chosen["plan_us"])) if chosen else None
    card, detail, schedule = (
        str(content.get("card", "")),
        str(content.get("detail", "")),
        Schedule(template.name, knobs),
    )
    return Record(target, task, signature, description, schedule, status, time_us, card, detail, choice)


def read_records(path: Path, *, warn: bool = True) -> list[Record | Race]:
    """The file's usable records. Torn and stale lines are skipped, with one warning for each kind."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"cannot read the tuning records {path}: {error.strerror}", hint="run mlcc tune") from error
    records, skipped = [], defaultdict(list)
    for number, line in enumerate(lines, start=1):
        try:
            records += [_parse(line)] if line.strip() else []
        except _Stale:
            skipped["stale"].append(number)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            skipped["torn"].append(number)
    if skipped and not records and "stale" not in skipped and not all(map(_may_be_torn, lines)):
        raise InputError(f"{path} is not a file of tuning records", needed="the JSON Lines that mlcc tune writes")
    for kind, numbers in skipped.items() if warn else ():
        log.warning("%s: skipped %d %s line(s), first line %d", path, len(numbers), kind, numbers[0])
    return records


def _may_be_torn(line: bytes) -> bool:
    opening = b'{"format":'
    return opening.startswith(line[: len(opening)])


def append_records(path: Path, records: Iterable[Record | Race]) -> None:
    """Adds whole lines, whoever else is writing. Once it returns, killing the process loses none of them."""
    text = "".join(record.line() for record in records).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(max(file.seek(0, 2) - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * is_torn + text)
    except OSError as error:
        raise InputError(f"cannot write the tuning records {path}: {error.strerror or error}") from error


class Shelf:
    """The records of one source, indexed."""

    def __init__(self, lines: Iterable[Record | Race]) -> None:
        lines = list(lines)
        self.records = tuple(one for one in lines if isinstance(one, Record))
        self.races = tuple(one for one in lines if isinstance(one, Race))
        self._by_task: dict[tuple[str, str], list[Record]] = defaultdict(list)
        self._by_signature: dict[tuple[str, str], set[str]] = defaultdict(set)
        for record in self.records:
            self._by_task[record.target, record.task].append(record)
            self._by_signature[record.target, record.signature].add(record.task)

    def about(self, key: str, target: Target) -> Sequence[Record]:
        """Every record of the task with this key."""
        return self._by_task.get((target.name, key), ())

    def lookalikes(self, task: Task, target: Target) -> list[str]:
        """The keys of the other tasks that have its signature."""
        return sorted(self._by_signature.get((target.name, task.signature), set()) - {task.key})

    def preferred(self, key: str, target: Target, plan: str = "") -> list[Record]:
        """What the GPU showed, best first: choices made in this model, then in others, then the fastest alone."""
        records = self.about(key, target)
        choices = [
            ((choice.plan != plan, -choice.generation, choice.plan_us, str(one.schedule), one.time_us, one.status), one)
            for one in records
            if (choice := one.choice)
        ]
        timed = [one for one in records if one.status is Status.MEASURED]
        # Times from different cards do not compare, so the card that tried most schedules goes first.
        tried = Counter(card for card, _ in {(one.card, one.schedule) for one in timed})
        timed.sort(key=lambda one: (-tried[one.card], one.card, one.time_us, str(one.schedule)))
        return [record for _, record in sorted(choices, key=lambda choice: choice[0])] + timed


@dataclass(frozen=True, eq=False)
class Records:
    """The user's records and, consulted after them, those that mlcc ships."""

    own: Shelf
    shipped: Shelf

    @staticmethod
    def load(paths: Iterable[Path] = (), *, warn: bool = True) -> Records:
        own = [record for path in paths for record in read_records(path, warn=warn)]
        return Records(Shelf(own), _shipped().shipped) if own else _shipped()


@cache
def _shipped() -> Records:
    paths = sorted(SHIPPED_FOLDER.glob("*.jsonl"))
    return Records(Shelf(()), Shelf(record for path in paths for record in read_records(path, warn=False)))
