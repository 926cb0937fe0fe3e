"""Runs a build once, wherever it can run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlcc.api import load
from mlcc.errors import DeviceError
from mlcc.ir import Array
from mlcc.runtime import find_gpu

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class Run:
    """`counters` says what the emulator executed. A GPU does not count."""

    outputs: dict[str, Array]
    counters: dict[str, int] | None

    @property
    def emulated(self) -> bool:
        return self.counters is not None


def run_build(folder: Path, feeds: Mapping[str, Array], *, emulate: bool) -> Run:
    """Runs on the GPU, or on the emulator if that is asked for or there is no GPU."""
    if emulate := emulate or _lacks_gpu():
        log.info("building the model for the emulator")
    with load(folder, emulate) as model:
        log.info("running on the %s", "emulator" if emulate else "GPU")
        outputs = dict(zip((one.name for one in model.get_outputs()), model.run(None, feeds), strict=True))
        return Run(outputs, model.counters() if emulate else None)


def _lacks_gpu() -> bool:
    try:
        find_gpu()
    except DeviceError as error:
        log.warning("using the emulator, since there is no GPU to use (%s)", error.message)
        return True
    return False
