"""The limits of TMA's coordinates."""

from __future__ import annotations

from mlcc.ir import index as ix
from mlcc.ir.index import Index
from mlcc.targets.common.widths import INT_MAX


def fits_coordinate(start: Index) -> bool:
    """Whether TMA, whose coordinates are `int`s, reaches every start in steps of their common factor."""
    return ix.upper(start) // (ix.common_factor(start) or 1) < INT_MAX
