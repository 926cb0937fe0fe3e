"""`mlcc.quantize`."""

from __future__ import annotations

from pathlib import Path

from mlcc.api import Location
from mlcc.quantiser.command import Report, quantise_file
from mlcc.quantiser.settings import Settings


def quantize(
    path: Location,
    output: Location,
    format: str,
    *,
    calibration: Location | None = None,
    method: str | None = None,
    group: int | str | None = None,
    max_error: float | None = None,
    bound: int = 4096,
) -> Report:
    """Writes a quantised copy of an ONNX file, and reports its size, its error and each layer's format.

    The keywords are the flags of `mlcc quantize`. Failures are `mlcc.errors.MlccError`s, and leave `output` as it was.
    """
    settings = Settings.parse(format, method, group, max_error, has_samples=calibration is not None)
    return quantise_file(Path(path), Path(output), settings, None if calibration is None else Path(calibration), bound)
