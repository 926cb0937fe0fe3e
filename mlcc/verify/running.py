"""Runs a build, wherever it can run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlcc.api import load
from mlcc.description import Json
from mlcc.description.integrity import check_library, check_weights
from mlcc.description.reading import state_of
from mlcc.description.stored import build_folder, read_manifest
from mlcc.errors import DeviceError
from mlcc.ir import Array, DType
from mlcc.runtime import Model, find_gpu, is_for_cpu
from mlcc.runtime.cpu import CPU_TARGETS
from mlcc.runtime.gpu import count_gpus
from mlcc.runtime.members import find_member, find_members, find_ranks
from mlcc.runtime.ranks.environment import launched_rank

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class RunResult:
    """`counters` says what the emulator executed. A GPU does not count."""

    outputs: dict[str, Array]
    counters: dict[str, int] | None

    @property
    def emulated(self) -> bool:
        return self.counters is not None


def run_build(folder: Path, feeds: Mapping[str, Array], *, emulate: bool, target: str | None = None) -> RunResult:
    """Loads a build as `load_build` does, and runs it once."""
    with load_build(folder, emulate=emulate, target=target) as model:
        return run_model(model, feeds, read_manifest(folder) if model.state_interface.tensors else {})


def load_build(location: Path, *, emulate: bool, threads: int | None = None, target: str | None = None) -> Model:
    """Loads a build whose files are sound: onto its device, or the emulator if that is asked for or needed."""
    members = find_members(location, target)
    has_cpu = any(name in CPU_TARGETS for name in members)
    is_named_gpu = bool(target) and len(members) == 1 and len(find_members(location)) > 1
    needed_gpu = next(iter(members)) if is_named_gpu else None
    emulate = not is_for_cpu(find_member(location, target)) and (
        emulate or (not has_cpu and _lacks_gpu(needed_gpu, location))
    )
    if emulate:
        folder, manifest = build_folder(location), read_manifest(location)
        check_weights(folder, manifest)  # First, since the library is compared with them.
        check_library(folder, manifest)
        log.info("building the model for the emulator")
    elif has_cpu and location.is_dir():  # Damaged code would run in this very process.
        check_library(location, read_manifest(location))

    model = load(location, emulate, threads=threads, target=target)
    if len(members) > 1:
        log.info("of the library's targets, %s is used", model.target)
    return model


def run_model(model: Model, feeds: Mapping[str, Array], manifest: Json) -> RunResult:
    """As the file would run: the state starts as any feeds of its names, and is among the outputs."""
    log.info("running on the %s", "emulator" if model.is_emulated else "CPU" if model.is_for_cpu else "GPU")
    results = model.run(None, set_state(model, feeds))
    outputs = dict(zip((tensor.name for tensor in model.get_outputs()), results, strict=True))
    state = model.state.read()
    outputs |= {x["output"]: state[x["name"]].astype(DType(x["dtype"]).numpy) for x in state_of(manifest)}
    return RunResult(outputs, model.counters() if model.is_emulated else None)


def set_state(model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Resets the model's state and writes any that is among the feeds. Returns the rest of them."""
    state = model.state_interface.tensors
    model.reset()
    model.state.write({name: array for name, array in feeds.items() if name in state})
    return {name: array for name, array in feeds.items() if name not in state}


def _lacks_gpu(target: str | None, location: Path) -> bool:
    try:
        found = find_gpu().target
    except DeviceError as error:
        log.warning("using the emulator, since there is no GPU to use (%s)", error.message)
        return True
    if (ranks := len(find_ranks(location))) > count_gpus() and launched_rank() is None:
        log.warning("using the emulator, since this machine has fewer than %d GPUs", ranks)
        return True
    if target and found != target:
        log.warning("using the emulator for %s, since this GPU is %s", target, found)
    return target not in (None, found)
