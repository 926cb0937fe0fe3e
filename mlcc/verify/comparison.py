"""When two tensors count as the same."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mlcc.ir import Array, DType
from mlcc.options import Precision

BOUNDS = {Precision.FP32: 1e-4, Precision.TF32: 1e-2, Precision.FP16: 1e-2, Precision.BF16: 1e-1}
HALF_PRECISIONS = {DType.FLOAT16: Precision.FP16, DType.BFLOAT16: Precision.BF16}


@dataclass(frozen=True)
class Comparison:
    """`error` is relative L2 over the finite elements. It is None where no such number means anything."""

    error: float | None
    bound: float
    fault: str = ""

    @property
    def passed(self) -> bool:
        return not self.fault


def compare(found: Array, expected: Array, bound: float) -> Comparison:
    """Floats must be within `bound`, with NaN and infinity in the same places. Everything else must be equal."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        types = [f"{array.dtype}{list(array.shape)}" for array in (found, expected)]
        return Comparison(None, bound, f"is {types[0]} and should be {types[1]}")
    if not DType.of(expected.dtype).is_float:
        return Comparison(None, 0, _differences(found != expected, found, expected, "values differ"))

    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(found) & np.isfinite(expected)
    misplaced = ~finite & (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    if fault := _differences(misplaced, found, expected, "values differ in being NaN or infinite"):
        return Comparison(None, bound, fault)

    error = relative_error(found[finite], expected[finite])
    return Comparison(error, bound, "" if error <= bound else f"its error is {error:.2e}, and the bound is {bound:.0e}")


def relative_error(found: Array, expected: Array) -> float:
    """‖found - expected‖ / ‖expected‖ for finite float64 values. Against all zeros it is just ‖found‖."""
    scale = np.abs(expected).max(initial=0) or 1  # Scaled first, so that the squares cannot overflow or vanish.
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(found / scale - expected / scale) / (np.linalg.norm(expected / scale) or 1))


def _differences(wrong: Array, found: Array, expected: Array, what: str) -> str:
    if not wrong.any():
        return ""
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    style = ".7g" if found.dtype.kind == "f" else ""
    example = f"{list(map(int, first))} is {found[first].item():{style}} and should be {expected[first].item():{style}}"
    return f"{np.count_nonzero(wrong)} of {wrong.size} {what}: {example}"
