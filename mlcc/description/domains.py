"""The values that make sense for each input, judging by its uses. Seeded inputs are drawn from them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlcc.description.uses import Range, Uses, find_uses
from mlcc.ir import DType, Graph
from mlcc.ir.evaluate import Sizes

LEAST_KEPT_SHARE = 0.5  # Of a padded row.

_LARGEST_POSITION = 4095  # Well past 2048, beyond which 10 bits of mantissa cannot hold an integer.
_PADDING_SCORE = -10000


@dataclass(frozen=True)
class Domain:
    """The whole numbers from `low` to `high`, or any floats if there is no such range.

    Rows end in some `padding`, if there is such a value. `distinct` values should not repeat.
    """

    low: int | None = None
    high: int | None = None
    padding: int | None = None
    distinct: bool = False


def find_domains(graph: Graph, sizes: Sizes | None = None) -> dict[str, Domain]:
    """The domain of each input. A size that is not given takes its usual value."""
    uses = find_uses(graph, sizes or {})
    return {name: _domain(name, node.dtype, uses[name]) for name, node in graph.inputs.items()}


def _domain(name: str, dtype: DType, uses: Uses) -> Domain:
    if dtype.is_float and uses.biases_scores:
        return Domain(padding=_PADDING_SCORE)
    if dtype is DType.BOOL or _is_mask(name, dtype, uses):
        return _mask(uses)
    return Domain() if dtype.is_float else _integers(dtype, uses)


def _is_mask(name: str, dtype: DType, uses: Uses) -> bool:
    ranges = _ranges(uses) if dtype.is_integer else []
    if ranges and min(high for _, high in ranges) >= 2:
        return False  # It is an index or a length, though a mask may be derived from it.
    if ranges and uses.is_summed:
        return True  # Its sum is a length or a position.

    # A float that is only compared by order, as with zero, is more likely a signal.
    tested = uses.sentinels | (uses.thresholds if dtype.is_integer else set())
    is_only_tested = bool(tested) and tested <= {0, 1} and not uses.is_number
    hides_scores = uses.hiding_value is not None and not uses.is_number

    # Uses cannot tell a mask that only multiplies from any other factor.
    return is_only_tested or hides_scores or "mask" in name.lower()


def _mask(uses: Uses) -> Domain:
    padding = uses.hiding_value or 0
    needs_whole_rows = uses.is_summed and any(low > LEAST_KEPT_SHARE for low, _ in _ranges(uses))
    return Domain(1 - padding, 1 - padding, None if needs_whole_rows or _fills_cache(uses) else padding)


def _fills_cache(uses: Uses) -> bool:
    """Whether it is a length, back from which new rows are written, as in GroupQueryAttention.

    What a cache holds past that length is unspecified, so only a full one can be compared.
    """
    return uses.shifts_rows and uses.is_clamped


def _ranges(uses: Uses) -> list[Range]:
    """The ranges that the input should be in, the most binding first."""
    steps = [(min(uses.thresholds), max(uses.thresholds))] if len(uses.thresholds) > 1 else []  # An unrolled loop's.
    return [*uses.limits, *uses.crossings, *steps]


def _integers(dtype: DType, uses: Uses) -> Domain:
    if uses == Uses():
        return Domain(1, 1)  # The file may have a use for it that importing removed.

    limits = np.iinfo(dtype.numpy)
    ranges = _ranges(uses)
    is_sample = dtype.bytes == 1 and not ranges and not uses.is_divisor  # Pixels, or quantised values.
    low = int(limits.min) if is_sample else 1 if uses.is_divisor else 0
    high = int(limits.max)

    for least, most in ranges:
        first, last = max(low, least), min(high, most)
        if first <= last and math.ceil(first) <= math.floor(last):  # A range that would leave nothing is ignored.
            low, high = math.ceil(first), math.floor(last)
    if high == limits.max:
        high = min(high, low + _LARGEST_POSITION)
    if _fills_cache(uses):
        return Domain(high, high)

    # A value that is singled out, as a padding token is, would seldom be drawn.
    sentinels = sorted(int(value) for value in uses.sentinels if low <= value <= high and value == int(value))
    padding = sentinels[0] if sentinels and not uses.places_updates else None
    return Domain(low, high, padding, uses.places_updates)
