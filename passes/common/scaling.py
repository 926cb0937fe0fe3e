"""When a scale may be folded into weights, or moved across a tensor that is stored.

Over the real numbers it always may. But the model's author chose where to scale, perhaps to keep a tensor in range,
and any float32 tensor may yet be stored as float16. A scale that stays where it is costs one multiply in float32.
"""

from __future__ import annotations

import numpy as np

from mlcc.ir import Array, DType
from mlcc.ir import scalar as sc
from mlcc.ir.types import widen

_FLOAT16 = np.finfo(np.float16)
_WIDEST_MOVE = 2.0**4  # Attention's usual scale, 1 / sqrt(head), is within this for every head that is fused.
_DEAD_GAIN = 2.0**-7  # Of a layer's median gain.
_MOST_DEAD = 1 / 4  # Of a layer's channels.


def may_move(scale: sc.Number) -> bool:
    """Whether an activation, whose values cannot be known, may be stored on the other side of this scale."""
    return 1 / _WIDEST_MOVE <= abs(scale) <= _WIDEST_MOVE


def may_fold(weights: Array, filter_axis: int, scale: Array, dead: Array | None = None) -> bool:
    """Whether scaling each filter takes none out of the range that it may be stored in. A `dead` one may underflow."""
    if not _may_be_float16(weights):
        return True

    with np.errstate(all="ignore"):
        peaks = _peaks(weights, filter_axis) * np.abs(scale)
    overflows = (peaks > _FLOAT16.max) & (np.abs(scale) > 1)
    underflows = _is_subnormal(peaks) & (np.abs(scale) < 1)
    if dead is not None:
        underflows &= ~dead
    return not (overflows | underflows).any()


def may_store(weights: Array) -> bool:
    """Whether weights that a rewrite has computed from others lie in the range that they may be stored in."""
    if not _may_be_float16(weights):
        return True

    peak = np.abs(widen(weights)).max(initial=0)
    return bool(0 < peak <= _FLOAT16.max and not _is_subnormal(peak))


def dead_channels(gain: Array) -> Array:
    """The few channels that training has switched off: next to the others, they are as good as constant."""
    dead = np.abs(gain) < _DEAD_GAIN * np.median(np.abs(gain))
    return np.asarray(dead & (dead.mean() <= _MOST_DEAD))


def _may_be_float16(weights: Array) -> bool:
    return DType.of(weights.dtype) in (DType.FLOAT32, DType.FLOAT16)


def _peaks(weights: Array, filter_axis: int) -> Array:
    """Each filter's greatest magnitude. While that is a normal number, no weight loses more than rounding it does."""
    others = tuple(axis for axis in range(weights.ndim) if axis != filter_axis)
    return np.asarray(np.maximum(weights.max(others), -weights.min(others)), np.float64)


def _is_subnormal(magnitude: Array) -> Array:
    return np.asarray((magnitude > 0) & (magnitude < _FLOAT16.smallest_normal))
