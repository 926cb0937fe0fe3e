"""From an ONNX file to its tuning records: what `mlcc tune` does."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from mlcc.errors import DeviceError
from mlcc.files import check_distinct
from mlcc.flags import library_name
from mlcc.importer import import_model
from mlcc.options import Options
from mlcc.runtime import gpu
from mlcc.schedules.records import Records
from mlcc.targets.gpus import Target
from mlcc.tuning.display import Progress
from mlcc.tuning.forms import race_forms, seconds_to_race
from mlcc.tuning.measuring.builder import Builder
from mlcc.tuning.measuring.cluster import ClusterRig
from mlcc.tuning.measuring.rig import LocalRig, Rig
from mlcc.tuning.search import Limits
from mlcc.tuning.tuner import Session, tune
from mlcc.tuning.workload import Workload, workload_of

log = logging.getLogger("mlcc")


def tune_file(
    model: Path, options: Options, target: Target, path: Path, seconds: float, cluster: str | None
) -> Session:
    """Tunes the model as `compile` would build it with the records at `path`, within about `seconds` in all."""
    limits, name = Limits(time.monotonic() + seconds), library_name(model, None)
    check_distinct(path, model)
    records = Records.load([path] if path.exists() else [])
    log.info("importing %s", model)
    imported = import_model(model, options)
    for notice in imported.notices:
        log.warning("%s", notice)
    workload = workload_of(name, imported.graph, options, target, records)

    def replan(_: Sequence[str]) -> list[Workload]:
        return [workload_of(name, imported.graph, options, target, Records.load([path], warn=False))]

    with ExitStack() as stack:
        if rig := _choose_rig(target, cluster):
            stack.enter_context(closing(rig))
        racer = rig if isinstance(rig, LocalRig) and not imported.graph.sizes else None
        early = replace(limits, deadline=limits.deadline - seconds_to_race(seconds)) if racer else limits
        builder = Builder(target, gpu.find_gpu().multiprocessors) if isinstance(rig, LocalRig) else None
        session = tune([workload], target, path, early, rig, builder=builder, show=Progress().show, replan=replan)
        if racer:
            session.race = race_forms(model, options, target, path, racer.card(), racer.race, limits.deadline)
        elif not imported.graph.sizes:
            log.info("the megakernel is timed only on this machine's own GPU, so it is not tried")
        return session


def _choose_rig(target: Target, cluster: str | None) -> Rig | None:
    if cluster is not None:
        return ClusterRig(cluster, target)
    try:
        found = gpu.find_gpu()
    except DeviceError as error:
        reason = error.message
    else:
        if found.target == target.name:
            return LocalRig(target)
        reason = f"this GPU is {found.target} and the target is {target.name} (-t native would measure)"
    log.warning("%s; ranking by the cost model, so the records are marked as predicted", reason)
    return None
