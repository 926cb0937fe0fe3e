"""Runs a build, wherever it can run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlcc.api import load
from mlcc.description.integrity import check_library, check_weights
from mlcc.description.stored import build_folder, read_manifest
from mlcc.errors import DeviceError
from mlcc.ir import Array
from mlcc.runtime import Model, find_gpu, is_for_cpu

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class RunResult:
    """`counters` says what the emulator executed. A GPU does not count."""

    outputs: dict[str, Array]
    counters: dict[str, int] | None

    @property
    def emulated(self) -> bool:
        return self.counters is not None


def run_build(folder: Path, feeds: Mapping[str, Array], *, emulate: bool) -> RunResult:
    """Loads a build as `load_build` does, and runs it once."""
    with load_build(folder, emulate=emulate) as model:
        return run_model(model, feeds)


def load_build(location: Path, *, emulate: bool) -> Model:
    """Loads a build whose files are sound: onto its device, or the emulator if that is asked for or needed."""
    emulate = not is_for_cpu(location) and (emulate or _lacks_gpu())
    if emulate:
        folder, manifest = build_folder(location), read_manifest(location)
        check_weights(folder, manifest)  # First, since the library is compared with them.
        check_library(folder, manifest)
        log.info("building the model for the emulator")
    elif is_for_cpu(location) and location.is_dir():  # Damaged code would run in this very process.
        check_library(location, read_manifest(location))
    return load(location, emulate)


def run_model(model: Model, feeds: Mapping[str, Array]) -> RunResult:
    log.info("running on the %s", "emulator" if model.is_emulated else "CPU" if model.is_for_cpu else "GPU")
    outputs = dict(zip((tensor.name for tensor in model.get_outputs()), model.run(None, feeds), strict=True))
    return RunResult(outputs, model.counters() if model.is_emulated else None)


def _lacks_gpu() -> bool:
    try:
        find_gpu()
    except DeviceError as error:
        log.warning("using the emulator, since there is no GPU to use (%s)", error.message)
        return True
    return False
