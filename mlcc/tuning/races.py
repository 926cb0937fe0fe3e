"""Builds a tuned model both as launches and as a megakernel, and records which is faster."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from mlcc.building import analyse, write_build
from mlcc.errors import DeviceError, InputError, ToolchainError
from mlcc.library import write_library
from mlcc.options import Options, Vetting
from mlcc.schedules.database import Database
from mlcc.schedules.races import Race
from mlcc.schedules.records import append_records
from mlcc.schedules.selection import schedule_plan
from mlcc.schedules.tasks import plan_key, tasks_of
from mlcc.targets.backend import Backend
from mlcc.tuning.measuring.racing import Racing
from mlcc.verify.inputs import seeded_feeds
from mlcc.verify.outputs import bound_of

log = logging.getLogger("mlcc")

_SHARE, _MOST_SECONDS = 0.25, 60.0


def seconds_to_race(budget: float) -> float:
    """What to keep of a tuning's budget."""
    return min(_SHARE * budget, _MOST_SECONDS)


def race_megakernel(
    model: Path,
    options: Options,
    backend: Backend,
    path: Path,
    card: str,
    run: Callable[[Racing], Sequence[float]],
    deadline: float,
    *,
    emulated: bool = False,
) -> Race | None:
    """Adds the result to the records at `path`. None if the model has no megakernel, or no time is left for it."""
    vet = Vetting.NONE if emulated else Vetting.ALL
    launches = analyse(model, "model", replace(options, megakernel=False), backend, records=[path], vet=vet)
    plan = launches.program.plan
    if not plan.kernels:
        return None

    database = Database.load(backend, [path], warn=False)
    try:
        megakernel = schedule_plan(plan, database, megakernel=True)
    except InputError as error:
        log.info("there is no megakernel to time: %s", error.message)
        return None

    with TemporaryDirectory(prefix="mlcc-") as scratch:
        folders = Path(scratch, "launches"), Path(scratch, "megakernel")
        manifest = write_build(launches, folders[0], link=not emulated)
        if time.monotonic() > deadline:
            log.warning("no time was left to try the model as a megakernel: tune again, with a larger --budget")
            return None

        log.info("timing the model as a megakernel")
        key = plan_key(tasks_of(plan))
        earlier = database.own.latest_race(key)
        race = Race(backend.target, key, earlier.generation + 1 if earlier else 1, 0.0, 0.0, card)
        bounds = {port["name"]: bound_of(port, manifest) for port in manifest["outputs"]}
        try:
            write_library(folders[1], "model", megakernel, backend, launches.manifest, link=not emulated)
            launches_us, megakernel_us = run(Racing(*folders, seeded_feeds(manifest), bounds, emulated))
            race = replace(race, launches_us=round(launches_us, 2), megakernel_us=round(megakernel_us, 2))
        except (DeviceError, ToolchainError) as error:
            race = replace(race, detail=error.message)
    append_records(path, [race])
    return race
