"""From an ONNX file to its tuning records: what `mlcc tune` does."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from mlcc.building import read_model
from mlcc.errors import DeviceError
from mlcc.files import check_distinct
from mlcc.flags import library_name
from mlcc.options import Options
from mlcc.schedules.database import Database
from mlcc.targets.backend import Backend
from mlcc.tuning.display import Progress
from mlcc.tuning.measuring.cluster import ClusterRunner
from mlcc.tuning.measuring.runner import LocalRunner, Runner
from mlcc.tuning.races import race_megakernel, seconds_to_race
from mlcc.tuning.search import Limits
from mlcc.tuning.tuner import Session, tune
from mlcc.tuning.workload import Workload, workloads_of

log = logging.getLogger("mlcc")


def tune_file(
    model: Path, options: Options, backend: Backend, path: Path, seconds: float, cluster: str | None
) -> Session:
    """Tunes the model as `compile` would build it with the records at `path`, within about `seconds` in all."""
    limits = Limits(time.monotonic() + seconds)
    name = library_name(model, None)
    check_distinct(path, model)
    database = Database.load(backend, [path] if path.exists() else [])
    imported = read_model(model, options)
    workloads = workloads_of(name, imported.graph, options, database)

    def replan(_: Sequence[str]) -> list[Workload]:
        return workloads_of(name, imported.graph, options, Database.load(backend, [path], warn=False))

    with ExitStack() as stack:
        runner = _choose_runner(backend, cluster)
        if runner:
            stack.enter_context(closing(runner))

        has_megakernel = not (imported.graph.sizes or backend.is_host or options.memory or options.devices > 1)
        racer = runner if isinstance(runner, LocalRunner) and has_megakernel else None
        search_limits = replace(limits, deadline=limits.deadline - seconds_to_race(seconds)) if racer else limits
        session = tune(workloads, backend, path, search_limits, runner, show=Progress().show, replan=replan)

        if racer:
            session.race = race_megakernel(model, options, backend, path, racer.card(), racer.race, limits.deadline)
        elif has_megakernel:
            log.info("the megakernel is timed only on this machine's own GPU, so it is not tried")
        return session


def _choose_runner(backend: Backend, cluster: str | None) -> Runner | None:
    if cluster is not None:
        return ClusterRunner(cluster, backend)
    try:
        backend.check_device()
    except DeviceError as error:
        log.warning("%s; ranking by the cost model, so the records are marked as predicted", error.message)
        return None
    return LocalRunner(backend)
