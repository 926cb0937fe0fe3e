"""What a build keeps so that `mlcc refit` can compile it again: its decisions, its records, and its model's outline."""

from __future__ import annotations

import json
import lzma
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mlcc import __version__
from mlcc.compiler import Decisions
from mlcc.description import RECIPE_FILE, Json
from mlcc.errors import InputError
from mlcc.passes.search.moves import Turn
from mlcc.schedules.races import Race
from mlcc.schedules.records import Record, format_line, parse_records
from mlcc.targets.backend import Backend
from mlcc.targets.template import Schedule

FORMAT = 1


@dataclass(frozen=True)
class Recipe:
    decisions: Decisions
    records: list[Record | Race]
    outline: Json


def pack_recipe(decisions: Decisions, records: Iterable[Record | Race], outline: Json) -> bytes:
    schedules = {
        task: [[limit, schedule.template, dict(schedule.knobs)] for limit, schedule in variants]
        for task, variants in decisions.schedules.items()
    }
    content = {
        "format": FORMAT,
        "mlcc": __version__,
        "searches": decisions.searches,
        "schedules": schedules,
        "records": "".join(map(format_line, records)),
        "outline": outline,
    }
    return lzma.compress(json.dumps(content).encode(), preset=1)


def read_recipe(folder: Path, backend: Backend) -> Recipe:
    path = folder / RECIPE_FILE
    try:
        content = json.loads(lzma.decompress(path.read_bytes()))
        if content["format"] != FORMAT:
            raise ValueError(f"it has format {content['format']}")
        searches = [
            [[(window, [Turn(*turn) for turn in turns]) for window, turns in made] for made in rounds]
            for rounds in content["searches"]
        ]
        schedules = {
            task: [(limit, Schedule(template, knobs)) for limit, template, knobs in variants]
            for task, variants in content["schedules"].items()
        }
        records = parse_records(content["records"].encode(), path, backend, warn=False)
        return Recipe(Decisions(searches, schedules), records, content["outline"])
    except FileNotFoundError as error:
        message = f"{folder} cannot be refitted: it has no {RECIPE_FILE}, as builds of earlier releases have not"
        raise InputError(message, hint="compile the model again") from error
    except (lzma.LZMAError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged", found=str(error), hint="compile the model again") from error
