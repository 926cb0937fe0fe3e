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
from mlcc.options import Options
from mlcc.schedules.forms import Race, latest_race
from mlcc.schedules.megakernel import key_of, schedule_megakernel
from mlcc.schedules.records import Records, append_records
from mlcc.targets.cuda.library import write_library
from mlcc.targets.gpus import Target
from mlcc.tuning.measuring.heat import Heat
from mlcc.verify.inputs import seeded_feeds
from mlcc.verify.outputs import bound_of

log = logging.getLogger("mlcc")

_SHARE, _MOST_SECONDS = 0.25, 60.0


def seconds_to_race(budget: float) -> float:
    """What to keep of a tuning's budget."""
    return min(_SHARE * budget, _MOST_SECONDS)


def race_forms(
    model: Path,
    options: Options,
    target: Target,
    path: Path,
    card: str,
    run: Callable[[Heat], Sequence[float]],
    deadline: float,
    *,
    emulated: bool = False,
) -> Race | None:
    """Adds the result to the records at `path`. None if the model has no megakernel, or no time is left for it."""
    analysis = analyse(model, "model", replace(options, megakernel=False), target, records=[path])
    plan, manifest, records = analysis.program.plan, analysis.manifest, Records.load([path], warn=False)
    if not plan.kernels:
        return None
    try:
        parts, megakernel = schedule_megakernel(plan, target, records=records)
    except InputError as error:
        log.info("there is no megakernel to time: %s", error.message)
        return None
    with TemporaryDirectory(prefix="mlcc-") as scratch:
        bounds = {port["name"]: bound_of(port, manifest) for port in manifest["outputs"]}
        heat = Heat(Path(scratch, "launches"), Path(scratch, "megakernel"), seeded_feeds(manifest), bounds, emulated)
        write_build(analysis, heat.launches, link=not emulated)
        if time.monotonic() > deadline:
            log.warning("no time was left to try the model as a megakernel: tune again, with a larger --budget")
            return None
        log.info("timing the model as a megakernel")
        earlier = latest_race(records.own.races, key_of(plan), target)
        race = Race(target.name, key_of(plan), earlier.generation + 1 if earlier else 1, 0.0, 0.0, card)
        try:
            link = not emulated
            write_library(heat.megakernel, "model", plan, parts, target, manifest, megakernel=megakernel, link=link)
            launches_us, megakernel_us = run(heat)
            race = replace(race, launches_us=round(launches_us, 2), megakernel_us=round(megakernel_us, 2))
        except (DeviceError, ToolchainError) as error:
            race = replace(race, detail=error.message)
    append_records(path, [race])
    return race
