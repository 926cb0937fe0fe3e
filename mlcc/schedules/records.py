"""Tuning records: JSON Lines, each of which says what became of one schedule of one task, or is a `Race`.

What a set of lines means does not depend on their order or on repeats, so files merge by concatenation.
"""

from __future__ import annotations

import fcntl
import json
import logging
import math
import os
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcc.errors import InputError
from mlcc.schedules.races import Race
from mlcc.schedules.tasks import Task
from mlcc.targets.backend import Backend
from mlcc.targets.measuring import Status
from mlcc.targets.template import Schedule

FORMAT = 1  # It also covers the text that keys and signatures are digests of.

log = logging.getLogger("mlcc")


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
    version: int  # Of the template.
    status: Status
    time_us: float = 0.0  # Of the kernel on its own.
    card: str = ""
    detail: str = ""
    choice: Choice | None = None

    @staticmethod
    def of(
        task: Task, backend: Backend, schedule: Schedule, status: Status, time_us: float = 0.0, **more: Any
    ) -> Record:
        names = backend.target, task.key, task.signature, task.description
        return Record(*names, schedule, backend.templates[schedule.template].version, status, time_us, **more)

    @staticmethod
    def parse(content: dict[str, Any], backend: Backend) -> Record:
        """With the template and its knobs under today's names."""
        named = content["template"]
        templates = backend.templates.values()
        template = next((known for known in templates if named in (known.name, *known.former_names)), None)
        if template is None or content["version"] != template.version:
            raise _Stale

        knobs = {template.former_knobs.get(name, name): value for name, value in content.get("knobs", {}).items()}
        status, time_us = Status(content["status"]), float(content.get("time_us", 0))
        if (status.has_time and not 0 < time_us < math.inf) or not {*map(type, knobs.values())} <= {int, str}:
            raise ValueError(content)

        chosen = content.get("choice")
        return Record(
            target=str(content["target"]),
            task=str(content["task"]),
            signature=str(content["signature"]),
            description=str(content["description"]),
            schedule=Schedule(template.name, knobs),
            version=template.version,
            status=status,
            time_us=time_us,
            card=str(content.get("card", "")),
            detail=str(content.get("detail", "")),
            choice=Choice(str(chosen["plan"]), int(chosen["generation"]), float(chosen["plan_us"])) if chosen else None,
        )

    def content(self) -> dict[str, Any]:
        choice = self.choice
        content = {
            "target": self.target,
            "task": self.task,
            "signature": self.signature,
            "description": self.description,
            "template": self.schedule.template,
            "version": self.version,
            "knobs": dict(self.schedule.knobs),
            "status": self.status,
            "time_us": self.time_us,
            "card": self.card,
            "detail": self.detail,
            "choice": choice and {"plan": choice.plan, "generation": choice.generation, "plan_us": choice.plan_us},
        }
        return {key: value for key, value in content.items() if value}


class _Stale(Exception):
    """A well-formed line from another version of mlcc."""


def format_line(record: Record | Race) -> str:
    return json.dumps({"format": FORMAT, **record.content()}, separators=(",", ":")) + "\n"


def _parse_line(line: bytes, backend: Backend) -> Record | Race:
    content = json.loads(line)
    if content["format"] != FORMAT:
        raise _Stale
    return Race.parse(content["race"]) if "race" in content else Record.parse(content, backend)


def read_records(path: Path, backend: Backend, *, warn: bool = True) -> list[Record | Race]:
    """The file's usable records. Torn and stale lines are skipped, with one warning for each kind."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the tuning records {path}: {error.strerror}", hint="run mlcc tune") from error
    return parse_records(text, path, backend, warn=warn)


def parse_records(text: bytes, path: Path, backend: Backend, *, warn: bool) -> list[Record | Race]:
    # Editors add byte order marks, and concatenating puts them at the start of any line.
    lines = [line.removeprefix(BOM_UTF8).strip() for line in text.splitlines()]

    records, skipped = [], defaultdict(list)
    for number, line in enumerate(lines, start=1):
        if not line:
            continue
        try:
            records.append(_parse_line(line, backend))
        except _Stale:
            if (
                json.loads(line).get("target", backend.target) == backend.target
            ):  # Another's templates are unknown here.
                skipped["stale"].append(number)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            skipped["torn"].append(number)

    if skipped and not records and "stale" not in skipped and not all(map(_may_be_torn, lines)):
        raise InputError(f"{path} is not a file of tuning records", needed="the JSON Lines that mlcc tune writes")
    if warn:
        for kind, numbers in skipped.items():
            log.warning("%s: skipped %d %s line(s), first line %d", path, len(numbers), kind, numbers[0])
    return records


def _may_be_torn(line: bytes) -> bool:
    opening = b'{"format":'
    return opening.startswith(line[: len(opening)])


def append_records(path: Path, records: Iterable[Record | Race]) -> None:
    """Adds whole lines, whoever else is writing. Once it returns, killing the process loses none of them."""
    text = "".join(map(format_line, records)).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            length = file.seek(0, os.SEEK_END)
            file.seek(max(length - 1, 0))
            ends_mid_line = file.read(1) not in (b"", b"\n")
            file.write(b"\n" + text if ends_mid_line else text)
    except OSError as error:
        raise InputError(f"cannot write the tuning records {path}: {error.strerror or error}") from error
